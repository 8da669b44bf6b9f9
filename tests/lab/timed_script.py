"""A simulated script with a validation loader, whose own epochs are timed on the fake Runner."""

import math
from dataclasses import dataclass, field, replace

from fake_runner import FakeRunner, context_for
from world import World

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, Origin
from autotune.core.resources import Usage
from autotune.stages.profile import profile
from autotune.wire.applying import LoaderMark
from autotune.wire.delivery import Delivery, WorkerRead
from autotune.wire.replies import Load, ScriptFacts
from autotune.wire.script_epochs import LoaderUse, RunScript, ScriptReport
from autotune.wire.settings import Settings
from autotune.wire.times import LoaderTimes, ScriptTimes, TimedPass, WorkerProof

TRAINING, VALIDATION = LoaderMark("Rows", (), True), LoaderMark("Rows", (), False)
FACTS = ScriptFacts("train.py:1", TRAINING, "", "cpu", 1)
READ = WorkerRead(tuple({"": n} for n in range(8)), {})
BATCH, FORK_S = 32, 0.01


@dataclass(frozen=True)
class Loader:
    """Times are for a batch."""

    batches: int = 128
    load_s: float = 0.1
    work_s: float = 0.032
    open_s: float = 0.0
    own: Settings = field(default_factory=lambda: Settings(BATCH))

    def waits_s(self, settings, count, is_first):
        workers, queued = settings.num_workers, settings.queued_batches
        start_s = self.open_s + FORK_S * workers if is_first or settings.restarts_workers else 0.0
        if not workers:
            return [start_s + self.load_s] + [self.load_s] * (count - 1)
        made, taken, waits_s, now = [], [], [], 0.0
        for number in range(count):
            free = made[number - workers] if number >= workers else start_s
            made.append(max(free, taken[number - queued] if number >= queued else 0) + self.load_s)
            waits_s.append(max(0.0, made[-1] - now))
            taken.append(now + waits_s[-1])
            now = taken[-1] + self.work_s
        return waits_s

    def real_s(self, settings):
        return sum(self.waits_s(settings, self.batches, False)) + self.batches * self.work_s

    def times(self, mark, settings, limit, passes=2, slower=1.0):
        count, is_tuned = min(self.batches, limit or math.inf), mark == TRAINING
        works_s = (slower * self.work_s,) * count
        timed = tuple(
            TimedPass(
                tuple(self.waits_s(settings, count, not number)),
                works_s,
                works_s,
                0.0,
                self.batches,
            )
            for number in range(passes)
        )
        return LoaderTimes(
            int(not is_tuned),
            mark,
            f"train.py:{2 - is_tuned}",
            "training" if is_tuned else "validation",
            self.own,
            settings,
            timed,
            batches_per_epoch=count,
            pass_count=passes,
            batch_samples=BATCH,
        )

    def loads(self, number):
        return [Load(BATCH, self.load_s, 0.0, number)]


@dataclass(frozen=True)
class Script:
    training: Loader
    validation: Loader
    proof: WorkerProof = field(default_factory=lambda: WorkerProof(READ, READ, READ))
    worker_bytes: int = 0  # of each validation worker
    most_workers: float = math.inf  # for validation: more of them run out of descriptors
    bad_batch: float = math.inf  # of the validation
    fails_only_in_workers: bool = False
    has_time_to_reread: bool = True

    def real_s(self, record):
        """Return an epoch's true time under an answer."""
        other = (record.other_loaders or [None])[0]
        validation = self.validation.own.but(**other.dataloader if other else {})
        training = self.training.own.but(**record.dataloader)
        return self.training.real_s(training) + self.validation.real_s(validation)

    @property
    def own_s(self):
        return sum(one.real_s(one.own) for one in (self.training, self.validation))


class ScriptRunner(FakeRunner):
    script = None
    slowness = staticmethod(lambda launch: 1.0)

    def start(self):
        self.timed = []
        setup = super().start()
        self._setup = replace(setup, workloads=(replace(setup.workload, script=FACTS),))
        return self._setup

    def _answer(self, request):
        if not isinstance(request, RunScript):
            return super()._answer(request)
        script, (other, *_) = self.script, (*request.others, None)
        given = script.validation.own.but(**other.wishes.settings if other else {})
        if given.num_workers > script.most_workers:
            raise TrialFailed(Cause("open-files", "Too many open files.", ""))
        reaches = dict(request.batches_by_loader).get(VALIDATION, 0) > script.bad_batch
        if reaches and (given.num_workers or not script.fails_only_in_workers):
            use = LoaderUse("train.py:2", given, trains=False)
            known = {"index": BATCH * script.bad_batch, "origin": Origin.TRAINER}
            raise TrialFailed(Cause("sample-error", "It raised.", "", other_loader=use, **known))
        if reaches and not script.has_time_to_reread:
            raise OutOfTime
        slower = self.slowness(len(self.timed)) if request.is_timed else 1.0
        self.timed += [(request.settings, given)] * request.is_timed
        limit = dict(request.batches_by_loader).get(VALIDATION, request.other_batches)
        training = script.training.times(TRAINING, request.settings, request.batches, 2, slower)
        validation = script.validation.times(VALIDATION, given, limit, 2, slower)
        validation = replace(validation, proof=script.proof if request.proves else None)
        training = replace(training, proof=script.proof if TRAINING in request.proves else None)
        passes = (*training.passes, *validation.passes)
        self._spend(sum(sum(one.waits_s) + sum(one.works_s) for one in passes))
        use = LoaderUse(FACTS.location, request.settings, trains=True)
        report = ScriptReport({0: use}, 2, 22, 11, has_ended=True)
        report = replace(report, times=ScriptTimes((training, validation)))
        return Answer(
            [report],
            script=report,
            peak=Usage(host_bytes=given.num_workers * script.worker_bytes),
            loads=[*script.training.loads(0), *script.validation.loads(1)],
            deliveries=[Delivery(0, 0, use, n, n) for n in (1, 2)],
            is_disturbed=slower > 1,
        )


def tune(script, as_trials_see_it=None, slowness=None, world=None, **options):
    """Return the record and the Runner. The trials may see another loader than the script has."""
    seen = as_trials_see_it or script.training
    world = replace(
        world or World(),
        own_settings=seen.own,
        samples=BATCH * seen.batches,
        cpu_s=0.00005,
        wait_s=seen.load_s / BATCH,
        launch_s=seen.work_s,
        step_s_per_sample=0.0,
    )
    context = context_for(world, runner=ScriptRunner, **options)
    context.runner.script = script
    context.runner.slowness = slowness or context.runner.slowness
    return profile(context), context.runner
