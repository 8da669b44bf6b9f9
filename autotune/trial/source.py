"""The user's loader, as a template from which trials make their own."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from autotune.errors import UsageError
from autotune.settings import Settings
from autotune.trial.indices import IndexSource, Shuffle

Loader = DataLoader[Any]
# RandomSampler holds an epoch's indices as a list of Python integers.
_SAMPLER_BYTES_PER_SAMPLE = 40


def default_start_method() -> str:
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class Source:
    """``is_own`` says that the user built the loader; otherwise it only holds their dataset."""

    def __init__(
        self, template: Loader, is_own: bool, iterate: Callable[[Loader], Iterator[Any]] = iter
    ) -> None:
        self.template, self.is_own, self.iterate = template, is_own, iterate
        self.dataset: Any = template.dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.collates = template.batch_sampler is not None
        self.forms_batches = type(template.batch_sampler) is BatchSampler
        self.indices = None if self.is_stream else self._index_source()
        if self.indices and _length(self.indices.sampler) == 0:
            raise UsageError(
                "The dataset is empty: it has no samples to read.",
                "Check the path and the other arguments that it was given.",
            )

    def _index_source(self) -> IndexSource:
        if not self.is_own:
            return IndexSource(Shuffle(len(self.dataset)), whole_batches=False)
        if isinstance(self.template.batch_sampler, BatchSampler) and self.forms_batches:
            return IndexSource(self.template.batch_sampler.sampler, whole_batches=False)
        return IndexSource(self.template._index_sampler, whole_batches=True)

    @property
    def length(self) -> int | None:
        """Samples in an epoch, where the loader batches them in torch's usual way."""
        if not self.forms_batches:
            return None
        return _length(self.indices.sampler if self.indices else self.dataset)

    @property
    def own_batches(self) -> int | None:
        if self.forms_batches:
            return None
        return _length(self.indices.sampler if self.indices else self.dataset)

    @property
    def sampler_bytes(self) -> int:
        return 0 if self.is_own or self.is_stream else len(self.dataset) * _SAMPLER_BYTES_PER_SAMPLE

    def own_settings(self) -> Settings | None:
        if not self.is_own:
            return None
        loader = self.template
        batching = loader.batch_sampler if self.forms_batches else None
        context = loader.multiprocessing_context
        return Settings(
            batch_size=getattr(batching, "batch_size", None),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            persistent_workers=loader.persistent_workers,
            prefetch_factor=loader.prefetch_factor,
            multiprocessing_context=context and context.get_start_method(),
            drop_last=getattr(batching, "drop_last", False),
        ).but()

    def set_epoch(self, epoch: int) -> None:
        """Tell the dataset its epoch, counted from 0 as training loops do."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def variant(self, settings: Settings, plan: Any, worker_init_fn: Any) -> Loader:
        """Return a copy of the template, so that a subclass keeps whatever else it has."""
        loader = copy.copy(self.template)
        fields = vars(loader)  # DataLoader refuses most of these as attributes once built
        fields.update(
            num_workers=settings.num_workers,
            pin_memory=settings.pin_memory,
            persistent_workers=settings.persistent_workers,
            prefetch_factor=settings.prefetch_factor,
            worker_init_fn=worker_init_fn,
            timeout=0,
            _iterator=None,
        )
        loader.multiprocessing_context = settings.multiprocessing_context
        if self.forms_batches:
            fields.update(batch_size=settings.batch_size, drop_last=settings.drop_last)
        if not self.is_stream:
            fields["batch_sampler" if self.collates else "sampler"] = plan
        elif self.forms_batches and settings.batch_size:
            endless = loader.sampler
            fields["batch_sampler"] = BatchSampler(endless, settings.batch_size, settings.drop_last)
        return loader
