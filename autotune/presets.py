"""The transform and collate functions that dltune assumes for a named model.

They are public so that the code which `dltune profile` prints can load as the trials did.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

__all__ = [
    "CollateImages",
    "PadTokens",
    "TransformAndCollate",
    "collate_detections",
    "image_transform",
    "unchanged",
]
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_IGNORED_TOKEN = -100
_CHANNELS = (1, 3, 4)


def _rgb(image: Any) -> Image.Image:
    return _as_picture(image).convert("RGB")


def _as_picture(image: Any) -> Image.Image:
    """An array has its channels last, and a tensor first. Floats are from 0 to 1, or to 255."""
    if isinstance(image, Image.Image):
        return image
    is_channels_first = isinstance(image, torch.Tensor) and image.dim() == 3
    pixels = np.asarray(image.permute(1, 2, 0) if is_channels_first else image)
    if pixels.dtype != np.uint8:
        pixels = (pixels * (255 if pixels.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def is_image(value: Any) -> bool:
    """Whether it is a PIL image, or an array or a tensor that could be one."""
    if isinstance(value, np.ndarray | torch.Tensor):
        channels = value.shape[:1] if isinstance(value, torch.Tensor) else value.shape[2:]
        return value.ndim == 2 or (value.ndim == 3 and channels[0] in _CHANNELS)
    return isinstance(value, Image.Image)


def unchanged(*images: Any, **named: Any) -> Any:
    """A transform that does nothing, however a dataset calls it."""
    return named or (images[0] if len(images) == 1 else images)


class _ImageTransform:
    """It can also be called as albumentations' are: ``transform(image=pixels)["image"]``."""

    def __init__(self, composed: Callable[[Any], Any]) -> None:
        self._composed = composed

    def __call__(self, *images: Any, **named: Any) -> Any:
        if "image" in named:
            return named | {"image": self._composed(named["image"])}
        return unchanged(self._composed(images[0]), *images[1:])


def image_transform(size: int = 224, crop: bool = True) -> Any:
    """Return the usual training transform for images. Without ``crop``, it only resizes."""
    from torchvision import transforms

    augment = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    normalize = [transforms.ToTensor(), transforms.Normalize(_IMAGENET_MEAN, _IMAGENET_STD)]
    sizing = augment if crop else [transforms.Resize((size, size))]
    return _ImageTransform(transforms.Compose([_rgb, *sizing, *normalize]))


def _fields(sample: Any) -> dict[Any, Any]:
    return dict(sample if isinstance(sample, Mapping) else enumerate(sample))


def _like(sample: Any, fields: dict[Any, Any]) -> Any:
    return fields if isinstance(sample, Mapping) else list(fields.values())


class CollateImages:
    """Transforms each sample's PIL image, resizes any PIL mask to match, and stacks them.

    With ``arrays``, it does the same to arrays and tensors.
    """

    def __init__(self, size: int = 224, crop: bool = True, arrays: bool = False) -> None:
        self._transform, self._takes_arrays = image_transform(size, crop), arrays

    def __call__(self, samples: Sequence[Any]) -> Any:
        return default_collate([self._convert(sample) for sample in samples])

    def _convert(self, sample: Any) -> Any:
        fields, shape = _fields(sample), None
        for key, value in fields.items():
            is_raw = is_image(value) if self._takes_arrays else isinstance(value, Image.Image)
            if is_raw and shape is None:
                fields[key] = value = self._transform(value)
            elif is_raw and shape:
                fields[key] = _resized_mask(value, shape)
            if shape is None and getattr(value, "ndim", 0) == 3:
                shape = tuple(value.shape[1:])
        return _like(sample, fields)


def _resized_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(mask, Image.Image):
        return np.array(mask.resize((shape[1], shape[0]), Image.Resampling.NEAREST))
    is_channels_first = isinstance(mask, torch.Tensor) and mask.dim() == 3
    sides = mask.shape[1:] if is_channels_first else mask.shape[:2]
    rows, columns = (np.arange(new) * old // new for new, old in zip(shape, sides, strict=True))
    return mask[:, rows][:, :, columns] if is_channels_first else mask[rows][:, columns]


@dataclass(frozen=True)
class TransformAndCollate:
    """Applies a transform to each sample's image, for a dataset that takes no transform."""

    transform: Callable[..., Any]
    collate: Callable[[Any], Any] = default_collate

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.collate([self._convert(sample) for sample in samples])

    def _convert(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping | list | tuple):
            return self._transformed(sample)
        fields = _fields(sample)
        key = next((key for key, value in fields.items() if is_image(value)), next(iter(fields)))
        return _like(sample, fields | {key: self._transformed(fields[key])})

    def _transformed(self, image: Any) -> Any:
        if self._takes_keywords:
            pixels = np.asarray(image) if isinstance(image, Image.Image) else image
            return self.transform(image=pixels)["image"]
        return self.transform(image)

    @cached_property
    def _takes_keywords(self) -> bool:
        if type(self.transform).__module__.startswith("albumentations"):
            return True
        with contextlib.suppress(TypeError, ValueError):
            first = next(iter(inspect.signature(self.transform).parameters.values()), None)
            return bool(first and first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD))
        return False


def collate_detections(samples: Sequence[Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return a list of images and a list of targets, as torchvision's detectors take them."""
    images, targets = zip(*map(_detection, samples), strict=True)
    return list(images), list(targets)


def _detection(sample: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    if isinstance(sample, Mapping):
        image = sample["image" if "image" in sample else next(iter(sample))]
        target = sample.get("target", sample)
    elif isinstance(sample[1], Mapping):
        image, target = sample[:2]
    else:
        image, target = sample[0], dict(zip(("boxes", "labels"), sample[1:3], strict=False))
    if isinstance(image, Image.Image):
        image = torch.from_numpy(np.array(_rgb(image))).permute(2, 0, 1) / 255
    kept = {key: torch.as_tensor(target[key]) for key in ("masks", "keypoints") if key in target}
    kept["boxes"] = torch.as_tensor(target["boxes"], dtype=torch.float32).reshape(-1, 4)
    kept["labels"] = torch.as_tensor(target["labels"], dtype=torch.int64)
    return torch.as_tensor(image), kept


@dataclass(frozen=True)
class PadTokens:
    """Pads each field to its longest in the batch, and leaves out those that are not numbers."""

    pad_token_id: int = 0

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = {}
        for key in (key for key, value in samples[0].items() if _is_numeric(value)):
            rows = [torch.as_tensor(sample[key]) for sample in samples]
            batch[key] = self._pad(key, rows) if rows[0].dim() else torch.stack(rows)
        if "attention_mask" not in batch:
            ones = [torch.ones(len(sample["input_ids"]), dtype=torch.int64) for sample in samples]
            batch["attention_mask"] = pad_sequence(ones, batch_first=True)
        return batch

    def _pad(self, key: str, rows: list[torch.Tensor]) -> torch.Tensor:
        value = self.pad_token_id if key.endswith("input_ids") else 0
        value = _IGNORED_TOKEN if key in ("label", "labels") else value
        return pad_sequence(rows, batch_first=True, padding_value=value)


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, torch.Tensor | int | float)
