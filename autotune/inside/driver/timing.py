"""Timing a loader and the step together, as in an epoch after the first."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.inside.batches import shallow_copy
from autotune.inside.driver.driver import Driver, Steps
from autotune.wire.replies import Timing
from autotune.wire.requests import Measure

_MIN_ROUND_S = 0.02  # shorter rounds are merged, to bound the size of the reply
_MIN_ROUNDS = 3
_PRUNE_AFTER_S = 0.25
_MAX_ALIGNED_ACCUMULATION = 8
_HEAD_START = 0.25  # of the time to the first batch


def measure(driver: Driver, request: Measure) -> Steps[Timing]:
    loader, cold_s, shutdown_s = driver.loader, driver.kept_workers_cold_s, 0.0
    if cold_s is None:
        loader.close()
        driver.device.release_pinned()
        driver.open(request.settings)
        loader.set_notes(loads=not request.warm_whole)
        if not driver.is_warm(request.settings.batch_size):
            driver.start_peak()
        if not request.from_cold:
            cold_s, shutdown_s = yield from _first_epoch(driver, request)
    loader.set_notes(loads=True)
    timing = yield from _Window(driver, request).run(cold_s, shutdown_s)
    driver.pause()
    if request.keeps_workers:
        driver.kept_workers_cold_s = cold_s
        loader.stop_epoch()
        while not timing.complete and loader.next():  # or the next window would wait for these
            pass
        return timing
    if request.from_cold and loader.workers.are_spawned:  # which take long to end too
        loader.workers.fill_queues()
        closing_s = driver.now_s()
        loader.close()
        return replace(timing, shutdown_s=driver.now_s() - closing_s)
    loader.close()
    return timing


def _warm_up(driver: Driver, item: tuple[Any, int], batch_size: int | None) -> Steps[None]:
    for _ in range(0 if driver.is_warm(batch_size) else driver.warm_up_batches):
        yield from driver.step(shallow_copy(item[0]), item[1], batch_size)
        driver.synchronize()


def _first_epoch(driver: Driver, request: Measure) -> Steps[tuple[float, float]]:
    """Start every worker and warm the step. Return the times to the first batch and to stop."""
    loader = driver.loader
    limit = None if request.warm_whole else max(1, request.settings.num_workers)
    loader.set_epoch(0)
    started = driver.now_s()
    loader.begin_timed_epoch(request.start, 0, limit)
    first_batch_s, asked = 0.0, driver.now_s()
    while item := driver.next(is_timed=True):
        first_batch_s = first_batch_s or driver.now_s() - started
        yield from _warm_up(driver, item, request.settings.batch_size)
        loader.rest_if_last_batch()
        asked = driver.now_s()
    return first_batch_s, driver.now_s() - asked


class _Mark(NamedTuple):
    """A moment on the device's own clock, which can be read once the window is over."""

    event: Any
    paused_s: float


