"""Takes its settings as flags. With --cap, it gives its loader fewer workers than asked."""

import argparse

import torch
from rich_targets import SlowToRead
from torch.utils.data import DataLoader

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--val-workers", type=int, default=0)
    parser.add_argument("-j", "--workers", type=int, default=0)
    parser.add_argument("--persistent", action="store_true")
    parser.add_argument("--cap", type=int, default=64)
    args = parser.parse_args()
    workers = min(args.workers, args.cap)
    persists = args.persistent and workers > 0
    loader = DataLoader(SlowToRead(), 16, num_workers=workers, persistent_workers=persists)
    weight = torch.ones(1, requires_grad=True)
    for images, _ in loader:
        (weight * images.mean()).backward()
    print("trained with", loader.num_workers, loader.persistent_workers)
