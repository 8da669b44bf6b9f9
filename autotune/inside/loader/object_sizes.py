"""Estimating what a container holds from a few of its entries, without running the user's code.

Reading an object changes its reference count, so a forked worker that looked at every entry of a
large container would copy all its pages.
"""

import gc
import io
import mmap
import socket
import sys
from collections import deque
from collections.abc import Collection
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

CONTAINERS = (list, tuple, dict, set, deque)
PLAIN_DATA = (torch.Tensor, np.ndarray, bytes, bytearray, str, int, float, type(None), np.generic)
FILES = (io.IOBase, socket.socket, mmap.mmap)
_CODE = (type, ModuleType, FunctionType, MethodType, GeneratorType, FrameType)
_FROM_EACH_END, _MAX_DEPTH, _MAX_OBJECTS = 4, 5, 400
_TENSOR_BYTES = 400  # that torch keeps beside the values


class Contents(NamedTuple):
    entries: int
    size_bytes: int
    has_open_files: bool


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """Unlike ``isinstance``, this asks the object nothing."""
    return issubclass(type(value), kinds)


def attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _builtin_type(container: Any) -> Any:
    return next(kind for kind in CONTAINERS if is_a(container, kind))


def length(container: Any) -> int:
    return int(_builtin_type(container).__len__(container))


def some_entries(container: Any, from_each_end: int = _FROM_EACH_END) -> list[Any]:
    """Return the first and the last few, or all that there are. For a dict, these are values."""
    kind, count = _builtin_type(container), length(container)
    if kind is dict:
        container = dict.values(container)
        kind = type(container)
    if count <= 2 * from_each_end or kind is set:
        return list(islice(kind.__iter__(container), 2 * from_each_end))
    backwards = reversed(container) if kind is tuple else kind.__reversed__(container)
    return [*islice(kind.__iter__(container), from_each_end), *islice(backwards, from_each_end)]


class Scale:
    """Weighs entries. The objects whose ids are ``elsewhere`` are not theirs."""

    def __init__(self, elsewhere: Collection[int]) -> None:
        self._elsewhere, self._seen = elsewhere, set[int]()
        self._has_open_files = False

    def contents(self, entries: int, sampled: list[Any]) -> Contents:
        if len(sampled) < entries:  # the newest is often still in a variable too
            sampled = [one for one in sampled if id(one) not in self._elsewhere]
        size_bytes = entries * self._mean_bytes(sampled, depth=0)
        return Contents(entries, int(size_bytes), self._has_open_files)

    def _mean_bytes(self, sampled: list[Any], depth: int) -> float:
        sizes = [self._size_bytes(one, depth) for one in sampled if len(self._seen) < _MAX_OBJECTS]
        return sum(sizes) / len(sizes) if sizes else 0.0

    def _is_new(self, key: int) -> bool:
        is_new = key not in self._seen and key not in self._elsewhere
        self._seen.add(key)
        return is_new

    def _size_bytes(self, value: Any, depth: int) -> float:
        if is_a(value, _CODE) or depth > _MAX_DEPTH or not self._is_new(id(value)):
            return 0
        if is_a(value, torch.Tensor):
            return _TENSOR_BYTES + self._storage_bytes(value)
        if is_a(value, np.ndarray):  # it counts its values only if it owns them
            return sys.getsizeof(value) + self._base_bytes(value, depth)
        if is_a(value, PLAIN_DATA):
            return sys.getsizeof(value)
        if is_a(value, CONTAINERS):
            count = length(value)
            sampled = some_entries(value, _FROM_EACH_END * (4 if count <= 32 else 1))
            own_bytes = _builtin_type(value).__sizeof__(value)
            return float(own_bytes + count * self._mean_bytes(sampled, depth + 1))
        self._has_open_files |= is_a(value, FILES)
        parts = [attributes(value)] if attributes(value) else gc.get_referents(value)[:16]
        inner_bytes = sum(self._size_bytes(part, depth + 1) for part in parts)
        return object.__sizeof__(value) + _native_bytes(value) + inner_bytes

    def _storage_bytes(self, tensor: torch.Tensor) -> int:
        """A view keeps its whole storage alive, unless it is of a tensor that is kept anyway."""
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return 0
        if id(tensor._base) in self._elsewhere:
            return 0
        storage = tensor.untyped_storage()
        return storage.nbytes() if self._is_new(storage.data_ptr()) else 0

    def _base_bytes(self, array: np.ndarray, depth: int) -> float:
        if array.base is None:
            return 0
        if is_a(array.base, PLAIN_DATA):
            return self._size_bytes(array.base, depth + 1)
        return 0 if is_a(array.base, mmap.mmap) else array.nbytes


def _native_bytes(value: Any) -> int:
    """Return the size of Pillow's pixels and of Arrow's buffers, which Python does not see."""
    kind = type(value)
    if kind.__name__ == "ImagingCore":
        width, height = value.size
        return int(width * height * (1 if value.mode in ("1", "L", "P") else 4))
    return int(getattr(value, "nbytes", 0)) if kind.__module__ == "pyarrow.lib" else 0
