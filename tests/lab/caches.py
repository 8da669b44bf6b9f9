"""Datasets that write a file for each sample when it is first read."""

import os
import time
from pathlib import Path

import torch

WHOLE = b"first half, second half"


class WritesItsCache:
    """Sound in any real epoch. It marks each read, so that a second one at once fails."""

    def __init__(self, length=96, write_s=0.01, stuck_at=None):
        self.length, self.write_s, self.stuck_at = length, write_s, stuck_at
        Path("samples").mkdir(exist_ok=True)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        path, mark = Path(f"samples/{index}.bin"), Path(f"samples/{index}.reading")
        os.close(os.open(mark, os.O_CREAT | os.O_EXCL))
        if not path.exists():
            with path.open("wb", buffering=0) as file:
                file.write(WHOLE[:10])
                time.sleep(3600 if index == self.stuck_at else self.write_s)
                file.write(WHOLE[10:])
        assert path.read_bytes() == WHOLE
        mark.unlink()
        return torch.full((4,), float(index))


def broken_files(folder):
    return [path.name for path in (folder / "samples").iterdir() if path.read_bytes() != WHOLE]
