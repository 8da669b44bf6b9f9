"""What trials add to the tracing of reads. The trainer chooses among these for each epoch."""

import contextlib
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.inside import batches, lengths
from autotune.inside.hooks.tracer import ReadWrapper, Tracer
from autotune.inside.loader.census import Censuses
from autotune.inside.loader.file_races import inherited_files, pausing_after_seeks
from autotune.inside.loader.indices import Thinned, read_count
from autotune.inside.loader.sent_views import Views
from autotune.wire.appending import set_lock
from autotune.wire.heartbeat import HeartbeatFile, Mode, Phase
from autotune.wire.replies import Fingerprint, Lengths, Load

_MAX_SEEDED_READS = 64
_MAX_NOTED_LOADS = 64  # by each process in an epoch
ReadBatch = Callable[[Sequence[Any]], Any]


class SkippedBatch:
    """Takes the place of a batch that could not be collated in tolerant mode."""


def trial_tracer(
    heartbeats: HeartbeatFile,
    worker: int | None,
    dataset: Any,
    *innermost: Callable[[Tracer], ReadWrapper],
) -> Tracer:
    """Return a tracer that is installed in this process."""
    wrappers = (_CpuTimes, _Thinning, _OneByOne, _IndexLocks, _Fingerprints, _Lengths, _LoadTimes)
    tracer = Tracer(heartbeats, worker, dataset, (Censuses, Views, *wrappers, *innermost))
    tracer.install()
    return tracer


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for one read, and leave them as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.default_generator.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)


class _CpuTimes(ReadWrapper):
    """Counts a worker's batches, its own CPU time, and that of native thread pools."""

    def begin_epoch(self) -> bool:
        if self.tracer.worker is None:
            return False
        # A spawned worker has pools that it may never use, so wait until one has worked.
        self._has_pool, self._ticks_at_start = False, _native_cpu_ticks()
        self.tracer.heartbeat.batches = 0
        return True

    def fetch(self, own: Callable[[], Any]) -> Any:
        heartbeat = self.tracer.heartbeat
        own_ns, process_ns = time.thread_time_ns(), time.process_time_ns()
        batch = own()
        own_ns, process_ns = time.thread_time_ns() - own_ns, time.process_time_ns() - process_ns
        heartbeat.batches += 1
        is_check_due = heartbeat.batches.bit_count() == 1  # at powers of two
        if is_check_due and not self._has_pool:
            self._has_pool = _native_cpu_ticks() > self._ticks_at_start
        heartbeat.own_cpu_ns += own_ns
        if self._has_pool:
            heartbeat.pool_cpu_ns += max(0, process_ns - own_ns)
        return batch


