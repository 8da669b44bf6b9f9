"""Trains when it is imported, which a spawned worker does."""

import torch

model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(torch.rand(256, 4), 16):
    model(batch).sum().backward()
