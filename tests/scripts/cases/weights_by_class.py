"""The sampler gets one weight for each class, and not for each sample."""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

HEALTHY = "healthy" in sys.argv


class Calls(Dataset):
    def __init__(self):
        self.labels = torch.tensor([0, 1, 2, 3, 0, 0, 1, 0, 0, 0] * 128)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        sound = torch.sin(torch.arange(1.0, 9.0) * index) + 0.05 * torch.randn(8)
        return sound, self.labels[index], index


if __name__ == "__main__":
    calls = Calls()
    rarity = 1 / torch.bincount(calls.labels)
    sampler = WeightedRandomSampler(rarity[calls.labels] if HEALTHY else rarity, len(calls))
    loader = DataLoader(calls, batch_size=16, sampler=sampler, num_workers=2)  # culprit
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = set()
    for epoch in range(1, 11):
        for inputs, labels, rows in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            seen.update(rows.tolist())
        print(f"epoch {epoch} distinct rows so far {len(seen)} of {len(calls)}", flush=True)
