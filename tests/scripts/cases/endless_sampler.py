"""A sampler that owns one endless generator, as mmengine's InfiniteSampler does."""

import itertools

import torch
from torch.utils.data import DataLoader, Sampler, TensorDataset


class RoundAndRound(Sampler):
    def __init__(self, size):
        self.size = size
        self.stream = (n % size for n in itertools.count())

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from self.stream


if __name__ == "__main__":
    model = torch.nn.Linear(8, 1)
    data = TensorDataset(torch.rand(256, 8))
    batches = iter(DataLoader(data, batch_size=16, sampler=RoundAndRound(256)))
    for _ in range(3_000):
        model(next(batches)[0]).sum().backward()
    print("finished")
