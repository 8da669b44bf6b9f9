"""What one of a script's loaders costs an epoch: as it was timed, and under other settings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

from autotune.tune.estimates import MIN_RELATIVE_ERROR, SHUTDOWN_S_PER_WORKER
from autotune.wire.replies import Load
from autotune.wire.settings import Settings
from autotune.wire.times import LoaderTimes, TimedPass

_WARMING_BATCHES = 2
_BURST_FACTOR, _MIN_BURST_S, _LIKE_LONGEST = 4, 0.02, 0.3
_BLOCKS, _UNKNOWN_ERROR = 4, 0.05
_RECEIVE_S = 0.0005
_REPLAYED_BATCHES = 512


@dataclass(frozen=True)
class RankHost:
    cpus: float  # for one rank
    start_s: Callable[[Settings], float]  # to create the workers, before they read


def _bursts(one: TimedPass) -> list[int]:
    """Return the batches that were awaited far longer than most."""
    usual_s = statistics.median(map(sum, zip(one.waits_s, one.gaps_s, strict=True)))
    longest_s = max(one.waits_s[1:], default=0.0)
    least_s = max(_MIN_BURST_S, _BURST_FACTOR * usual_s, _LIKE_LONGEST * longest_s)
    return [number for number, wait_s in enumerate(one.waits_s) if wait_s >= least_s]


def _whole_bursts(one: TimedPass) -> range:
    """Return the batches from after the first long wait to the last, if those keep coming."""
    count, bursts = len(one.waits_s), _bursts(one)
    if len(bursts) < 2:
        return range(0)
    longest_gap = max(later - earlier for earlier, later in pairwise(bursts))
    are_regular = max(bursts[0], count - 1 - bursts[-1]) <= longest_gap
    if are_regular or bursts[-1] - bursts[0] >= count // 2:
        return range(bursts[0] + 1, bursts[-1] + 1)
    return range(0)


def steady_batches(
    one: TimedPass, settings: Settings, is_first: bool = False, step_batches: int = 1
) -> range:
    """Return whole bursts, optimizer steps or rounds of the workers, without the start and the end.

    At the end the workers have nothing left to do, so the last steps have the CPUs to themselves.
    """
    count, workers = len(one.waits_s), max(1, settings.num_workers)
    if step_batches == 1 and (whole := _whole_bursts(one)):
        return whole
    first = min(max(workers, _WARMING_BATCHES if is_first else 1), count // 2)
    length = count - first - min(settings.queued_batches, (count - first) // 3)
    if step_batches > 1:
        return range(first, min(count, first + max(1, length // step_batches) * step_batches))
    return range(first, first + (length // workers * workers or length))


def _mean(series: Sequence[float], batches: range) -> float:
    return statistics.fmean(series[batches.start : batches.stop])


class LoaderCost:
    """``batches`` and ``passes`` are those of a real epoch, of which the run has ``epochs``.

    Unless ``is_timed``, the rehearsal's pauses have let workers catch up, so waits are replayed.
    """

    def __init__(
        self,
        times: LoaderTimes,
        loads: Sequence[Load],
        host: RankHost,
        batches: float,
        passes: float,
        epochs: int,
        is_timed: bool,
    ) -> None:
        self.times, self.batches, self.passes = times, batches, passes
        self._host, self._passes_in_run = host, max(1.0, passes * epochs)
        first, settings, self._usual = times.passes[0], times.settings, usual_pass(times)
        self._steady = steady = steady_batches(
            self._usual, settings, self._usual is first, times.step_batches
        )
        self.work_s = batches * _mean(self._usual.works_s, steady)
        if not settings.num_workers:
            self.load_s, self.load_cpu_s = _mean(self._usual.waits_s, steady), times.wait_cpu_s
        elif samples := sum(one.samples for one in loads):
            self.load_s = times.batch_samples * sum(one.wall_s for one in loads) / samples
            self.load_cpu_s = times.batch_samples * sum(one.cpu_s for one in loads) / samples
        else:  # its reads are not traced, but its first batch was awaited whole
            self.load_s, self.load_cpu_s = min(one.waits_s[0] for one in times.passes), 0.0
        self.load_cpu_s = min(self.load_cpu_s, self.load_s)
        self._open_s = max(0.0, first.waits_s[0] - self.load_s - host.start_s(settings))
        self.is_predicted = bool(settings.num_workers) and not is_timed
        self.wait_s = passes * self._wait_in_a_pass_s()

    @property
    def pass_batches(self) -> float:
        return self.batches / self.passes

    @property
    def gap_s(self) -> float:
        return _mean(self._usual.gaps_s, self._steady)

    def _wait_in_a_pass_s(self) -> float:
        """What only the first pass costs is spread over the run."""
        usual, first = self._usual, self.times.passes[0]
        once_s = max(0.0, first.waits_s[0] - usual.waits_s[0]) / self._passes_in_run
        if self.is_predicted:
            start_s = max(0.0, usual.waits_s[0] - self.load_s)
            return self._replayed_s(self.times.settings, start_s) + usual.closing_s + once_s
        timed_s = usual.waits_s[: max(1, round(self.pass_batches))]
        if len(timed_s) < round(self.pass_batches) and self._steady == _whole_bursts(usual):
            # Where the pass was cut between two bursts must not matter, so keep only its start.
            burst_s = max(usual.waits_s[self._steady.start : self._steady.stop])
            start_s = usual.waits_s[0] - (burst_s if 0 in _bursts(usual) else 0.0)
            timed_s, once_s = (), once_s + max(0.0, start_s)
        rest_s = (self.pass_batches - len(timed_s)) * _mean(usual.waits_s, self._steady)
        return max(0.0, sum(timed_s) + rest_s) + usual.closing_s + once_s

    @property
    def relative_error(self) -> float:
        """That of its time for a batch, from a few long blocks of the pass."""
        usual, steady, workers = self._usual, self._steady, max(1, self.times.settings.num_workers)
        if len(usual.waits_s) >= self.pass_batches:
            return 2 * MIN_RELATIVE_ERROR
        bursts = [n + 1 for n in _bursts(usual) if n + 1 in range(steady.start, steady.stop + 1)]
        period = self.times.step_batches if self.times.step_batches > 1 else workers
        ends = bursts if bursts[1:] else range(steady.start, steady.stop + 1, period)
        blocks = min(_BLOCKS, len(ends) - 1)
        if blocks < 2:
            return _UNKNOWN_ERROR
        edges = [ends[n * (len(ends) - 1) // blocks] for n in range(blocks + 1)]
        parts = [range(*pair) for pair in pairwise(edges)]
        paces = [_mean(usual.waits_s, part) + _mean(usual.gaps_s, part) for part in parts]
        spread = statistics.stdev(paces) / max(statistics.fmean(paces), 1e-9)
        return max(MIN_RELATIVE_ERROR, spread / math.sqrt(blocks))

    def predicted_wait_s(self, settings: Settings, slower: float = 1.0) -> float:
        """Return an epoch's waits under these settings, if reads take ``slower`` times as long."""
        again_s = self._open_s if self.times.is_stream else 0.0
        start_s = self._host.start_s(settings) + self._open_s
        if settings.restarts_workers or self.times.is_rebuilt:
            start_s += SHUTDOWN_S_PER_WORKER * settings.num_workers
        else:
            start_s = again_s + (start_s - again_s) / self._passes_in_run
        if not settings.num_workers:
            return self.passes * start_s + self.batches * slower * self.load_s
        return self.passes * self._replayed_s(settings, start_s, slower)

    def _replayed_s(self, settings: Settings, start_s: float, slower: float = 1.0) -> float:
        """Return a pass's waits. Workers take turns, and each is asked again as it delivers."""
        count = max(1, min(round(self.pass_batches), _REPLAYED_BATCHES + settings.num_workers))
        workers, queued = min(settings.num_workers, count), settings.queued_batches
        crowding = max(1.0, workers / self._host.cpus)
        load_s = max(slower * self.load_s, self.load_cpu_s * crowding)
        gaps_s = self._usual.gaps_s[self._steady.start : self._steady.stop]
        free_at, taken_at, waits_s, now = [0.0] * workers, list[float](), list[float](), 0.0
        for number, gap_s in enumerate(islice(cycle(gaps_s), count)):
            asked_at = taken_at[number - queued] if number >= queued else 0.0
            free_at[number % workers] = max(free_at[number % workers], asked_at) + load_s
            waits_s.append(max(0.0, free_at[number % workers] - now) + _RECEIVE_S)
            taken_at.append(now + waits_s[-1])
            now = taken_at[-1] + gap_s
        later_s = statistics.fmean(waits_s[workers:] or [0.0])
        waited_s = sum(waits_s) + max(0.0, self.pass_batches - count) * later_s
        of_cpus_s = (self.load_cpu_s + self.times.gap_cpu_s) / self._host.cpus - self.gap_s
        return start_s + max(waited_s, self.pass_batches * of_cpus_s)


def usual_pass(times: LoaderTimes) -> TimedPass:
    """Return the longest pass after the first, whose steps and caches are warm."""
    later = times.passes if times.role == "inner" else times.passes[1:] or times.passes
    return max(reversed(later), key=lambda one: len(one.waits_s))
