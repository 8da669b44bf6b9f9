"""Timing settings in a script's own loop, with a new launch for each measurement."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.core.answers import Setup, TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause
from autotune.core.resources import Usage
from autotune.stages.context import Context
from autotune.stages.rehearsal.result import RehearsalResult
from autotune.tune import estimates
from autotune.tune.cost_model import FORKED_WORKER_BYTES, CostModel
from autotune.tune.epoch_time import EpochTime, RealRun, scaled
from autotune.tune.estimates import Measurement
from autotune.tune.loader_cost import LoaderCost, RankHost
from autotune.tune.other_loaders import as_wishes
from autotune.wire.applying import LoaderMark
from autotune.wire.replies import SampleCosts
from autotune.wire.script_epochs import RunScript
from autotune.wire.settings import Settings

_PASSES, _MAX_EPOCHS = 2, 20  # the first pass over each loader is a cold one
_ROUNDS, _MIN_ROUNDS, _BURSTS = 5, 3, 2.5
_LONGEST_WINDOW = 6  # times the usual, to cover whole rounds and bursts
_MAX_ROUNDS, _SURE_ERROR = 4, 0.035
_OVERRUN, _SPARE_S = 1.5, 5.0
_BUDGET_SHARE = 0.5  # of what is left, for one launch


@dataclass(frozen=True)
class JobSettings:
    training: Settings
    others: tuple[tuple[LoaderMark, Settings], ...] = ()  # those that are not the script's own

    def without(self, marks: Sequence[LoaderMark]) -> "JobSettings":
        return replace(self, others=tuple(one for one in self.others if one[0] not in marks))


@dataclass(frozen=True)
class Difference:
    """How much less time something takes, in seconds an epoch."""

    saved_s: float
    error_s: float

    def exceeds(self, least_s: float) -> bool:
        return self.saved_s > max(least_s, self.error_s)

    def is_near(self, least_s: float) -> bool:
        return abs(self.saved_s - least_s) < 2 * self.error_s and self.error_s > least_s / 2


def estimate_s(
    epochs: Sequence[EpochTime], part: Callable[[EpochTime], float]
) -> tuple[float, float]:
    """Return the mean and its error."""
    values = list(map(part, epochs))
    return estimates.mean_and_error(values, [one.relative_error * part(one) for one in epochs])


def total_s(epoch: EpochTime) -> float:
    return epoch.total_s


class OwnLoop:
    """``plan`` and ``rehearsed`` come from a rehearsal, and say how the script can be shortened."""

    def __init__(
        self,
        context: Context,
        plan: RunScript,
        rehearsed: EpochTime,
        real_run: RealRun,
        burst_batches: float,
    ) -> None:
        self._context, self.rehearsed, self._real_run = context, rehearsed, real_run
        self._plan = replace(
            plan, is_timed=True, survey_s=0.0, starting_s=0.0, reads_others_whole=False
        )
        self._burst_batches = burst_batches
        self._timed: dict[JobSettings, list[EpochTime]] = defaultdict(list)
        self.last_tried: JobSettings | None = None

    def timed(self, settings: JobSettings) -> list[EpochTime]:
        """Leave out launches that other programs disturbed, if there are others."""
        epochs = self._timed[settings]
        return [one for one in epochs if not one.is_disturbed] or epochs

    def can_time(self, settings: JobSettings) -> bool:
        return self._sized(settings)[1] <= self._allowed_s

    @property
    def _allowed_s(self) -> float:
        context = self._context
        return min(context.pace.longest_timed_launch_s, _BUDGET_SHARE * context.budget.left_s)

    def measure(self, settings: JobSettings, proves: Sequence[LoaderMark] = ()) -> EpochTime:
        """Raises ``TrialFailed`` if the script fails, and ``OutOfTime`` if it would not end."""
        context, started_s = self._context, self._context.budget.elapsed_s
        plan, expected_s = self._sized(settings)
        if expected_s > self._allowed_s:
            raise OutOfTime
        context.log.doing(f"the script's own loop, with {settings.training}")
        self.last_tried = settings
        answer = context.runner.run(replace(plan, proves=tuple(proves)))
        times = answer.reply.times if answer.reply else None
        epoch = scaled(times, answer.loads, self._real_run, is_timed=True)
        if not epoch:
            raise TrialFailed(Cause("script-error", "The script made no step.", ""))
        self._timed[settings].append(epoch := replace(epoch, is_disturbed=answer.is_disturbed))
        measured = Measurement(settings.training, self.samples_per_s(epoch), epoch.relative_error)
        duration_s = context.budget.elapsed_s - started_s
        context.log.add_trial(settings.training, None, replace(measured, duration_s=duration_s))
        return epoch

    def read_as_far(self, training: Settings, cost: LoaderCost, index: int) -> None:
        """Read another loader up to a sample, with the script's own settings.

        Raises as ``measure`` does.
        """
        batches = min(index // cost.times.batch_samples + 1, math.ceil(cost.pass_batches))
        if batches * cost.load_s > _BUDGET_SHARE * self._context.budget.left_s:
            raise OutOfTime
        self.last_tried = settings = JobSettings(training)
        self._context.log.doing(f"reading sample {index} again, with the script's own settings")
        limits = ((cost.times.mark, batches),)
        self._context.runner.run(replace(self._sized(settings)[0], batches_by_loader=limits))

    def once(self, settings: JobSettings) -> EpochTime:
        return (self.timed(settings) or [self.measure(settings)])[-1]

    def samples_per_s(self, epoch: EpochTime) -> float:
        tuned, ranks = epoch.loaders[0], self._context.setup.job.ranks
        return ranks * tuned.batches * tuned.times.batch_samples / epoch.training_s

    def rate(self, settings: JobSettings) -> estimates.Estimate:
        epochs = self.timed(settings)
        mean_s, error_s = estimate_s(epochs, lambda one: 1 / self.samples_per_s(one))
        return estimates.Estimate(1 / mean_s, error_s / mean_s)

    def difference(
        self, before: JobSettings, after: JobSettings, part: Callable[[EpochTime], float]
    ) -> Difference:
        old, new = (estimate_s(self.timed(one), part) for one in (before, after))
        return Difference(old[0] - new[0], math.hypot(old[1], new[1]))

    def alternate(
        self, before: JobSettings, after: JobSettings, is_undecided: Callable[[], bool]
    ) -> None:
        """Time both in turn, until their difference is known well enough."""
        least = self._context.pace.timed_rounds
        for count in range(1, _MAX_ROUNDS + 1):
            if count > least and not (is_undecided() or self._is_rough(before, after)):
                return
            for settings in (before, after):
                if count > 1 and not self.can_time(settings):
                    return
                if len(self._timed[settings]) < count:
                    self.measure(settings)

    def _is_rough(self, *compared: JobSettings) -> bool:
        """A host that is always busy is the one that the job will have."""
        timed = [self.timed(one) for one in compared]
        errors = (error_s / mean_s for mean_s, error_s in (estimate_s(e, total_s) for e in timed))
        is_unfair = len({one[0].is_disturbed for one in timed}) > 1
        is_asked = self._context.pace.timed_rounds > 1
        return is_asked and (is_unfair or math.hypot(*errors) > _SURE_ERROR)

    def _sized(self, settings: JobSettings) -> tuple[RunScript, float]:
        """Return the plan, and how long it should take."""
        plan, (tuned, *others) = self._plan, self.rehearsed.loaders
        outer = [one for one in others if one.times.role != "inner" and one.times.pass_count > 1]
        rarest = min([1.0, *filter(None, (one.times.passes_per_epoch for one in outer))])
        epochs = min(plan.max_epochs, _MAX_EPOCHS, math.ceil(_PASSES / rarest))
        window_s = self._context.pace.timed_pass_s * _PASSES / max(_PASSES, epochs)
        step_batches = self._context.setup.step_batches(settings.training.batch_size)
        batches, epoch_s = _window(
            tuned, settings.training, window_s, self._burst_batches, step_batches
        )
        given, limits = dict(settings.others), []
        for one in outer:
            count, pass_s = _window(one, given.get(one.times.mark, one.times.own), window_s)
            limits.append((one.times.mark, count))
            if one.times.role == "training" and one.times.is_mid_epoch:
                batches = max(batches, count)
            epoch_s += pass_s * one.times.passes_per_epoch
        expected_s = epochs * (epoch_s + self.rehearsed.other_s)
        multiple = step_batches if step_batches > 1 else plan.batches or 1
        costs = {mark: self.rehearsed.of(mark) for mark in given}
        sized = replace(
            plan,
            settings=settings.training,
            max_s=_OVERRUN * expected_s + _SPARE_S,
            max_epochs=epochs,
            batches=plan.batches and math.ceil(batches / multiple) * multiple,
            batches_by_loader=tuple(limits) if plan.other_batches else (),
            others=tuple(as_wishes(c.times, given[mark]) for mark, c in costs.items() if c),
        )
        return sized, expected_s


def loop_after(
    context: Context, result: RehearsalResult, model: CostModel, stream_samples: int | None = None
) -> OwnLoop | None:
    """Return None unless the rehearsal has trained in the script's own epochs."""
    if not (script := result.script):
        return None
    host = RankHost(model.cpus, lambda one: model.start_s(one) - model.samples.first_read_s)
    real_run = RealRun(host, script.epochs, context.setup.job.steps_per_epoch, stream_samples)
    first = scaled(script.times, script.loads, real_run, is_timed=False)
    bursts = model.burst_batches(script.plan.settings)
    return OwnLoop(context, script.plan, first, real_run, bursts) if first else None


