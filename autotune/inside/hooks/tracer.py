"""Showing each read and collation in the heartbeat of the process that makes it.

Torch's fetcher stays its own, and the tracer stands in for its dataset only during a fetch. So
``get_worker_info().dataset``, and the state that a StatefulDataLoader saves, stay the user's.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import Subset, _DatasetKind
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.sample_files import file_in_error, listed_file
from autotune.inside.patching import around
from autotune.wire.appending import open_to_append, write_whole
from autotune.wire.frames import describe
from autotune.wire.heartbeat import NO_INDEX, HeartbeatFile, Phase
from autotune.wire.replies import BadSample

_MAX_GUEST_NOTES_BYTES = 4 << 20  # a real run may survive an error in every batch
_open_once = functools.cache(open_to_append)


class ReadWrapper:
    """Adds one thing to a tracer's work, such as a lock or a hash. ``own`` does the rest."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def begin_epoch(self) -> bool:
        """Return whether it takes part in this epoch."""
        return True

    def fetch(self, own: Callable[[], Any]) -> Any:
        """Return a collated batch, for torch's fetcher."""
        return own()

    def read_batch(self, own: Callable[[Sequence[Any]], Any], indices: Sequence[Any]) -> Any:
        """Return a batch's samples. ``own`` is quick, and calls no wrapper's ``read_sample``."""
        return own(indices)

    def read_sample(self, own: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        return own()

    def collate(self, own: Callable[[Any], Any], samples: Any) -> Any:
        return own(samples)

    def odd_samples(self, samples: list[Any]) -> dict[int, str]:
        """Return, by position, how the samples that broke collation differ from the others."""
        return {}

    def before_error(self) -> None:
        """Called before a sample is blamed for an error."""


class _Unwanted(Exception):
    """Torch sends this in place of the batch, to a trainer that no longer reads its queue."""


class Tracer:
    """Follows one process's reads of one dataset, and notes those that raise.

    ``wrappers`` are listed outermost first. A guest, in a real run, reads nothing a second time.
    """

    def __init__(
        self,
        heartbeats: HeartbeatFile,
        worker: int | None,
        dataset: Any,
        wrappers: Sequence[Callable[[Tracer], ReadWrapper]] = (),
        is_guest: bool = False,
    ) -> None:
        self.worker, self.dataset, self._is_guest = worker, dataset, is_guest
        self.reads_in_bulk = _reads_in_bulk(dataset)
        self.indices: Sequence[Any] = ()  # of the batch that is being read
        self._resting = Phase.WAITING if worker is None else Phase.IDLE
        self.show_on(heartbeats)
        # A cycle would keep a dataset alive that the script has dropped.
        self._all_wrappers = [make(weakref.proxy(self)) for make in wrappers]
        self.begin_epoch()
        _patch_fetchers()

    def show_on(self, heartbeats: HeartbeatFile) -> None:
        self.heartbeats, self.heartbeat = heartbeats, heartbeats.of(self.worker)
        # Open the notes now: descriptors may have run out by the time there is an error to note.
        self._notes = _open_once(heartbeats.notes_path)
        self.is_on = True

    def install(self) -> None:
        """Trace every iterator over the dataset that this process makes from now on."""
        global _installed
        _installed = self

    def trace(self, fetcher: Any) -> None:
        self.begin_epoch()
        _tracers[fetcher] = self

    def begin_epoch(self) -> None:
        self.position = 0  # among the samples that were read one by one in this epoch
        self._wrappers = [one for one in self._all_wrappers if one.begin_epoch()]
        self._overrides = {
            method: [getattr(one, method) for one in self._wrappers if method in vars(type(one))]
            for method in ("fetch", "read_batch", "read_sample", "collate")
        }

    def _wrapped(self, method: str, own: Callable[..., Any], **keywords: Any) -> Any:
        for override in reversed(self._overrides[method]):
            own = functools.partial(override, own, **keywords)
        return own

    def create_fetcher(self, own: Callable[..., Any], kind: Any, *options: Any) -> Any:
        # A trial opens a stream within its first read, so that it is timed, seeded and blamed.
        opens_late = kind == _DatasetKind.Iterable and not self._is_guest
        phase = self.heartbeat.phase
        self.heartbeat.index, self.heartbeat.phase = NO_INDEX, Phase.READING
        try:
            fetcher = own(kind, chain(self.dataset) if opens_late else self.dataset, *options)
        finally:
            self.heartbeat.phase = phase
        fetcher.dataset = self.dataset
        self.trace(fetcher)
        return fetcher

    def fetch(self, own: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
        """Stand in for the fetcher's source and its collate function, for this batch only."""
        name = "dataset_iter" if hasattr(fetcher, "dataset_iter") else "dataset"
        source, collate_fn, phase = getattr(fetcher, name), fetcher.collate_fn, self._resting
        kept, self.dataset = self.dataset, fetcher.dataset
        setattr(fetcher, name, _Source(self, source))
        fetcher.collate_fn = functools.partial(self.collate, collate_fn)
        try:
            return self._wrapped("fetch", functools.partial(own, fetcher, indices))()
        except SystemExit:
            if self._is_guest:
                phase = Phase.READING  # so that the exit shows as a death at this sample
            raise
        finally:
            setattr(fetcher, name, source)
            fetcher.collate_fn, self.dataset, self.heartbeat.phase = collate_fn, kept, phase

    def read(self, indices: Sequence[Any]) -> Any:
        """Return the samples at ``indices``."""
        self.indices = indices
        own = self._read_in_bulk if self.reads_in_bulk else self._read_each
        return self._wrapped("read_batch", own)(indices)

    def _read_each(self, indices: Sequence[Any]) -> list[Any]:
        heartbeat, instructions = self.heartbeat, self.heartbeats.instructions
        heartbeat.phase = Phase.READING
        samples, dataset = [], self.dataset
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
        self._stop_if_told()
        return samples

    def _read_in_bulk(self, indices: Sequence[Any]) -> Any:
        self._begin_read(None)
        try:
            samples = self.dataset.__getitems__(indices)
        except BaseException as error:
            if isinstance(error, Exception) and not self._is_guest:
                for index in indices:  # to name the sample, if one fails alone
                    self.read_one(index)
            self._note_error(error, None)
            raise
        self.heartbeat.progress += 1
        self.heartbeat.reads += len(indices)
        return samples

    def read_one(self, index: Any) -> Any:
        return self._take(lambda: self.dataset[index], _as_number(index), in_stream=False)

    def read_next(self, stream: Iterator[Any]) -> Any:
        """Return a stream's next sample, whose index is its position in this process."""
        return self._take(stream.__next__, self.position, in_stream=True)

    def stream(self) -> Iterator[Any]:
        """Yield the dataset's samples, outside any loader."""
        self.indices, self.position, samples = (), 0, chain(self.dataset)
        with contextlib.suppress(StopIteration):
            while True:
                yield self.read_next(samples)
        self.heartbeat.phase = self._resting

    def _take(self, read: Callable[[], Any], index: int | None, in_stream: bool) -> Any:
        self._begin_read(index)
        try:
            sample = self._wrapped("read_sample", read, index=index, in_stream=in_stream)()
        except BaseException as error:
            if not (in_stream and isinstance(error, StopIteration)):
                self._note_error(error, index)
            raise
        self.position += 1
        self.heartbeat.progress += 1
        self.heartbeat.reads += 1
        return sample

    def _begin_read(self, index: int | None) -> None:
        self._stop_if_told()
        self.heartbeat.index = NO_INDEX if index is None else index
        self.heartbeat.phase = Phase.READING

    def _stop_if_told(self) -> None:
        """Stop between samples, where being killed leaves no cache file half written."""
        instructions = self.heartbeats.instructions
        while instructions.is_ending:
            self.heartbeat.phase = Phase.SYNCING
            time.sleep(1)
        if instructions.is_closing:  # nobody wants the batch, so closing need not wait for it
            self.heartbeat.phase = self._resting
            raise _Unwanted

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        return self._wrapped("collate", functools.partial(self._collate, collate_fn))(samples)

    def _collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        self.heartbeat.phase, self.heartbeat.index = Phase.COLLATING, NO_INDEX
        try:
            return collate_fn(samples)
        except Exception as error:
            self._note_collate_error(error, samples)
            raise
        finally:
            self.heartbeat.progress += 1
            self.heartbeat.phase = self._resting

    def _note_collate_error(self, error: Exception, samples: Any) -> None:
        odd: dict[int, str] = {}
        if isinstance(samples, list):
            if not samples:  # each has failed, and was noted
                return
            for wrapper in self._wrappers:
                odd |= wrapper.odd_samples(samples)
        for position, oddity in odd.items():
            indices = self.indices or range(self.position - len(samples), self.position)
            self._note_error(error, _as_number(indices[position]), True, oddity)
        if not odd:
            self._note_error(error, None, in_collate=True)

    def _note_error(
        self, error: BaseException, index: int | None, in_collate: bool = False, oddity: str = ""
    ) -> None:
        if self._is_guest and isinstance(error, KeyboardInterrupt | StopIteration):
            return
        for wrapper in self._wrappers:
            wrapper.before_error()
        batch = tuple(n for n in map(_as_number, self.indices) if n is not None)
        rank, raised = self.heartbeats.rank, describe(error)
        told, is_worker = self.heartbeats.instructions, self.worker is not None
        is_restarting = is_worker and told.starts > 1 and not self.heartbeat.progress
        file = None if in_collate else file_in_error(error)
        file = file or (None if index is None else listed_file(self.dataset, index))
        where = (in_collate, oddity, told.loader, is_restarting, file)
        self.note(BadSample(rank, self.worker, index, batch, raised, *where))
        self.heartbeat.phase = self._resting

    def note(self, note: object) -> None:
        if not self._is_guest:
            write_whole(self._notes, pickle.dumps(note))
            return
        with contextlib.suppress(OSError):
            if os.fstat(self._notes).st_size < _MAX_GUEST_NOTES_BYTES:
                write_whole(self._notes, pickle.dumps(note))


@dataclass
class _Source:
    """What torch's fetcher reads from, in place of the dataset or of the stream's iterator."""

    tracer: Tracer
    own: Any

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        return self.tracer.read(indices)

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.read_one(index)

    def __next__(self) -> Any:
        return self.tracer.read_next(self.own)


_installed: Tracer | None = None
_tracers = ByIdentity[Tracer]()  # by fetcher


@functools.cache
def _patch_fetchers() -> None:
    def create_fetcher(own: Callable[..., Any], kind: Any, dataset: Any, *options: Any) -> Any:
        if _installed and dataset is _installed.dataset:
            return _installed.create_fetcher(own, kind, *options)
        return own(kind, dataset, *options)

    def fetch(own: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
        tracer = _tracers.get(fetcher)
        if tracer and tracer.is_on:
            return tracer.fetch(own, fetcher, indices)
        return own(fetcher, indices)

    around(_DatasetKind, "create_fetcher", create_fetcher)
    for kind in (_MapDatasetFetcher, _IterableDatasetFetcher):
        around(kind, "fetch", fetch)


def _as_number(index: Any) -> int | None:
    return int(index) if isinstance(index, int | np.integer) and 0 <= index < 2**62 else None


def _shown(index: Any) -> int:
    number = _as_number(index)
    return NO_INDEX if number is None else number


def _reads_in_bulk(dataset: Any) -> bool:
    if type(dataset) is Subset:  # it has __getitems__ whether or not that saves anything
        return _reads_in_bulk(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))
