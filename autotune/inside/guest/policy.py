"""The policy of `run`. The script keeps torch's iterators, and no fault of ours reaches it."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.inside.guest import applying, asked, recovery, skipping
from autotune.inside.guest.copies import CopyKeeper
from autotune.inside.guest.iterators import (
    WatchedIterator,
    own_iterator,
    resting_tracer,
    timed_next,
    trace_worker,
)
from autotune.inside.guest.trainer import WatchedTrainer
from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.deliveries import DeliveryLog
from autotune.inside.hooks.follower import Policy, follower
from autotune.inside.hooks.ledger import Ledger, LedgerRow, LoaderState, Step
from autotune.inside.hooks.marks import is_safe_to_measure
from autotune.inside.hooks.other_work import (
    announce_trainer,
    is_a_trainers_helper,
    is_other_program,
)
from autotune.inside.hooks.patches import is_being_spawned, new_iterator
from autotune.inside.hooks.settings import Iterate, TorchLoader, default_start_method, length_of
from autotune.inside.hooks.time_ledger import Wait
from autotune.inside.hooks.workers import Trace, WorkerSet, worker_sets
from autotune.inside.patching import around
from autotune.wire import real_run
from autotune.wire.appending import append
from autotune.wire.delivery import StateChange
from autotune.wire.frames import frames_of, user_location
from autotune.wire.heartbeat import Phase

_quietly = contextlib.suppress(Exception)
_UNFED_STEPS = 3
_inherited: list[Ledger] = []  # they may hold CUDA events, which a forked process must not free


def install(kind: "type[Guest] | None" = None) -> None:
    """The start-up hook calls this once the script has imported torch."""
    plan = real_run.RunPlan.from_text(os.environ[real_run.RUN_VARIABLE])
    if is_other_program():
        _restore_variables(plan)
        return
    (kind or Guest)(plan).patch()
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


class Guest(Policy):
    is_guest = True
    replaceable = recovery.ReplaceableWorkers

    def __init__(self, plan: real_run.RunPlan) -> None:
        self._plan, self._copies = plan, CopyKeeper(plan, self._note_undone)
        self._shuffles = False  # so a later loader that does not is no new training loader
        self.forget_parent()

    def patch(self) -> None:
        plan = self._plan
        follower.install(self, plan.sought if plan.wishes.settings or plan.sought.others else None)
        around(_BaseDataLoaderIter, "__next__", self.next)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget_parent)
        asked.install()
        if plan.recovers:
            recovery.install()

    def forget_parent(self) -> None:
        _inherited.append(follower.ledger)
        follower.ledger = Ledger()
        self._trainer: WatchedTrainer | None = None
        self._is_late: dict[LedgerRow, bool] = {}  # and like a training loader, for each one seen
        self._watched = ByIdentity[WatchedIterator]()  # by iterator
        self._logs: dict[LedgerRow, DeliveryLog] = {}
        self._applied: dict[int | None, real_run.Applied] = {}  # by its place among the others
        self._skip_watches = ByIdentity[skipping.SkipWatch]()  # by iterator, until the first step
        self._replacements = ByIdentity[Iterator[Any]]()  # by the iterator that the script holds
        self._has_stepped, self._unfed_steps = False, 0
        self._lock = threading.RLock()

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        announce_trainer(has_stepped=False)
        if state.is_tuned and (wishes := self._copies.wishes(state)):
            # Apply them now, so that len(loader) is right from the start.
            applying.apply(wishes, loader, state, is_new=True)

    def withdrawn(self, loader: TorchLoader, state: LoaderState) -> None:
        applying.restore(loader, state)

    def stepped(self, step: Step) -> None:
        if step.batches and not self._has_stepped:
            self._has_stepped, self._skip_watches = True, ByIdentity()
        if not (trainer := self._trainer or self._trainer_without_loader()):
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

    def _trainer_without_loader(self) -> WatchedTrainer | None:
        """A script that makes its own batches is watched from its steps. A few may be a warm-up."""
        self._unfed_steps += 1
        is_due = self._unfed_steps == _UNFED_STEPS and self._plan.folder
        if is_due and not (is_being_spawned() or is_a_trainers_helper()):
            with self._lock:
                self._trainer = self._trainer or WatchedTrainer(Path(self._plan.folder or ""))
        return self._trainer

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        row = skip_watch = None
        with _quietly, self._lock:
            was_skipped, state.is_skipped = state.is_skipped, False
            row = self._begin_iteration(loader, state, applies=state.iterations == 1 or was_skipped)
            if not self._has_stepped and skipping.may_be_skipped(loader, state):
                skip_watch = skipping.SkipWatch(loader, state, self._plan.wishes.accumulation)
        made = self._make_iterator(own, loader, state, row)
        with _quietly:
            if skip_watch and row and skipping.accelerate_skips() is None:
                self._skip_watches[own_iterator(made)] = skip_watch
        return made

    def _make_iterator(
        self, own: Iterate, loader: TorchLoader, state: LoaderState, row: LedgerRow | None
    ) -> Iterator[Any]:
        """The workers' copies are kept up to date even where nothing can be watched."""
        missed: tuple[StateChange, ...] = ()
        with _quietly:
            if (live := _live_iterator(loader)) is not None:
                missed = self._copies.before_epoch(loader, state, live)
        starts_workers = getattr(loader, "_iterator", None) is None
        made = self._watch(own, loader, state, row, missed) if row else own(loader)
        with _quietly:
            if starts_workers:
                self._copies.started(loader, state, own_iterator(made))
        return made

    def _watch(
        self,
        own: Iterate,
        loader: TorchLoader,
        state: LoaderState,
        row: LedgerRow,
        missed: tuple[StateChange, ...],
    ) -> Iterator[Any]:
        workers = live = None
        with _quietly, self._lock:
            self._begin_delivery(loader, row, missed)
            live = _live_iterator(loader)
            workers = self._worker_set(loader, row, live)
        if not (workers and (trainer := self._trainer)):
            return own(loader)
        waiter = workers.heartbeats.of(None)
        is_borrowed, waiter.phase = not loader.num_workers, Phase.WAITING
        try:
            with Wait(follower.ledger.times, row, is_start=True):
                if live is not None:
                    return own(loader)
                watched = WatchedIterator(state.mark, row, self._logs[row])
                return self._start(own, loader, workers, watched)
        finally:
            waiter.phase = Phase.IDLE
            trainer.heartbeat.progress += 1
            if is_borrowed:
                trainer.put_back(workers)

    def _begin_iteration(
        self, loader: TorchLoader, state: LoaderState, applies: bool
    ) -> LedgerRow | None:
        """Return its row, if it is to be watched."""
        applied = None
        if applies and (wishes := self._copies.wishes(state)):
            applied = applying.apply_and_read_back(wishes, loader, state)
        if is_being_spawned() or not self._plan.folder:
            return None
        if not (self._trainer or state.is_tuned) and is_a_trainers_helper():
            return None
        self._trainer = trainer = self._trainer or WatchedTrainer(Path(self._plan.folder))
        with _quietly:
            trainer.note_collective_timeout()
        if applied:
            self._note_applied(applied)
        row = follower.ledger.row(state)
        if row not in self._is_late or (applied and _has_other_batches(loader, row)):
            self._describe(loader, state, row)
            trainer.note(real_run.LoaderSeen(row.number, row.use))
        trainer.progress.begin_iteration(row, batch_count(loader, state), self._is_late[row])
        return row

    def _note_applied(self, applied: real_run.Applied) -> None:
        if self._trainer and applied != self._applied.get(applied.other):
            self._applied[applied.other] = applied
            self._trainer.note(applied)

    def _begin_delivery(
        self, loader: TorchLoader, row: LedgerRow, missed: tuple[StateChange, ...]
    ) -> None:
        assert self._trainer
        trainer, has_old_workers = self._trainer, _live_iterator(loader) is not None
        log = self._logs.setdefault(row, DeliveryLog(row, trainer.rank, trainer.note))
        log.begin(loader, trainer.counters.epoch, loader.num_workers, has_old_workers)
        log.add_changes(missed, is_in_mid_epoch=False)

    def _note_undone(self, note: real_run.Undone) -> None:
        if self._trainer:
            self._trainer.note(replace(note, epoch=self._trainer.counters.epoch))

    def _describe(self, loader: TorchLoader, state: LoaderState, row: LedgerRow) -> None:
        site = state.site
        is_likely = torch.is_grad_enabled() and not site.is_for_evaluation()
        is_likely &= state.other is None or not state.is_late
        trains = row.is_tuned or (is_likely and (site.shuffles or not self._is_late))
        row.describe(loader, trains)
        row.update(iterated_at=user_location(frames_of(sys._getframe())))
        method = row.use.settings.multiprocessing_context or default_start_method()
        row.update(settings=row.use.settings.but(multiprocessing_context=method))
        self._is_late[row] = is_likely and state.is_late and (trains or not self._shuffles)
        self._shuffles |= trains and site.shuffles

    def _worker_set(self, loader: TorchLoader, row: LedgerRow, live: Any) -> WorkerSet | None:
        assert self._trainer
        if live is None and not loader.num_workers:
            return self._trainer.borrow(row)
        if live is None:
            recovers = self._plan.recovers and recovery.is_possible(loader)
            return self._trainer.new_set(row, self.replaceable if recovers else WorkerSet)
        if workers := worker_sets.get(live) if self._watched.get(live) else None:
            workers.iterations += 1
        return workers

    def _trace(self, row: LedgerRow) -> Trace:
        return trace_worker

    def _start(
        self, own: Iterate, loader: TorchLoader, workers: WorkerSet, watched: WatchedIterator
    ) -> Iterator[Any]:
        """Have the loader make a new iterator, whose reads show in the heartbeats."""
        if loader.num_workers:
            made = workers.start(
                loader, partial(own, loader), self._trace(watched.row), is_guest=True
            )
        else:
            made = own(loader)
        with _quietly:
            iterator = own_iterator(made)
            if (fetcher := getattr(iterator, "_dataset_fetcher", None)) is not None:
                watched = watched._replace(tracer=resting_tracer(workers, fetcher))
            self._watched[iterator] = watched
        return made  # type: ignore[no-any-return]

    def next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        skip_watch = self._skip_watches.get(iterator)
        if skip_watch and skip_watch.is_skipping:
            self._give_back_own_workers(iterator, skip_watch)
        if replacement := self._replacements.get(iterator):
            return next(replacement)
        batch = self._next(own, iterator)
        if skip_watch:
            with _quietly:
                skip_watch.add(batch)
        return batch

    def _give_back_own_workers(self, iterator: Any, skip_watch: skipping.SkipWatch) -> None:
        """Start this epoch again in the order in which the script's checkpoint has counted it."""
        loader, state = skip_watch.loader, skip_watch.state
        self._skip_watches.pop(iterator)
        ours, state.is_skipped = loader.num_workers, True
        with _quietly:
            if wishes := self._copies.wishes(state):
                self._note_applied(applying.apply_and_read_back(wishes, loader, state))
        if loader.num_workers == ours:  # the last run had as many
            return
        if ours:
            iterator._shutdown_workers()
        loader._iterator, row = None, follower.ledger.row(state)
        start = partial(self._make_iterator, new_iterator, loader, state, row)
        self._replacements[iterator] = skip_watch.start_again(start)

    def _next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        watched, workers = self._watched.get(iterator), worker_sets.get(iterator)
        trainer = self._trainer
        with _quietly:
            if (fetcher := self._copies.before_batch(iterator)) and watched and workers:
                watched = watched._replace(tracer=resting_tracer(workers, fetcher))
                self._watched[iterator], workers = watched, None
        if not (watched and trainer):
            return own(iterator)
        if workers:
            return timed_next(own, iterator, watched, workers, trainer)
        if tracer := watched.tracer:
            with _quietly:
                borrowed = trainer.borrow(watched.row)
                tracer.show_on(borrowed.heartbeats)
                workers = borrowed
        if not (tracer and workers):
            return own(iterator)
        try:
            return timed_next(own, iterator, watched, workers, trainer)
        finally:
            tracer.is_on = False
            trainer.put_back(workers)


def _has_other_batches(loader: TorchLoader, row: LedgerRow) -> bool:
    """A script may build its loader anew with another batch size, as its images grow."""
    return bool(loader.batch_size) and loader.batch_size != row.use.settings.batch_size


def batch_count(loader: TorchLoader, state: LoaderState) -> int | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    sampler = loader._index_sampler
    return length_of(sampler) if is_safe_to_measure(sampler) else state.length


def _live_iterator(loader: TorchLoader) -> Any:
    """Return the iterator whose workers persist from the last epoch."""
    persists = loader.persistent_workers and loader.num_workers
    return own_iterator(getattr(loader, "_iterator", None)) if persists else None
