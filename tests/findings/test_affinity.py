"""When the workers' CPU affinity is worth a warning, and what the commands then say."""

from dataclasses import replace

import pytest
from fake_runner import context_for
from world import World

from autotune.core.config import Config
from autotune.core.resources import ProcessCpus
from autotune.findings.affinity import confinement, cpu_list
from autotune.stages.check import Gate, check_settings
from autotune.stages.profile import profile
from autotune.wire.settings import Settings

ALL, NODES = range(16), (range(8), range(8, 16))


def rank(trainer, workers, number=0, job_cpus=0):
    """Each process is given as its CPUs."""
    return [
        ProcessCpus(number, worker, 0, tuple(cpus), 3, job_cpus, cpus in NODES)
        for worker, cpus in [(None, trainer), *enumerate(workers)]
    ]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        (rank([0], [[0]] * 4), (4, {0}, True, None)),
        (rank(ALL, [[0, 1]] * 8), (8, {0, 1}, False, None)),
        (rank([0], [[0]]) + rank([0], [[0]], 1), (2, {0}, True, None)),
        (rank(ALL, [ALL] * 4) + rank(ALL, [[3]] * 4, 1), (4, {3}, False, 1)),
        (
            [p for n in (0, 1) for p in rank(NODES[0], [NODES[0]] * 8, n)],
            (16, {*range(8)}, True, None),
        ),
    ],
    ids=[
        "inherited",
        "set in the worker",
        "ranks on one core",
        "one rank",
        "one NUMA node for all",
    ],
)
def test_workers_that_share_too_few_cores_are_found(processes, expected):
    found = confinement(processes, 16)
    assert (found.workers, found.cpus, found.is_inherited, found.rank) == expected


@pytest.mark.parametrize(
    ("processes", "host_cpus"),
    [
        (rank(ALL, [ALL] * 32), 16),
        (rank(ALL, [[n % 16] for n in range(32)]), 16),
        (rank([0], [ALL] * 4), 16),
        (rank([0], [range(1, 16)] * 16), 16),
        (rank([0], [[0]]), 16),
        (rank(NODES[0], [NODES[0]] * 16), 16),
        ([p for n in (0, 1) for p in rank(NODES[n], [NODES[n]] * 16, n)], 16),
        ([p for n in range(8) for p in rank([2 * n], [[2 * n, 2 * n + 1]] * 4, n)], 16),
        (rank([0, 1], [[0, 1]] * 8, job_cpus=2), 16),
        (rank([0, 1], [[0, 1]] * 8), 2.5),
        (rank(ALL, [[0], [1]]) * 4, 16),
        ([replace(one, cpus=None) for one in rank([0], [[0]] * 4)], 16),
    ],
    ids=[
        *("free", "one to a core", "reset in the worker", "one kept for the trainer", "one worker"),
        *("a NUMA node", "a node for each rank", "a share for each rank", "taskset", "a quota"),
        *("several loaders of one line", "unknown"),
    ],
)
def test_healthy_pinning_is_no_confinement(processes, host_cpus):
    assert confinement(processes, host_cpus) is None


def test_cpus_are_listed_as_taskset_does():
    assert cpu_list([8, 0, 1, 2, 3, 10, 11]) == "0-3,8,10-11"


def context_with(cpus, world):
    """The trainer has these CPUs, and its workers inherit them."""
    context = context_for(world)
    own = context.runner.run

    def run(request):
        answer, workers = own(request), getattr(request, "settings", Settings(1)).num_workers
        processes = tuple(rank(cpus, [cpus] * workers))
        return replace(answer, readings=[replace(one, cpus=processes) for one in answer.readings])

    context.runner.run = run
    return context


@pytest.mark.parametrize("variable", [None, "OMP_PROC_BIND"])
def test_check_warns_and_records_each_worker(monkeypatch, variable):
    monkeypatch.delenv("OMP_PROC_BIND", raising=False)
    monkeypatch.setenv(variable or "KMP_AFFINITY", "true" if variable else "disabled")
    config = Config(dataloader=Settings(32).but(num_workers=2).dataloader())

    record = check_settings(context_with([5], World()), config, Gate())

    (finding,) = record.findings
    assert (finding.code, finding.severity, record.exit_code) == ("oversubscription", "warning", 0)
    assert all(
        words in finding.message for words in ("1 core, of the job's 64", "affinity", "inherit")
    )
    assert finding.remedy.startswith("Unset OMP_PROC_BIND,") == bool(variable)
    assert [(one.worker, one.cpus, one.threads) for one in record.workers] == [
        (0, "5", 3),
        (1, "5", 3),
    ]


@pytest.mark.parametrize(("cpus", "is_confined"), [([0], True), (range(4), False)])
def test_profile_blames_neither_the_dataset_nor_the_machine_for_it(cpus, is_confined):
    record = profile(context_with(cpus, World(cores=4, cpu_s=0.02)))

    assert any(one.code == "oversubscription" for one in record.findings) == is_confined
    assert (record.needs is None, not record.hotspots) == (is_confined, is_confined)
