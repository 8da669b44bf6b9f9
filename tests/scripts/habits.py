"""One training loop with validation and saving, and a habit that is named on the command line."""

import collections
import itertools
import multiprocessing
import os
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

HABIT, MIB = sys.argv[1], 1 << 20
STARTS = multiprocessing.Value("i", 0)


def ballast(size_bytes):
    return np.ones(int(size_bytes), np.uint8)


class Rows(Dataset):
    def __init__(self, length, role="training"):
        self.length, self.role, self.kept, self.cache = length, role, [], {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if HABIT == "validation_workers_leak" and self.role == "validation":
            self.kept.append(ballast(MIB / 16))
        if HABIT == "cache" and index not in self.cache:
            self.cache[index] = ballast(MIB / 64)
        if HABIT == "connections" and STARTS.value > 10 and torch.utils.data.get_worker_info():
            raise ConnectionError("too many clients")
        if HABIT == "second_loader" and self.role == "second" and index == 3000:
            raise OSError("truncated file")
        if HABIT == "late_validation" and self.role == "validation" and index == 500:
            raise OSError("truncated file")
        width = MIB if HABIT == "validation_queues" and self.role == "validation" else 8
        return torch.full((width,), index / self.length), int(index >= self.length / 2)


class Noise(IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        share = range(2000 // (info.num_workers if info else 1))
        for _ in share if HABIT == "persistent_stream" else itertools.count():
            yield torch.randn(8), 0


def connect(worker):
    with STARTS.get_lock():
        STARTS.value += 1


def training_loader(data):
    sampler = DistributedSampler(data, 1, 0) if HABIT == "set_epoch" else None
    sampler = list(range(len(data)))[::-1] if HABIT == "fixed_order" else sampler
    shuffle = not (sampler or isinstance(data, Noise))
    workers = 0 if HABIT == "cache" else 2
    options = {"num_workers": workers, "persistent_workers": HABIT == "persistent_stream"}
    return DataLoader(data, 16, shuffle, sampler, **options, worker_init_fn=connect)


def validate(model, loader, kept):
    labels = []
    with torch.no_grad():
        for inputs, targets in loader:
            model(inputs[:, :8])
            labels.append(targets.clone())
            if HABIT == "validation_outputs":
                kept.append(ballast(MIB / 2))
    if HABIT == "whole_validation":
        torch.cat(labels).reshape(len(loader.dataset))
    if len(torch.cat(labels).unique()) < 2:
        raise ValueError("Only one class is present")


def main():
    data = Noise() if HABIT.endswith("stream") else Rows(4096)
    train = training_loader(data)
    queues = {"num_workers": 2, "prefetch_factor": 6} if HABIT == "validation_queues" else {}
    if HABIT == "validation_workers_leak":
        queues = {"num_workers": 1, "persistent_workers": True}
    validation = DataLoader(Rows(1024, "validation"), 16, **queues)
    second = DataLoader(Rows(4096, "second"), 16, num_workers=1)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    steps_an_epoch = 20 if HABIT.endswith(("stream", "counts_steps")) else len(train)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 100 * steps_an_epoch)
    kept, recent, step = [], collections.deque(maxlen=16), 0
    shared = multiprocessing.Manager().list() if HABIT == "manager" else None
    if HABIT == "statistics":
        assert sum(len(labels) for _, labels in train) == len(data)
    if HABIT != "second_loader":
        del second
    endless = iter(train) if HABIT == "endless_stream" else None
    if HABIT == "counts_steps":
        endless = itertools.chain.from_iterable(itertools.repeat(train))
    for epoch in range(100):
        if HABIT == "set_epoch":
            train.sampler.set_epoch(epoch)
        if HABIT == "rebuilds":
            train = training_loader(Rows(4096))
        batches = (next(endless) for _ in range(steps_an_epoch)) if endless is not None else train
        if HABIT == "second_loader":
            batches = (first for first, _ in zip(train, second, strict=True))
        for inputs, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            time.sleep(0.01)
            step += 1
            if HABIT == "one_cycle":
                schedule.step()
                assert step % (len(train) // 10) >= 0
            if HABIT == "recent":
                recent.append(inputs)
            if HABIT in ("step_leak", "emptied"):
                kept.append(ballast(MIB / 4))
            if HABIT == "manager":
                shared.append(bytes(MIB // 4))
            if HABIT == "few_steps" and step == 12:
                return
        if HABIT != "late_validation" or epoch == 99:
            validate(model, validation, kept)
        if HABIT == "emptied":
            kept.clear()
        if HABIT == "epoch_leak":
            kept.append(ballast(8 * MIB))
        if HABIT == "exits" and epoch == 3:
            sys.exit("no space for the checkpoint")
        if HABIT == "early_stopping" and epoch == 1:
            break
        folder = "missing" if HABIT == "counts_steps" and epoch == 4 else "runs"
        torch.save(model.state_dict(), os.path.join(folder, "last.pt"))  # noqa: PTH118


if __name__ == "__main__":
    main()
