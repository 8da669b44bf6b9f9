"""The policy of `run --adapt`: that of `run`, with a meter and a steering for each loader."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter as PlainIterator

from autotune.inside.adapting import known_torch, resizable
from autotune.inside.adapting.first_workers import AddedWorkers, FirstWorkersSteering
from autotune.inside.adapting.metering import LoaderTimer, LoadTimer, LoopClock
from autotune.inside.adapting.steering import Steering, WorkersSteering
from autotune.inside.guest import policy, recovery
from autotune.inside.guest.iterators import WatchedIterator, own_iterator, trace_worker
from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow, LoaderState
from autotune.inside.hooks.settings import Iterate, TorchLoader
from autotune.inside.hooks.time_ledger import Doing, TimeSpan
from autotune.inside.hooks.workers import Trace, WorkerSet
from autotune.inside.patching import around
from autotune.wire.adapting import MAX_ADAPTED_LOADERS, Metered, MeterFile, UnknownTorch
from autotune.wire.real_run import RunPlan

_quietly = contextlib.suppress(Exception)


def install() -> None:
    policy.install(AdaptingGuest if known_torch.is_known() else OnlyWatching)


class OnlyWatching(policy.Guest):
    _has_said_so = False

    def _watch(self, *arguments: Any) -> Iterator[Any]:
        if self._trainer and not self._has_said_so:
            self._has_said_so = True
            self._trainer.note(UnknownTorch(str(torch.__version__)))
        return super()._watch(*arguments)


def _why_not(loader: TorchLoader, state: LoaderState) -> str | None:
    if not recovery.reads_by_index(loader):
        is_stream = isinstance(loader.dataset, IterableDataset)
        return (
            "each worker has its own part of the stream" if is_stream else "it has its own iterator"
        )
    return "a dataset reads it" if state.is_inner else None


class AdaptingGuest(policy.Guest):
    replaceable = resizable.ResizableWorkers

    def __init__(self, plan: RunPlan) -> None:
        super().__init__(replace(plan, recovers=True))

    def patch(self) -> None:
        super().patch()
        resizable.install()
        for kind in (WorkersIterator, PlainIterator):
            around(kind, "_next_index", self._draw)

    def forget_parent(self) -> None:
        super().forget_parent()
        self._meters: MeterFile | None = None
        self._steerings: dict[LedgerRow, Steering] = {}
        self._timers: dict[LedgerRow, LoaderTimer] = {}
        self._steered = ByIdentity[Steering]()  # by iterator
        self._loop, self._starting = LoopClock(), threading.local()

    def _begin_iteration(
        self, loader: TorchLoader, state: LoaderState, applies: bool
    ) -> LedgerRow | None:
        row = super()._begin_iteration(loader, state, applies)
        if row and row.number < MAX_ADAPTED_LOADERS:
            with _quietly:
                if row not in self._steerings:
                    self._steerings[row] = self._new_steering(loader, state, row)
                self._steerings[row].begin_epoch(policy.batch_count(loader, state))
        return row

    def _new_steering(self, loader: TorchLoader, state: LoaderState, row: LedgerRow) -> Steering:
        trainer, times = self._trainer, follower.ledger.times
        assert trainer
        if not self._meters:
            self._meters = MeterFile(trainer.folder, trainer.rank, trainer.pid)
            times.on_span = partial(self._add_span, times.on_span)
        meter = self._meters.of(row.number)
        self._timers[row] = LoaderTimer(meter, self._loop)
        if why_not := _why_not(loader, state):
            steering = Steering(loader, row, meter, trainer.note, why_not)
        elif loader.num_workers:
            steering = WorkersSteering(loader, row, meter, trainer.note)
        else:
            new_set = partial(trainer.new_set, row, AddedWorkers)
            steering = FirstWorkersSteering(loader, row, meter, trainer.note)
            steering.start_with(new_set, self._trace(row))
        trainer.note(Metered(row.number, state.mark, loader.num_workers, state.own.num_workers))
        return steering

    def _add_span(self, own: Callable[[TimeSpan], None], span: TimeSpan) -> None:
        own(span)
        self._loop.add(span)
        if span.doing is Doing.WAITING and (timer := self._timers.get(span.accounts[0])):
            timer.add_wait(span)

    def _trace(self, row: LedgerRow) -> Trace:
        if not (self._meters and row in self._timers):
            return trace_worker
        return partial(trace_worker, wrappers=[partial(LoadTimer, self._meters.place, row.number)])

    def _start(
        self, own: Iterate, loader: TorchLoader, workers: WorkerSet, watched: WatchedIterator
    ) -> Iterator[Any]:
        """An iterator with workers draws its first indices as it is made."""
        steering = self._steerings.get(watched.row)
        self._starting.steering = steering = (
            steering if steering and steering.fits(loader) else None
        )
        try:
            made = super()._start(own, loader, workers, watched)
        finally:
            self._starting.steering = None
        with _quietly:
            if steering:
                steering.started(loader, iterator := own_iterator(made))
                self._steered[iterator] = steering
        return made

    def _draw(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        steering = self._steered.get(iterator) or getattr(self._starting, "steering", None)
        return steering.draw(own, iterator) if steering else own(iterator)

    def _next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        steering, watched = self._steered.get(iterator), self._watched.get(iterator)
        if not (steering and watched):
            return super()._next(own, iterator)
        batch = super()._next(partial(steering.next, own), iterator)
        with _quietly:
            self._timers[watched.row].add_batch(batch)
        return batch
