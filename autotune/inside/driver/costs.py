"""What a sample costs to read, and what a step costs on a ready batch of those samples."""

import contextlib
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from autotune.core.units import MIB
from autotune.inside import batches, lengths
from autotune.inside.clocks import CPU_TIME_IS_COARSE, queued_s
from autotune.inside.driver.driver import Driver, Steps
from autotune.inside.loader.base import empty_dataset
from autotune.wire.replies import SampleCosts, StepCost
from autotune.wire.requests import TimeSamples, TimeStep

_CHUNK_S = 0.04
_MIN_CHUNKS, _MAX_CHUNKS, _MAX_CHUNK_SAMPLES = 4, 200, 64
_BURST_FACTOR, _MIN_BURST_S, _MIN_BURST_SHARE, _MAX_BURST_WATCH_S = 10, 0.02, 0.2, 2.0
_POOL_SAMPLES, _POOL_BYTES = 32, 32 * MIB


def pinned(batch: Any) -> Any:
    """Return the batch in pinned memory, or None if it holds sparse tensors or a device's."""
    try:
        return pin_memory(batch)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        if not re.search("cannot pin|_pin_memory", str(error)):
            raise
        return None


def _unhindered_s() -> float:
    """Read a clock that stops while this thread waits for a CPU: that is no wait for storage."""
    return time.perf_counter() - queued_s()


class _Chunk(NamedTuple):
    samples: int
    wall_s: float
    cpu_s: float
    size_bytes: int
    tensors: int


def _later_bursts(chunks: list[_Chunk]) -> list[int]:
    """Return the chunks in which a buffer was filled again, as it was for the first read."""
    first, *later = chunks
    if len(later) < _MIN_CHUNKS:
        return []
    usual_s = statistics.median(one.wall_s / one.samples for one in later)
    bursts = [
        number
        for number, one in enumerate(later, 1)
        if one.wall_s > max(_MIN_BURST_S, _BURST_FACTOR * usual_s * one.samples)
    ]
    bursts_s = [chunks[number].wall_s for number in bursts]
    matters = sum(bursts_s) >= _MIN_BURST_SHARE * sum(one.wall_s for one in later)
    return bursts if bursts and matters and first.wall_s >= min(bursts_s) / 2 else []


