"""Eleven healthy epochs, and then one on the lab's dataset that the command line names."""

import pkgutil
import sys
import time
from pathlib import Path

from faults import Healthy
from torch.utils.data import DataLoader, Subset

if __name__ == "__main__":
    for epoch in range(1, 16):
        if epoch < 12:
            data = Subset(Healthy(), range(32))
        elif epoch == 12:
            data = pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])
        Path("epoch").write_text(f"{epoch} {time.time()}")
        for _ in DataLoader(data, 16, shuffle=True, num_workers=2):
            Path("batch").write_text(str(time.time()))
