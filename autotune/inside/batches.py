"""Sizing, hashing, copying and moving samples and batches, however they are nested."""

import copy
import dataclasses
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 8
MAX_FIELDS = 64
_SMALL_FIELD_BYTES = 32 << 10
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


def children(value: Any) -> Iterator[tuple[str, Any]] | None:
    if isinstance(value, (torch.Tensor, np.ndarray, type, *_SCALARS)):
        return None
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        if len(value) > MAX_FIELDS and isinstance(value[0], _SCALARS):
            return None
        return ((f"[{position}]", item) for position, item in enumerate(value))
    if dataclasses.is_dataclass(value):
        return ((f".{f.name}", item) for f, item in _set_fields(value))
    if hasattr(value, "to") and hasattr(value, "__dict__"):
        return ((f".{name}", item) for name, item in vars(value).items())
    return None


def _set_fields(instance: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    fields = dataclasses.fields(instance)
    return [(f, getattr(instance, f.name)) for f in fields if hasattr(instance, f.name)]


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts = children(value) if depth < _MAX_DEPTH else None
    if parts is None:
        yield path, value
        return
    for name, child in parts:
        yield from leaves(child, path + name, depth + 1)


def tensors(batch: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]


def is_on_device(batch: Any) -> bool:
    return not all(tensor.is_cpu for tensor in tensors(batch))


def size_bytes(batch: Any) -> int:
    return sum(_leaf_bytes(leaf) for _, leaf in leaves(batch))


def _leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() * leaf.element_size() if leaf.layout == torch.strided else 0
    if isinstance(leaf, np.ndarray):
        return leaf.nbytes
    return len(leaf) if isinstance(leaf, bytes | str) else 0


def leading_size(batch: Any) -> int | None:
    """Return how many samples a batch appears to hold."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(getattr(batch, "num_graphs", None), int):
        return int(batch.num_graphs)
    for _, column in children(batch) or ():
        if isinstance(column, list | tuple):
            return len(column)
        if size := leading_size(column):
            return size
    return None


def tokens(batch: Any) -> int | None:
    """Count its `input_ids`, without padding where an `attention_mask` shows that."""
    arrays = ((path, leaf) for path, leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
    found = {re.split(r"\W+", path.rstrip("]'"))[-1]: leaf for path, leaf in arrays}
    ids, mask = found.get("input_ids"), found.get("attention_mask")
    if ids is None or ids.is_nested:
        return None
    return (
        int(mask.count_nonzero()) if mask is not None and mask.shape == ids.shape else ids.numel()
    )


def non_finite(batch: Any) -> dict[str, np.ndarray]:
    """Return, for each field on the host that has any, where its NaNs and infinities are."""
    found = {}
    for path, leaf in islice(leaves(batch), MAX_FIELDS):
        if isinstance(leaf, torch.Tensor):
            is_plain = leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
            if not (is_plain and leaf.is_floating_point()):
                continue
            plain = leaf.detach().as_subclass(torch.Tensor)
            leaf = (plain if plain.element_size() > 2 else plain.float()).numpy()
        is_real = isinstance(leaf, float) or (
            isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        )
        if is_real and not (is_finite := np.isfinite(leaf)).all():
            found[path] = ~is_finite
    return found


def rebuild(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers in ``value``, with ``convert`` applied to what they hold."""
    if isinstance(value, type):
        return value
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = rebuild(item, convert)
        return clone
    if isinstance(value, Mapping):
        return {key: rebuild(item, convert) for key, item in value.items()}
    if hasattr(value, "to"):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [rebuild(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value):
        instance = copy.copy(value)
        for field, item in _set_fields(value):
            object.__setattr__(instance, field.name, rebuild(item, convert))
        return instance
    return convert(value)


def shallow_copy(value: Any) -> Any:
    """Return a copy that a step may pop from, or move to a device in place."""
    return rebuild(value, lambda leaf: leaf if children(leaf) is None else copy.copy(leaf))


def copy_to_collate(samples: Any) -> Any:
    """Return a copy whose labels and indices a collate function may change in place."""
    return deep_copy(samples, _SMALL_FIELD_BYTES)


def deep_copy(value: Any, most_bytes: float = math.inf) -> Any:
    """Return a copy that takes as much memory as the original, but for any larger fields."""

    def duplicate(leaf: Any) -> Any:
        if _leaf_bytes(leaf) > most_bytes:
            return leaf
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        return copy.copy(leaf) if isinstance(leaf, np.ndarray) or children(leaf) else leaf

    return rebuild(value, duplicate)


def to_device(batch: Any, device: torch.device, channels_last: bool) -> Any:
    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        # Do not wait for a copy to an accelerator. One to the CPU would be read too early.
        moved = leaf.to(device, non_blocking=device.type != "cpu")
        if channels_last and moved.dim() == 4:
            return moved.contiguous(memory_format=torch.channels_last)
        return moved

    return rebuild(batch, move)


def fingerprint(sample: Any) -> dict[str, int]:
    """Return a hash for each field whose content can be read."""
    hashes: dict[str, int] = {}
    for path, leaf in leaves(sample):
        content = _content(leaf)
        if content is not None:
            field = path if len(hashes) < MAX_FIELDS else "(other fields)"
            hashes[field] = zlib.crc32(content, hashes.get(field, 0))
    return hashes


def _content(leaf: Any) -> bytes | None:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            return None
        plain = leaf.detach().cpu().as_subclass(torch.Tensor)
        return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy().tobytes()
    if isinstance(leaf, np.ndarray):
        return None if leaf.dtype.hasobject else leaf.tobytes()
    if isinstance(leaf, (*_SCALARS, list, tuple)):
        return repr(leaf).encode(errors="replace")
    return leaf.tobytes() if hasattr(leaf, "getbands") else None  # a Pillow image


def _shape(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return f"shape {tuple(leaf.shape)} ({str(leaf.dtype).removeprefix('torch.')})"
    return f"length {len(leaf)}" if isinstance(leaf, list | tuple) else type(leaf).__name__


def odd_samples(samples: Sequence[Any]) -> dict[int, str]:
    """Return the positions of samples that are built unlike most, and how each differs."""
    shapes = [{path: _shape(leaf) for path, leaf in leaves(sample)} for sample in samples]
    counts = Counter(tuple(shape.items()) for shape in shapes)
    usual = dict(counts.most_common(1)[0][0]) if counts else {}
    odd = {}
    for position, shape in enumerate(shapes):
        for path in (*shape, *usual):
            if shape.get(path) != usual.get(path):
                others = f"have {usual[path]}" if path in usual else "are built differently"
                own = shape.get(path, "missing")
                odd[position] = f"sample{path} is {own}, where others in its batch {others}"
                break
    return odd


def varying_field(samples: Sequence[Any]) -> tuple[str, list[str]]:
    """Return the field that has the most shapes among these samples, and those shapes."""
    shapes: dict[str, dict[str, None]] = {}

    def note(value: Any, path: str) -> None:
        shapes.setdefault(path, {})[_shape(value)] = None
        for name, child in (children(value) if path.count("[") < _MAX_DEPTH else None) or ():
            note(child, path + name)

    for sample in samples:
        note(sample, "")
    field = max(shapes, key=lambda path: len(shapes[path]))
    return field, list(shapes[field])
