"""Filling the meters: a loader's from the time ledger, and a worker's around each batch."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.inside import batches
from autotune.inside.hooks.time_ledger import Doing, TimeSpan, WaitEnd
from autotune.inside.hooks.tracer import ReadWrapper, Tracer
from autotune.wire.adapting import MAX_ADAPTED_WORKERS, LoaderMeter, MeterFile, WorkerMeter

_SIZED_BATCHES, _SIZED_EVERY = 8, 64  # the first, and then one in so many


class LoadTimer(ReadWrapper):
    def __init__(self, place: tuple[Path, int, int], loader: int, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._meter = WorkerMeter()
        with contextlib.suppress(OSError, ValueError):  # the folder is gone
            by_worker = MeterFile(*place).of(loader).by_worker
            self._meter = by_worker[(tracer.worker or 0) % MAX_ADAPTED_WORKERS]

    def fetch(self, own: Callable[[], Any]) -> Any:
        began_ns, cpu_ns, meter = time.perf_counter_ns(), time.process_time_ns(), self._meter
        batch = own()
        load_ns = time.perf_counter_ns() - began_ns
        meter.load_ns += load_ns
        meter.cpu_ns += time.process_time_ns() - cpu_ns
        meter.longest_load_ns = max(meter.longest_load_ns, load_ns)
        meter.batches += 1
        return batch


class LoopClock:
    """Sums the trainer's time outside the waits for any loader."""

    def __init__(self) -> None:
        self.seconds = self.cpu_s = 0.0

    def add(self, span: TimeSpan) -> None:
        if span.doing is not Doing.WAITING:
            self.seconds += span.seconds
            self.cpu_s += span.cpu_s


class LoaderTimer:
    """A batch's work is all that the loop does until the next, less its waits for other loaders."""

    def __init__(self, meter: LoaderMeter, loop: LoopClock) -> None:
        self._meter, self._loop = meter, loop
        self._wait_s = self._wait_cpu_s = self._start_s = 0.0
        self._loop_s = self._loop_cpu_s = 0.0  # at the last batch
        self._is_first, self._seen_batches = True, 0

    def add_wait(self, span: TimeSpan) -> None:
        self._wait_s += span.seconds
        self._wait_cpu_s += span.cpu_s
        if len(span.accounts) > 1 or not span.outcome:  # its dataset reads another loader
            return
        meter, loop = self._meter, self._loop
        if span.outcome is WaitEnd.BATCH and not self._is_first:
            meter.wait_ns += round(1e9 * self._wait_s)
            meter.work_ns += round(1e9 * (loop.seconds - self._loop_s))
            meter.trainer_cpu_ns += round(1e9 * (loop.cpu_s - self._loop_cpu_s + self._wait_cpu_s))
            meter.batches += 1
            if not meter.workers:
                own = meter.by_worker[0]
                own.longest_load_ns = max(own.longest_load_ns, round(1e9 * self._wait_s))
        elif span.outcome is WaitEnd.BATCH:
            meter.epoch_start_ns, self._start_s = round(1e9 * (self._start_s + self._wait_s)), 0.0
            meter.epochs += 1
        else:
            self._start_s += self._wait_s
        self._is_first = span.outcome is not WaitEnd.BATCH
        self._wait_s = self._wait_cpu_s = 0.0
        self._loop_s, self._loop_cpu_s = loop.seconds, loop.cpu_s

    def add_batch(self, batch: Any) -> None:
        self._seen_batches += 1
        if self._seen_batches <= _SIZED_BATCHES or not self._seen_batches % _SIZED_EVERY:
            meter = self._meter
            meter.batch_bytes = max(meter.batch_bytes, batches.size_bytes(batch))
            meter.batch_tensors = max(meter.batch_tensors, len(batches.tensors(batch)))
