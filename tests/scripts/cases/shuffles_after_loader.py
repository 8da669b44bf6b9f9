"""Batches from the workers are taken apart and shuffled again, in a buffer of the given size."""

import sys
import time

import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Batches(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for number in range(info.id, 10**6, info.num_workers) if info else range(10**6):
            time.sleep(0.02)
            yield torch.full((16, 128, 1024), number / 10**6), torch.arange(16) % 2


if __name__ == "__main__":
    loader = DataLoader(Batches(), batch_size=None, num_workers=2)
    stages = wds.unbatched(), wds.shuffle(int(sys.argv[1])), wds.batched(16)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for rows, labels in wds.DataPipeline(loader, *stages):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(rows[:, 0, :8]), labels).backward()
            optimizer.step()
        print("finished epoch", epoch)
