"""What trials add to the tracing of reads: notes on samples, thinning, and passing bad ones."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from autotune.inside import batches, lengths
from autotune.inside.hooks.tracer import Tracer
from autotune.inside.loader.file_races import inherited_files, pausing_after_seeks
from autotune.inside.loader.index_locks import IndexLocks
from autotune.inside.loader.thinned import Thinned, read_count
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import HeartbeatFile, Mode
from autotune.wire.replies import BadSample, Fingerprint, Load, OddLabel

_MAX_SEEDED_READS = 64
_MAX_NOTED_LOADS = 64  # by each process in an epoch


class SkippedBatch:
    """Takes the place of a batch that could not be collated in tolerant mode."""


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


class TrialTracer(Tracer):
    """Reads in the mode that the trainer has set for the epoch."""

    def __init__(self, heartbeats: HeartbeatFile, worker: int | None, dataset: Any) -> None:
        self._shapes_by_size: dict[int, object] = {}
        self._shapes_vary = False
        self._shared_files = () if worker is None else inherited_files()
        self._locks = IndexLocks(heartbeats.folder, heartbeats.of(worker))
        super().__init__(heartbeats, worker, dataset)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        instructions = self._heartbeats.instructions
        self._mode = Mode(instructions.mode)
        self._loads_to_note = _MAX_NOTED_LOADS * instructions.notes_loads
        self._notes_lengths, self._locks_reads = (
            instructions.notes_lengths,
            instructions.locks_reads,
        )
        self._load_began: float | None = None
        self._reads_before_load = 0
        self._is_open = False  # whether the first read, which may open the source, is over

    def read(self, indices: Sequence[Any]) -> Any:
        if isinstance(indices, Thinned) and not self._in_bulk:
            return self._read_thinned(indices)
        if self._locks_reads and self._mode is Mode.PLAIN and not self._in_bulk:
            self._batch = indices
            return [self._read_unless_closing(index) for index in indices]
        if self._loads_to_note and not (self._is_open or self._in_bulk):
            self._batch = indices
            first = self.read_one(indices[0])
            samples = [first, *super().read(indices[1:])]
            self._batch = indices
            return samples
        if self._mode is Mode.PLAIN:
            self._begin_load()
            return super().read(indices)
        self._batch = indices
        samples, good = [], []
        for index in indices:
            try:
                samples.append(self.read_one(index))
                good.append(index)
            except Exception:
                if self._mode is not Mode.TOLERANT:
                    raise
        self._batch = good
        if self._in_bulk and good:  # what __getitems__ returns need not be a list of samples
            return self._dataset.__getitems__(good)
        return samples

    def _read_unless_closing(self, index: Any) -> Any:
        self._leave_if_closing()
        return self.read_one(index)

    def _read_thinned(self, indices: Thinned) -> list[Any]:
        self._batch, samples, deadline = indices, [], None
        for index in indices[: indices.reads]:
            samples.append(self.read_one(index))
            deadline = deadline or time.perf_counter() + (indices.max_s or math.inf)
            if time.perf_counter() > deadline and len(samples) >= indices.min_reads:
                break
        self._batch = Thinned(indices, len(samples))
        missing = len(indices) - len(samples)
        self._position += missing
        return samples + [batches.deep_copy(samples[n % len(samples)]) for n in range(missing)]

    def _begin_load(self) -> None:
        if self._loads_to_note and self._is_open and self._load_began is None:
            self._load_began, self._reads_before_load = time.perf_counter(), self._heartbeat.reads

    def _end_load(self) -> None:
        samples = self._heartbeat.reads - self._reads_before_load
        if self._load_began is not None and samples:
            self._note(Load(samples, time.perf_counter() - self._load_began))
            self._loads_to_note -= 1
        self._load_began, self._is_open = None, True

    def _take(self, read: Callable[[], Any], index: int | None, in_stream: bool = False) -> Any:
        is_shared = self._locks_reads and not in_stream and index is not None
        with self._locks.holding(index or 0) if is_shared else contextlib.nullcontext():
            self._begin_load()
            sample = self._take_in_mode(read, index, in_stream)
        self._is_open = True
        self._begin_load()
        return sample

    def _take_in_mode(self, read: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        position, unseeded = self._position, self._heartbeats.instructions.unseeded_reads
        if self._mode is not Mode.FINGERPRINT or position >= unseeded + _MAX_SEEDED_READS:
            return super()._take(read, index, in_stream)

        def read_seeded() -> Any:
            with seeded(index or 0), pausing_after_seeks(self._shared_files):
                return read()

        is_seeded = position >= unseeded
        sample = super()._take(read_seeded if is_seeded else read, index, in_stream)
        rank, fields = self._heartbeats.rank, batches.fingerprint(sample)
        self._note(Fingerprint(rank, self._worker, position, index, is_seeded, fields))
        return sample

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        notes_lengths = self._notes_lengths and isinstance(samples, list)
        if notes_lengths and self._shapes_vary:  # first, since a collate may pad in place
            self._note_lengths(samples)
        try:
            batch = super().collate(collate_fn, samples)
        except Exception:
            if self._mode is not Mode.TOLERANT:
                raise
            return SkippedBatch()
        self._end_load()
        if notes_lengths and not self._shapes_vary:
            shapes = lengths.shapes(batch)
            self._shapes_vary = self._shapes_by_size.setdefault(len(samples), shapes) != shapes
            if self._shapes_vary:
                self._note_lengths(samples)
        return batch

    def _note_lengths(self, samples: list[Any]) -> None:
        indices = self._batch if isinstance(self._batch, list) else []
        self._note(lengths.of_samples(samples[: read_count(indices) or None], indices))

    def note_odd_label(self, odd: OddLabel) -> None:
        self._note(BadSample(odd.rank, None, odd.index, odd.batch, Raised("", ()), odd_label=odd))

    def _odd_samples(self, samples: list[Any]) -> dict[int, str]:
        return batches.odd_samples(samples)
