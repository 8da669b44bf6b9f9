"""Bringing one iterator's workers to the number that is wanted, while it delivers."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.multiprocessing
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator

from autotune.inside.adapting.pool import WorkerPool
from autotune.inside.guest.recovery import ReplaceableWorkers, not_interrupted
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import state_of
from autotune.inside.hooks.workers import worker_sets
from autotune.inside.patching import around

_POLL_S = 0.02  # while workers come or go
_Received = tuple[bool, Any]


def install() -> None:
    around(WorkersIterator, "_try_put_index", _try_put_index)
    around(WorkersIterator, "_try_get_data", _try_get_data)
    around(WorkersIterator, "_reset", _reset)


def _pool_of(iterator: Any) -> WorkerPool | None:
    return getattr(worker_sets.get(iterator), "pool", None)


def _try_put_index(own: Callable[[Any], None], iterator: Any) -> None:
    if pool := _pool_of(iterator):
        pool.draw(iterator)
    else:
        own(iterator)


def _try_get_data(own: Callable[..., _Received], iterator: Any, *timeout: float) -> _Received:
    workers = worker_sets.get(iterator)
    if isinstance(workers, ResizableWorkers) and workers.pool:
        return workers.receive(own, iterator, *timeout)
    return own(iterator, *timeout)


def _reset(own: Callable[..., None], iterator: Any, *arguments: Any, **keywords: Any) -> None:
    """Workers that read by index need not be told of a new epoch, so torch is shown none."""
    if not (pool := _pool_of(iterator)):
        own(iterator, *arguments, **keywords)
        return
    count, iterator._num_workers = iterator._num_workers, 0
    try:
        own(iterator, *arguments, **keywords)
    finally:
        iterator._num_workers = count
    pool.begin_epoch(iterator)


def roots_of_iterator(iterator: Any) -> dict[str, Any]:
    """Return what a new worker would be given of the user's."""
    init = getattr(getattr(iterator, "_worker_init_fn", None), "own_init", None)
    return {
        "dataset": iterator._dataset,
        "collate_fn": iterator._collate_fn,
        "worker_init_fn": init,
    }


class Aim(NamedTuple):
    workers: int
    pid_to_renew: int
    patience_s: float  # for a new worker's first batch
    may_draw_further: bool


class ResizableWorkers(ReplaceableWorkers):
    pool: WorkerPool | None = None
    stale_path: str | None = None  # where the dataset has changed since its workers started
    _at_start: State

    def start(self, loader: Any, *arguments: Any, **keywords: Any) -> Any:
        self.context = loader.multiprocessing_context or torch.multiprocessing
        return super().start(loader, *arguments, **keywords)

    def note_start(self, iterator: Any) -> None:
        self._at_start = state_of(**roots_of_iterator(iterator))

    def size(self, iterator: Any) -> int:
        return self.pool.size if self.pool else int(iterator._num_workers)

    def aim_at(self, iterator: Any, target: Aim) -> None:
        self.target, self._has_compared = target, False
        if not self.pool:
            pool = WorkerPool(iterator, self, self.context)
            pool.take_over_tasks(iterator)
            self.pool = pool
        self.pool.may_draw_further = target.may_draw_further
        self._tend(iterator)

    def _tend(self, iterator: Any) -> None:
        """Forks start together, so that they share one copy of what the next steps overwrite."""
        pool, target = self.pool, self.target
        assert pool
        patience_s = min(target.patience_s, (iterator._timeout or math.inf) / 2)
        is_renewing = pool.has(target.pid_to_renew) and not (pool.failure or self.stale_path)
        wanted = max(target.workers, 2 * is_renewing)
        if is_renewing and self._may_start(iterator):
            pool.retire(target.pid_to_renew)
        pool.retire_beyond(wanted)
        pool.look_after(iterator, patience_s)
        while pool.lacks(wanted) and self._may_start(iterator):
            try:
                pool.add(iterator, wanted)
            except Exception as error:
                pool.failure = f"a new worker could not be started ({type(error).__name__})"

    def _may_start(self, iterator: Any) -> bool:
        """A new worker would see what the loop has changed, and the others would not."""
        assert self.pool
        if not (self._has_compared or self.stale_path or self.pool.failure):
            changes = state_of(**roots_of_iterator(iterator)).changes_since(self._at_start)
            self._has_compared, self.stale_path = True, changes[0].path if changes else None
        return not (self.stale_path or self.pool.failure)

    def receive(
        self, own: Callable[..., _Received], iterator: Any, timeout: float = 5.0
    ) -> _Received:
        """Wait as torch does. An error of the sampler's is the script's, and must reach it."""
        pool, deadline = self.pool, time.monotonic() + timeout
        assert pool
        while (left_s := deadline - time.monotonic()) > 0:
            with not_interrupted(iterator):
                with contextlib.suppress(Exception):
                    self._tend(iterator)
                pool.fill(iterator)
            has_arrived, result = own(
                iterator, min(left_s, _POLL_S if pool.is_changing else left_s)
            )
            if has_arrived and (batch := pool.accept(iterator, *result)) is not None:
                return True, (batch, result[1])
        return False, None

    def _owed(self, iterator: Any) -> dict[int, int]:
        owed = super()._owed(iterator)
        return owed | self.pool.owners() if self.pool else owed

    def _ask_again(self, iterator: Any, owed: dict[int, int], asked: dict[int, Any]) -> None:
        self.note_start(iterator)
        self.stale_path = None
        if not (old := self.pool):
            super()._ask_again(iterator, owed, asked)
            return
        self.pool = WorkerPool(iterator, self, self.context)
        self.pool.failure, self.pool.may_draw_further = old.failure, old.may_draw_further
        for batch in owed:
            iterator._task_info[batch] = (0,)
            self.pool.ask(batch, asked[batch])

    def _discard_workers(self, iterator: Any) -> None:
        if self.pool:
            self.pool.end_unused(iterator)
        super()._discard_workers(iterator)

    def shut_down(self, own: Callable[[Any], None], iterator: Any) -> None:
        if self.pool:
            self.pool.end_unused(iterator)
        super().shut_down(own, iterator)
