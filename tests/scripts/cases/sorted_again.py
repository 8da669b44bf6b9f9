"""A batch sampler shuffles, and then keeps the indices in a set, which sorts them."""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

HEALTHY = "healthy" in sys.argv


class Pairs(Dataset):
    topics = tuple(index // 3 % 40 for index in range(960))

    def __len__(self):
        return len(self.topics)

    def __getitem__(self, index):
        return torch.sin(torch.arange(1.0, 9.0) * index), self.topics[index]


class DistinctTopics(Sampler):
    """No topic appears twice in a batch."""

    def __init__(self, topics, size):
        self.topics, self.size, self.epoch = topics, size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shuffled = torch.randperm(
            len(self.topics), generator=torch.Generator().manual_seed(self.epoch)
        )
        unused = (list if HEALTHY else set)(shuffled.tolist())
        while unused:
            chosen = {}
            for index in unused:
                if len(chosen) < self.size:
                    chosen.setdefault(self.topics[index], index)
            for index in chosen.values():
                unused.remove(index)
            yield list(chosen.values())


if __name__ == "__main__":
    sampler = DistinctTopics(Pairs.topics, 16)
    loader = DataLoader(Pairs(), batch_sampler=sampler, num_workers=2)
    model = torch.nn.Linear(8, 40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        sampler.set_epoch(epoch)
        sums = []
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            sums.append(inputs.sum().item())
        print(f"epoch {epoch} steps {len(sums)} digest {hash(tuple(sums)):x}", flush=True)
