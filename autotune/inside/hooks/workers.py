"""The workers of a followed loader: their start, their heartbeats, their deaths and their end."""

import contextlib
import os
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import signal_handling

from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.heartbeat import start_heartbeat
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.patching import around
from autotune.wire.appending import append
from autotune.wire.heartbeat import Heartbeat, HeartbeatFile, Phase, ProcessState
from autotune.wire.real_run import WorkerDied

_DYING_S, _POLL_S = 2.0, 0.005
Trace = Callable[[HeartbeatFile, int, Any], object]  # installs a worker's tracer of its dataset


def with_workers(iterator: Any) -> Any:
    """Return the iterator of torch's that has the workers, or None. PyG wraps it once more."""
    parts = (iterator, *getattr(iterator, "__dict__", {}).values())
    return next((one for one in parts if hasattr(one, "_workers")), None)


def kept_with(iterator: Any) -> dict[type, Any]:
    """Return a place that lasts as long as an iterator with workers, and is not seen on it.

    Unlike a weak mapping, it may hold parts of the dataset, which may in turn hold the iterator.
    """
    queue = getattr(iterator, "_worker_result_queue", None)
    return {} if queue is None else vars(queue).setdefault("_dltune", {})


def note(heartbeats: HeartbeatFile, what: object) -> None:
    with contextlib.suppress(OSError):
        append(heartbeats.notes_path, pickle.dumps(what))


@dataclass(frozen=True)
class WorkerStart:
    """A ``worker_init_fn`` that starts the heartbeat and the tracing, then calls the user's own."""

    heartbeats: HeartbeatFile | None  # a guest's arrive as None if their file is gone
    own_init: Callable[[int], None] | None
    trace: Trace
    is_guest: bool = False

    def __call__(self, worker: int) -> None:
        heartbeat = self.heartbeats.of(worker) if self.heartbeats else Heartbeat()
        try:
            with contextlib.suppress(Exception) if self.is_guest else contextlib.nullcontext():
                assert self.heartbeats
                start_heartbeat(self.heartbeats, worker, self.is_guest)
                self.trace(self.heartbeats, worker, getattr(get_worker_info(), "dataset", None))
            heartbeat.phase = Phase.READING
            if self.own_init:
                self.own_init(worker)
        finally:
            heartbeat.phase = Phase.IDLE


class WorkerSet:
    """The workers of one iterator. Their deaths are noted with ``trainer``, the trainer's file."""

    def __init__(self, heartbeats: HeartbeatFile, trainer: HeartbeatFile) -> None:
        self.heartbeats, self.instructions = heartbeats, heartbeats.instructions
        self.trainer, self.pid = trainer, os.getpid()
        self.row: LedgerRow | None = None
        self.iterations = 1  # that they have served, which only persistent workers add to
        self.living: dict[int, Any] = {}  # processes by number, until their death is noted
        deaths.sets.add(self)

    def show(self, row: LedgerRow) -> None:
        self.row, self.instructions.loader = row, row.number

    def expect(self, count: int) -> None:
        """Forget the last workers, and show ``count`` new ones as starting."""
        if self.row:
            self.row.worker_starts += 1
            self.instructions.starts = self.row.worker_starts
        self.living = {}
        self.heartbeats.expect_workers(count)

    def start(
        self, loader: TorchLoader, make: Callable[[], Any], trace: Trace, is_guest: bool = False
    ) -> Any:
        """Have ``make`` return the loader's new iterator, and follow its workers to their end."""
        own_init = loader.worker_init_fn
        self.expect(loader.num_workers)
        loader.worker_init_fn = WorkerStart(self.heartbeats, own_init, trace, is_guest)
        try:
            made = make()
        finally:
            loader.worker_init_fn = own_init
        with contextlib.suppress(Exception) if is_guest else contextlib.nullcontext():
            self._follow(with_workers(made))
        return made

    def _follow(self, iterator: Any) -> None:
        if not (hasattr(iterator, "_shutdown_workers") and iterator._workers):
            self.heartbeats.expect_workers(0)  # it may load in threads
            return
        self.adopt(iterator._workers)
        worker_sets[iterator] = self
        if type(iterator) not in _patched_kinds:
            _patched_kinds.add(type(iterator))
            around(type(iterator), "_shutdown_workers", _shut_down)

    def adopt(self, processes: Collection[Any]) -> None:
        self.living = dict(enumerate(processes))
        for number, process in self.living.items():  # one may hang before it reports itself
            self.heartbeats.of(number).pid = process.pid

    def shut_down(self, own: Callable[[Any], None], iterator: Any) -> None:
        self.note_deaths()
        self.instructions.is_closing, self.living = True, {}
        own(iterator)

    def note_deaths(self) -> list[ProcessState]:
        """Note the workers that have died. A stream's leave by themselves, between batches."""
        found, can_recover = list[ProcessState](), bool(self.instructions.can_recover)
        if deaths.are_expected or os.getpid() != self.pid:
            return found
        for state in self.heartbeats.processes()[1:]:
            process = self.living.get(state.worker or 0)
            status = process.exitcode if process else None
            if status or (status == 0 and (state.loading or can_recover)):
                del self.living[state.worker or 0]
                epoch = self.trainer.instructions.epoch
                note(self.trainer, WorkerDied(state, status or 0, epoch, can_recover))
                found.append(state)
        return found


