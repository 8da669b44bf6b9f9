"""The hooks of a real run. The script keeps torch's iterators, and no fault of ours reaches it."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.inside.hooks.marks import draws
from autotune.inside.hooks.patches import around, install_hooks, is_being_spawned
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.inside.hooks.worker_deaths import await_death
from autotune.inside.loader.base import Iterate
from autotune.inside.loader.workers import with_workers
from autotune.inside.real_run import recovery
from autotune.inside.real_run.pace import Family
from autotune.inside.real_run.tracing import GuestStart, GuestTracer
from autotune.inside.real_run.trainer import Channel, Trainer
from autotune.inside.real_run.tuned import Role, TunedLoader, current_settings, role_of
from autotune.wire.appending import append
from autotune.wire.heartbeat import Phase
from autotune.wire.real_run import RUN_VARIABLE, START_ERRORS_FILE, LoaderSeen, NotApplied, RunPlan
from autotune.wire.whole_run import LoaderUse

_MAX_FAMILIES = 1024
_quietly = contextlib.suppress(Exception)


def install() -> None:
    """The start-up hook calls this once the script has imported torch."""
    plan = RunPlan.from_text(os.environ[RUN_VARIABLE])
    guest = Guest(plan)
    install_hooks(guest)
    around(_BaseDataLoaderIter, "__next__", guest.next)
    if plan.recovers:
        recovery.install()
    if plan.folder and is_being_spawned():
        sys.excepthook = partial(_note_start_error, sys.excepthook, Path(plan.folder))


def _note_start_error(own: Callable[..., Any], folder: Path, *error: Any) -> None:
    with _quietly:
        append(folder / START_ERRORS_FILE, "".join(traceback.format_exception(*error)).encode())
    own(*error)


class Guest:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._tuned = plan, TunedLoader(plan)
        self._trainer: Trainer | None = None
        self._families: dict[object, Family] = {}
        self._shuffles = False  # so a later loader that does not is no new training loader
        self._watched_kinds: set[type] = set()
        self._lock, self._local = threading.RLock(), threading.local()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_parent)

    def _forget_parent(self) -> None:
        self._trainer, self._families, self._lock = None, {}, threading.RLock()

    def built(self, loader: TorchLoader) -> None:
        with _quietly:
            if not get_worker_info():
                self._tuned.built(loader, bool(self._trainer and self._trainer.counters.batches))

    def length(self, own: Callable[..., int], loader: TorchLoader) -> int:
        with _quietly:
            self._tuned.used(loader)
        return own(loader)

    def backward(self, tensors: Any) -> None:
        if not (trainer := self._trainer):
            return
        trainer.heartbeat.progress += 1
        if family := trainer.pace.add_step():
            family.use = replace(family.use, trains=True)
            trainer.note(LoaderSeen(family.number, family.use))
            is_found = any(one.is_tuned and one.is_in_step for one in self._families.values())
            if self._plan.dataloader and not family.is_tuned and (family.is_late or not is_found):
                trainer.note(NotApplied(family.use.location, None))

    def iterate(self, own: Iterate, loader: TorchLoader) -> Iterator[Any]:
        channel, live = None, _own_iterator(getattr(loader, "_iterator", None))
        if get_worker_info() or getattr(self._local, "loader", None) is loader:
            return own(loader)
        live = live if loader.persistent_workers and loader.num_workers else None
        with _quietly, self._lock:
            self._tuned.used(loader)
            channel = self._begin_pass(loader, live)
        if channel is None:
            return own(loader)
        started_ns, self._local.loader = time.perf_counter_ns(), loader
        channel.heartbeat.phase = Phase.WAITING
        try:
            return own(loader) if live is not None else self._start(own, loader, channel)
        finally:
            channel.heartbeat.phase, self._local.loader = Phase.IDLE, None
            channel.trainer.heartbeat.progress += 1
            channel.trainer.pace.add_wait(channel.family, started_ns)

    def _begin_pass(self, loader: TorchLoader, live: Any) -> Channel | None:
        if is_being_spawned() or not (self._plan.folder and (role := role_of(loader))):
            return None
        self._trainer = trainer = self._trainer or Trainer(Path(self._plan.folder))
        for note in self._tuned.read_back(loader, role):
            trainer.note(note)
        family = self._family(trainer, loader, role)
        is_stream = isinstance(loader.dataset, IterableDataset)
        trainer.pace.begin_pass(family, None if is_stream else length_of(loader._index_sampler))
        if live is None:
            return trainer.lend(family)
        if recovering := vars(live).get("_dltune_recovery"):
            recovering.passes += 1
        return vars(live).get("_dltune_channel")  # type: ignore[no-any-return]

    def _family(self, trainer: Trainer, loader: TorchLoader, role: Role) -> Family:
        is_full = len(self._families) >= _MAX_FAMILIES
        key = (role.site, role.is_tuned, None if is_full else draws(loader))
        if key not in self._families:
            settings = current_settings(loader)
            method = settings.multiprocessing_context or multiprocessing.get_start_method(True)
            method = method or multiprocessing.get_all_start_methods()[0]
            settings = settings.but(multiprocessing_context=method)
            is_likely = torch.is_grad_enabled() and not role.is_for_evaluation
            trains = role.is_tuned or (is_likely and (role.site.shuffles or not self._families))
            can_replay = not isinstance(loader.dataset, IterableDataset)
            use = LoaderUse(role.site.location, settings, trains, can_replay)
            is_late = is_likely and role.is_late and (trains or not self._shuffles)
            self._shuffles |= trains and role.site.shuffles
            family = Family(len(self._families), use, role.is_tuned, is_late)
            self._families[key] = family
            trainer.note(LoaderSeen(family.number, use))
        return self._families[key]

    def _start(self, own: Iterate, loader: TorchLoader, channel: Channel) -> Iterator[Any]:
        """Have the loader make a new iterator, whose reads show on the channel."""
        own_init, files = loader.worker_init_fn, channel.heartbeats
        recovers = self._plan.recovers and recovery.is_possible(loader)
        channel.expect_workers(loader.num_workers)
        loader.worker_init_fn = GuestStart(files.folder, files.rank, files.name, own_init)
        try:
            with recovery.starting() if recovers else contextlib.nullcontext():
                made = own(loader)
            with _quietly:
                if (iterator := _own_iterator(made)) is not None:
                    self._adopt(iterator, loader, channel)
                    if recovers:
                        iterator._dltune_recovery = recovery.Recovery(loader, channel)
        finally:
            loader.worker_init_fn = own_init
        return made

    def _adopt(self, iterator: Any, loader: TorchLoader, channel: Channel) -> None:
        iterator._dltune_channel = channel
        if workers := getattr(iterator, "_workers", None):
            channel.adopt(workers)
            if type(iterator) not in self._watched_kinds:
                self._watched_kinds.add(type(iterator))
                around(type(iterator), "_shutdown_workers", _shut_down)
        else:
            channel.expect_workers(0)
            GuestTracer(channel.heartbeats, None, loader.dataset).trace(iterator._dataset_fetcher)

    def next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        channel: Channel | None = iterator.__dict__.get("_dltune_channel")
        if channel is None or channel.trainer is not self._trainer:
            return own(iterator)
        heartbeat, started_ns = channel.heartbeat, time.perf_counter_ns()
        heartbeat.phase = Phase.WAITING
        try:
            batch = own(iterator)
            heartbeat.progress += 1
        except StopIteration:  # any other exception is no progress
            heartbeat.progress += 1
            raise
        except Exception as error:
            await_death(error, getattr(iterator, "_workers", ()))
            raise
        finally:
            heartbeat.phase = Phase.IDLE
            channel.trainer.heartbeat.progress += 1
        with _quietly:
            channel.trainer.pace.add_batch(channel.family, batch, started_ns)
        return batch


def _own_iterator(made: Any) -> Any:
    """Return torch's iterator, if this is one or holds one."""
    found = made if isinstance(made, _BaseDataLoaderIter) else with_workers(made)
    return found if isinstance(found, _BaseDataLoaderIter) else None


def _shut_down(own: Callable[[Any], None], iterator: Any) -> None:
    fields = iterator.__dict__
    channel: Channel | None = fields.pop("_dltune_channel", None)
    if channel is None or os.getpid() != channel.trainer.pid:
        own(iterator)
        return
    recovering = fields.pop("_dltune_recovery", None)
    if not recovering:  # otherwise a death has done no harm, as no more batches are wanted
        channel.note_deaths()
    channel.told.is_closing = True
    if recovering:
        recovering.shut_down(own, iterator)
    else:
        own(iterator)
