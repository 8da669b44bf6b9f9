"""A loop that resumes by throwing away a stream's first batches, whose order our workers change."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.inside.hooks.batch_references import BatchReferences
from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.settings import TorchLoader
from autotune.wire.frames import running_frames

_FETCHED_AHEAD = 4  # by a loop that keeps only the copies that it has made on the device
_MAX_WATCHED = 1024


def accelerate_skips() -> int | None:
    """Return the batches that accelerate will skip, if one of its loaders is being iterated."""
    frames = (one for one in running_frames() if one.f_code.co_name == "__iter__")
    owners = (getattr(one.f_locals.get("self"), "__dict__", {}) for one in frames)
    return max((one["skip_batches"] or 0 for one in owners if "skip_batches" in one), default=None)


def may_be_skipped(loader: TorchLoader, state: LoaderState) -> bool:
    is_plain = type(loader)._get_iterator is DataLoader._get_iterator
    is_reordered = isinstance(loader.dataset, IterableDataset) and (
        max(1, loader.num_workers) != max(1, state.own.num_workers)
    )
    # A thread that fetches ahead skips nothing.
    is_in_loop = threading.current_thread() is threading.main_thread()
    return state.is_tuned and is_plain and is_reordered and is_in_loop


class SkipWatch:
    """Follows one iteration from before its start, until the script's first step."""

    def __init__(self, loader: TorchLoader, state: LoaderState, batches_per_step: int) -> None:
        self.loader, self.state, self._allowed = loader, state, batches_per_step + _FETCHED_AHEAD
        self._generator = loader.generator or torch.default_generator
        self._seeds_from = self._generator.get_state()
        self._batches, self._delivered = BatchReferences(), 0

    def add(self, batch: Any) -> None:
        if threading.current_thread() is threading.main_thread() and self._delivered < _MAX_WATCHED:
            self._batches.add(batch)
        self._delivered += 1

    @property
    def is_skipping(self) -> bool:
        seen = self._batches.now()
        return seen.delivered - seen.batches > self._allowed

    def start_again(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Return a new iterator, which has the same seeds and has delivered as many batches."""
        with self._as_at_the_start():
            iterator = start()
        return islice(iterator, self._delivered, None)

    @contextlib.contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        now = self._generator.get_state()
        self._generator.set_state(self._seeds_from)
        try:
            yield
        finally:
            self._generator.set_state(now)
