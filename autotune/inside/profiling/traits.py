"""What a sample holds that makes it costly to decode, collate or send."""

import math
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from autotune.inside import batches
from autotune.wire.loading import SampleTraits, WideField

_MAX_CHANNELS, _UINT8_VALUES = 4, 256
_MIN_VALUES, _MAX_VALUES = 4096, 20_000  # to count the distinct ones among


def _pixels(value: Any) -> int:
    if isinstance(value, Image):
        return math.prod(getattr(value, "size", [0]))  # it may be in its constructor
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1:
        return math.prod(size for size in value.shape if size > _MAX_CHANNELS)
    return 0


def largest_image_pixels(stack: Iterable[FrameType]) -> int:
    """Return the size of the largest image that these frames hold in a variable."""
    held = (value for frame in stack for value in frame.f_locals.values())
    # Ask for types: isinstance would run the code of a proxy.
    images = (one for one in held if issubclass(type(one), Image | torch.Tensor | np.ndarray))
    return max((_pixels(one) for one in images if getattr(one, "ndim", 0) <= 3), default=0)


def _wide_field(path: str, leaf: Any) -> WideField | None:
    if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float32, torch.float64):
        is_plain = leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
        leaf = leaf.detach().as_subclass(torch.Tensor).numpy() if is_plain else None
    if not (isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64)):
        return None
    channels = math.prod(size for size in leaf.shape if size <= _MAX_CHANNELS)
    values = leaf.ravel()[:: 1 + leaf.size // _MAX_VALUES]
    fits_uint8 = leaf.size >= _MIN_VALUES and len(np.unique(values)) <= _UINT8_VALUES * channels
    is_wide = fits_uint8 or leaf.dtype == np.float64
    return WideField(path, str(leaf.dtype), leaf.nbytes, fits_uint8) if is_wide else None


def traits_of(sample: Any) -> SampleTraits:
    leaves = list(batches.leaves(sample))
    numbers = Counter[str]()
    for path, leaf in leaves:
        count = len(leaf) if isinstance(leaf, list | tuple) else isinstance(leaf, int | float)
        numbers[path[: path.find("]") + 1]] += count  # by the sample's own fields
    list_path, list_values = next(iter(numbers.most_common(1)), ("", 0))
    largest = max(leaves, key=lambda item: batches.size_bytes(item[1]), default=("", None))
    return SampleTraits(
        kept_pixels=sum(_pixels(leaf) for _, leaf in leaves),
        wide_field=_wide_field(*largest),
        list_path=list_path,
        list_values=list_values,
    )
