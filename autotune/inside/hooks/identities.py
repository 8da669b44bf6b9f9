"""Numbers that stand for samples, so that ranks can be compared without reading any.

An index is not enough: each rank may have its own split, or its own order of the files.
"""

import bisect
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, WeightedRandomSampler

from autotune.inside.hooks import digests
from autotune.inside.hooks.digests import checksum
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.inside.hooks.walk import state_of
from autotune.wire.delivery import Draws

_MAX_DRAWS, _MAX_DRAWING_S = 50_000, 0.3
_PROBED_ROWS, _MAX_COLUMNS = 64, 4
_SHUFFLING = re.compile(r"shuffle|randperm|permutation|multinomial|choices?$|randint", re.I)
_REPEATED_AUGMENTATION = re.compile(r"RASampler|Repeat(ed)?Aug")
Identify = Callable[[int], int]


def nested_samplers(sampler: Any) -> Iterator[Any]:
    yield sampler
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(sampler, name, None)) is not None and inner is not sampler:
            yield from nested_samplers(inner)


def is_meant_to_shuffle(loader: TorchLoader) -> bool:
    """An order that is fixed on purpose is no fault."""
    return any(map(_shuffles, nested_samplers(loader._index_sampler)))


def _shuffles(sampler: Any) -> bool:
    if isinstance(switch := digests.attributes_of(sampler).get("shuffle"), bool):
        return switch
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return any(map(_SHUFFLING.search, code.co_names if code else ()))


def has_set_epoch(loader: TorchLoader) -> bool:
    owners = (loader.dataset, *nested_samplers(loader._index_sampler))
    return any(hasattr(type(one), "set_epoch") for one in owners)


def _stated(loader: TorchLoader, name: str) -> int | None:
    values = (
        digests.attributes_of(one).get(name) for one in nested_samplers(loader._index_sampler)
    )
    return next((one for one in values if type(one) is int), None)


def sampler_epoch(loader: TorchLoader) -> int | None:
    return _stated(loader, "epoch")


def splits_by_rank(loader: TorchLoader) -> bool:
    return (_stated(loader, "num_replicas") or _stated(loader, "num_processes") or 1) > 1


def repeats_samples(loader: TorchLoader) -> bool:
    """Whether its sampler gives a sample to several ranks, for each to augment it differently."""
    kinds = (type(one).__name__ for one in nested_samplers(loader._index_sampler))
    return any(map(_REPEATED_AUGMENTATION.search, kinds))


def indices_in(keys: Iterable[Any]) -> Iterator[int]:
    """Yield the indices in a sampler's batches, and pass over keys of any other kind."""
    for key in keys:
        if isinstance(key, list):
            yield from indices_in(key)
        elif isinstance(key, int | np.integer) or (isinstance(key, torch.Tensor) and not key.ndim):
            yield int(key)


def identifier(dataset: Any) -> Identify:
    """A sample is known by its row in the dataset's lists, or else by the dataset and its index."""
    if isinstance(dataset, Subset):
        inner, indices = identifier(dataset.dataset), dataset.indices
        return lambda index: inner(int(indices[index]))
    if isinstance(dataset, ConcatDataset):
        return _of_parts([*map(identifier, dataset.datasets)], [0, *dataset.cumulative_sizes])
    if columns := _columns(dataset):
        return lambda index: checksum([digests.of_item(column[index]) for column in columns])
    parts = state_of(is_thorough=False, dataset=dataset).parts
    whole = checksum([(path, part.digest.content) for path, part in parts.items()])
    return lambda index: checksum(whole, index)


def _of_parts(parts: Sequence[Identify], starts: Sequence[int]) -> Identify:
    def identify(index: int) -> int:
        part = bisect.bisect_right(starts, index) - 1
        return parts[part](index - starts[part])

    return identify


def _columns(dataset: Any) -> list[Any]:
    """Return its lists or arrays that have a row for each sample, and another for each."""
    stored = [dataset] if _rows(dataset) else list(digests.attributes_of(dataset).values())
    stored += [inner for one in stored if type(one) is tuple for inner in one[:_MAX_COLUMNS]]
    lengths = {_rows(one) for one in stored} - {0}
    if not lengths or (length := length_of(dataset)) not in lengths:
        return []
    step = 1 + length // _PROBED_ROWS

    def tells_apart(column: Any) -> bool:
        rows = [digests.of_item(column[index]) for index in range(0, length, step)]
        return len(set(rows)) == len(rows)

    return [one for one in stored if _rows(one) == length and tells_apart(one)][:1]


def _named_rows(dataset: Any) -> frozenset[int]:
    """Rows of numbers could be random data that each rank has made for itself."""
    for column in _columns(dataset):
        rows = [column[index] for index in range(0, len(column), 1 + len(column) // _PROBED_ROWS)]
        if _holds_text(rows[0]) or _are_ids(rows):
            return frozenset(map(digests.of_item, rows))
    return frozenset()


def _holds_text(row: Any) -> bool:
    parts = row.values() if type(row) is dict else row if type(row) in (tuple, list) else [row]
    return any(isinstance(one, str | PurePath) for one in parts)


def _are_ids(rows: list[Any]) -> bool:
    is_whole = not (isinstance(rows[0], torch.Tensor) and rows[0].is_floating_point())
    numbers = list(indices_in(rows)) if is_whole and type(rows[0]) is not list else []
    return len(numbers) == len(rows) and numbers == sorted(numbers)


def _rows(value: Any) -> int:
    is_array = type(value) in (np.ndarray, torch.Tensor) and value.ndim
    if type(value) is torch.Tensor and not value.is_cpu:
        return 0
    return len(value) if is_array or type(value) in (list, tuple) else 0


def draws_of(loader: TorchLoader, keys: Iterable[Any], identify: Identify) -> Draws:
    """Go through an epoch of the sampler, or as much of it as is cheap."""
    identities, deadline, batches = list[int](), time.perf_counter() + _MAX_DRAWING_S, 0
    length = len(loader._index_sampler)
    for batches, key in enumerate(islice(keys, length), 1):  # noqa: B007
        identities += map(identify, indices_in([key]))
        if len(identities) >= _MAX_DRAWS or time.perf_counter() > deadline:
            break
    samplers = list(nested_samplers(loader._index_sampler))
    is_drawn = any(
        hasattr(one, "weights") or getattr(one, "replacement", False) for one in samplers
    )
    weighted: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return Draws(
        np.array(identities, np.uint32).tobytes(),
        round(len(identities) * length / max(1, batches)),
        length_of(loader.dataset) or 0,
        may_overlap=is_drawn or repeats_samples(loader),
        weights=len(weighted.weights) if type(weighted) is WeightedRandomSampler else None,
        named_rows=_named_rows(loader.dataset),
    )
