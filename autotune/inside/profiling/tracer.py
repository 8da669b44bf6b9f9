"""The tracer of a process that loads under the profiler, and the file that it reports in."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from autotune.inside.loader.thinned import Thinned
from autotune.inside.loader.trial_tracer import TrialTracer
from autotune.inside.profiling.sampler import Sampler
from autotune.inside.profiling.traits import traits_of
from autotune.wire.appending import append
from autotune.wire.heartbeat import HeartbeatFile, Mode
from autotune.wire.loading import Work

_REPORT_S = 0.2  # the epoch may be ended in the middle of a batch
_MAX_SENDING_S = 2.0


class Sent(NamedTuple):
    cpu_s: float


def report_path(heartbeats: HeartbeatFile) -> Path:
    return heartbeats.folder / f"profile-{heartbeats.name}"


def read_reports(heartbeats: HeartbeatFile) -> Iterator[Any]:
    ends = contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError)
    with ends, report_path(heartbeats).open("rb") as file:
        while True:
            yield pickle.load(file)


@dataclass
class _WhenPickled:
    action: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        self.action()
        return tuple, ()


@dataclass
class _Parcel:
    """Arrives as the batch itself, and calls ``on_packed`` in the thread that sends it."""

    batch: Any
    on_packed: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ((self.batch, _WhenPickled(self.on_packed)),)


class ProfilingTracer(TrialTracer):
    """``sample_s`` is how long a sample is expected to take."""

    def __init__(
        self, heartbeats: HeartbeatFile, worker: int | None, dataset: Any, sample_s: float
    ) -> None:
        super().__init__(heartbeats, worker, dataset)
        self._samplers = {Work.READ: Sampler(sample_s), Work.COLLATE: Sampler(sample_s)}
        self._reported_s, self._has_traits = time.perf_counter(), False
        self._sender_cpu_s = 0.0
        self._is_packed = threading.Event()
        self._is_packed.set()

    def _report(self, *reports: object) -> None:
        append(report_path(self._heartbeats), b"".join(map(pickle.dumps, reports)))

    def _profiled(self, work: Work, action: Callable[[], Any], samples: int) -> Any:
        if self._mode is not Mode.PROFILED or not self._is_open:
            return action()
        # Let the last batch be packed first: its wait for the interpreter would count as a cost.
        self._is_packed.wait(_MAX_SENDING_S)
        self._is_packed.set()
        result = self._samplers[work].run(action, samples)
        if work is Work.COLLATE or time.perf_counter() > self._reported_s + _REPORT_S:
            self._report(*((kind, one.take_tally()) for kind, one in self._samplers.items()))
            self._reported_s = time.perf_counter()
        return result

    def read(self, indices: Sequence[Any]) -> Any:
        self._batch = indices
        if self._in_bulk:
            read = partial(super(TrialTracer, self).read, indices)
            samples, self._is_open = self._profiled(Work.READ, read, len(indices)), True
            return samples
        if isinstance(indices, Thinned):
            return self._read_thinned(indices)
        return [self.read_one(index) for index in indices]

    def _take(self, read: Callable[[], Any], index: int | None, in_stream: bool = False) -> Any:
        self._leave_if_closing()
        return super()._take(partial(self._profiled, Work.READ, read, 1), index, in_stream)

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        if self._mode is not Mode.PROFILED:
            return super().collate(collate_fn, samples)
        if not self._has_traits and isinstance(samples, list) and samples:
            self._has_traits = True
            self._report(traits_of(samples[0]))
        batch = super().collate(
            lambda given: self._profiled(Work.COLLATE, partial(collate_fn, given), 1), samples
        )
        if self._worker is None:
            return batch
        self._is_packed.clear()
        return _Parcel(batch, self._on_packed)

    def _on_packed(self) -> None:
        """The sending thread does nothing else, so all of its time is the cost of sending."""
        before_s, self._sender_cpu_s = self._sender_cpu_s, time.thread_time()
        self._report(Sent(self._sender_cpu_s - before_s))
        self._sender_cpu_s = time.thread_time()
        self._is_packed.set()
