"""One epoch of a rehearsal: chosen batches, steps on some of them, and pauses to read memory."""

import math
import statistics
import time
from collections import deque
from typing import Any

from autotune.inside.batches import shallow_copy
from autotune.inside.driver.culprits import NotFinite
from autotune.inside.driver.driver import Driver, Steps
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.loader.indices import read_count
from autotune.inside.loader.trial_tracer import SkippedBatch
from autotune.wire.replies import EpochReport, NonFinite
from autotune.wire.requests import MirroredEpoch, OneByOne, RunEpoch, TimedBatches

_SLOW_STEP_S = 0.3
_FINISHING_OVERRUN = 1.25  # times max_s, for an epoch that is on course to end by then
_MIN_STEPS_S = 1.0  # that usual steps may take, even in the briefest epoch
_RECENT_STEPS = 9
_READING_ON_S = 2.0


class Epoch:
    def __init__(self, driver: Driver, request: RunEpoch) -> None:
        self._driver, self._request = driver, request
        driver.open(request.settings)
        self._loader, self._full_size = driver.loader, driver.loader.full_batch_size()
        self._total_batches = request.order.batches
        self._is_one_by_one = isinstance(request.order, OneByOne)
        self._samples = self._batches = self._steps = self._pauses = self._paused_at_batch = 0
        self._step_s = self._wait_s = self._paused_s = 0.0
        self._stopped = self._stepped_short_batch = self._paused_at_end = False
        self._doubt: NonFinite | None = None
        self._recent_steps_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._started = time.perf_counter()

    def run(self) -> Steps[EpochReport]:
        driver, loader, request = self._driver, self._loader, self._request
        loader.set_epoch(request.epoch - 1)
        is_timed, is_long = isinstance(request.order, TimedBatches), request.pauses > 1
        loader.set_notes(loads=is_timed, lengths=True, holders=is_long)
        driver.link.heartbeats.instructions.shapes_vary |= request.shapes_vary
        spawn_s, earlier = 0.0, loader.workers.processes
        loader.begin_epoch(request.order, request.mode)
        if loader.workers.are_spawned and loader.workers.processes is not earlier:
            loader.workers.wait_until_started()  # which could use up the time that is for reading
            self._paused_s = spawn_s = self._elapsed_s()
        while item := self._next():
            yield from self._consume(*item)
        outlasting_batches = self._read_on_alone() if driver.is_outlasting else 0
        driver.synchronize()
        self._pause_at_end()
        return EpochReport(
            samples=self._samples,
            batches=self._batches,
            reads=loader.epoch_reads(),
            steps=self._steps,
            complete=not self._stopped or self._batches == self._total_batches,
            stepped_short_batch=self._stepped_short_batch,
            wait_share=self._wait_s / self._elapsed_s(),
            largest_batch_bytes=driver.unusual_batches.largest_bytes,
            pool_cpu_share=loader.workers.pool_cpu_share(),
            device_bytes=driver.peak_bytes(),
            optimizer_stepped=driver.optimizer_stepped,
            has_optimizer=optimizers.exists or not driver.script,
            last_step_s=driver.last_step_s,
            distinct_samples=loader.distinct_samples,
            doubt=self._doubt,
            outlasting_batches=outlasting_batches,
            spawn_s=spawn_s,
            odd_labels=driver.labels.take(),
        )

    def _read_on_alone(self) -> int:
        """Count the batches that this rank has left, of which it has already taken one."""
        batches, deadline = 1, time.perf_counter() + _READING_ON_S
        while self._loader.next():
            batches += 1
            if time.perf_counter() > deadline:
                self._stopped = True
                self._loader.stop_epoch()
        return batches

    def _consume(self, batch: Any, samples: int) -> Steps[None]:
        driver = self._driver
        self._samples += read_count(self._loader.last_indices) or samples
        self._batches += 1
        is_short, is_skipped = samples < (self._full_size or 0), isinstance(batch, SkippedBatch)
        is_unproven = self._is_unproven(batch, samples)
        wants_step = self._deserves_step(batch, is_short)
        wants_step, any_unproven, any_skipped = driver.ranks.any(
            wants_step, is_unproven, is_skipped
        )
        if (wants_step or any_unproven) and not any_skipped:
            started, is_real = time.perf_counter(), driver.has_real_steps
            yield from self._watched_step(batch, samples, any_unproven)
            self._recent_steps_s.append(time.perf_counter() - started)
            self._step_s += self._recent_steps_s[-1]
            self._steps += is_real
            self._stepped_short_batch |= is_short
        pause_is_due, is_late = driver.ranks.any(self._pause_is_due(), self._is_out_of_time())
        if is_late:
            self._stopped = True
            self._loader.stop_epoch()
        if self._loader.rest_if_last_batch():
            self._pause_at_end()
        elif pause_is_due:
            self._loader.workers.fill_queues()
            started = time.perf_counter()
            driver.pause()
            self._paused_s += time.perf_counter() - started
            self._pauses += 1
            self._paused_at_batch = self._batches

    def _is_unproven(self, batch: Any, samples: int) -> bool:
        """Whether a step must show if this batch's NaNs do harm. Without a step, judge it here."""
        driver, losses = self._driver, self._driver.losses
        if (
            self._request.without_steps
            or losses.is_spoilt
            or not losses.is_unproven(batch, samples)
        ):
            return False
        if driver.has_step and driver.has_real_steps:
            return True
        losses.add_batch(batch, samples, self._loader.dataset, self._loader.last_indices)
        if losses.first_field_is_void(batch):
            raise NotFinite(losses.blame(None))
        self._doubt = self._doubt or losses.blame(None)
        return False

    def _watched_step(self, batch: Any, samples: int, is_unproven: bool) -> Steps[None]:
        driver, losses = self._driver, self._driver.losses
        # Repeat a doubtful batch until a script that fetches ahead has surely stepped on it.
        for _ in range(driver.warm_up_batches if is_unproven else 1):
            if driver.has_step:
                losses.add_batch(batch, samples, self._loader.dataset, self._loader.last_indices)
            yield from self._step(shallow_copy(batch) if is_unproven else batch, samples)
            if not (found := losses.verdict()):
                continue
            if found.field is not None or self._is_one_by_one:
                raise NotFinite(found)
            # The batch is finite, so the rehearsal's own odd steps may be to blame.
            self._doubt, losses.is_spoilt = found, True

    def _step(self, batch: Any, samples: int) -> Steps[None]:
        driver, size = self._driver, self._full_size
        if self._is_one_by_one:
            yield from driver.step(batch, samples, samples)
            driver.synchronize()
            driver.stepped_indices.clear()
            return
        spare = None if driver.has_settled(size) else shallow_copy(batch)
        yield from driver.step_for_peak(batch, samples, size)
        if spare is not None:
            yield from driver.step_until_optimizer_does(spare, samples, size)

    def _next(self) -> tuple[Any, int] | None:
        item = self._driver.next()
        if self._batches or self._loader.can_replay:
            self._wait_s += self._loader.last_wait_s
        else:  # a stream may take longer to fill its buffer than there is time to read it
            self._paused_s += self._loader.last_wait_s
        return item

    def _deserves_step(self, batch: Any, is_short: bool) -> bool:
        if self._request.without_steps or isinstance(batch, SkippedBatch):
            return False
        if self._is_one_by_one:
            return True
        has_settled = self._driver.has_settled(self._full_size)
        is_needed = is_short or not has_settled
        if self._stopped and not is_needed and self._driver.last_step_s > _SLOW_STEP_S:
            return False
        if self._driver.unusual_batches.is_new(batch, is_short) or not has_settled:
            return True
        if self._driver.few_steps:  # keep them for unusual batches
            return False
        return not self._stopped and self._has_time_for_a_step()

    def _has_time_for_a_step(self) -> bool:
        last_s, share = self._driver.last_step_s, self._request.step_share
        if not share:
            return False
        # Count usual steps, or one that a busy host held up would leave too few to show a leak.
        usual_s = statistics.median_low(self._recent_steps_s or [last_s])
        is_within_least = usual_s * (self._steps + 1) < _MIN_STEPS_S * self._batch_share()
        return is_within_least or self._step_s + last_s < share * self._elapsed_s()

    def _batch_share(self) -> float:
        return self._batches / self._total_batches if self._total_batches else 0.0

    def _elapsed_s(self) -> float:
        return time.perf_counter() - self._started - self._paused_s

    def _time_share(self) -> float:
        max_s = self._request.max_s
        return 0.0 if max_s is None else self._elapsed_s() / max(max_s, 1e-3)

    def _is_out_of_time(self) -> bool:
        """Whether to stop. An epoch may run over to finish, or by the time spent in slow steps."""
        max_s, overrun_s = self._request.max_s, self._request.overrun_s
        if max_s is None:
            return False
        slow_steps_s = self._step_s if self._driver.last_step_s > _SLOW_STEP_S else 0.0
        wanted_s = max(1.0, _FINISHING_OVERRUN * self._batch_share()) * max_s + slow_steps_s
        if self._has_yet_to_ask_for_seeded_reads():
            wanted_s = math.inf
        return self._elapsed_s() >= min(wanted_s, max_s + overrun_s)

    def _has_yet_to_ask_for_seeded_reads(self) -> bool:
        order, settings = self._request.order, self._request.settings
        if not isinstance(order, MirroredEpoch):
            return False
        asked = self._batches + settings.queued_batches
        return asked < (order.mirrored_rounds + 1) * settings.num_workers

    def _pause_is_due(self) -> bool:
        """Whether to pause: after the first batch, and then evenly over the epoch."""
        pauses = self._request.pauses
        if self._pauses >= pauses - 1 or self._stopped:
            return False
        # Let every worker have a batch to make, or the others would idle while the queues refill.
        workers = self._request.settings.num_workers
        has_rounds = (self._total_batches or math.inf) >= 2 * pauses * workers
        if has_rounds and self._batches - self._paused_at_batch < workers:
            return False
        # Pause early and often if the length is unknown, as the epoch may end at any time.
        has_doubled = self._batches >= 3 * 2**self._pauses
        if self._total_batches is None and has_doubled and self._pauses < pauses - 3:
            return True
        return max(self._batch_share(), self._time_share()) >= self._pauses / (pauses - 1)

    def _pause_at_end(self) -> None:
        if self._request.pauses and not self._paused_at_end:
            self._driver.pause()
        self._paused_at_end = True