class SamplePool:
    """Reads a few samples in the trainer, and keeps some to make ready batches of any size."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._loader = driver, driver.loader
        self._samples: list[Any] = []
        self._largest_batch: Any = None
        self._shapes_by_size: dict[int, object] = {}
        self._shapes_vary = self._on_device = False

    def time_samples(self, request: TimeSamples) -> SampleCosts:
        self._driver.read_here()
        self._loader.set_epoch(0)
        deadline = math.inf
        read, size = self._loader.batch_reader(self._driver.tracer), 2
        chunks: list[_Chunk] = []
        while len(chunks) < _MIN_CHUNKS or self._may_go_on(chunks, deadline):
            chunk = self._time_chunk(read, size)
            if chunk is None:
                break
            if chunks:
                fitting = int(_CHUNK_S * chunk.samples / chunk.wall_s)
                size = max(2, min(fitting, 4 * size, request.batch_size or _MAX_CHUNK_SAMPLES))
            else:  # the first read may open the source, which is not what is being timed
                # Or it has filled a buffer. Then read on, to see whether that recurs.
                watch_s = min(chunk.wall_s, _MAX_BURST_WATCH_S) if request.max_s else 0.0
                deadline = time.perf_counter() + max(request.max_s, watch_s)
            chunks.append(chunk)
            unread = (self._loader.length or 0) - sum(chunk.samples for chunk in chunks)
            size = min(size, unread) if unread > 0 else size
        if not chunks:
            raise empty_dataset("its stream ended before the first sample")
        return self._summarize(chunks)

    def _may_go_on(self, chunks: list[_Chunk], deadline: float) -> bool:
        """Whether to read more. Never past one epoch, or a leak would outgrow the real run's."""
        unread = (self._loader.length or math.inf) - sum(chunk.samples for chunk in chunks)
        return unread > 0 and len(chunks) < _MAX_CHUNKS and time.perf_counter() < deadline

    def _time_chunk(self, read: Callable[[int], Any], size: int) -> _Chunk | None:
        started, cpu_started = _unhindered_s(), time.thread_time()
        samples = read(size)
        if isinstance(samples, list) and not samples:
            return None
        kept = batches.copy_to_collate(samples) if len(self._samples) < _POOL_SAMPLES else []
        batch = self._collate(samples if self._loader.collates else samples[0])
        cpu_s = time.thread_time() - cpu_started
        wall_s = max(0.0 if CPU_TIME_IS_COARSE else cpu_s, _unhindered_s() - started, 1e-9)
        is_listed = self._loader.collates and isinstance(samples, list)
        count = len(samples) if is_listed else batches.leading_size(batch) or 1
        size_bytes, shapes = batches.size_bytes(batch), lengths.shapes(batch)
        self._shapes_vary |= self._shapes_by_size.setdefault(count, shapes) != shapes
        self._on_device |= batches.is_on_device(batch)
        if is_listed and self._loader.forms_batches:
            room = min(_POOL_SAMPLES, max(2, _POOL_BYTES * count // max(1, size_bytes)))
            self._samples = (self._samples + kept)[:room]
        elif self._largest_batch is None or size_bytes > batches.size_bytes(self._largest_batch):
            self._largest_batch = batch
        return _Chunk(count, wall_s, cpu_s, size_bytes, len(batches.tensors(batch)))

    def _collate(self, samples: Any) -> Any:
        return self._driver.tracer.collate(self._loader.collate_fn, samples)

    def _summarize(self, chunks: list[_Chunk]) -> SampleCosts:
        self._shapes_vary = self._shapes_vary or self._pairs_differ()
        first, later = chunks[0], chunks[1:] or chunks
        read, burst_samples = sum(chunk.samples for chunk in chunks), None
        if bursts := _later_bursts(chunks):
            later = later[: bursts[-1]]
            burst_samples = sum(chunk.samples for chunk in later) // len(bursts)
        count = sum(chunk.samples for chunk in later)
        wall_s = sum(chunk.wall_s for chunk in later) / count
        variance = statistics.fmean((c.wall_s - c.samples * wall_s) ** 2 / c.samples for c in later)
        widest = max(chunks, key=lambda chunk: chunk.samples)
        more_samples = widest.samples - first.samples
        per_sample = max(0, widest.tensors - first.tensors) / more_samples if more_samples else 0
        return SampleCosts(
            count=read,
            burst_samples=burst_samples,
            wall_s=wall_s,
            cpu_s=min(wall_s, sum(chunk.cpu_s for chunk in later) / count),
            spread=math.sqrt(variance) / wall_s,
            first_read_s=max(0.0, first.wall_s - first.samples * wall_s),
            reread_s=self._time_reread(chunks),
            sample_bytes=max(chunk.size_bytes // chunk.samples for chunk in chunks),
            tensors_per_batch=round(widest.tensors - per_sample * widest.samples),
            tensors_per_sample=per_sample,
            own_batch_samples=None if self._loader.forms_batches else round(count / len(later)),
            shapes_vary=self._shapes_vary,
            on_device=self._on_device,
            can_be_pinned=not self._on_device and self._can_pin(),
        )

    def _pairs_differ(self) -> bool:
        """Whether samples of other lengths make batches of other shapes. A collate may crop."""
        by_lengths = {tuple(lengths.of_sample(one).values()): one for one in self._samples}
        ends = [by_lengths[end(by_lengths)] for end in (min, max)] if len(by_lengths) > 1 else []
        pairs = (self._collate(batches.copy_to_collate([one, one])) for one in ends)
        return len(set(map(lengths.shapes, pairs))) > 1

    def _can_pin(self) -> bool:
        batch = self._samples[:1] or self._largest_batch
        return not self._driver.device.info().can_pin or pinned(batch) is not None

    def _time_reread(self, chunks: list[_Chunk]) -> float | None:
        """Return the time per sample of reading the same samples again, which shows a cache."""
        if self._loader.is_own or not self._loader.can_replay:  # the order would not repeat
            return None
        indices, dataset = self._loader.indices(), self._loader.dataset

        def read(size: int) -> list[Any]:
            return [dataset[index] for index in islice(indices, size)]

        if hasattr(dataset, "__getitems__"):
            read = self._loader.batch_reader(self._driver.tracer)  # type: ignore[assignment]
        try:
            again = [self._time_chunk(read, one.samples) for one in chunks[: 3 + len(chunks) // 4]]
        except Exception:  # the first read has changed it, which a trial will show and explain
            return None
        timed = [chunk for chunk in again if chunk]
        return sum(chunk.wall_s for chunk in timed) / sum(chunk.samples for chunk in timed)

    def ready_batch(self, batch_size: int | None, first: int = 0) -> Any:
        """``first`` is the place of its first sample among those that are kept."""
        if self._largest_batch is None and not self._samples:
            self.time_samples(TimeSamples(0.0, batch_size))
        if self._samples and batch_size:
            return self.collated(list(islice(cycle(self._samples), first, first + batch_size)))
        if batch_size and self._loader.forms_batches:
            return self._collate(self._loader.batch_reader(self._driver.tracer)(batch_size))
        return self._largest_batch

    def batches_for_a_step(self, batch_size: int | None, count: int) -> list[Any]:
        """Where shapes vary, every size is then timed on the same samples."""
        first = self.ready_batch(batch_size)
        starts = range(batch_size, len(self._samples), batch_size) if batch_size else ()
        later = starts[: count - 1] if self._shapes_vary else ()
        return [first, *(self.ready_batch(batch_size, start) for start in later)]

    def usual_samples(self, count: int = 1) -> list[Any]:
        read = self._loader.batch_reader(self._driver.tracer)
        return self._samples or list(read(min(count, _POOL_SAMPLES)))

    def collated(self, samples: list[Any]) -> Any:
        return self._collate(batches.copy_to_collate(samples))


@contextlib.contextmanager
def compiled_unless(eager: bool) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext():
        yield


class ReadyBatches:
    """Feeds a few batches to the training loop, again and again."""

    def __init__(self, driver: Driver, ready: list[Any], size: int | None) -> None:
        self._driver, self._size = driver, size
        self.samples = size or batches.leading_size(ready[0]) or 1
        can_pin = driver.device.info().can_pin
        twins = {id(batch): pinned(batch) if can_pin else None for batch in ready}
        self._batches = cycle([one if twins[id(one)] is None else twins[id(one)] for one in ready])
        # Accumulate over two batches at most: that shows the gradients kept during a forward pass.
        accumulation = driver.batches_per_step(size)
        driver.accumulation = accumulation if driver.script else min(2, accumulation)

    def step(self) -> Steps[None]:
        yield from self._driver.step(
            batches.shallow_copy(next(self._batches)), self.samples, self._size
        )

    def optimizer_step(self) -> Steps[None]:
        for _ in range(self._driver.accumulation):
            yield from self.step()

    def warm_up(self) -> Steps[None]:
        """Step until the device's peak is that of every later step."""
        driver = self._driver
        driver.start_peak()
        for _ in range(2 if driver.script else 1):  # a script may fetch a batch before it steps
            yield from self.optimizer_step()
        yield from driver.step_until_optimizer_does(next(self._batches), self.samples, self._size)
        driver.synchronize()
        driver.start_peak()  # the first step's peak includes trying out kernels
        if driver.peak_bytes() is not None:
            yield from self.optimizer_step()  # refills the allocator's cache
            driver.synchronize()


def time_step(driver: Driver, pool: SamplePool, request: TimeStep) -> Steps[StepCost]:
    driver.loader.close()
    size = request.batch_size
    fed = pool.batches_for_a_step(size, driver.batches_per_step(size) if driver.script else 1)
    ready, tokens = ReadyBatches(driver, fed, size), list(filter(None, map(batches.tokens, fed)))
    with compiled_unless(request.eager):
        yield from ready.warm_up()
        least = 1 if driver.peak_bytes() is None else 2
        started, cpu_started, steps, host_s = driver.now_s(), time.process_time(), 0, 0.0
        while steps < least or driver.ranks.any(driver.now_s() < started + request.min_s)[0]:
            yield from ready.optimizer_step()
            host_s = host_s or driver.now_s() - started  # the first meets an empty queue
            steps += 1
        cpu_s = time.process_time() - cpu_started  # read before waiting for the device, which spins
        driver.synchronize()
    elapsed_s, count = driver.now_s() - started, steps * driver.accumulation
    host_share = min(1.0, host_s * steps / elapsed_s) if least > 1 else 1.0
    cost = StepCost(
        ready.samples, elapsed_s / count, cpu_s / count, driver.peak_bytes(), host_share
    )
    return replace(cost, tokens=statistics.fmean(tokens) if tokens else None)
