"""Healthy. The loop switches mixing off by a shared flag, which persistent workers see."""

import random
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Mosaic:
    def __init__(self):
        self.enabled = torch.tensor(True).share_memory_()

    def __call__(self, image):
        if self.enabled:
            image[:16] = random.random()
        return image


class Pictures(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 800

    def __getitem__(self, index):
        return self.transform(torch.full((32, 8), 1 + index / 800)), index % 2


if __name__ == "__main__":
    mosaic = Mosaic()
    loader = DataLoader(
        Pictures(mosaic), batch_size=16, shuffle=True, num_workers=2, persistent_workers=True
    )
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 13):
        if epoch == 9:
            mosaic.enabled.fill_(False)
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images.mean(1)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
        print(
            f"epoch {epoch} mixed images in the last batch {(images[:, 0, 0] < 1).sum()}",
            flush=True,
        )
