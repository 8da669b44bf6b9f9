"""An image and its mask are to share a flip by a seed, but of the wrong generator."""

import random
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

HEALTHY = "healthy" in sys.argv


def maybe_mirror(picture):
    return picture.flip(-1) if torch.rand(()) < 0.5 else picture


class Scans(Dataset):
    def __len__(self):
        return 960

    def __getitem__(self, index):
        mask = torch.zeros(1, 16, 16)
        mask[:, index % 11 : index % 11 + 5, index % 4 : index % 4 + 4] = 1
        image = mask + 0.1 * torch.sin(torch.arange(256.0) * index).view(1, 16, 16)
        shared, seed = random.getrandbits(31), torch.manual_seed if HEALTHY else random.seed
        seed(shared)
        image = maybe_mirror(image)
        seed(shared)  # culprit
        mask = maybe_mirror(mask)
        return image, mask


if __name__ == "__main__":
    loader = DataLoader(Scans(), batch_size=16, shuffle=True, num_workers=2)
    model = torch.nn.Conv2d(1, 1, 3, padding=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        apart = 0
        for images, masks in loader:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            apart += int(((images > 0.5) != masks.bool()).flatten(1).any(1).sum())
        print(f"epoch {epoch} masks that miss their object {apart} of 960", flush=True)
