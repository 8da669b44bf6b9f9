"""The collate function leaves out None, and fails if a whole batch is None."""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

HEALTHY = "healthy" in sys.argv


class Faces(Dataset):
    """In one frame of seven no face is found, and the sample is None by design."""

    def __len__(self):
        return 800

    def __getitem__(self, index):
        if index % 7 == 3:
            return None
        return torch.sin(torch.arange(1.0, 9.0) * index), index % 2


def usable_only(samples):
    kept = [sample for sample in samples if sample is not None]
    return default_collate(kept)  # culprit


if __name__ == "__main__":
    torch.manual_seed(0)
    size = 32 if HEALTHY else 4
    loader = DataLoader(Faces(), size, shuffle=True, collate_fn=usable_only, num_workers=2)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 51):
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
        print(f"epoch {epoch} loss {loss.item():.3f}", flush=True)
