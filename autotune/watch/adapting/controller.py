"""How many workers make one loader fastest: trying a number, and keeping it only if it helps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_WAITING, _STARVING, _FED = 0.06, 0.5, 0.03  # shares of the time
_WORTH_A_CHANGE = 0.03
_SPARE = 1.2  # times the workers that would just keep up
_MAX_GROWTH, _MIN_RELEASE = 6, 0.75  # of one change
_MOSTLY = 0.8  # of the windows
_MIN_BUSY, _COMPUTING = 0.25, 0.8  # of the workers' time, and of their loading
_MIN_BATCHES_EACH = 4  # in an epoch
_OTHER_LOAD = 1.5  # a batch that takes so much more or less time is a new situation
_EVIDENCE, _MAX_GROWTH_EVIDENCE, _RELEASE_EVIDENCE, _MAX_EVIDENCE = 3, 30, 20, 3600  # windows
_RETRY_AFTER = 600  # windows


class BatchTimes(NamedTuple):
    """A second or more of one loader, on the rank that waits most. Times are for one batch."""

    wait_s: float
    work_s: float  # of the loop
    load_s: float  # in a worker
    load_cpu_s: float = 0.0
    trainer_cpu_s: float = 0.0
    start_s: float = 0.0  # its share of an epoch's start

    @property
    def period_s(self) -> float:
        return self.wait_s + self.work_s

    @property
    def wait_share(self) -> float:
        return self.wait_s / max(self.period_s, 1e-9)


def typical(windows: Sequence[BatchTimes]) -> BatchTimes:
    return BatchTimes(*map(statistics.median, zip(*windows, strict=True)))


class Reason(Enum):
    WAITING = auto()
    NO_GAIN = auto()
    UNNEEDED = auto()
    NEEDED = auto()  # after all


class Decision(NamedTuple):
    workers: int
    reason: Reason
    seen: BatchTimes


@dataclass(frozen=True)
class _Trial:
    workers: int  # before it
    before: tuple[BatchTimes, ...]


def _gain_s(before: Sequence[BatchTimes], after: Sequence[BatchTimes]) -> tuple[float, float]:
    """Return the time saved on each batch, and its error. The loop's own noise is left out."""

    def difference(value: str) -> tuple[float, float]:
        sides = [[getattr(one, value) for one in side] for side in (before, after)]
        error = math.sqrt(sum(statistics.variance(side) / len(side) for side in sides))
        return statistics.median(sides[0]) - statistics.median(sides[1]), error

    (wait_s, error_s), (work_s, work_error_s) = difference("wait_s"), difference("work_s")
    taken_from_the_loop_s = max(0.0, -work_s - 2 * work_error_s)
    return wait_s + difference("start_s")[0] - taken_from_the_loop_s, error_s


