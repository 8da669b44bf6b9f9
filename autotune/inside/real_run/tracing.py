"""Tracing reads in a real run, where nothing about them may change."""

import contextlib
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

from torch.utils.data import _DatasetKind, get_worker_info

from autotune.inside.hooks.heartbeat import start_heartbeat
from autotune.inside.hooks.patches import around
from autotune.inside.hooks.tracer import TracedMap, Tracer
from autotune.wire.heartbeat import NO_INDEX, HeartbeatFile, Phase
from autotune.wire.real_run import Unsent

_MAX_NOTES_BYTES = 4 << 20  # a script may survive an error in every batch


class GuestTracer(Tracer):
    """Torch's fetcher stays its own, since a StatefulDataLoader saves its state from that."""

    def install(self) -> None:
        if self._worker is not None:
            around(_DatasetKind, "create_fetcher", self._create_fetcher)
            around(Queue, "_on_queue_feeder_error", self._note_unsent)

    def _create_fetcher(self, own: Callable[..., Any], kind: Any, dataset: Any, *rest: Any) -> Any:
        if dataset is not self._dataset:
            return own(kind, dataset, *rest)
        self._heartbeat.index, self._heartbeat.phase = NO_INDEX, Phase.READING
        try:
            return self.trace(own(kind, dataset, *rest))
        finally:
            self._heartbeat.phase = self._resting

    def trace(self, fetcher: Any) -> Any:
        self.begin_epoch()
        reference, collate_fn = weakref.ref(fetcher), fetcher.collate_fn
        name = "dataset_iter" if hasattr(fetcher, "dataset_iter") else "dataset"

        def fetch(indices: Any) -> Any:
            own: Any = reference()
            source = getattr(own, name)
            setattr(own, name, TracedMap(self) if name == "dataset" else _Stream(self, source))
            phase = self._resting
            try:
                return type(own).fetch(own, indices)
            except SystemExit:
                phase = Phase.READING  # so that the exit shows as a death at this sample
                raise
            finally:
                setattr(own, name, source)
                self._heartbeat.phase = phase

        fetcher.fetch = fetch
        fetcher.collate_fn = lambda samples: self.collate(collate_fn, samples)
        return fetcher

    def next_of(self, stream: Iterator[Any]) -> Any:
        self._heartbeat.phase = Phase.READING
        return self._take(stream.__next__, self._position, in_stream=True)

    def _read_in_bulk(self, indices: Sequence[Any]) -> Any:
        """Never read again to find a culprit: that could draw random numbers."""
        self._heartbeat.index = NO_INDEX
        return self._take(lambda: self._dataset.__getitems__(indices), None)

    def _note_unsent(self, own: Callable[..., None], *arguments: Any) -> None:
        self._note(Unsent(traceback.format_exc()))
        own(*arguments[-2:])  # it is a static method

    def _note_error(self, error: BaseException, *arguments: Any, **keywords: Any) -> None:
        if not isinstance(error, KeyboardInterrupt | StopIteration):
            super()._note_error(error, *arguments, **keywords)

    def _note(self, note: object) -> None:
        with contextlib.suppress(OSError):
            if os.fstat(self._notes).st_size < _MAX_NOTES_BYTES:
                super()._note(note)


@dataclass
class _Stream:
    tracer: GuestTracer
    own: Iterator[Any]

    def __next__(self) -> Any:
        return self.tracer.next_of(self.own)


@dataclass(frozen=True)
class GuestStart:
    """A ``worker_init_fn``. It names its files, so that unpickling it cannot fail."""

    folder: Path
    rank: int
    name: str
    own_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        heartbeat = None
        with contextlib.suppress(Exception):
            heartbeats = HeartbeatFile(self.folder, self.rank, name=self.name)
            heartbeats.of(worker).phase = Phase.IDLE
            start_heartbeat(heartbeats, worker, is_guest=True).phase = Phase.IDLE
            GuestTracer(heartbeats, worker, getattr(get_worker_info(), "dataset", None))
            heartbeat = heartbeats.of(worker)
            heartbeat.phase = Phase.READING
        try:
            if self.own_init:
                self.own_init(worker)
        finally:
            if heartbeat:
                heartbeat.phase = Phase.IDLE