class _Window:
    """Runs an epoch from its start, for whole rounds, until the rate is known well enough.

    The host's clock decides when to stop, and the device's gives the figures. Nothing in between
    waits for the device, since that would keep loading from overlapping the step.
    """

    def __init__(self, driver: Driver, request: Measure) -> None:
        self._driver, self._request = driver, request
        self._batches = self._samples = 0
        self._pruned = False
        self._warm_up_s = 0.0
        self._host_ends: list[tuple[int, float]] = []  # samples so far, and seconds
        self._ends: list[tuple[int, _Mark]] = []
        self._gaps: list[tuple[_Mark, _Mark]] = []  # from the end of a step to the next one
        # Batches received in each gap whose own batch was ready, by the gap's number.
        self._receipts: dict[int, int] = {}

    def _mark(self) -> _Mark:
        return _Mark(self._driver.device.mark(), self._driver.paused_s)

    def _between_s(self, earlier: _Mark, later: _Mark) -> float:
        paused_s = later.paused_s - earlier.paused_s
        return max(0.0, self._driver.device.between_s(earlier.event, later.event) - paused_s)

    def _count_workers(self) -> None:
        driver = self._driver
        is_aligned = driver.script or driver.accumulation <= _MAX_ALIGNED_ACCUMULATION
        aligned = driver.accumulation if is_aligned else 1
        is_started = not self._request.from_cold
        busy = driver.loader.busy_workers() if is_started else self._request.settings.num_workers
        self._workers = max(1, busy)
        whole_burst = self._workers * max(1, math.ceil(self._request.burst_batches))
        self._round_batches = aligned * math.ceil(whole_burst / aligned)

    def run(self, cold_first_batch_s: float | None, shutdown_s: float) -> Steps[Timing]:
        driver, loader, size = self._driver, self._driver.loader, self._request.settings.batch_size
        self._count_workers()
        loader.set_epoch(1)
        driver.synchronize()
        self._started_s, self._start = driver.now_s(), self._mark()
        loader.begin_timed_epoch(self._request.start, self._workers, None)
        done, received, was_ready, is_over = self._start, 0, False, False
        while (
            not is_over
            and self._batches != driver.job.steps_per_epoch
            and (item := driver.next(is_timed=True))
        ):
            if not driver.is_warm(size):
                began_s = driver.now_s()
                yield from _warm_up(driver, item, size)
                self._warm_up_s = driver.now_s() - began_s
                driver.paused_s += self._warm_up_s
            if was_ready and self._ends:
                self._receipts[self._batches] = loader.workers.received_batches() - received
            self._gaps.append((done, self._mark()))
            yield from driver.step(*item, size)
            self._samples, self._batches = self._samples + item[1], self._batches + 1
            done = self._mark()
            is_over = self._batches % self._round_batches == 0 and self._end_round(done)
            was_ready = loader.workers.have_made(self._batches, self._workers)
            received = loader.workers.received_batches()
        driver.synchronize()
        if not is_over:
            self._ends.append((self._samples, self._mark()))
        return self._timing(not is_over, cold_first_batch_s, shutdown_s)

    def _end_round(self, done: _Mark) -> bool:
        """Note the round, and say whether the window is over."""
        driver, elapsed_s = self._driver, self._driver.now_s() - self._started_s
        is_enough = False
        if self._host_ends:
            is_long = elapsed_s - self._host_ends[-1][1] >= _MIN_ROUND_S
            is_long, is_enough, self._pruned = driver.ranks.any(
                is_long, is_long and self._is_enough(elapsed_s), self._is_too_slow(elapsed_s)
            )
            if not (is_long or self._pruned):
                return False
        is_over = is_enough or self._pruned
        if not driver.device.has_events and (is_over or not self._ends):
            driver.synchronize()
            done = self._mark()
        self._host_ends.append((self._samples, elapsed_s))
        self._ends.append((self._samples, done))
        return is_over

    @property
    def _steady_rounds(self) -> int:
        return self._batches // self._round_batches - 1

    @property
    def _has_outlasted_queues(self) -> bool:
        rounds = max(_MIN_ROUNDS, (self._request.settings.prefetch_factor or 0) + 1)
        return self._batches >= (1 + rounds) * self._workers

    def _is_too_slow(self, elapsed_s: float) -> bool:
        warm_samples, warm_s = self._host_ends[0]
        if elapsed_s - warm_s < _PRUNE_AFTER_S or self._steady_rounds < 2:
            return False
        samples_per_s = (self._samples - warm_samples) / (elapsed_s - warm_s)
        return samples_per_s < self._request.prune_below_samples_per_s

    def _is_enough(self, elapsed_s: float) -> bool:
        request, window_s = self._request, elapsed_s - self._host_ends[0][1]
        if window_s >= request.max_s:
            return self._steady_rounds >= 2 or window_s >= 1.5 * request.max_s
        return window_s >= request.min_s and self._has_outlasted_queues

    def _timing(
        self, complete: bool, cold_first_batch_s: float | None, shutdown_s: float
    ) -> Timing:
        ends = tuple((samples, self._between_s(self._start, mark)) for samples, mark in self._ends)
        idle_s = [self._between_s(*gap) for gap in self._gaps]
        first_batch_s, wait_share = sum(idle_s[:1]), sum(idle_s) / max(ends[-1][1], 1e-9)
        # Receiving takes time that more workers cannot win back. Charge it to every batch: a
        # trainer that waits for a slow one receives the others meanwhile.
        receipts = sum(self._receipts.values())
        receive_s = sum(idle_s[number] for number in self._receipts) / receipts if receipts else 0.0
        starved_s = sum(one - receive_s for one in idle_s[self._round_batches :])
        steady_s = ends[-1][1] - ends[0][1]
        had_head_start = self._warm_up_s > _HEAD_START * first_batch_s
        return Timing(
            round_ends=ends,
            complete=complete,
            pruned=self._pruned,
            batches=self._batches,
            wait_share=wait_share,
            starved_share=max(0.0, starved_s) / steady_s if steady_s else wait_share,
            cold_first_batch_s=first_batch_s if cold_first_batch_s is None else cold_first_batch_s,
            first_batch_s=first_batch_s,
            shutdown_s=shutdown_s,
            pool_cpu_share=self._driver.loader.workers.pool_cpu_share(),
            had_head_start=had_head_start and not (complete or self._has_outlasted_queues),
            odd_labels=self._driver.labels.take(),
        )
