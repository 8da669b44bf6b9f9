"""Replacing an iterator's workers when one dies, and asking again for the batches that they owed.

The watcher turns a hang into a death. All workers go, since a dead one may hold a queue's lock.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils.worker import _ResumeIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator

from autotune.inside.guest.asked import asked_of
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.workers import WorkerSet, kept_with, note, worker_sets
from autotune.inside.patching import around
from autotune.wire.heartbeat import ProcessState
from autotune.wire.real_run import GaveUp, Replaced

_MAX_WITHOUT_A_BATCH, _MAX_REPLACEMENTS = 3, 100
_DYING_S = 5.0
_WORKERS_FIELDS = (
    *("_workers", "_index_queues", "_worker_result_queue", "_data_queue", "_workers_done_event"),
    *("_pin_memory_thread", "_pin_memory_thread_done_event"),
)
_PLAIN = (int, float, str, type(None), BaseContext)
_local = threading.local()


class _WorkerLost(BaseException):
    """Ends a wait for a batch, which may be for the rest of a half-written message."""


def install() -> None:
    around(WorkersIterator, "_get_data", _get_data)
    around(signal_handling, "_set_worker_pids", _set_worker_pids)
    around(signal_handling, "_error_if_any_worker_fails", _on_child_exit)


def reads_by_index(loader: TorchLoader) -> bool:
    """Whether its batches are named by indices, and torch's own iterator fetches them."""
    is_plain = type(loader)._get_iterator is DataLoader._get_iterator
    return is_plain and not isinstance(loader.dataset, IterableDataset | MapDataPipe)


def is_possible(loader: TorchLoader) -> bool:
    return reads_by_index(loader) and loader.num_workers > 0


@contextlib.contextmanager
def not_interrupted(iterator: Any) -> Iterator[None]:
    """Within a wait for a batch, have a worker's death end that wait only afterwards."""
    waiting, _local.waiting_in = getattr(_local, "waiting_in", None), None
    try:
        yield
    finally:
        _local.waiting_in = waiting
    if waiting is not None and _has_lost_one(iterator):
        raise _WorkerLost


@contextlib.contextmanager
def _hidden_from_torch() -> Iterator[None]:
    """Keep the workers that start now from torch, which would raise in the step if one died."""
    _local.is_starting = True
    try:
        yield
    finally:
        _local.is_starting = False


def _set_worker_pids(own: Callable[..., None], key: int, pids: tuple[int, ...]) -> None:
    own(key, () if getattr(_local, "is_starting", False) else pids)


def _on_child_exit(own: Callable[[], None]) -> None:
    own()
    if (waiting := getattr(_local, "waiting_in", None)) is not None and _has_lost_one(waiting):
        _local.waiting_in = None
        raise _WorkerLost


def _has_lost_one(iterator: Any) -> bool:
    return any(worker.exitcode is not None for worker in iterator._workers)


def _get_data(own: Callable[[Any], Any], iterator: Any) -> Any:
    workers = worker_sets.get(iterator)
    if isinstance(workers, ReplaceableWorkers):
        return workers.get_data(own, iterator)
    return own(iterator)


