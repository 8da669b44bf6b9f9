"""Takes steps on made-up batches before it reads its loader, as a search for a batch size does."""

import time

import torch
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    model, loader = torch.nn.Linear(8, 1), DataLoader(TensorDataset(torch.rand(256, 8)), 16)
    for _ in range(6):
        model(torch.rand(16, 8)).sum().backward()
        time.sleep(0.2)
    for (batch,) in loader:
        model(batch).sum().backward()