class Controller:
    """``own`` is the number that the script has, and ``cpus`` are those of one rank."""

    def __init__(self, own: int, cpus: float) -> None:
        self.workers = self.own = own
        self.cpus = cpus
        self._windows: list[BatchTimes] = []
        self._trial: _Trial | None = None
        self._evidence, self._release_evidence = _EVIDENCE, _RELEASE_EVIDENCE
        self._failed = 0  # a number that was too many
        self._failed_at = BatchTimes(0, 0, 0)
        self._may_try_halfway, self._retry_after = False, _RETRY_AFTER
        self._since_change = 0  # windows
        self._enough: int | None = None  # going by what the last change has gained
        self._has_released = False

    @property
    def is_trying(self) -> bool:
        return self._trial is not None

    @property
    def settled_workers(self) -> int:
        return self._trial.workers if self._trial else self.workers

    def set(self, workers: int) -> None:
        """Take a number that was decided elsewhere, as by the memory."""
        self.workers, self._trial, self._enough = workers, None, None
        self._windows.clear()
        self._since_change = 0

    def limit(self, workers: int) -> None:
        """The change that is on trial has come only so far."""
        self.workers = workers
        self._trial = self._trial if workers != self.settled_workers else None

    def add(self, window: BatchTimes, most: int, epoch_batches: int = 0) -> Decision | None:
        """``most`` is how many workers there is room for."""
        self._windows.append(window)
        del self._windows[:-_MAX_EVIDENCE]
        self._since_change += 1
        if self._trial:
            return self._judge(self._trial)
        if enough := self._enough:
            return self._try(enough, Reason.UNNEEDED, self._last(_EVIDENCE))
        if (wanted := min(self.wanted(epoch_batches), most)) > self.workers:
            self._release_evidence *= 4 if self._has_released else 1
            self._has_released = False
            return self._try(wanted, Reason.WAITING, self._waiting())
        return self._release()

    def _last(self, count: int) -> list[BatchTimes]:
        count = min(count, _MAX_EVIDENCE)
        return self._windows[-count:] if len(self._windows) >= count else []

    def _waiting(self) -> list[BatchTimes]:
        """Return the latest windows, if the loop has waited in each of them."""
        for count, share in ((self._evidence - 1, _STARVING), (self._evidence, _WAITING)):
            if (windows := self._last(count)) and min(one.wait_share for one in windows) >= share:
                return windows
        return []

    def wanted(self, epoch_batches: int) -> int:
        """Return how many workers are predicted to help, whatever room there is, or 0."""
        if not (windows := self._waiting()):
            return 0
        seen, readers = windows[-1] if len(windows) < _EVIDENCE else typical(windows), self.workers
        best_s = max(seen.work_s, (seen.load_cpu_s + seen.trainer_cpu_s) / self.cpus, 1e-6)
        are_idle = readers and seen.load_s < _MIN_BUSY * readers * seen.period_s
        if are_idle or best_s > (1 - _WAITING) * seen.period_s:
            return 0
        needed_s = readers * seen.period_s if readers else seen.load_s
        count = min(math.ceil(_SPARE * needed_s / best_s), _MAX_GROWTH * max(1, readers))
        if seen.load_cpu_s >= _COMPUTING * seen.load_s:
            count = min(count, math.ceil(self.cpus))
        if epoch_batches:
            count = min(count, epoch_batches // _MIN_BATCHES_EACH)
        return self._short_of_failures(count, seen)

    def _short_of_failures(self, count: int, seen: BatchTimes) -> int:
        """Storage may slow down with many readers and gain from a few, so try half as far once."""
        then = self._failed_at
        is_alike = then.load_s / _OTHER_LOAD < seen.load_s < then.load_s * _OTHER_LOAD
        is_alike &= seen.wait_share < then.wait_share + _WAITING * _OTHER_LOAD
        if self._failed and (not is_alike or self._since_change >= self._retry_after):
            self._failed = 0
        if not self._failed:
            return count
        halfway = round(math.sqrt(max(1, self.workers) * self._failed))
        is_worth_it = self._may_try_halfway and halfway >= _SPARE * self.workers + 1
        return min(count, halfway) if is_worth_it else 0

    def _release(self) -> Decision | None:
        if self.workers <= max(1, self.own) or self._since_change % (self._release_evidence // 2):
            return None
        windows = self._last(self._release_evidence)
        if not windows or statistics.fmean(one.wait_share for one in windows[-_EVIDENCE:]) > _FED:
            return None
        needed = sorted(one.load_s / max(one.work_s, 1e-6) for one in windows)
        is_own_enough = needed[int(_MOSTLY * len(needed))] <= self.own
        count = self.own if is_own_enough else max(self.own, math.ceil(_SPARE * needed[-1]))
        if count > _MIN_RELEASE * self.workers and not count == self.own < self.workers:
            return None
        return self._try(count, Reason.UNNEEDED, windows[-_EVIDENCE:])

    def _try(self, workers: int, reason: Reason, before: list[BatchTimes]) -> Decision:
        trial = _Trial(self.workers, tuple(before))
        self.set(workers)
        self._trial = trial
        return Decision(workers, reason, typical(before))

    def _judge(self, trial: _Trial) -> Decision | None:
        if not (after := self._last(max(_EVIDENCE, len(trial.before)))):
            return None
        gain_s, error_s = _gain_s(trial.before, after)
        before, seen = typical(trial.before), typical(after)
        least_s, self._trial = _WORTH_A_CHANGE * before.period_s, None
        if self.workers < trial.workers:
            if gain_s >= -least_s:
                self._has_released = True
                return None
            self._release_evidence *= 4
            self.set(trial.workers)
            return Decision(trial.workers, Reason.NEEDED, seen)
        speedup = before.period_s / max(before.period_s - gain_s, 1e-9)
        enough = math.ceil(_SPARE * speedup * max(1, trial.workers))
        are_too_many = enough <= _MIN_RELEASE * self.workers and seen.wait_share >= _WAITING
        if gain_s > max(least_s, 2 * error_s) and (speedup >= _SPARE or not are_too_many):
            if are_too_many:
                self._enough = enough
                with_enough = seen._replace(load_s=seen.load_s * enough / self.workers)
                self._note_failure(with_enough, is_final=True)
            return None
        if least_s < gain_s <= 2 * error_s and self._evidence < _MAX_GROWTH_EVIDENCE:
            self._evidence *= 2  # it was too noisy to tell
        else:
            self._note_failure(before, is_final=False)
        self.set(trial.workers)
        return Decision(trial.workers, Reason.NO_GAIN, seen)

    def _note_failure(self, seen: BatchTimes, is_final: bool) -> None:
        """Each makes it slower to try again."""
        self._may_try_halfway = not (is_final or self._failed)
        self._failed, self._failed_at = self.workers, seen
        self._retry_after *= 2
        self._evidence = min(2 * self._evidence, _MAX_GROWTH_EVIDENCE)
