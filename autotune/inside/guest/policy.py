"""The policy of `run`. The script keeps torch's iterators, and no fault of ours reaches it."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.inside.guest import applying, asked, copies, recovery
from autotune.inside.guest.trainer import WatchedTrainer
from autotune.inside.hooks.deliveries import COMPARED_ITERATIONS, DeliveryLog
from autotune.inside.hooks.follower import Policy, follower
from autotune.inside.hooks.ledger import Ledger, LedgerRow, LoaderState, Step
from autotune.inside.hooks.marks import is_safe_to_measure
from autotune.inside.hooks.other_work import (
    announce_trainer,
    is_a_trainers_helper,
    is_other_program,
)
from autotune.inside.hooks.patches import ByIdentity, is_being_spawned
from autotune.inside.hooks.settings import Iterate, TorchLoader, length_of
from autotune.inside.hooks.tracer import Tracer
from autotune.inside.hooks.workers import WorkerSet, await_death, with_workers, worker_sets
from autotune.inside.patching import around
from autotune.wire import real_run
from autotune.wire.appending import append
from autotune.wire.applying import LoaderMark
from autotune.wire.frames import frames_of, user_location
from autotune.wire.heartbeat import HeartbeatFile, Phase

_quietly = contextlib.suppress(Exception)


def install() -> None:
    """The start-up hook calls this once the script has imported torch."""
    plan = real_run.RunPlan.from_text(os.environ[real_run.RUN_VARIABLE])
    if is_other_program():
        _restore_variables(plan)
        return
    guest = Guest(plan)
    follower.install(guest, plan.sought if plan.wishes.settings else None)
    around(_BaseDataLoaderIter, "__next__", guest.next)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=guest.forget_parent)
    asked.install()
    if plan.recovers:
        recovery.install()
    if plan.folder and is_being_spawned():
        sys.excepthook = partial(_note_start_error, sys.excepthook, Path(plan.folder))


def _restore_variables(plan: real_run.RunPlan) -> None:
    for name, value in plan.replaced_env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _note_start_error(own: Callable[..., Any], folder: Path, *error: Any) -> None:
    with _quietly:
        append(
            folder / real_run.START_ERRORS_FILE,
            "".join(traceback.format_exception(*error)).encode(),
        )
    own(*error)


def _trace_worker(heartbeats: HeartbeatFile, worker: int, dataset: Any) -> None:
    tracer = Tracer(heartbeats, worker, dataset, is_guest=True)
    tracer.install()

    def note_unsent(own: Callable[..., None], *arguments: Any) -> None:
        tracer.note(real_run.Unsent(traceback.format_exc()))
        own(*arguments[-2:])  # it is a static method

    around(Queue, "_on_queue_feeder_error", note_unsent)


class _Watched(NamedTuple):
    """What is kept beside one of torch's iterators."""

    mark: LoaderMark
    row: LedgerRow
    log: DeliveryLog
    tracer: Tracer | None = None  # if it has no workers
    copy: copies.WorkersCopy | None = None  # if its workers persist, or are of our giving
    given_to: "weakref.ref[TorchLoader] | None" = None  # the loader, in that second case


