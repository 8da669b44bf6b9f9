"""The lists of shards or indices that a stream holds once it has begun."""

import gc
import heapq
from collections.abc import Iterator
from pathlib import PurePath
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from autotune.inside.loader.holders import reachable
from autotune.inside.loader.object_sizes import is_a, some_entries
from autotune.wire.delivery import HeldList

_MAX_LISTS, _MAX_ENTRIES, _KEPT = 16, 2_000_000, 256


def held_lists(stream: Iterator[Any]) -> dict[str, HeldList]:
    """Return those whose entries are all different, by the name that the code has for each."""
    found: dict[str, HeldList] = {}
    for name, value in reachable([stream]):
        is_looped_over = hasattr(type(value), "__next__") and not is_a(value, GeneratorType)
        for one in gc.get_referents(value) if is_looped_over else [value]:
            if len(found) < _MAX_LISTS and (held := _as_held(one)):
                found.setdefault(name or "the list that it loops over", held)
    return found


def _as_held(value: Any) -> HeldList | None:
    if type(value) is torch.Tensor and value.is_cpu and value.dtype is torch.int64:
        value = value.numpy()
    is_row = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iuUO"
    if not ((is_row or type(value) in (list, tuple)) and 0 < len(value) <= _MAX_ENTRIES):
        return None
    entries = value.tolist() if is_row else value
    if not all(map(_is_a_key, some_entries(entries))):
        return None
    texts = list(map(str, entries))
    if len(set(texts)) < len(texts):
        return None
    lowest = frozenset(heapq.nsmallest(_KEPT, texts))
    is_a_range = set(texts) == set(map(str, range(len(texts))))
    return HeldList(len(texts), lowest, tuple(texts[:_KEPT]), is_a_range)


def _is_a_key(entry: Any) -> bool:
    """A file, an index, or such a pair as a file and a row group."""
    parts = entry if type(entry) is tuple else (entry,)
    return all(is_a(part, (str, PurePath, int, np.integer)) for part in parts)