class ReplaceableWorkers(WorkerSet):
    """It keeps none of the user's objects, any of which may hold the iterator."""

    _replacements = 0  # in this process
    _without_a_batch = 0

    def start(self, loader: TorchLoader, *arguments: Any, **keywords: Any) -> Any:
        self._fields = {k: v for k, v in vars(loader).items() if isinstance(v, _PLAIN)}
        self._failed: set[tuple[int, int]] = set()  # by epoch and batch
        with _hidden_from_torch():
            made = super().start(loader, *arguments, **keywords)
        self.instructions.can_recover = bool(self.living)
        return made

    def shut_down(self, own: Callable[[Any], None], iterator: Any) -> None:
        """Torch would wait for a lock that a dead worker holds, and leave a stopped one."""
        self.instructions.is_closing = True  # a death is now harmless: no batch is wanted
        if not _has_lost_one(iterator):
            own(iterator)
        self._discard_workers(iterator)

    def get_data(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        while True:
            try:
                try:
                    _local.waiting_in = iterator
                    if _has_lost_one(iterator):
                        raise _WorkerLost
                    number, data = own(iterator)
                finally:
                    _local.waiting_in = None
            except _WorkerLost:
                pass
            except Exception:
                # A dying worker's batch fails to arrive a moment before the death shows.
                if not (dying := wait([one.sentinel for one in iterator._workers], _DYING_S)):
                    raise
                next(one for one in iterator._workers if one.sentinel in dying).join(_DYING_S)
            else:
                if isinstance(number, _ResumeIteration) and iterator._send_idx:
                    continue  # old workers had answered for some of the new ones
                self._without_a_batch = 0
                return number, data
            self._replace_workers(iterator)

    def _replace_workers(self, iterator: Any) -> None:
        owed, asked = self._owed(iterator), asked_of(iterator)
        reason = self._why_not(self.note_deaths(), owed, asked)
        if reason:
            note(self.trainer, GaveUp(reason))
            self._discard_workers(iterator)
            raise RuntimeError(f"A DataLoader worker was lost, and not replaced: {reason}")
        self._discard_workers(iterator)
        self._start_workers(iterator)
        self._ask_again(iterator, owed, asked)
        epoch = self.trainer.instructions.epoch
        note(self.trainer, Replaced(len(iterator._workers), len(owed), epoch))

    def _owed(self, iterator: Any) -> dict[int, int]:
        """Return the worker that owes each batch, by the batch's number."""
        tasks = sorted(iterator._task_info.items())
        return {number: task[0] for number, task in tasks if len(task) == 1}

    def _ask_again(self, iterator: Any, owed: dict[int, int], asked: dict[int, Any]) -> None:
        for queue in iterator._index_queues if not iterator._send_idx else ():
            queue.put(_ResumeIteration(None))  # torch is waiting for them to begin an epoch
        for number, worker in owed.items():
            iterator._index_queues[worker].put((number, asked[number]))

    def _why_not(
        self, dead: list[ProcessState], owed: dict[int, int], asked: dict[int, Any]
    ) -> str | None:
        ReplaceableWorkers._replacements += 1
        if self.instructions.must_replace:
            self.instructions.must_replace = False
            return None
        self._without_a_batch += 1
        for process in (one for one in dead if one.loading):
            its = [number for number, worker in owed.items() if worker == process.worker]
            holding = [n for n in its if isinstance(asked[n], list) and process.index in asked[n]]
            for batch in (holding or its)[:1]:
                if (self.iterations, batch) in self._failed:
                    return "the same batch has failed again"
                self._failed.add((self.iterations, batch))
        if self._without_a_batch > _MAX_WITHOUT_A_BATCH:
            return f"{_MAX_WITHOUT_A_BATCH} new sets of workers in a row delivered nothing"
        if self._replacements > _MAX_REPLACEMENTS:
            return f"workers have been replaced {_MAX_REPLACEMENTS} times"
        return None

    def _discard_workers(self, iterator: Any) -> None:
        """End them without touching anything that they could have left locked."""
        self.expect(0)
        if stop_pinning := getattr(iterator, "_pin_memory_thread_done_event", None):
            stop_pinning.set()
        for worker in iterator._workers:
            worker.kill()
        for worker in iterator._workers:
            worker.join(_DYING_S)
        for queue in iterator._index_queues:
            queue.cancel_join_thread()
            queue.close()
        if not iterator._shutdown:
            _forget(iterator)

    def _twin(self, iterator: Any) -> TorchLoader:
        """Return a loader whose workers draw no index, and no random number of the script's."""
        twin: TorchLoader = object.__new__(DataLoader)
        vars(twin).update(
            self._fields,
            dataset=iterator._dataset,
            collate_fn=iterator._collate_fn,
            worker_init_fn=iterator._worker_init_fn,
            sampler=[],
            batch_sampler=[] if iterator._auto_collation else None,
            generator=torch.Generator().manual_seed(iterator._base_seed + self._replacements),
        )
        return twin

    def _start_workers(self, iterator: Any) -> None:
        twin = self._twin(iterator)
        self.expect(twin.num_workers)
        with _hidden_from_torch():
            fresh = WorkersIterator(twin)
            _forget(fresh)
            torch._C._set_worker_pids(id(iterator), ())
        kept_with(fresh).update(kept_with(iterator))
        vars(iterator).update({k: v for k, v in vars(fresh).items() if k in _WORKERS_FIELDS})
        iterator._workers_status = fresh._workers_status
        iterator._shutdown, iterator._worker_pids_set = False, True
        self.adopt(iterator._workers)


def _forget(iterator: Any) -> None:
    """Have torch take its workers for shut down."""
    if iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
    iterator._shutdown, iterator._worker_pids_set = True, False
