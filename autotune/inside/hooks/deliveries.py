"""Keeping one loader's rows of the delivery ledger, in a rehearsal and in a real run."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from autotune.inside import batches
from autotune.inside.hooks import identities
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.other_work import is_distributed
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.walk import state_of
from autotune.wire.delivery import Delivery, StateChange

COMPARED_ITERATIONS, COMPARED_BATCHES = 3, 4
_MAX_NOTED_ITERATIONS, _MAX_FIRST_SAMPLES = 200, 256


class DeliveryLog:
    """Holds the latest row alone, and ``note`` gets it whenever it has news.

    Only the first batches of the first iterations are looked into, so that it costs little.
    """

    def __init__(self, row: LedgerRow, rank: int, note: Callable[[Delivery], None]) -> None:
        self._row, self._note = row, note
        self.latest = Delivery(rank, row.number, row.use, iteration=0, epoch=0)
        self._changed_paths: set[tuple[str, bool]] = set()
        self._keys: Sequence[Any] = ()  # of the first batches
        self.batches = 0

    def begin(self, loader: TorchLoader, epoch: int, workers: int, has_old_workers: bool) -> None:
        before, self.batches = self.latest, 0
        self.latest = Delivery(
            before.rank,
            before.loader,
            self._row.use,
            before.iteration + 1,
            epoch,
            workers,
            has_old_workers=has_old_workers,
        )
        if self.wants_batch:
            self.update(
                is_shuffled=_is_shuffled(loader),
                has_set_epoch=identities.has_set_epoch(loader),
                sampler_epoch=identities.sampler_epoch(loader),
                splits_by_rank=identities.splits_by_rank(loader),
                repeats_samples=identities.repeats_samples(loader),
            )

    @property
    def wants_batch(self) -> bool:
        is_early = self.latest.iteration <= COMPARED_ITERATIONS
        return self._row.use.trains and is_early and self.batches < COMPARED_BATCHES

    def add_batch(self, batch: Any, dataset: Any, key: Any) -> None:
        """``key`` is what the sampler gave for it, if that is known."""
        if self.wants_batch:
            hashes = {} if batches.is_on_device(batch) else batches.fingerprint(batch)
            self.update(first_batches=(*self.latest.first_batches, hashes))
            self._keys = [*self._keys, key] if self.batches else [key]
            if self.batches + 1 == COMPARED_BATCHES:
                self._identify(dataset)
        self.batches += 1
        if self.batches == COMPARED_BATCHES and self.latest.first_batches:
            self.note()

    def _identify(self, dataset: Any) -> None:
        keys, self._keys = self._keys, ()
        if indices := list(identities.indices_in(keys))[:_MAX_FIRST_SAMPLES]:
            self.update(first_indices=tuple(indices))
        if indices and is_distributed():
            with contextlib.suppress(LookupError):  # a sampler may give keys of its own
                self.update(first_samples=tuple(map(identities.identifier(dataset), indices)))

    def add_changes(self, changes: Sequence[StateChange], is_in_mid_epoch: bool) -> bool:
        """Note them, and return whether any part has changed for the first time."""
        paths = {(one.path, is_in_mid_epoch) for one in changes}
        is_news = not paths <= self._changed_paths
        self._changed_paths |= paths
        self.update(**{"changed_during" if is_in_mid_epoch else "changed_before": tuple(changes)})
        if is_news:
            self.note(even_if_late=True)
        return is_news

    def end(self, dataset: Any, is_complete: bool) -> None:
        if self._keys:
            self._identify(dataset)
        self.update(is_complete=is_complete)
        self.note()

    def update(self, **changes: Any) -> None:
        self.latest = replace(self.latest, **changes)

    def note(self, even_if_late: bool = False) -> None:
        if even_if_late or 0 < self.latest.iteration <= _MAX_NOTED_ITERATIONS:
            self._note(replace(self.latest, use=self._row.use, batches=self.batches))


def _is_shuffled(loader: TorchLoader) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return state_of(is_thorough=False, dataset=loader.dataset).shuffles
    return identities.is_meant_to_shuffle(loader)
