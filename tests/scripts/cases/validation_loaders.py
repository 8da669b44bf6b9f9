"""Each epoch validates on a new loader or iterator. The argument says what becomes of the old."""

import collections
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset


class Runner:
    def __init__(self, how):
        self.how, self.data = how, TensorDataset(torch.rand(256, 8))
        self.prepared = collections.deque(maxlen=2) if how == "last_two" else []
        self.reused = DataLoader(self.data, batch_size=64, num_workers=2)  # iterators

    def validate(self, model):
        if self.how == "iterators":
            self.prepared.append(iter(self.reused))
            return model(*next(self.prepared[-1])).mean()
        loader = DataLoader(self.data, 64, num_workers=2, persistent_workers=True)  # loaders
        if self.how != "dropped":
            self.prepared.append(loader)
        return sum(model(rows).mean() for (rows,) in loader)


if __name__ == "__main__":
    runner, model = Runner(sys.argv[1]), torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    training = DataLoader(TensorDataset(torch.rand(512, 8)), 16, shuffle=True, num_workers=2)
    for epoch in range(100):
        for (rows,) in training:
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            print(epoch, runner.validate(model))
