"""Samples that change when they are read, or are not finite, and healthy ones that look alike."""

import random
import time
from collections import OrderedDict

import torch
from faults import SharedFileOffset
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)


class Stored(Dataset):
    """``how`` names what a read does with the stored sample."""

    def __init__(self, how="copy"):
        self.how, self.cache = how, {}
        self.rows = [{"ids": [n, 1, 2, 3, 4, 5, 6, 7], "label": n % 2} for n in range(512)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        ids = list(row["ids"]) if self.how in ("copy", "rounds", "rare") else row["ids"]
        label = row.pop("label") if self.how == "pop" else row["label"]
        if self.how in ("mask", "copy"):
            ids[random.randrange(1, 8)] = 0
        if self.how == "prepend":
            ids.insert(0, len(ids))
        values = torch.tensor(ids[:8]) / 7
        if self.how == "rounds":  # the cache holds less precise values than the first read gave
            values, self.cache[index] = self.cache.get(index, values), values.half().float()
        if self.how == "rare":
            values = values.flip(0) if random.SystemRandom().random() < 0.3 else values
        return values, label


class SharedFileAndCounter(SharedFileOffset):
    """Two faults in two fields. Workers that restart hide only the second."""

    def __init__(self):
        super().__init__()
        self.weights = torch.ones(self.size, 4)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.weights[index].mul_(2).clone()


class Spoilt(Dataset):
    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        values, target = torch.full((8,), 1 + index / 1024), torch.ones(4)
        if self.how == "silence" and index == 777:
            values /= 0
        if self.how == "zero" and index == 777:
            values *= 0
        if index % 50 == 0:
            target[2] = torch.nan
        return values, target


def regressor():
    return torch.nn.Linear(8, 4)


def masked_loss(model, batch):
    inputs, targets = batch
    known = ~targets.isnan()
    return (
        (model(inputs / inputs.amax(1, keepdim=True)) - targets.nan_to_num())[known].square().mean()
    )


class SameSeed(DistributedSampler):
    def set_epoch(self, epoch):
        """Forgets to pass it on."""


def ordered(how):
    data = Stored()
    samplers = {
        "same-seed": SameSeed(data, 1, 0),
        "distributed": DistributedSampler(data, 1, 0),
        "weighted": WeightedRandomSampler([1] * 512, 128),
    }
    return DataLoader(data, 16, sampler=samplers[how])


class Augmented(Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        return torch.rand(8) + index


def seed_by_number(worker):
    torch.manual_seed(1234 + worker)


def reseeded():
    return DataLoader(Augmented(), 16, shuffle=True, worker_init_fn=seed_by_number)


class Counting(IterableDataset):
    """A stream that shuffles by its epoch."""

    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info, order = get_worker_info(), list(range(2048))
        random.Random(self.epoch).shuffle(order)
        yield from map(torch.tensor, order[info.id :: info.num_workers] if info else order)


class CountingItself(Counting):
    """Persistent workers need no set_epoch, as with litdata."""

    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


class LargeWithBoundedCache(Dataset):
    def __init__(self, entries):
        self.entries, self.cache = int(entries), OrderedDict()

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.001)
        if index not in self.cache:
            self.cache[index] = torch.full((8192,), float(index))
            if len(self.cache) > self.entries:
                self.cache.popitem(last=False)
        return self.cache[index][:8].clone()