class Guest(Policy):
    is_guest = True

    def __init__(self, plan: real_run.RunPlan) -> None:
        self._plan = plan
        self._shuffles = False  # so a later loader that does not is no new training loader
        self.forget_parent()

    def forget_parent(self) -> None:
        follower.ledger = Ledger()
        self._trainer: WatchedTrainer | None = None
        self._is_late: dict[LedgerRow, bool] = {}  # and like a training loader, for each one seen
        self._watched = ByIdentity[_Watched]()  # by iterator
        self._logs: dict[LedgerRow, DeliveryLog] = {}
        self._undone: set[bool] = set()
        self._applied: real_run.Applied | None = None
        self._lock = threading.RLock()

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        announce_trainer(has_stepped=False)
        if state.is_tuned:  # apply them now, so that len(loader) is right from the start
            applying.apply(self._plan.wishes, loader, state, is_new=True)

    def withdrawn(self, loader: TorchLoader, state: LoaderState) -> None:
        applying.restore(loader, state)

    def stepped(self, step: Step) -> None:
        if not (trainer := self._trainer):
            return
        trainer.heartbeat.progress += 1
        if not trainer.counters.has_stepped:
            announce_trainer(has_stepped=True)
        trainer.progress.add_step(step)
        if step.is_proof and (row := step.last):
            row.update(trains=True)
            trainer.note(real_run.LoaderSeen(row.number, row.use))
            is_found = any(one.is_tuned and one.is_in_step for one in self._is_late)
            is_missed = not row.is_tuned and (self._is_late[row] or not is_found)
            if is_missed and self._plan.wishes.changes_anything:
                trainer.note(real_run.Unrecognised(row.use.location))

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        workers = live = None
        with _quietly, self._lock:
            if row := self._begin_iteration(loader, state):
                live = self._live_and_up_to_date(loader, state, row)
                workers = self._worker_set(loader, row, live)
        if not (workers and row and (trainer := self._trainer)):
            return own(loader)
        started_ns, waiter = time.perf_counter_ns(), workers.heartbeats.of(None)
        is_borrowed, waiter.phase = not loader.num_workers, Phase.WAITING
        try:
            if live is not None:
                return own(loader)
            return self._start(own, loader, workers, _Watched(state.mark, row, self._logs[row]))
        finally:
            waiter.phase = Phase.IDLE
            trainer.heartbeat.progress += 1
            trainer.progress.add_wait(row, started_ns)
            if is_borrowed:
                trainer.put_back(workers)

    def _begin_iteration(self, loader: TorchLoader, state: LoaderState) -> LedgerRow | None:
        """Return its row, if it is to be watched."""
        applied = None
        if state.is_tuned and state.iterations == 1:
            applied = applying.apply_and_read_back(self._plan.wishes, loader, state)
        if is_being_spawned() or not self._plan.folder:
            return None
        if not (self._trainer or state.is_tuned) and is_a_trainers_helper():
            return None
        self._trainer = trainer = self._trainer or WatchedTrainer(Path(self._plan.folder))
        if applied and applied != self._applied:
            self._applied = applied
            trainer.note(applied)
        row = follower.ledger.row(state)
        if row not in self._is_late or (applied and _has_other_batches(loader, row)):
            self._describe(loader, state, row)
            trainer.note(real_run.LoaderSeen(row.number, row.use))
        trainer.progress.begin_iteration(row, _batch_count(loader, state), self._is_late[row])
        return row

    def _live_and_up_to_date(self, loader: TorchLoader, state: LoaderState, row: LedgerRow) -> Any:
        """Return the iterator whose workers persist, unless they had to be ended."""
        assert self._trainer
        live, trainer = _live_iterator(loader), self._trainer
        log = self._logs.setdefault(row, DeliveryLog(row, trainer.rank, trainer.note))
        log.begin(loader, trainer.counters.epoch, loader.num_workers, live is not None)
        watched = self._watched.get(live) if live is not None else None
        is_ours = copies.is_made_persistent(loader, state, self._plan.wishes)
        if not (watched and watched.copy and (is_ours or watched.copy.is_due)):
            return live
        changes = watched.copy.changes(loader)
        if not (changes and is_ours):
            log.add_changes(changes, is_in_mid_epoch=False)
            return live
        copies.end_persistent_workers(loader, live)
        self._note_undone(real_run.Undone(changes[0], trainer.counters.epoch))
        return None

    def _note_undone(self, note: real_run.Undone) -> None:
        if self._trainer and note.is_in_mid_epoch not in self._undone:
            self._undone.add(note.is_in_mid_epoch)
            self._trainer.note(note)

    def _take_back_workers_if_stale(self, iterator: Any, watched: _Watched) -> None:
        """A script without workers may change its dataset at any step, and see that at once."""
        loader = watched.given_to() if watched.given_to else None
        if loader is None or not (watched.copy and watched.copy.is_due and iterator._task_info):
            return
        changes = [one for one in watched.copy.changes(loader) if one.is_surely_a_setting]
        if not (changes and self._trainer and (state := follower.loaders.get(loader))):
            return
        is_at_once, watched = recovery.is_possible(loader), watched._replace(given_to=None)
        if is_at_once and (workers := worker_sets.get(iterator)):
            fetcher = copies.go_on_without_workers(iterator)
            watched = watched._replace(tracer=_resting_tracer(workers, loader, fetcher))
        self._watched[iterator], loader._iterator = watched, None
        wishes = self._plan.wishes
        without_workers = replace(wishes, settings=wishes.settings | {"num_workers": 0})
        self._plan = replace(self._plan, wishes=without_workers)  # also for a loader built anew
        applying.apply(without_workers, loader, state)
        self._note_undone(
            real_run.Undone(changes[0], self._trainer.counters.epoch, True, is_at_once)
        )

    def _describe(self, loader: TorchLoader, state: LoaderState, row: LedgerRow) -> None:
        site = state.site
        is_likely = torch.is_grad_enabled() and not site.is_for_evaluation()
        trains = row.is_tuned or (is_likely and (site.shuffles or not self._is_late))
        row.describe(loader, trains)
        row.update(iterated_at=user_location(frames_of(sys._getframe())))
        method = row.use.settings.multiprocessing_context or multiprocessing.get_start_method(True)
        method = method or multiprocessing.get_all_start_methods()[0]
        row.update(settings=row.use.settings.but(multiprocessing_context=method))
        self._is_late[row] = is_likely and state.is_late and (trains or not self._shuffles)
        self._shuffles |= trains and site.shuffles

    def _worker_set(self, loader: TorchLoader, row: LedgerRow, live: Any) -> WorkerSet | None:
        assert self._trainer
        if live is None and not loader.num_workers:
            return self._trainer.borrow(row)
        if live is None:
            recovers = self._plan.recovers and recovery.is_possible(loader)
            return self._trainer.new_set(
                row, recovery.ReplaceableWorkers if recovers else WorkerSet
            )
        if workers := worker_sets.get(live) if self._watched.get(live) else None:
            workers.iterations += 1
        return workers

    def _start(
        self, own: Iterate, loader: TorchLoader, workers: WorkerSet, watched: _Watched
    ) -> Iterator[Any]:
        """Have the loader make a new iterator, whose reads show in the heartbeats."""
        if loader.num_workers:
            made = workers.start(loader, partial(own, loader), _trace_worker, is_guest=True)
        else:
            made = own(loader)
        with _quietly:
            iterator = _own_iterator(made)
            if (fetcher := getattr(iterator, "_dataset_fetcher", None)) is not None:
                watched = watched._replace(tracer=_resting_tracer(workers, loader, fetcher))
            self._watched[iterator] = watched
            state = follower.loaders.get(loader)
            if state and copies.is_given_workers(loader, state):
                watched = watched._replace(given_to=weakref.ref(loader))
            if watched.given_to or (loader.num_workers and loader.persistent_workers):
                self._watched[iterator] = watched._replace(copy=copies.WorkersCopy(loader))
        return made  # type: ignore[no-any-return]

    def next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        if (watched := self._watched.get(iterator)) and watched.given_to:
            with _quietly:
                self._take_back_workers_if_stale(iterator, watched)
            watched = self._watched.get(iterator)
        trainer = self._trainer
        if not (watched and trainer):
            return own(iterator)
        if workers := worker_sets.get(iterator):
            return _timed_next(own, iterator, watched, workers, trainer)
        if tracer := watched.tracer:
            with _quietly:
                borrowed = trainer.borrow(watched.row)
                tracer.show_on(borrowed.heartbeats)
                workers = borrowed
        if not (tracer and workers):
            return own(iterator)
        try:
            return _timed_next(own, iterator, watched, workers, trainer)
        finally:
            tracer.is_on = False
            trainer.put_back(workers)


