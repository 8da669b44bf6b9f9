"""One iteration over a script's own loader, shortened and traced."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any

from torch.utils.data import IterableDataset

from autotune.inside import batches
from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.settings import Iterate, TorchLoader, length_of
from autotune.inside.hooks.workers import HeartbeatPool, with_workers, worker_sets
from autotune.inside.loader.base import END
from autotune.inside.loader.indices import PlannedSampler
from autotune.inside.loader.trial_tracer import trial_tracer
from autotune.inside.loader.workers import Workers
from autotune.inside.script.own_epochs.timekeeper import PassLog
from autotune.inside.script.policy import InnerLoaders, ScriptIterator
from autotune.wire.heartbeat import Phase

# Chooses an iteration's batches from those of the loader's own sampler.
Choose = Callable[[Any], Iterable[Any]]


class Iteration(ScriptIterator):
    """A sampler's batches are chosen by ``choose``. A stream can only be ended at ``limit``."""

    def __init__(
        self,
        get_next: Callable[[Any], Any],
        loader: TorchLoader,
        state: LoaderState,
        pool: HeartbeatPool,
    ) -> None:
        super().__init__(get_next, loader, state)
        self._pool, self._main = pool, pool.trainer
        self.delivered = self.samples = 0
        self.planned_batches: float = 0
        self.limit: int | None = None
        self.timed: PassLog | None = None
        self._has_iterator = False

    def start(self, own: Iterate, choose: Choose | None) -> None:
        """Without ``choose``, the loader keeps its sampler, and is ended at ``limit`` too."""
        loader = self.loader
        self._show_waiting()
        live = with_workers(getattr(loader, "_iterator", None))  # persistent workers
        self._watch(live)
        self._chosen: Any = getattr(live, "_index_sampler", None)
        if choose and live is None and has_sampler(loader):
            self._chosen = PlannedSampler(loader._index_sampler)
        if choose and isinstance(self._chosen, PlannedSampler):
            # Choose only once torch asks, since the script may call set_epoch() first.
            self._chosen.begin(chain.from_iterable(map(choose, [self._chosen.own])))
            self.limit = None
        elif choose and not (isinstance(loader.dataset, IterableDataset) or self.state.is_tuned):
            self.limit = None  # its sampler may never end, and the script then counts for itself
        with self._tracing():
            self.own = own(loader)

    def _show_waiting(self) -> None:
        self._main.of(None).phase, self._main.instructions.loader = Phase.WAITING, self.row.number

    def _watch(self, iterator: Any) -> None:
        followed = worker_sets.get(iterator)
        self.workers = Workers(followed.heartbeats if followed else self._main)
        self.workers.watch(iterator)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Give any iterator that the loader makes now our sampler and tracing."""
        loader, fields = self.loader, vars(self.loader)
        swapped: dict[str, Any] = {
            "_get_iterator": partial(self._make_iterator, loader._get_iterator)
        }
        if isinstance(self._chosen, PlannedSampler):
            swapped["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._chosen
        originals = {name: fields[name] for name in swapped if name in fields}
        fields.update(swapped)
        try:
            yield
        finally:
            del fields["_get_iterator"]
            fields.update(originals)

    def _make_iterator(self, own: Callable[[], Any]) -> Any:
        self._has_iterator = True
        if self.loader.num_workers:
            workers = self._pool.new_set(self.row)
            workers.instructions.notes_loads = True
            made = workers.start(self.loader, own, trial_tracer)
        else:
            trial_tracer(self._main, None, self.loader.dataset, InnerLoaders)
            made = own()
        self._watch(with_workers(made))
        return made

    def take(self) -> tuple[Any, list[Any]] | None:
        """Return the next batch and its indices, where they are known, or None at the end."""
        assert self.own is not None
        self._show_waiting()
        is_cut = self.delivered == self.limit
        # An __iter__ that is a generator makes torch's iterator only now.
        is_lazy = not (self._has_iterator or self.delivered)
        with self._tracing() if is_lazy else contextlib.nullcontext():
            batch = END if is_cut else next(self.own, END)
        self._main.of(None).progress += 1
        if batch is END:
            if is_cut and not self.loader.persistent_workers:
                self.workers.shut_down()
            return None
        indices, owed = [], self.workers.owed_batches()
        is_planned = isinstance(self._chosen, PlannedSampler)
        if is_planned and (key := self._chosen.take_delivered(owed)) is not None:
            indices = key if isinstance(key, list) else [key]
        self.delivered += 1
        self.samples += samples_in(batch, indices)
        return batch, indices

    def read_ahead(self, own: Iterate, max_s: float, pause: Callable[[], None]) -> None:
        """Read more of the loader than the script will: fill its queues, and go on for a while."""
        deadline = math.inf

        def is_in_time(_: object = None) -> bool:
            return time.perf_counter() < deadline

        self.start(own, partial(takewhile, is_in_time))
        while self.take():
            if self.delivered == 1:
                self.workers.fill_queues()
                pause()
                deadline = time.perf_counter() + max_s
            if not (is_in_time() or has_sampler(self.loader)):
                self.limit = self.delivered
        use = self.row.use
        is_whole = self.delivered == use.batches or (is_in_time() and not self.limit)
        self.row.update(samples_read=max(self.samples, use.samples_read))
        self.row.update(is_read_whole=use.is_read_whole or bool(is_whole and max_s))


def has_sampler(loader: TorchLoader) -> bool:
    """Whether its batches come from a sampler that ends."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    return not is_stream and length_of(loader._index_sampler) is not None


def samples_in(batch: Any, indices: list[Any]) -> int:
    return len(indices) or batches.leading_size(batch) or 1
