"""Starting a script's workers as often as its remaining epochs would, with next to no reading."""

import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.settings import Iterate, TorchLoader
from autotune.inside.loader.indices import Thinned
from autotune.inside.script.own_epochs.iteration import Iteration, has_sampler
from autotune.wire.script_epochs import is_worth_starting


class Restarts:
    """Knows the loaders whose workers start anew in each epoch."""

    def __init__(self) -> None:
        self._loaders: dict[int, tuple[Iterate, weakref.ref[TorchLoader], LoaderState]] = {}
        self._keys: dict[int, list[Any]] = {}

    def add(self, own: Iterate, running: Iteration) -> None:
        loader = running.loader
        if running.workers.processes and not loader.persistent_workers:
            self._loaders[running.row.number] = own, weakref.ref(loader), running.state

    def in_time(self, epochs: range, max_s: float) -> Iterator[int]:
        began = time.perf_counter()
        for done, epoch in enumerate(epochs):
            if self._loaders and not is_worth_starting(
                done, len(epochs), time.perf_counter() - began, max_s
            ):
                return
            yield epoch

    def start_each(self, new_iteration: Callable[[TorchLoader, LoaderState], Iteration]) -> None:
        for number, (own, reference, state) in self._loaders.items():
            if (loader := reference()) is None:
                continue
            running = new_iteration(loader, state)
            running.start(own, partial(self._one_read_each, number, loader.num_workers))
            running.limit = None if has_sampler(loader) else loader.num_workers
            while running.take():
                pass

    def _one_read_each(self, number: int, workers: int, sampler: Any) -> list[Any]:
        """Ask the sampler only once, since a shuffle of millions takes long."""
        if number not in self._keys:
            first = islice(sampler, workers)
            self._keys[number] = [
                Thinned(key, 1) if isinstance(key, list) else key for key in first
            ]
        return self._keys[number]
