"""A data-parallel loop whose ranks share out the data in the way that is named."""

import contextlib
import datetime
import random
import sys
import time

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split

HOW, EPOCHS = sys.argv[1], 6


class Files:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        number = int(self.names[index])
        return torch.sin(torch.arange(1.0, 9.0) * number) + torch.rand(8) / 100, number % 7


class Uneven(IterableDataset):
    def __iter__(self):
        rank = distributed.get_rank()
        return iter(Files([str(2 * n + rank) for n in range(640 + 160 * rank)]))


def loaders(rank):
    names = [str(number) for number in range(20_000)]
    if HOW in ("uneven", "joins"):
        return DataLoader(Uneven(), 16), None
    if HOW in ("own_lists", "own_shards"):
        if HOW == "own_lists":
            random.Random(rank).shuffle(names)
        return DataLoader(Files(names[rank::2]), 16, shuffle=True), None
    split = torch.Generator().manual_seed(rank if HOW == "own_splits" else 0)
    train, held_out = random_split(Files(names), [18_000, 2_000], split)
    if HOW == "slices":
        return DataLoader(train, 16, shuffle=True), None
    sampler = DistributedSampler(train, seed=rank if HOW == "own_seeds" else 0)
    return DataLoader(train, 16, sampler=sampler), DataLoader(held_out, 16)


def main():
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = distributed.get_rank()
    torch.manual_seed(7)
    train, validation = loaders(rank)
    model = DistributedDataParallel(torch.nn.Linear(8, 7))
    for epoch in range(EPOCHS):
        if hasattr(train.sampler, "set_epoch"):
            train.sampler.set_epoch(epoch)
        with model.join() if HOW == "joins" else contextlib.nullcontext():
            for inputs, labels in train:
                part = slice(rank, None, 2) if HOW == "slices" else slice(None)
                torch.nn.functional.cross_entropy(model(inputs[part]), labels[part]).backward()
                time.sleep(0.005)
        if validation and rank == 0:
            sum(len(labels) for _, labels in validation)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
