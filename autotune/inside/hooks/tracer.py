"""Follows each read and collation, in whichever process makes it.

The dataset is wrapped inside torch's fetcher, not outside the loader, so that
``get_worker_info().dataset`` stays the user's own object.
"""

import contextlib
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset, _DatasetKind, get_worker_info

from autotune.inside.hooks.heartbeat import start_heartbeat
from autotune.inside.hooks.sample_files import file_in_error, listed_file
from autotune.wire.appending import open_to_append, write_whole
from autotune.wire.frames import describe
from autotune.wire.heartbeat import NO_INDEX, Heartbeat, HeartbeatFile, Phase
from autotune.wire.replies import BadSample

_create_fetcher = _DatasetKind.create_fetcher


def _as_number(index: Any) -> int | None:
    return int(index) if isinstance(index, int | np.integer) and 0 <= index < 2**62 else None


def _shown(index: Any) -> int:
    number = _as_number(index)
    return NO_INDEX if number is None else number


def _reads_in_bulk(dataset: Any) -> bool:
    if type(dataset) is Subset:  # it has __getitems__ whether or not that saves anything
        return _reads_in_bulk(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


class _Unwanted(Exception):
    """Torch sends this in place of the batch, to a trainer that no longer reads its queue."""


class Tracer:
    """Shows one process's reads of one dataset in its heartbeat, and notes those that raise."""

    def __init__(self, heartbeats: HeartbeatFile, worker: int | None, dataset: Any) -> None:
        self._heartbeats, self._worker, self._dataset = heartbeats, worker, dataset
        self._heartbeat = heartbeats.of(worker)
        self._resting = Phase.WAITING if worker is None else Phase.IDLE
        # Open the notes now: descriptors may have run out by the time there is an error to note.
        self._notes = self._open_notes()
        self._in_bulk = _reads_in_bulk(dataset)
        self._batch: Sequence[Any] = ()
        self.begin_epoch()
        self.install()

    def _open_notes(self) -> int:
        notes = open_to_append(self._heartbeats.notes_path)
        weakref.finalize(self, os.close, notes).atexit = False
        return notes

    def install(self) -> None:
        _DatasetKind.create_fetcher = self._traced_fetcher  # type: ignore[method-assign]

    def begin_epoch(self) -> None:
        self._position = 0

    @property
    def last_indices(self) -> Sequence[Any]:
        return self._batch

    def _traced_fetcher(
        self, kind: Any, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool
    ) -> Any:
        if dataset is not self._dataset:
            return _create_fetcher(kind, dataset, auto_collation, collate_fn, drop_last)  # type: ignore[no-untyped-call]
        self.begin_epoch()
        source = self.stream() if kind == _DatasetKind.Iterable else TracedMap(self)
        fetcher = _create_fetcher(  # type: ignore[no-untyped-call]
            kind, source, auto_collation, lambda s: self.collate(collate_fn, s), drop_last
        )
        return fetcher if self._worker is None else _CountingFetcher(fetcher, self._heartbeat)

    def read(self, indices: Sequence[Any]) -> Any:
        """Return the samples at ``indices``."""
        self._batch = indices
        heartbeat = self._heartbeat
        heartbeat.phase = Phase.READING
        if self._in_bulk:
            return self._read_in_bulk(indices)
        samples, dataset, instructions = [], self._dataset, self._heartbeats.instructions
        try:
            for index in indices:
                if instructions.is_closing or instructions.is_ending:
                    break
                heartbeat.index = index if type(index) is int and index >= 0 else _shown(index)
                samples.append(dataset[index])
                heartbeat.progress += 1
        except BaseException as error:
            self._note_error(error, _as_number(index))
            raise
        heartbeat.reads += len(samples)
        self._leave_if_closing()
        return samples

    def _wait_if_ending(self) -> None:
        """Wait between samples, where being killed leaves no cache file half written."""
        while self._heartbeats.instructions.is_ending:
            self._heartbeat.phase = Phase.SYNCING
            time.sleep(1)

    def _leave_if_closing(self) -> None:
        """Drop a batch that nobody wants, so that closing need not wait for it."""
        self._wait_if_ending()
        if self._heartbeats.instructions.is_closing:
            self._heartbeat.phase = self._resting
            raise _Unwanted

    def read_one(self, index: Any) -> Any:
        self._heartbeat.phase = Phase.READING
        return self._take(lambda: self._dataset[index], _as_number(index))

    def _read_in_bulk(self, indices: Sequence[Any]) -> Any:
        self._heartbeat.index = NO_INDEX
        self._wait_if_ending()
        try:
            samples = self._dataset.__getitems__(indices)
        except Exception as error:
            for index in indices:  # to name the sample, if one fails alone
                self.read_one(index)
            self._note_error(error, None)
            raise
        self._heartbeat.reads += len(indices)
        return samples

    def stream(self) -> Iterator[Any]:
        """Yield the stream's samples; each one's index is its position in this process."""
        self._batch = ()
        iterator: Iterator[Any] | None = None

        def advance() -> Any:
            nonlocal iterator
            iterator = iter(self._dataset) if iterator is None else iterator
            return next(iterator)

        for position in count():
            self._leave_if_closing()
            self._heartbeat.phase = Phase.READING
            try:
                yield self._take(advance, position, in_stream=True)
            except StopIteration:
                self._heartbeat.phase = self._resting
                return

    def _take(self, read: Callable[[], Any], index: int | None, in_stream: bool = False) -> Any:
        self._heartbeat.index = NO_INDEX if index is None else index
        self._wait_if_ending()
        try:
            sample = read()
        except BaseException as error:
            if not (in_stream and isinstance(error, StopIteration)):
                self._note_error(error, index)
            raise
        self._position += 1
        self._heartbeat.progress += 1
        self._heartbeat.reads += 1
        return sample

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        self._heartbeat.phase, self._heartbeat.index = Phase.COLLATING, NO_INDEX
        try:
            return collate_fn(samples)
        except Exception as error:
            self._note_collate_error(error, samples)
            raise
        finally:
            self._heartbeat.progress += 1
            self._heartbeat.phase = self._resting

    def _note_collate_error(self, error: Exception, samples: Any) -> None:
        if not isinstance(samples, list):
            self._note_error(error, None, in_collate=True)
        elif samples:
            indices = self._batch or range(self._position - len(samples), self._position)
            odd = self._odd_samples(samples)
            for position, oddity in odd.items():
                self._note_error(error, _as_number(indices[position]), True, oddity)
            if not odd:
                self._note_error(error, None, in_collate=True)

    def _odd_samples(self, samples: list[Any]) -> dict[int, str]:
        """Return the positions of the samples that broke collation, if that can be told."""
        return {}

    def _note_error(
        self, error: BaseException, index: int | None, in_collate: bool = False, oddity: str = ""
    ) -> None:
        batch = tuple(n for n in map(_as_number, self._batch) if n is not None)
        rank, raised = self._heartbeats.rank, describe(error)
        told, is_worker = self._heartbeats.instructions, self._worker is not None
        is_restarting = is_worker and told.starts > 1 and not self._heartbeat.progress
        file = None if in_collate else file_in_error(error)
        file = file or (None if index is None else listed_file(self._dataset, index))
        where = (in_collate, oddity, told.loader, is_restarting, file)
        self._note(BadSample(rank, self._worker, index, batch, raised, *where))
        self._heartbeat.phase = self._resting

    def _note(self, note: object) -> None:
        write_whole(self._notes, pickle.dumps(note))


@dataclass
class TracedMap:
    tracer: Tracer

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        return self.tracer.read(indices)

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.read_one(index)


class _CountingFetcher:
    """Wraps a worker's fetcher to count its batches, and the CPU time of native thread pools."""

    def __init__(self, fetcher: Any, heartbeat: Heartbeat) -> None:
        self._fetcher, self._heartbeat = fetcher, heartbeat
        # A spawned worker has pools that it may never use, so wait until one has worked.
        self._has_pool, self._ticks_at_start = False, _native_cpu_ticks()
        heartbeat.batches = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        own_ns, process_ns = time.thread_time_ns(), time.process_time_ns()
        batch = self._fetcher.fetch(indices)
        own_ns, process_ns = time.thread_time_ns() - own_ns, time.process_time_ns() - process_ns
        self._heartbeat.batches += 1
        is_check_due = self._heartbeat.batches.bit_count() == 1  # at powers of two
        if is_check_due and not self._has_pool:
            self._has_pool = _native_cpu_ticks() > self._ticks_at_start
        self._heartbeat.own_cpu_ns += own_ns
        if self._has_pool:
            self._heartbeat.pool_cpu_ns += max(0, process_ns - own_ns)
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


@dataclass(frozen=True)
class WorkerStart:
    """A ``worker_init_fn`` that starts the heartbeat and the tracing, then calls the user's own."""

    heartbeats: HeartbeatFile
    own_init: Callable[[int], None] | None
    tracer: Callable[..., Tracer] = Tracer

    def __call__(self, worker: int) -> None:
        heartbeat = start_heartbeat(self.heartbeats, worker)
        heartbeat.phase = Phase.READING
        info = get_worker_info()
        assert info is not None
        self.tracer(self.heartbeats, worker, info.dataset)
        try:
            if self.own_init:
                self.own_init(worker)
        finally:
            heartbeat.phase = Phase.IDLE
