"""Summing up one value of a dataset's state, in bounded time and with no code of the user's."""

import ctypes
import enum
import io
import mmap
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

_WHOLE_BYTES, _SAMPLED_ELEMENTS = 16 << 20, 16_384  # of an array
_ITEM_BYTES = 512  # of an array or a text that is one item of a long list
_SAMPLED_ITEMS, _INNER_ITEMS, _INNER_DEPTH = 256, 8, 3
_MAX_IDENTIFIED_ITEMS = 250_000  # touching them copies the pages that forked workers share
_SHARING_PACKAGES = ("multiprocessing", "multiprocess")
_BY_REPR = (bool, type(None), complex, range, slice, np.bool_, torch.dtype, torch.device, np.dtype)
COLLECTIONS = (list, tuple, deque, set, frozenset, dict)


class Sort(Enum):
    NOTHING = auto()
    NUMBER = auto()
    VALUE = auto()
    COLLECTION = auto()
    GENERATOR = auto()  # of random numbers
    SHARED = auto()  # between processes, so that a change to it reaches the workers
    OPAQUE = auto()  # such as a file, a connection or an iterator


class Digest(NamedTuple):
    sort: Sort
    content: int  # the same in any process
    size: float = 0  # the number itself, or a length
    identity: object = None  # shows changes that `content` may miss, within one process


def checksum(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode(errors="replace"))