def rough_model(setup: Setup, peak: Usage) -> CostModel:
    """Return what is known of a script that is only watched: its machine, and its workers' size."""
    job, workload = setup.job, setup.workload
    workers = job.ranks_per_node * (workload.own_settings or Settings(None)).num_workers
    return CostModel(
        samples=SampleCosts(0, 0.0, 0.0, 0.0, 0.0, None, 0, 0),
        steps=(),
        cpus=setup.host.cpus / job.ranks_per_node,
        epoch_samples=workload.length or estimates.ASSUMED_EPOCH_SAMPLES,
        reader_bytes=max(0, peak.worker_bytes // workers - FORKED_WORKER_BYTES) if workers else 0,
        can_pin=workload.device.can_pin,
        default_start_method=workload.default_start_method,
        ranks_per_node=job.ranks_per_node,
        ranks=job.ranks,
    )


def _window(
    cost: LoaderCost,
    settings: Settings,
    window_s: float,
    burst_batches: float = 0.0,
    step_batches: int = 1,
) -> tuple[int, float]:
    """Return the batches that a timed pass needs, and how long they should take."""
    larger = (settings.batch_size or 1) / (cost.times.settings.batch_size or 1)
    period_s = max(1e-5, larger * (cost.gap_s + cost.predicted_wait_s(settings) / cost.batches))
    workers = max(
        1, min(settings.num_workers, math.ceil(larger * cost.load_s / period_s))
    )  # that are busy
    wanted = workers * max(_ROUNDS, 2 * (settings.prefetch_factor or 0) + 1)
    wanted = min(wanted, math.floor(_LONGEST_WINDOW * window_s / period_s))
    least = workers * max(_MIN_ROUNDS, _BURSTS * burst_batches)
    batches = math.ceil(max(window_s / period_s, wanted, least, 2 * step_batches))
    return batches, min(batches, cost.pass_batches / larger) * period_s
