"""How much of a dataset a forked worker may come to copy, merely by reading it."""

from typing import Any

import numpy as np
import torch

from autotune.inside.loader.holders import reachable
from autotune.inside.loader.object_sizes import CONTAINERS, Scale, is_a, length, some_entries

_PAGE_BYTES = 4096


class _ObjectScale(Scale):
    """A read writes to an object's reference count, and not to a large array's or text's values."""

    def _size_bytes(self, value: Any, depth: int) -> float:
        size_bytes = super()._size_bytes(value, depth)
        is_flat = is_a(value, (np.ndarray, torch.Tensor, bytes, str))
        return min(size_bytes, _PAGE_BYTES) if is_flat else size_bytes


def copied_bytes(dataset: Any) -> int:
    total = 0
    for _, value in reachable([dataset]):
        if type(value) is np.ndarray and value.dtype.hasobject:  # as in a DataFrame of texts
            entries = value.flat[:: max(1, value.size // 16)].tolist()
            total += _ObjectScale(()).contents(value.size, entries).size_bytes
        elif is_a(value, CONTAINERS):
            total += _ObjectScale(()).contents(length(value), some_entries(value)).size_bytes
    return total
