"""The transform and collate functions that dltune assumes for a named model.

They are public so that the code which `dltune profile` prints can load as the trials did.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

__all__ = ["CollateImages", "PadTokens", "collate_detections", "image_transform"]
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_IGNORED_TOKEN = -100


def _rgb(image: Image.Image) -> Image.Image:
    return image.convert("RGB")


def image_transform(size: int = 224, crop: bool = True) -> Any:
    """Return the usual training transform for PIL images. Without ``crop``, it only resizes."""
    from torchvision import transforms

    augment = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    normalize = [transforms.ToTensor(), transforms.Normalize(_IMAGENET_MEAN, _IMAGENET_STD)]
    sizing = augment if crop else [transforms.Resize((size, size))]
    return transforms.Compose([_rgb, *sizing, *normalize])


class CollateImages:
    """Transforms each sample's PIL image, resizes any PIL mask to match, and stacks them."""

    def __init__(self, size: int = 224, crop: bool = True) -> None:
        self._transform = image_transform(size, crop)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return default_collate([self._convert(sample) for sample in samples])

    def _convert(self, sample: Any) -> Any:
        fields = dict(sample if isinstance(sample, Mapping) else enumerate(sample))
        shape = None
        for key, value in fields.items():
            if isinstance(value, Image.Image) and shape is None:
                fields[key] = value = self._transform(value)
            elif isinstance(value, Image.Image) and shape:
                fields[key] = np.array(value.resize(shape[::-1], Image.Resampling.NEAREST))
            if shape is None and getattr(value, "ndim", 0) == 3:
                shape = tuple(value.shape[1:])
        return fields if isinstance(sample, Mapping) else list(fields.values())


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
