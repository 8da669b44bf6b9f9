"""Noting what a process that reads samples holds, while its heap or its open files grow."""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data._utils.fetch import _BaseDatasetFetcher

from autotune.core.units import MIB
from autotune.inside.hooks.tracer import ReadWrapper, Tracer
from autotune.inside.loader.holders import find_holders
from autotune.wire.frames import Frame, is_internal, variables_of
from autotune.wire.heartbeat import Mode
from autotune.wire.memory_notes import CENSUS_SIGNAL, Census

_RISE_BYTES, _RISE_IN_FILES = MIB, 4
_WARMING_LOOKS = 2
_MORE_READS = 1.1  # times those of the epoch so far, before it looks again
_AT_THE_START = 3  # censuses in a long epoch: each of many workers may get too few batches to grow
_AFTER_A_RISE = 4  # censuses, to show that it has ended
_TIME_SHARE, _FREE_S = 0.03, 0.25  # that censuses may take


@dataclass
class _Level:
    """What this process held at its last census, or at its first look."""

    heap_bytes: int
    files: int
    since_s: float
    looks: int = 0
    census_s: float = 0.0  # spent in them


_levels: dict[int, _Level] = {}  # by process id, since a fork copies this


class Censuses(ReadWrapper):
    """Takes no part in a timed epoch, unless the supervisor asks because memory has run out."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        if CENSUS_SIGNAL:
            with contextlib.suppress(ValueError):  # only the main thread may
                signal.signal(CENSUS_SIGNAL, functools.partial(_on_signal, weakref.ref(self)))

    def begin_epoch(self) -> bool:
        self._reads_before = self.tracer.heartbeat.reads
        instructions = self.tracer.heartbeats.instructions
        self._next_look_at = 0.0
        self._censuses_left = _AT_THE_START if instructions.notes_holders else 0
        return not (instructions.notes_loads or instructions.mode == Mode.PROFILED)

    def fetch(self, own: Callable[[], Any]) -> Any:
        batch, reads = own(), self.tracer.heartbeat.reads - self._reads_before
        if reads >= self._next_look_at:
            self._next_look_at = _MORE_READS * reads
            self._look()
        return batch

    def _look(self) -> None:
        heap_bytes, files, started_s = _heap_bytes(), _open_files(), time.perf_counter()
        level = _levels.setdefault(os.getpid(), _Level(heap_bytes, files, started_s))
        level.looks += 1
        has_grown = heap_bytes >= level.heap_bytes + _RISE_BYTES
        # A new worker's first batches make its heap grow, whatever the dataset does.
        if level.looks > _WARMING_LOOKS and (has_grown or files >= level.files + _RISE_IN_FILES):
            self._censuses_left = _AFTER_A_RISE + 1
        has_time = level.census_s < _FREE_S + _TIME_SHARE * (started_s - level.since_s)
        if self._censuses_left and has_time:
            self._censuses_left -= 1
            self.take(sys._getframe())
            level.heap_bytes, level.files = max(level.heap_bytes, heap_bytes), files
            level.census_s += time.perf_counter() - started_s

    def take(self, frame: FrameType | None) -> None:
        with contextlib.suppress(Exception):  # it looks at objects that may be anything
            tracer, holders = self.tracer, find_holders(_roots(self.tracer.dataset, frame))
            loader, reads = tracer.heartbeats.instructions.loader, tracer.heartbeat.reads
            tracer.note(Census(os.getpid(), loader, reads, _heap_bytes(), _gap_bytes(), holders))


def _on_signal(censuses: Callable[[], Censuses | None], _: int, frame: FrameType | None) -> None:
    if found := censuses():
        found.take(frame)


def _roots(dataset: Any, innermost: FrameType | None) -> list[Any]:
    """Return the dataset, what torch's fetcher reads with, and the calls of a read under way."""
    calls: list[Any] = []
    for frame, _ in traceback.walk_stack(innermost):
        code = frame.f_code
        if not is_internal(Frame(code.co_filename, 0, "")):
            calls.append(frame)
        elif "fetcher" in code.co_varnames:
            fetcher = variables_of(frame).get("fetcher")
            if isinstance(fetcher, _BaseDatasetFetcher):
                stream, collate = getattr(fetcher, "dataset_iter", None), fetcher.collate_fn
                # During a fetch, the tracer stands in for both.
                collate = collate.args if isinstance(collate, functools.partial) else [collate]
                return [dataset, *calls, getattr(stream, "own", stream), *collate]
    return [dataset]


def _heap_bytes() -> int:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:  # noqa: PTH123
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE
    with contextlib.suppress(Exception):
        import psutil  # which would add to every worker's memory where there is a /proc

        return int(psutil.Process().memory_info().rss)
    return 0


def _open_files() -> int:
    with contextlib.suppress(OSError):
        return len(os.listdir("/dev/fd"))  # noqa: PTH208
    return 0


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _malloc_info() -> Callable[[], _MallocInfo] | None:
    """Only glibc has it, from version 2.33."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if os.name == "posix" else None
    if function:
        function.restype = _MallocInfo
    return function


def _gap_bytes() -> int:
    read = _malloc_info()
    return int(read().fordblks) if read else 0
