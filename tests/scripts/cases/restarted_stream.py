"""An epoch is a number of steps on a new iterator, so later rows are never reached."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

HEALTHY = "healthy" in sys.argv

SHARDS = 2 if HEALTHY else 20  # with two, an epoch is one whole round
ROWS, STEPS, EPOCHS = 480, 60, 10


class Corpus(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        mine = range(worker.id, SHARDS, worker.num_workers) if worker else range(SHARDS)
        for shard in itertools.cycle(mine):
            for row in range(shard * ROWS, (shard + 1) * ROWS):
                yield torch.sin(torch.arange(1.0, 9.0) * row), row % 2, row


if __name__ == "__main__":
    loader = DataLoader(Corpus(), batch_size=16, num_workers=2)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = set()
    for epoch in range(1, EPOCHS + 1):
        batches = iter(loader)  # culprit
        for _ in range(STEPS):
            inputs, labels, rows = next(batches)
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            seen.update(rows.tolist())
        print(f"epoch {epoch} distinct rows so far {len(seen)} of {SHARDS * ROWS}", flush=True)