worker_sets = ByIdentity[WorkerSet]()  # by iterator, until its workers are shut down
_patched_kinds: set[type] = set()


def _shut_down(own: Callable[[Any], None], iterator: Any) -> None:
    workers = worker_sets.pop(iterator) if worker_sets else None  # None as Python exits
    if workers and workers.pid == os.getpid():
        workers.shut_down(own, iterator)
    else:
        own(iterator)


class HeartbeatPool:
    """Gives each WorkerSet heartbeats of its own, and takes them back once it is dropped."""

    def __init__(self, trainer: HeartbeatFile, make: Callable[[], HeartbeatFile]) -> None:
        self.trainer, self._make, self._pid = trainer, make, os.getpid()
        self._free: list[HeartbeatFile] = []
        self._lock = threading.RLock()

    def new_set(self, row: LedgerRow, kind: type[WorkerSet] = WorkerSet) -> WorkerSet:
        with self._lock:
            workers = kind(self._free.pop() if self._free else self._make(), self.trainer)
        weakref.finalize(workers, self._take_back, workers.heartbeats).atexit = False
        workers.instructions.can_recover = False
        workers.show(row)
        return workers

    def _take_back(self, heartbeats: HeartbeatFile) -> None:
        if os.getpid() == self._pid:
            heartbeats.expect_workers(0)
            heartbeats.instructions.is_closing = False
            self._free.append(heartbeats)


def await_death(error: BaseException, processes: Collection[Any]) -> None:
    """If this is a broken connection to a worker, give the worker time to finish dying."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if processes and isinstance(error, EOFError | OSError) and "multiprocessing.queues" in modules:
        deadline = time.monotonic() + _DYING_S
        while not any(one.exitcode for one in processes) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class WorkerDeaths:
    """A death shows twice: a batch fails to arrive, and then torch's SIGCHLD handler raises.

    The first says nothing of the worker, and the second can strike while the first is being
    reported. So a trial holds it back.
    """

    def __init__(self) -> None:
        self.sets: weakref.WeakSet[WorkerSet] = weakref.WeakSet()
        self.are_held = False
        self.are_expected = False  # Python is exiting, and ends the workers itself

    def install(self) -> None:
        around(signal_handling, "_error_if_any_worker_fails", self._on_child_exit)

    def _on_child_exit(self, own: Callable[[], None]) -> None:
        if not self.are_held:
            own()

    def release(self) -> None:
        """Raise for a death that was held, and let torch raise for later ones."""
        self.are_held = False
        torch._C._error_if_any_worker_fails()

    def note_after(self, error: BaseException) -> None:
        """Note any death that may be the cause of this error."""
        own = [workers for workers in self.sets if workers.pid == os.getpid()]
        await_death(error, [process for workers in own for process in workers.living.values()])
        for workers in own:
            workers.note_deaths()


deaths = WorkerDeaths()
