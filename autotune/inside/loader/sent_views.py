"""Noting the views in a worker's batches. Torch sends a view by sharing its whole storage."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotune.inside import batches
from autotune.inside.hooks.tracer import ReadWrapper
from autotune.wire.frames import definition_of, is_users_file
from autotune.wire.memory_notes import SentViews

_BATCHES, _MAX_LEAVES = 24, 1024  # that it looks at in each epoch, and in each batch
_LARGER, _MIN_SURPLUS_BYTES = 2, 64 << 10  # how far a storage must exceed its view


class Views(ReadWrapper):
    """Counts a storage once: later views of it cost nothing, as when a video is cut into clips."""

    def begin_epoch(self) -> bool:
        self._batches_left = _BATCHES
        self._by_field: dict[str, SentViews] = {}
        return self.tracer.worker is not None

    def collate(self, own: Callable[[Any], Any], samples: Any) -> Any:
        batch = own(samples)
        if self._batches_left:
            self._batches_left -= 1
            for field, views in _views_by_field(batch, samples).items():
                self._add(field, views)
        return batch

    def _add(self, field: str, views: list[torch.Tensor]) -> None:
        storages = (view.untyped_storage() for view in views)
        sizes = {one.data_ptr(): one.nbytes() for one in storages if not one.is_shared()}
        if not (so_far := self._by_field.get(field)):
            if not sizes:
                return
            loader = self.tracer.heartbeats.instructions.loader
            location = _reader_of(self.tracer.dataset) if field.startswith("sample") else None
            so_far = SentViews(os.getpid(), loader, field, location, 0, 0, 0, 0, 0, 0)
        self._by_field[field] = so_far = replace(
            so_far,
            views=so_far.views + len(views),
            needed_bytes=so_far.needed_bytes + batches.size_bytes(views),
            storages=so_far.storages + len(sizes),
            carried_bytes=so_far.carried_bytes + sum(sizes.values()),
            batches=so_far.batches + bool(sizes),
            most_in_a_batch=max(so_far.most_in_a_batch, len(sizes)),
        )
        self.tracer.note(so_far)


def _tensors(value: Any) -> list[tuple[str, torch.Tensor]]:
    leaves = islice(batches.leaves(value), _MAX_LEAVES)
    tensors = ((path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor))
    return [(path, tensor) for path, tensor in tensors if _has_plain_storage(tensor)]


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper)
    return tensor.is_cpu and is_dense


def _is_small_view(tensor: torch.Tensor) -> bool:
    own_bytes, whole_bytes = batches.size_bytes(tensor), tensor.untyped_storage().nbytes()
    return whole_bytes >= max(_LARGER * own_bytes, own_bytes + _MIN_SURPLUS_BYTES)


def _views_by_field(batch: Any, samples: Any) -> dict[str, list[torch.Tensor]]:
    """Name each by the sample's field, or by the batch's if the collate function made it."""
    views = [(path, tensor) for path, tensor in _tensors(batch) if _is_small_view(tensor)]
    if not views:
        return {}
    fields: dict[int, str] = {}  # by storage
    for sample in samples if isinstance(samples, list) else [samples]:
        for path, tensor in filter(lambda one: _is_small_view(one[1]), _tensors(sample)):
            fields.setdefault(tensor.untyped_storage().data_ptr(), f"sample{path}")
    found = defaultdict(list)
    for path, view in views:
        in_batch = "batch" + re.sub(r"(?<=.)\[\d+\]", "[i]", path)
        found[fields.get(view.untyped_storage().data_ptr(), in_batch)].append(view)
    return found


def _reader_of(dataset: Any) -> str | None:
    """Return where the user's own code reads a sample, behind any Subset."""
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    method = "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__"
    location = definition_of(getattr(type(dataset), method, len))
    return location if location and is_users_file(location.rpartition(":")[0]) else None