def _native_cpu_ticks() -> int:
    """Return the CPU time of the threads that are not Python's, or 0 where /proc does not tell."""
    ticks, pythons = 0, {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        if task.name not in pythons:
            with contextlib.suppress(OSError):  # it has ended
                after_name = (task / "stat").read_bytes().rpartition(b")")[2].split()
                ticks += sum(map(int, after_name[11:13]))  # utime and stime
    return ticks


class _Thinning(ReadWrapper):
    """Reads the first samples of a thinned batch, and fills it with copies of them."""

    def read_batch(self, own: ReadBatch, indices: Sequence[Any]) -> Any:
        tracer = self.tracer
        if tracer.reads_in_bulk or not isinstance(indices, Thinned):
            return own(indices)
        samples, deadline = [], None
        for index in indices:
            samples.append(tracer.read_one(index))
            deadline = deadline or time.perf_counter() + (indices.max_s or math.inf)
            is_late = time.perf_counter() > deadline and len(samples) >= indices.min_reads
            # A collate function may leave out samples that are None, and needs one that is not.
            is_usable = any(sample is not None for sample in samples)
            if is_usable and (is_late or len(samples) >= indices.reads):
                break
        tracer.indices = Thinned(indices, len(samples))
        missing = len(indices) - len(samples)
        tracer.position += missing
        return samples + [batches.deep_copy(samples[n % len(samples)]) for n in range(missing)]


class _OneByOne(ReadWrapper):
    """Shows each sample to the other wrappers, if any needs it. Tolerant mode skips bad ones."""

    def begin_epoch(self) -> bool:
        instructions = self.tracer.heartbeats.instructions
        self._is_tolerant = instructions.mode == Mode.TOLERANT
        self._is_needed = instructions.mode in (Mode.TOLERANT, Mode.FINGERPRINT)
        if not self.tracer.reads_in_bulk:
            self._is_needed |= bool(instructions.locks_reads) or instructions.mode == Mode.PROFILED
        return True

    def read_batch(self, own: ReadBatch, indices: Sequence[Any]) -> Any:
        if not self._is_needed:
            return own(indices)
        tracer, samples, good = self.tracer, [], []
        for index in indices:
            with contextlib.suppress(Exception) if self._is_tolerant else contextlib.nullcontext():
                samples.append(tracer.read_one(index))
                good.append(index)
        tracer.indices = good
        if tracer.reads_in_bulk and good:  # what __getitems__ returns need not be a list of samples
            return tracer.dataset.__getitems__(good)
        return samples

    def collate(self, own: Callable[[Any], Any], samples: Any) -> Any:
        with contextlib.suppress(Exception) if self._is_tolerant else contextlib.nullcontext():
            return own(samples)
        return SkippedBatch()

    def odd_samples(self, samples: list[Any]) -> dict[int, str]:
        return batches.odd_samples(samples)


class _IndexLocks(ReadWrapper):
    """Keeps two processes from reading one index at once, which a real epoch never does.

    A dataset that caches each sample on its first read would race for that file. Each index is one
    byte of an empty file, and a lock ends with the process that holds it.
    """

    def begin_epoch(self) -> bool:
        return bool(self.tracer.heartbeats.instructions.locks_reads)

    @cached_property
    def _file(self) -> int:
        file = os.open(self.tracer.heartbeats.folder / "index-locks", os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, os.close, file).atexit = False
        return file

    def read_sample(self, own: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        if in_stream or index is None:
            return own()
        self.tracer.heartbeat.phase = Phase.SYNCING  # so that a hang is blamed on the holder
        set_lock(self._file, index, is_held=True)
        self.tracer.heartbeat.phase = Phase.READING
        try:
            return own()
        finally:
            set_lock(self._file, index, is_held=False)


class _Fingerprints(ReadWrapper):
    """Notes a hash of the first samples: some as they come, and then some with a fixed seed."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._shared_files = () if tracer.worker is None else inherited_files()

    def begin_epoch(self) -> bool:
        return bool(self.tracer.heartbeats.instructions.mode == Mode.FINGERPRINT)

    def read_sample(self, own: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        tracer = self.tracer
        position, unseeded = tracer.position, tracer.heartbeats.instructions.unseeded_reads
        if position >= unseeded + _MAX_SEEDED_READS:
            return own()
        if is_seeded := position >= unseeded:
            with seeded(index or 0), pausing_after_seeks(self._shared_files):
                sample = own()
        else:
            sample = own()
        rank, fields = tracer.heartbeats.rank, batches.fingerprint(sample)
        tracer.note(Fingerprint(rank, tracer.worker, position, index, is_seeded, fields))
        return sample


class _Lengths(ReadWrapper):
    """Notes the lengths of the samples, once batches of one size have had different shapes.

    Those before have the shape of the first, so that one stands for them all.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._first_by_size: dict[int, tuple[object, Lengths]] = {}  # with its shapes
        self._shapes_vary = False

    def begin_epoch(self) -> bool:
        instructions = self.tracer.heartbeats.instructions
        self._shapes_vary |= bool(instructions.shapes_vary)
        return bool(instructions.notes_lengths)

    def collate(self, own: Callable[[Any], Any], samples: Any) -> Any:
        if not isinstance(samples, list):
            return own(samples)
        # Measure first, since a collate may pad in place.
        if self._shapes_vary:
            self.tracer.note(self._measured(samples))
            return own(samples)
        if not (first := self._first_by_size.get(len(samples))):
            measured, batch = self._measured(samples), own(samples)
            self._first_by_size[len(samples)] = lengths.shapes(batch), measured
            return batch
        batch = own(samples)
        if lengths.shapes(batch) != first[0]:
            self._shapes_vary = True
            for _, measured in self._first_by_size.values():
                self.tracer.note(measured)
            self.tracer.note(self._measured(samples))
        return batch

    def _measured(self, samples: list[Any]) -> Lengths:
        indices = self.tracer.indices if isinstance(self.tracer.indices, list) else []
        return lengths.of_samples(samples[: read_count(indices) or None], indices)


class _LoadTimes(ReadWrapper):
    """Notes how long each batch takes, without the first read, which may open the source."""

    def begin_epoch(self) -> bool:
        self._left, self._is_open = _MAX_NOTED_LOADS, False
        self._began_s: float | None = None
        self._reads_before = 0
        return bool(self.tracer.heartbeats.instructions.notes_loads)

    def _begin(self, uncounted_reads: int = 0) -> None:
        if self._left and self._is_open and self._began_s is None:
            self._began_s, self._began_cpu_s = time.perf_counter(), time.thread_time()
            self._reads_before = self.tracer.heartbeat.reads + uncounted_reads

    def read_batch(self, own: ReadBatch, indices: Sequence[Any]) -> Any:
        if not (self._is_open or self.tracer.reads_in_bulk):
            return [self.tracer.read_one(indices[0]), *own(indices[1:])]
        self._begin()
        return own(indices)

    def read_sample(self, own: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        self._begin()
        sample, self._is_open = own(), True
        self._begin(uncounted_reads=1)
        return sample

    def collate(self, own: Callable[[Any], Any], samples: Any) -> Any:
        batch = own(samples)
        reads = self.tracer.heartbeat.reads - self._reads_before
        if self._began_s is not None and reads:
            times_s = time.perf_counter() - self._began_s, time.thread_time() - self._began_cpu_s
            self.tracer.note(Load(reads, *times_s, self.tracer.heartbeats.instructions.loader))
            self._left -= 1
        self._began_s, self._is_open = None, True
        return batch