def of_plain(value: Any, most_bytes: int = _WHOLE_BYTES) -> Digest | None:
    """Return None for a collection, or for an object with attributes."""
    kind = type(value)
    if issubclass(kind, enum.Enum):
        return Digest(Sort.VALUE, checksum(value._name_))
    if issubclass(kind, _BY_REPR):
        return Digest(Sort.NOTHING if value is None else Sort.VALUE, checksum(value))
    if kind in (int, float) or issubclass(kind, np.integer | np.floating):
        return Digest(Sort.NUMBER, checksum(value), value if value == value else 0)
    if issubclass(kind, str | PurePath):
        return Digest(Sort.VALUE, checksum(str(value)[:most_bytes]))
    if kind in (bytes, bytearray):
        return Digest(Sort.VALUE, zlib.crc32(value[:: 1 + len(value) // most_bytes]), len(value))
    if issubclass(kind, torch.Tensor):
        return _of_tensor(value, most_bytes)
    if issubclass(kind, np.ndarray):
        return _of_array(value, most_bytes)
    if _is_shared(kind):
        return Digest(Sort.SHARED, 0, identity=id(value))
    if (state := _generator_state(value)) is not None:
        return Digest(Sort.GENERATOR, state)
    return of_opaque(value) if issubclass(kind, io.IOBase) else None


def of_opaque(value: Any) -> Digest:
    return Digest(Sort.OPAQUE, checksum(type(value).__name__), identity=id(value))


def _is_shared(kind: type) -> bool:
    is_buffer = issubclass(kind, mmap.mmap | ctypes.Array | ctypes._SimpleCData | ctypes.Structure)
    return is_buffer or str(kind.__module__).partition(".")[0] in _SHARING_PACKAGES


def _generator_state(value: Any) -> int | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return checksum(hash(random.Random.getstate(value)[1]))
    if issubclass(kind, np.random.Generator):
        return checksum(value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return _of_item(value.get_state(legacy=False), _INNER_DEPTH)
    if issubclass(kind, torch.Generator) and value.device.type == "cpu":
        return zlib.crc32(value.get_state().numpy())
    return None


def _of_tensor(tensor: torch.Tensor, most_bytes: int) -> Digest:
    """Torch counts the changes that it makes in place, so even those on a GPU show at no cost."""
    with torch._C.DisableTorchFunction():
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        version = 0 if tensor.is_inference() else tensor._version
        if not is_plain or tensor.is_quantized or tensor.dtype is torch.bfloat16:
            return Digest(Sort.VALUE, 0, identity=(id(tensor), version))
        values = tensor.detach().resolve_conj().resolve_neg().numpy()
        content = _content(values, most_bytes)
        if tensor.is_shared():  # type: ignore[no-untyped-call]
            return Digest(Sort.SHARED, content, identity=tensor.data_ptr())
    return _of_values(values, content, most_bytes, version)


def _of_array(array: np.ndarray, most_bytes: int) -> Digest:
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    if _is_shared(type(owner)) or (torch.is_tensor(owner) and owner.untyped_storage().is_shared()):
        return Digest(Sort.SHARED, 0, identity=array.ctypes.data)  # reading a mapped file is slow
    plain = array.view(np.ndarray)
    return _of_values(plain, _content(plain, most_bytes), most_bytes)


def _of_values(values: np.ndarray, content: int, most_bytes: int, version: int = 0) -> Digest:
    identity = (values.ctypes.data, version) if values.nbytes > most_bytes else None
    if not values.ndim:
        return Digest(Sort.VALUE, content)
    return Digest(Sort.COLLECTION, content, len(values), identity)


def _content(values: np.ndarray, most_bytes: int) -> int:
    shape = checksum(values.shape, values.dtype.str)
    if values.dtype.hasobject:
        items = values.flat[:: 1 + values.size // min(_SAMPLED_ITEMS, most_bytes // 64)]
        return checksum(shape, [_of_item(one, 1) for one in items])
    if values.nbytes > most_bytes:
        elements = min(_SAMPLED_ELEMENTS, most_bytes // 4)
        values = values.flat[:: (values.size // elements) | 1]
    return zlib.crc32(values.tobytes(), shape)


def base_of(collection: Any) -> Any:
    """Return the built-in class, whose methods run none of a subclass's code."""
    return next(one for one in COLLECTIONS if issubclass(type(collection), one))


def some_items(collection: Any, most: int) -> Iterable[Any]:
    """Return items from all over a list, or from both ends of a dict, with its keys."""
    base = base_of(collection)
    length = base.__len__(collection)
    if base in (list, tuple):
        return base.__getitem__(collection, slice(None, None, 1 + length // most))  # type: ignore[no-any-return]
    if base is dict and length > most:
        items = dict.items(collection)
        return [*chain(islice(items, most // 2), islice(reversed(items), most // 2))]
    return [*islice(dict.items(collection) if base is dict else base.__iter__(collection), most)]


def of_collection(collection: Any, is_thorough: bool) -> Digest:
    """Sum up some of its items. If ``is_thorough``, also notice any item that is replaced."""
    base = base_of(collection)
    length, identity = base.__len__(collection), None
    items = [_of_item(one, _INNER_DEPTH) for one in some_items(collection, _SAMPLED_ITEMS)]
    if is_thorough and _SAMPLED_ITEMS <= length <= _MAX_IDENTIFIED_ITEMS:
        every = dict.values(collection) if base is dict else base.__iter__(collection)
        identity = hash(tuple(map(id, every)))
    content = checksum(sorted(items) if base in (set, frozenset) else items)
    return Digest(Sort.COLLECTION, content, length, identity)


def of_item(value: Any) -> int:
    """Return a checksum of a sample as a dataset stores it, such as a path with its label."""
    return _of_item(value, _INNER_DEPTH)


def _of_item(value: Any, depth: int) -> int:
    if type(value) in (str, int, float):
        return checksum(value[-_ITEM_BYTES:] if type(value) is str else value)
    if issubclass(type(value), COLLECTIONS):
        items = some_items(value, _INNER_ITEMS) if depth else ()
        return checksum(base_of(value).__len__(value), [_of_item(one, depth - 1) for one in items])
    if digest := of_plain(value, _ITEM_BYTES):
        return digest.content
    return _of_item(attributes_of(value), depth - 1) if depth else 0


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object stores, with no call of a property or of ``__getattr__``."""
    kind, found = type(value), {}
    for owner in kind.__mro__:
        for name in vars(owner) if "__slots__" in vars(owner) else ():
            if type(slot := vars(owner)[name]).__name__ == "member_descriptor":
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:  # it is not set
                    continue
    return found | own_dict(value)


def own_dict(value: Any) -> dict[str, Any]:
    found = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return found if isinstance(found, dict) else dict(found)


def columns_of_table(value: Any) -> list[Any] | None:
    """Return the arrays of a pandas DataFrame or Series."""
    pandas = sys.modules.get("pandas")
    if not (pandas and issubclass(type(value), pandas.DataFrame | pandas.Series)):
        return None
    return [block.values for block in value._mgr.blocks]
