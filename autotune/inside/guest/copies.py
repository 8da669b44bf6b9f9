"""Keeping the workers' copies of a dataset up to date where our settings would let them go stale.

The script's own settings are left as they are, and the watcher is only told.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory

from autotune.inside.guest import applying, recovery
from autotune.inside.guest.asked import asked_of
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.walk import Walk, roots_of
from autotune.inside.hooks.workers import kept_with
from autotune.wire.applying import Wishes
from autotune.wire.delivery import StateChange
from autotune.wire.real_run import RunPlan, Undone

_MIN_INTERVAL_S, _TIME_SHARE = 0.25, 0.005  # for the looks that may be left out


def next_look_at(began: float) -> float:
    """Call this after a look at some state, so that such looks take little of the time."""
    return began + max(_MIN_INTERVAL_S, (time.perf_counter() - began) / _TIME_SHARE)


class DatasetCopy:
    """What the dataset was like when a set of workers started."""

    def __init__(self, loader: TorchLoader, are_ours: bool) -> None:
        self.loader = weakref.ref(loader)
        self.are_ours = are_ours  # the script itself has no workers
        walk = self._look(loader)
        self._at_start, self._settings = walk.state, list(walk.settings())

    def _look(self, loader: TorchLoader) -> Walk:
        began = time.perf_counter()
        walk = Walk(roots_of(loader), is_thorough=True)
        self._due_at = next_look_at(began)
        return walk

    def is_due(self) -> bool:
        """A setting that is assigned to shows at once. Other changes need a whole look."""
        if any(one.has_changed for one in self._settings):
            self._settings = [one for one in self._settings if not one.has_changed]
            return True
        return time.perf_counter() >= self._due_at

    def changes(self, loader: TorchLoader) -> tuple[StateChange, ...]:
        return self._look(loader).state.changes_since(self._at_start)


def _copy_of(iterator: Any) -> DatasetCopy | None:
    copy: DatasetCopy | None = kept_with(iterator).get(DatasetCopy)
    return copy


def _place(state: LoaderState) -> int | None:
    return None if state.is_tuned else state.other


class CopyKeeper:
    """``note`` gets the first of each kind of undoing."""

    def __init__(self, plan: RunPlan, note: Callable[[Undone], None]) -> None:
        self._wishes: dict[int | None, Wishes] = {None: plan.wishes}
        self._wishes.update(enumerate(one.wishes for one in plan.sought.others))
        self._note, self._told = note, set[bool]()

    def wishes(self, state: LoaderState) -> Wishes | None:
        """Return what the file asks for this loader, less what has been taken back."""
        is_in_file = state.is_tuned or state.other is not None
        return self._wishes[_place(state)] if is_in_file else None

    def started(self, loader: TorchLoader, state: LoaderState, iterator: Any) -> None:
        are_ours = bool(self.wishes(state)) and not state.own.num_workers
        if loader.num_workers and (are_ours or loader.persistent_workers):
            kept_with(iterator)[DatasetCopy] = DatasetCopy(loader, are_ours)

    def before_epoch(
        self, loader: TorchLoader, state: LoaderState, iterator: Any
    ) -> tuple[StateChange, ...]:
        """End stale workers that persist because of us. Return what others will miss."""
        copy = _copy_of(iterator)
        if not self._is_made_persistent(state):
            return copy.changes(loader) if copy and copy.is_due() else ()
        changes = copy.changes(loader) if copy else ()
        if changes or not copy:
            iterator._shutdown_workers()
            loader._iterator = None  # so it starts new ones, as it would without persistence
        if changes:
            self._tell(Undone(changes[0]))
        return ()

    def _is_made_persistent(self, state: LoaderState) -> bool:
        """Tuning may also have done that through the script's own flag."""
        if not (wishes := self.wishes(state)):
            return False
        name = "persistent_workers"
        was_off = not state.own.persistent_workers or wishes.tuned_from.get(name) is False
        return was_off or name in wishes.passed

    def before_batch(self, iterator: Any) -> Any:
        """Take our workers back if the dataset has changed, which its script would see at once.

        Return the fetcher that reads in their place, if they are ended now.
        """
        copy = _copy_of(iterator)
        if not (copy and copy.are_ours and iterator._task_info and copy.is_due()):
            return None
        if (loader := copy.loader()) is None or not (state := follower.loaders.get(loader)):
            return None
        if not (changes := [one for one in copy.changes(loader) if one.is_surely_a_setting]):
            return None
        del kept_with(iterator)[DatasetCopy]
        fetcher = _go_on_without_workers(iterator) if recovery.is_possible(loader) else None
        wishes = self._wishes[_place(state)]
        wishes = replace(wishes, settings=wishes.settings | {"num_workers": 0})
        self._wishes[_place(state)] = wishes
        loader._iterator = None
        applying.apply(wishes, loader, state)
        self._tell(Undone(changes[0], is_in_mid_epoch=True, is_at_once=fetcher is not None))
        return fetcher

    def _tell(self, note: Undone) -> None:
        if note.is_in_mid_epoch not in self._told:
            self._told.add(note.is_in_mid_epoch)
            self._note(note)


def _go_on_without_workers(iterator: Any) -> Any:
    """Have the iterator read the rest of its epoch itself, first the batches that were owed."""
    asked = asked_of(iterator)
    owed = [asked[number] for number in sorted(iterator._task_info)]
    indices = chain(owed, iterator._sampler_iter)
    options = (iterator._auto_collation, iterator._collate_fn, iterator._drop_last)
    create: Any = _DatasetKind.create_fetcher
    fetcher = create(iterator._dataset_kind, iterator._dataset, *options)
    finish: Callable[[Any], Any] = pin_memory if iterator._pin_memory else lambda batch: batch
    iterator._shutdown_workers()
    iterator._next_data = lambda: finish(fetcher.fetch(next(indices)))
    return fetcher
