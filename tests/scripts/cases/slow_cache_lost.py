"""The dataset remembers what it has decoded, but in workers that end with each epoch."""

import sys
import time
import zlib

import torch
from torch.utils.data import DataLoader, Dataset


class Features(Dataset):
    def __init__(self):
        noise = torch.randint(
            16, (1_000_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
        self.packed = zlib.compress(noise.numpy().tobytes(), 1)
        self.decoded = {}

    def __len__(self):
        return 3200

    def __getitem__(self, index):
        if index not in self.decoded:
            signal = zlib.decompress(self.packed)
            self.decoded[index] = torch.tensor(list(signal[index : index + 8])) / 16  # culprit
        return self.decoded[index], index % 2


if __name__ == "__main__":
    epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    loader = DataLoader(Features(), batch_size=16, shuffle=True, num_workers=2)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, epochs + 1):
        start = time.time()
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
        print(f"epoch {epoch} {3200 / (time.time() - start):.0f} samples/s", flush=True)
