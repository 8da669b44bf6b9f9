"""A DataLoader subclass that calls _get_iterator() itself, as Ultralytics' does."""

import torch
from torch.utils.data import DataLoader, TensorDataset


class KeepsItsWorkers(DataLoader):
    running = None

    def __iter__(self):
        for _ in range(len(self)):
            batch = next(self.running, None) if self.running else None
            if batch is None:
                self.running = self._get_iterator()
                batch = next(self.running)
            yield batch


if __name__ == "__main__":
    model = torch.nn.Linear(8, 1)
    loader = KeepsItsWorkers(TensorDataset(torch.rand(256, 8)), batch_size=16)
    for epoch in range(3):
        for (batch,) in loader:
            model(batch).sum().backward()
        print("finished epoch", epoch)