def _resting_tracer(workers: WorkerSet, loader: TorchLoader, fetcher: Any) -> Tracer:
    tracer = Tracer(workers.heartbeats, None, loader.dataset, is_guest=True)
    tracer.trace(fetcher)
    tracer.dataset, tracer.is_on = None, False  # the dataset may hold the iterator
    return tracer


def _last_indices(iterator: Any, watched: _Watched) -> Any:
    if watched.tracer:
        return watched.tracer.indices
    return asked.asked_of(iterator).get(getattr(iterator, "_rcvd_idx", 0) - 1)


def _timed_next(
    own: Callable[[Any], Any],
    iterator: Any,
    watched: _Watched,
    workers: WorkerSet,
    trainer: WatchedTrainer,
) -> Any:
    waiter, started_ns = workers.heartbeats.of(None), time.perf_counter_ns()
    waiter.phase = Phase.WAITING
    try:
        batch = own(iterator)
        waiter.progress += 1
        waiter.batches += 1
    except StopIteration:  # any other exception is no progress
        waiter.progress += 1
        follower.ledger.end_iteration(watched.mark)
        with _quietly:
            if watched.log.latest.iteration <= COMPARED_ITERATIONS:
                watched.log.end(iterator._dataset, is_complete=True)
        raise
    except Exception as error:
        await_death(error, getattr(iterator, "_workers", ()))
        raise
    finally:
        waiter.phase = Phase.IDLE
        trainer.heartbeat.progress += 1
    with _quietly:
        follower.ledger.add_batch(watched.mark, watched.row)
        trainer.progress.add_batch(watched.row, batch, started_ns)
        indices = _last_indices(iterator, watched) if watched.log.wants_batch else None
        watched.log.add_batch(batch, iterator._dataset, indices)
    return batch


def _has_other_batches(loader: TorchLoader, row: LedgerRow) -> bool:
    """A script may build its loader anew with another batch size, as its images grow."""
    return bool(loader.batch_size) and loader.batch_size != row.use.settings.batch_size


def _batch_count(loader: TorchLoader, state: LoaderState) -> int | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    sampler = loader._index_sampler
    return length_of(sampler) if is_safe_to_measure(sampler) else state.length


def _live_iterator(loader: TorchLoader) -> Any:
    """Return the iterator whose workers persist from the last epoch."""
    persists = loader.persistent_workers and loader.num_workers
    return _own_iterator(getattr(loader, "_iterator", None)) if persists else None


def _own_iterator(made: Any) -> Any:
    """Return torch's iterator, if this is one or holds one."""
    found = made if isinstance(made, _BaseDataLoaderIter) else with_workers(made)
    return found if isinstance(found, _BaseDataLoaderIter) else None
