"""A bucket is emptied after its yield, so an epoch that stops there leaves it full."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

HEALTHY = "healthy" in sys.argv


class Photos(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        shape = (3, 96, 128) if index % 2 else (3, 128, 96)
        return torch.full(shape, index / 1600), index % 3


class ByOrientation:
    """Batches upright and wide photos apart."""

    def __init__(self, samples, size):
        self.samples, self.size = samples, size
        self.waiting = {True: [], False: []}

    def __iter__(self):
        for image, label in self.samples:
            group = self.waiting[image.shape[1] > image.shape[2]]
            group.append((image, label))
            if len(group) == self.size:
                batch = default_collate(group)
                if HEALTHY:
                    group.clear()
                yield batch
                group.clear()


if __name__ == "__main__":
    loader = DataLoader(Photos(), batch_size=None, shuffle=True, num_workers=0)
    batches = ByOrientation(loader, 8)
    model = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 3)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 21):
        steps = 0
        for inputs, labels in itertools.islice(batches, 80):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            steps += 1
        held = sum(image.nbytes for group in batches.waiting.values() for image, _ in group)
        print(f"epoch {epoch} steps {steps} waiting {held >> 20} MiB", flush=True)
