"""Objects that hold a DataLoader and pass its batches on, such as a WebLoader or a prefetcher."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune.frameworks import webdataset
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.tracer import Tracer
from autotune.inside.loader.base import Loader
from autotune.inside.loader.stream import StreamLoader
from autotune.inside.loader.wrap import wrap_subclass
from autotune.wire.heartbeat import HeartbeatFile


@dataclass(frozen=True)
class Wrapper:
    outer: Any
    inner: TorchLoader
    attribute: str | None  # that holds it; None for the first stage of a pipeline

    @property
    def path(self) -> str:
        return f".{self.attribute}" if self.attribute else ".pipeline[0]"

    def iterate(self, inner: TorchLoader) -> Iterator[Any]:
        outer = copy.copy(self.outer)
        if self.attribute:
            vars(outer)[self.attribute] = inner
        else:
            outer.pipeline = [inner, *outer.pipeline[1:]]
        made: Iterator[Any] = iter(outer)
        return made

    def loader(self, heartbeats: HeartbeatFile, splits_among_ranks: bool) -> Loader:
        is_bare = not self.attribute and len(self.outer.pipeline) == 1
        if isinstance(self.inner.dataset, IterableDataset) and not is_bare:
            return _WrappedStream(self.inner, heartbeats, True, self.iterate)
        loader = wrap_subclass(self.inner, heartbeats, splits_among_ranks)
        if not is_bare:  # it may fetch ahead or regroup, and trials plan batches index by index
            loader.bypassed_class = type(self.outer).__name__
        return loader


def wrapper_of(target: Any) -> Wrapper | None:
    if isinstance(first := webdataset.first_stage(target), DataLoader):
        return Wrapper(target, first, None)
    is_dataset = isinstance(target, IterableDataset) or hasattr(target, "__getitem__")
    if is_dataset or isinstance(target, DataLoader) or not hasattr(target, "__iter__"):
        return None
    held = [
        one for one in getattr(target, "__dict__", {}).items() if isinstance(one[1], DataLoader)
    ]
    return Wrapper(target, held[0][1], held[0][0]) if len(held) == 1 else None


class _WrappedStream(StreamLoader):
    """The wrapper decides what a batch is, so batches are read through it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.collates = self.forms_batches = False
        self.collate_fn = lambda batch: batch

    def _item_count(self) -> int | None:
        return None

    def copy_with(self, settings: Any) -> TorchLoader:
        return super().copy_with(settings.but(batch_size=None))

    def batch_reader(self, tracer: Tracer) -> Callable[[int], Any]:
        tracer.install()
        made = self._iterate(self.copy_with(self.own_settings().but(num_workers=0)))
        return lambda _: list(islice(made, 1))
