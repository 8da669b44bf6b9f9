"""One loader through a script's epochs: which batches it gets, and what becomes of them."""

import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from autotune.inside.hooks.batch_references import BatchReferences
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.script.own_epochs.iteration import Iteration
from autotune.inside.script.own_epochs.ledger_rows import RehearsedDeliveries
from autotune.wire.frames import frames_of, is_users_file, running_frames, user_location

_MAX_SPREAD_BATCHES = 20_000
_FEW_KEPT = 2  # batches, as a loop and its prefetcher hold


class LoaderHistory:
    """Adds to the loader's row in the ledger what a real run cannot afford to look at."""

    def __init__(self, row: LedgerRow, deliveries: RehearsedDeliveries) -> None:
        self.row, self.deliveries, self._kept = row, deliveries, BatchReferences()
        self._replayed: list[Any] | None = None
        self._last_delivered: int | None = None
        self.is_read_ahead = False

    def begin_iteration(self) -> None:
        use = self.row.use
        is_lone = self._last_delivered == 1 and use.batches != 1
        self.row.update(passes=use.passes + 1, lone_passes=use.lone_passes + is_lone)
        self.row.update(iterated_at=user_location(frames_of(sys._getframe())))
        callers = (frame.f_code for frame in running_frames())
        code = next((one for one in callers if is_users_file(one.co_filename)), None)
        is_generator = code and code.co_flags & inspect.CO_GENERATOR and "self" in code.co_varnames
        self.row.update(is_behind_a_generator=bool(is_generator))
        self._last_delivered = 0

    def choose(
        self, sampler: Any, loader: TorchLoader, limit: int | None, replays: bool
    ) -> Iterator[Any]:
        """Training takes its sampler's first batches. Other loaders get the same ones each time."""
        trains, sampler = self.row.use.trains, self.deliveries.drawing(loader, sampler)
        if limit is None or (trains and not replays):
            return islice(sampler, limit)
        if self._replayed is None:
            # Spread them, since labels are often sorted, and end on the real last batch.
            spreads = not trains and len(sampler) <= _MAX_SPREAD_BATCHES
            last = len(sampler) - 1 if spreads else limit - 1
            places = set(np.linspace(0, last, limit).round().astype(int).tolist())
            self._replayed = [one for n, one in enumerate(islice(sampler, last + 1)) if n in places]
        return iter(self._replayed)

    def add(self, running: Iteration, batch: Any, indices: list[Any]) -> None:
        row, use = self.row, self.row.use
        row.update(samples_read=max(use.samples_read, running.samples), delivered=use.delivered + 1)
        if running.delivered == use.batches:
            row.update(is_read_whole=True)
        self._kept.add(batch)
        self._last_delivered = running.delivered
        self.deliveries.add(running, batch, indices)
        if running.delivered == use.cut_to and not use.kept_in_pass.delivered:
            row.update(kept_in_pass=(kept := self._kept.now()))
            self._look_for_holder(kept.batches)

    def end_epoch(self) -> None:
        kept = self._kept.now()
        self.row.update(kept_by_epoch=(*self.row.use.kept_by_epoch, kept))
        self._look_for_holder(kept.batches)

    def _look_for_holder(self, kept_batches: int) -> None:
        if kept_batches > _FEW_KEPT and not self.row.use.kept_at:
            holder, kept_at = self._kept.holder()
            self.row.update(holder=holder, kept_at=kept_at or self.row.use.iterated_at)
