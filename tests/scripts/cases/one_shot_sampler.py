"""The batch sampler is a generator, which the first epoch uses up."""

import random
import sys
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

HEALTHY = "healthy" in sys.argv


class Reviews(Dataset):
    lengths = tuple(5 + index * 7 % 40 for index in range(960))

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return 1 + (torch.arange(self.lengths[index]) * 13 + index) % 999, index % 2


def similar_lengths(lengths, size):
    order = sorted(range(len(lengths)), key=lambda index: (lengths[index], random.random()))
    groups = [order[start : start + size] for start in range(0, len(order), size)]
    random.shuffle(groups)
    yield from groups


def pad(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


if __name__ == "__main__":
    reviews = Reviews()
    batches = similar_lengths(reviews.lengths, 16)  # culprit
    loader = DataLoader(reviews, batch_sampler=batches, collate_fn=pad, num_workers=2)
    model = torch.nn.Sequential(
        torch.nn.EmbeddingBag(1000, 8, padding_idx=0), torch.nn.Linear(8, 2)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 2 if HEALTHY else 11):
        steps = 0
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
            steps += 1
        print(f"epoch {epoch} steps {steps}", flush=True)
