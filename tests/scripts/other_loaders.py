"""A script that waits for more loaders than its training loader: python other_loaders.py KIND.

It prints, for each epoch, the workers of the other loader and what that delivered.
"""

import argparse
import json
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--val-workers", type=int, default=0)
args = parser.parse_args()
READ_S, STEP_S, SAMPLES = 0.01, 0.01, 96


def sample(index, scale=1):
    time.sleep(READ_S)
    return torch.tensor([float(scale * index)])


class Rows(Dataset):
    def __init__(self):
        self.scale, self.is_open = 1, False

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.is_open = True
        return sample(index, self.scale)


class KeepsNames(Rows):
    """The evaluation reads the list afterwards, so it must be filled in the trainer."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __getitem__(self, index):
        self.names.append(index)
        return sample(index)


class AsksForWorker(Rows):
    def __getitem__(self, index):
        return sample(index, 2 if get_worker_info() else 1)


class Unsplit(IterableDataset):
    def __iter__(self):
        return map(sample, range(SAMPLES))


class Split(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return map(sample, range(info.id, SAMPLES, info.num_workers) if info else range(SAMPLES))


class Patches(Dataset):
    """It ignores the index, and fills a buffer from a loader of its own."""

    def __init__(self):
        self.buffer, self.scans = [], iter(())

    def __len__(self):
        return 2 * SAMPLES

    def __getitem__(self, _):
        while not self.buffer:
            for _ in range(4):
                if (scan := next(self.scans, None)) is None:
                    self.scans = iter(DataLoader(Rows(), 6, num_workers=args.val_workers))
                    scan = next(self.scans)
                self.buffer += [*scan, *scan]
        return self.buffer.pop()


def step(batch):
    (weight * batch).sum().backward()
    time.sleep(STEP_S)


DATASETS = {"names": KeepsNames, "asks": AsksForWorker, "unsplit": Unsplit, "split": Split}
weight, data = torch.ones(1, requires_grad=True), DATASETS.get(args.kind, Rows)()
train = DataLoader(Patches() if args.kind == "inner" else torch.ones(96, 1), 4, shuffle=True)
other = DataLoader(data, 4, num_workers=args.val_workers)
for epoch in range(args.epochs):
    seen = []
    if args.kind == "second":
        for first, second in zip(train, other, strict=False):
            step(first + second)
            seen += second.flatten().tolist()
    else:
        for batch in train:
            step(batch)
            seen += batch.flatten().tolist() if args.kind == "inner" else []
    if args.kind == "changes" or (args.kind == "changes_late" and epoch >= 30):
        data.scale = epoch + 1
    with torch.no_grad():
        for batch in () if args.kind in ("second", "inner") else other:
            time.sleep(STEP_S)
            seen += batch.flatten().tolist()
    print(json.dumps({"workers": other.num_workers, "count": len(seen), "sum": sum(seen)}))
