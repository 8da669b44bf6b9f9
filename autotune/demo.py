"""A dataset of real JPEG files, generated on first use, and a small CNN.

    dltune profile autotune.demo:Photos --model autotune.demo:SmallCnn

Like a user's own module, this is imported only inside trials.
"""

import os
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

CLASSES = 10
_WIDTH, _HEIGHT = 500, 375
_DISTINCT_FILES = 256
_WAIT_S, _LEAKED_BYTES = 0.02, 128 << 10


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dltune" / "demo"


def _write_photo(path: Path, seed: int) -> None:
    coarse = np.random.default_rng(seed).integers(0, 255, (_HEIGHT // 5, _WIDTH // 5, 3), np.uint8)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    Image.fromarray(coarse).resize((_WIDTH, _HEIGHT)).save(partial, "JPEG", quality=90)
    partial.replace(path)


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """Decodes a 500x375 JPEG, and resizes a random crop of it to ``side`` pixels."""

    def __init__(self, length: int = 2048, side: int = 64, root: str | None = None) -> None:
        self.length, self.side = length, side
        folder = Path(root) if root else _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self.files = [folder / f"{n:04}.jpg" for n in range(min(length, _DISTINCT_FILES))]
        for seed, path in enumerate(self.files):
            if not path.exists():
                _write_photo(path, seed)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left = int(torch.randint(_WIDTH - _HEIGHT, ()))
        with Image.open(self.files[index % len(self.files)]) as photo:
            crop = photo.resize((self.side, self.side), box=(left, 0, left + _HEIGHT, _HEIGHT))
        pixels = np.asarray(crop, np.float32).transpose(2, 0, 1) / 255
        return torch.from_numpy(pixels), index % CLASSES


class PhotosOnAShare(Photos):
    """Has two everyday troubles, both simulated: each read waits, and each leaves a buffer behind.

    Workers hide the wait. If they also persist, the buffers end the run in a later epoch.
    """

    def __init__(self, length: int = 2048, side: int = 64, root: str | None = None) -> None:
        super().__init__(length, side, root)
        self.buffers: list[bytes] = []

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(_WAIT_S)
        self.buffers.append(bytes([1]) * _LEAKED_BYTES)
        return super().__getitem__(index)


class SmallCnn(nn.Sequential):
    def __init__(self, channels: int = 16) -> None:
        super().__init__(
            nn.Conv2d(3, channels, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(2 * channels, CLASSES),
        )
