"""Following a loader that is no DataLoader, but makes torch's iterators, as fastai's does."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _DatasetKind,
    _SingleProcessDataLoaderIter,
)

_SETTINGS = (
    *("dataset", "num_workers", "prefetch_factor", "pin_memory", "drop_last"),
    *("timeout", "collate_fn", "worker_init_fn", "generator", "in_order"),
)


class StandIn(DataLoader[Any]):
    """A DataLoader for one iteration of a look-alike, which itself is never changed."""

    def __init__(self, look_alike: Any) -> None:
        known = {name: getattr(look_alike, name) for name in _SETTINGS if hasattr(look_alike, name)}
        sampler, collates = look_alike._index_sampler, look_alike._auto_collation
        if look_alike._dataset_kind == _DatasetKind.Iterable:  # torch goes by this, and we by type
            IterableDataset.register(type(look_alike.dataset))
        vars(self).update(
            known,
            _look_alike=look_alike,
            _iterator=None,
            sampler=sampler,
            batch_sampler=sampler if collates else None,
            batch_size=None,
            persistent_workers=False,
        )
        # Through torch's own name for it, since the setter would refuse a library's context.
        context = getattr(look_alike, "multiprocessing_context", None)
        vars(self)["_DataLoader__multiprocessing_context"] = context

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_look_alike"), name)

    def __len__(self) -> int:
        raise TypeError("asking a look-alike for its length could change it")


def _can_stand_in_for(loader: Any, has_workers: bool) -> bool:
    """One whose workers persist would go on to reset the very iterator that it has made."""
    needed = ("dataset", "num_workers", "_index_sampler", "_auto_collation", "_dataset_kind")
    if isinstance(loader, DataLoader) or not all(hasattr(loader, name) for name in needed):
        return False
    persists = getattr(loader, "persistent_workers", False)
    return not persists and bool(loader.num_workers) == has_workers


def follow_look_alikes(built: Callable[[StandIn], object]) -> None:
    """Have ``_SingleProcessDataLoaderIter(look_alike)`` and its like iterate a stand-in."""

    def new(kind: type, /, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        loader = next(iter(arguments), None)
        is_torchs = kind.__module__ == _BaseDataLoaderIter.__module__
        if is_torchs and _can_stand_in_for(
            loader, has_workers=kind is not _SingleProcessDataLoaderIter
        ):
            built(stand_in := StandIn(loader))
            return _Iterator(iter(stand_in))
        return object.__new__(kind)

    _BaseDataLoaderIter.__new__ = staticmethod(new)  # type: ignore[assignment,method-assign]


class _Iterator:
    """Python would initialise an iterator of torch's a second time, if ``__new__`` returned one."""

    def __init__(self, own: Iterator[Any]) -> None:
        self._own = own

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self._own)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)
