"""Healthy. Each rank draws its own class-balanced sample with replacement, so ranks overlap."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(7)
    classes = (torch.arange(1280) % 8 == 0).long()
    rows = TensorDataset(torch.randn(1280, 8), classes)
    draws = torch.Generator().manual_seed(100 + dist.get_rank())
    weights = 1 / classes.bincount()[classes]
    sampler = WeightedRandomSampler(weights, len(rows) // dist.get_world_size(), generator=draws)
    loader = DataLoader(rows, batch_size=16, sampler=sampler, num_workers=2)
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
