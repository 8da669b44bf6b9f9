"""For generated jobs, the answer of `profile` trains on the same samples from the same state.

The quick test takes its times from a World, and its evidence from the job's real dataset, through
the code that looks at state and reads in new workers. The slow one runs everything.
"""

import sys
from dataclasses import replace

import generated_jobs as jobs
import pytest
import torch
from fake_runner import FakeRunner, context_for, pick_of
from running import LAB, dltune
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as worker_state
from world import World

from autotune.core.answers import Answer
from autotune.inside.checks.new_workers import RoleReader
from autotune.inside.hooks.walk import roots_of, state_of
from autotune.stages.profile import profile
from autotune.wire.applying import LoaderMark
from autotune.wire.delivery import Delivery, ReadInNewWorkers
from autotune.wire.replies import ScriptFacts
from autotune.wire.script_epochs import LoaderUse, RunScript, ScriptReport
from autotune.wire.settings import Settings

FACTS = ScriptFacts("train.py:1", LoaderMark("Rows", (), False), "", "cpu", 1)


class JobRunner(FakeRunner):
    spec = None

    def start(self):
        setup = super().start()
        workloads = (replace(setup.workload, script=FACTS),) * self.spec.ranks
        self._setup = replace(setup, workloads=workloads)
        return self._setup

    def _answer(self, request):
        if isinstance(request, ReadInNewWorkers):
            return Answer([[self._read(request, role) for role in request.roles]])
        if isinstance(request, RunScript):
            return self._own_epochs(request.settings)
        return super()._answer(request)

    def _read(self, request, role):
        loader = DataLoader(jobs.dataset_of(self.spec))
        try:
            with torch.random.fork_rng():
                return RoleReader(roots_of(loader), True, range(request.reads), request)[role]
        finally:
            worker_state._worker_info = None

    def _own_epochs(self, settings):
        dataset, rows, copied = jobs.dataset_of(self.spec), [], None
        use = LoaderUse(FACTS.location, settings, trains=True, can_replay=not self.spec.split)
        for epoch in range(jobs.EPOCHS):
            jobs.before_epoch(self.spec, dataset, epoch)
            at_start, is_old = (
                state_of(dataset=dataset),
                bool(copied and settings.persistent_workers),
            )
            copied = copied if is_old else at_start
            jobs.after_step(self.spec, dataset)
            changes = {
                "changed_before": at_start.changes_since(copied),
                "changed_during": state_of(dataset=dataset).changes_since(at_start),
            }
            row = Delivery(0, 0, use, epoch + 1, epoch + 1, settings.num_workers, batches=11)
            rows.append(replace(row, has_old_workers=is_old, **changes))
        report = ScriptReport({0: use}, jobs.EPOCHS, 33, 11, has_ended=True, is_at_exit=True)
        return Answer([report], script=report, deliveries=rows)


def indices(epochs):
    return [sorted(sample[0] for sample in epoch.elements()) for epoch in epochs]


def tuned(spec):
    world = World(own_settings=spec.own, shards=32 if spec.split else None)
    world = replace(world, samples=10**6 if spec.split else 4096, worker_start_s=0.5)
    context = context_for(world, runner=JobRunner, epochs=jobs.EPOCHS, nproc_per_node=spec.ranks)
    context.runner.spec = spec
    return profile(context)


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 400), marks=pytest.mark.faults(weight=4))], ids=str
)
def test_the_answer_trains_on_the_same_samples_from_the_same_state(seeds):
    for spec in map(jobs.Spec.random, seeds):
        record = tuned(spec)

        assert record.status == "ok", spec
        pick, as_written = pick_of(record), jobs.trained_on(spec, spec.own)
        if spec.is_ordinary:
            assert pick.num_workers > 2 and not record.findings, spec
        if (trained := jobs.trained_on(spec, pick)) != as_written:  # which must have had a fault
            intended = jobs.trained_on(spec, Settings(jobs.BATCH))
            assert as_written != intended, (spec, pick)
            assert indices(trained) in (indices(as_written), indices(intended)), (spec, pick)
            assert {"stale-epoch", "wrong-data"} & {one.code for one in record.findings}, (
                spec,
                pick,
            )


def test_the_generated_jobs_would_be_changed_by_the_fastest_settings():
    fastest = Settings(jobs.BATCH).but(num_workers=4, persistent_workers=True)
    specs = [jobs.Spec.random(seed) for seed in range(24)]

    changed = [
        one for one in specs if jobs.trained_on(one, one.own) != jobs.trained_on(one, fastest)
    ]

    assert len(changed) >= 8 and not any(one.is_ordinary for one in changed)
    assert sum(one.is_ordinary for one in specs) >= 5


def is_sound(spec):
    return jobs.trained_on(spec, spec.own) == jobs.trained_on(spec, Settings(jobs.BATCH))


@pytest.mark.faults(weight=4)
@pytest.mark.parametrize("number", range(6))
def test_a_generated_script_trains_alike_under_its_answer(tmp_path, number):
    sound = (seed for seed in range(100) if is_sound(jobs.Spec.random(seed)))
    seed = [next(sound) for _ in range(number + 1)][-1]
    launcher = [sys.executable]
    if jobs.Spec.random(seed).ranks > 1:
        launcher += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
    command, env = [*launcher, LAB / "generated_jobs.py", seed], {"GLOO_SOCKET_IFNAME": "lo"}

    found = dltune(
        tmp_path, "profile", "--epochs", 3, "--num-workers", "0..4", "--", *command, env=env
    )
    under_run = dltune(tmp_path, "run", "--", *command, env=env)
    alone = dltune(tmp_path, *command[1:], program=(), env=env)

    assert (found.status, under_run.status, alone.status) == (0, 0, 0), (found, under_run)
    assert sorted(under_run.stdout.splitlines()) == sorted(alone.stdout.splitlines()) != []
