"""From the time ledger of shortened epochs to the time of a real one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.record import TimeShares
from autotune.tune.loader_cost import LoaderCost, RankHost, usual_pass
from autotune.wire.applying import LoaderMark
from autotune.wire.replies import Load
from autotune.wire.times import LoaderTimes, ScriptTimes

_ABOUT_ONE = 0.25
_ASSUMED_BATCHES = 100_000  # of a stream with no known end, so its rate is the steady one


@dataclass(frozen=True)
class RealRun:
    host: RankHost
    epochs: int
    steps_per_epoch: int | None = None  # as the user has stated
    stream_samples: int | None = None  # in an epoch of the tuned loader, if a trial met its end


@dataclass(frozen=True)
class EpochTime:
    loaders: tuple[LoaderCost, ...]  # the tuned one first
    other_s: float
    has_length: bool
    is_disturbed: bool = False

    def of(self, mark: LoaderMark) -> LoaderCost | None:
        return next((one for one in self.loaders if one.times.mark == mark), None)

    def parts_s(self) -> list[float]:
        """In the order of TimeShares. An inner loader's waits are within those of its outer one."""
        parts_s = []
        for role in ("training", "validation"):
            loaders = [one for one in self.loaders if one.times.role == role]
            parts_s += [sum(one.work_s for one in loaders), sum(one.wait_s for one in loaders)]
        return [*parts_s, self.other_s]

    @property
    def total_s(self) -> float:
        return sum(self.parts_s())

    @property
    def training_s(self) -> float:
        return sum(self.parts_s()[:2])

    def time_with_s(self, mark: LoaderMark) -> float:
        """Return the waits for one loader, and the steps that share the CPUs with its workers."""
        if not (cost := self.of(mark)):
            return 0.0
        if cost.times.role == "validation":
            return cost.wait_s + cost.work_s
        return cost.wait_s + self.parts_s()[0]

    @property
    def relative_error(self) -> float:
        outer = (one for one in self.loaders if one.times.role != "inner")
        errors_s = (one.relative_error * (one.wait_s + one.work_s) for one in outer)
        return math.hypot(*errors_s) / self.total_s

    @property
    def is_predicted(self) -> bool:
        return any(one.is_predicted for one in self.loaders)


def shares(epochs: Sequence[EpochTime]) -> TimeShares | None:
    if any(one.times.is_in_thread for epoch in epochs for one in epoch.loaders):
        return None
    parts_s = zip(*(epoch.parts_s() for epoch in epochs), strict=True)
    return TimeShares.of(*map(statistics.fmean, parts_s))


def scaled(
    times: ScriptTimes | None, loads: Sequence[Load], run: RealRun, is_timed: bool
) -> EpochTime | None:
    """Return None unless the tuned loader has been trained on."""
    if not (times and times.loaders and times.loaders[0].number == 0):
        return None
    tuned, costs = times.loaders[0], []
    batches = _tuned_batches(tuned, run)
    for one in times.loaders:
        length = usual_pass(one).real_batches
        count = _batches(one, tuned, batches or _ASSUMED_BATCHES, times.validation_interval)
        own_loads = [load for load in loads if load.loader == one.number]
        passes = 1.0 if one is tuned and not length else count / (length or _seen(one))
        if one is tuned and (run.steps_per_epoch or 0) >= count:
            passes = max(1.0, passes)
        if count:
            costs.append(LoaderCost(one, own_loads, run.host, count, passes, run.epochs, is_timed))
    return EpochTime(tuple(costs), times.other_s, has_length=bool(batches))


def _seen(times: LoaderTimes) -> int:
    """A stream whose end was not met is at least this long."""
    return max(len(one.waits_s) for one in times.passes)


def _tuned_batches(tuned: LoaderTimes, run: RealRun) -> float | None:
    """A loop with a fixed number of steps has not been shortened, unless that is len(loader)."""
    goes_by_length = tuned.batches_per_epoch == tuned.shortened_to
    if abs(tuned.passes_per_epoch - 1) > _ABOUT_ONE and not goes_by_length:
        return run.steps_per_epoch or tuned.batches_per_epoch
    of_stream = run.stream_samples and run.stream_samples / tuned.batch_samples
    lengths = (usual_pass(tuned).real_batches or of_stream, run.steps_per_epoch)
    return min(filter(None, lengths), default=None)


def _batches(one: LoaderTimes, tuned: LoaderTimes, batches: float, interval: int | None) -> float:
    """Return a loader's batches in a real epoch, in which the tuned one has ``batches``."""
    longer, length = batches / tuned.batches_per_epoch, usual_pass(one).real_batches or _seen(one)
    if one is tuned or one.role == "inner" or (one.role == "training" and one.is_mid_epoch):
        return longer * one.batches_per_epoch
    if interval and one.role == "validation":
        return length * batches / interval
    goes_by_steps = one.is_mid_epoch and interval is None
    return length * one.passes_per_epoch * (longer if goes_by_steps else 1)
