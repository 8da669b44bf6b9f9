"""Keeping the workers' copies of a dataset up to date, where our settings would let them go stale.

The script's own settings are left as they are, and the watcher is only told.
"""

import time
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory

from autotune.inside.guest.asked import asked_of
from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.walk import roots_of, state_of
from autotune.wire.applying import Wishes
from autotune.wire.delivery import StateChange

_MIN_INTERVAL_S, _TIME_SHARE = 0.25, 0.005  # for the looks that may be left out


def is_made_persistent(loader: TorchLoader, state: LoaderState, wishes: Wishes) -> bool:
    """Whether its workers persist because of tuning, even if by the script's own flag."""
    name = "persistent_workers"
    was_off = not state.own.persistent_workers or wishes.tuned_from.get(name) is False
    return state.is_tuned and loader.persistent_workers and (was_off or name in wishes.passed)


def is_given_workers(loader: TorchLoader, state: LoaderState) -> bool:
    return state.is_tuned and loader.num_workers > 0 and not state.own.num_workers


class WorkersCopy:
    """What the dataset was like when a set of workers started."""

    def __init__(self, loader: TorchLoader) -> None:
        self._look(loader)
        self._at_start = self._now

    def _look(self, loader: TorchLoader) -> None:
        began = time.perf_counter()
        self._now = state_of(**roots_of(loader))
        self._due_at = began + max(_MIN_INTERVAL_S, (time.perf_counter() - began) / _TIME_SHARE)

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due_at

    def changes(self, loader: TorchLoader) -> tuple[StateChange, ...]:
        self._look(loader)
        return self._now.changes_since(self._at_start)


def end_persistent_workers(loader: TorchLoader, iterator: Any) -> None:
    """The loader then starts new ones, as it would have without persistence."""
    iterator._shutdown_workers()
    loader._iterator = None


def go_on_without_workers(iterator: Any) -> Any:
    """Have the iterator of a map-style dataset read the rest of its epoch itself.

    Return the fetcher that does so. The batches that the workers owed are read again.
    """
    asked = asked_of(iterator)
    indices = chain(
        [asked[number] for number in sorted(iterator._task_info)], iterator._sampler_iter
    )
    options = (iterator._auto_collation, iterator._collate_fn, iterator._drop_last)
    fetcher = _DatasetKind.create_fetcher(iterator._dataset_kind, iterator._dataset, *options)  # type: ignore[no-untyped-call]
    finish: Callable[[Any], Any] = pin_memory if iterator._pin_memory else lambda batch: batch
    iterator._shutdown_workers()
    iterator._next_data = lambda: finish(fetcher.fetch(next(indices)))
    return fetcher
