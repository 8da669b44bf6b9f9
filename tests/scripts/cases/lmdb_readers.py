"""Each new worker takes one of LMDB's 126 reader slots, and exits without giving it back.

Plain run: lmdb.ReadersFullError as epoch 64 starts. Persistent workers would avoid it.
"""

import tempfile
import time

import lmdb
import torch
from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __init__(self, folder):
        self.store, self.reader = lmdb.open(folder), None
        with self.store.begin(write=True) as writer:
            for index in range(512):
                writer.put(b"%d" % index, bytes([index % 256] * 8))

    def __len__(self):
        return 512

    def __getitem__(self, index):
        if self.reader is None:
            self.reader = self.store.begin()  # culprit
        return torch.tensor(list(self.reader.get(b"%d" % index))) / 255, index % 2


if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()
    loader = DataLoader(Records(folder.name), batch_size=16, shuffle=True, num_workers=2)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 101):
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.025)  # stands in for a GPU
        print(f"epoch {epoch} loss {loss.item():.3f}", flush=True)
