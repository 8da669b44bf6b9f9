"""A script that slices its own batches, and has no DataLoader."""

import time

import torch

if __name__ == "__main__":
    tokens, model = torch.rand(10_000, 8), torch.nn.Linear(8, 1)
    for _ in range(1_000_000):
        model(tokens[torch.randint(10_000, (32,))]).sum().backward()
        time.sleep(0.01)
