"""Two ranks share a seed and a plain shuffling loader, so they step on the same batches."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(7)
    rows = TensorDataset(torch.randn(1280, 8), torch.arange(1280) % 2)
    loader = DataLoader(rows, batch_size=16, shuffle=True, num_workers=2)  # culprit
    model = DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
        print(f"rank {dist.get_rank()} epoch {epoch} last batch {inputs.sum():.4f}", flush=True)
    dist.destroy_process_group()
