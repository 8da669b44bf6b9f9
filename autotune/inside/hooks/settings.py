"""Reading a DataLoader's settings, and changing them after it is built."""

import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from autotune.wire.settings import Settings

TorchLoader = DataLoader[Any]
Iterate = Callable[[TorchLoader], Iterator[Any]]
_TORCHDATA_BATCH_SAMPLER = ("torchdata.stateful_dataloader.sampler", "BatchSampler")


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def default_start_method() -> str:
    """Return how workers would be started now, without fixing that for the script."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def only_groups_indices(batch_sampler: Any) -> bool:
    """Whether its batch size can be changed. A subclass may have its own idea of a batch."""
    kind = type(batch_sampler)
    return kind is BatchSampler or (kind.__module__, kind.__name__) == _TORCHDATA_BATCH_SAMPLER


def current_settings(loader: TorchLoader) -> Settings:
    return settings_of(loader, only_groups_indices(loader.batch_sampler))


def settings_of(loader: TorchLoader, forms_batches: bool) -> Settings:
    """``forms_batches`` says that its batch sampler does nothing but group indices."""
    batching = loader.batch_sampler if forms_batches else None
    context = loader.multiprocessing_context
    return Settings(
        batch_size=getattr(batching, "batch_size", None),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
        prefetch_factor=loader.prefetch_factor,
        multiprocessing_context=context and context.get_start_method(),
        drop_last=getattr(batching, "drop_last", False),
        in_order=getattr(loader, "in_order", True),  # a subclass may skip its constructor
    ).but()


def apply_settings(loader: TorchLoader, settings: Settings, forms_batches: bool) -> None:
    fields = vars(loader)  # DataLoader refuses most of these as attributes once it is built
    for name in ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "in_order"):
        fields[name] = getattr(settings, name)
    context = loader.multiprocessing_context  # which may be a library's own
    if settings.multiprocessing_context != (context and context.get_start_method()):
        loader.multiprocessing_context = settings.multiprocessing_context
    batching: Any = loader.batch_sampler
    size, drop_last = settings.batch_size, settings.drop_last
    if forms_batches and size and (size, drop_last) != (batching.batch_size, batching.drop_last):
        regrouped = type(batching)(batching.sampler, size, drop_last)
        fields.update(batch_size=size, drop_last=drop_last, batch_sampler=regrouped)
