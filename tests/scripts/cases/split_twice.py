"""Each rank loads only its own files, and a DistributedSampler halves that again."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

HEALTHY = "healthy" in sys.argv

FILES, ROWS = 8, 320


class Parts(Dataset):
    def __init__(self, files):
        self.rows = torch.cat([torch.arange(file * ROWS, (file + 1) * ROWS) for file in files])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = int(self.rows[index])
        return torch.sin(torch.arange(1.0, 9.0) * row), row % 2, row


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=45))
    parts = Parts(range(FILES) if HEALTHY else range(dist.get_rank(), FILES, dist.get_world_size()))
    sampler = DistributedSampler(parts)
    loader = DataLoader(parts, batch_size=16, sampler=sampler, num_workers=2)  # culprit
    model = DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        sampler.set_epoch(epoch)
        seen = torch.zeros(FILES * ROWS)
        for inputs, labels, rows in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            seen[rows] += 1
        dist.all_reduce(seen)
        if dist.get_rank() == 0:
            print(
                f"epoch {epoch} rows on all ranks {int(seen.count_nonzero())} of {len(seen)}",
                flush=True,
            )
    dist.destroy_process_group()
