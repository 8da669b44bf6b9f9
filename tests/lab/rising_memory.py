"""Datasets whose memory rises for a long time, views of large tensors, and confined workers."""

import collections
import functools
import os
import random
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

KIB = 1 << 10


def decoded(index, kib):
    return torch.full((int(kib) * KIB // 4,), float(index))


def own_share(count):
    info = get_worker_info()
    return range(info.id, count, info.num_workers) if info else range(count)


class Buffered(IterableDataset):
    """A long stream of unknown length. Only a `gradual` buffer yields before it is full."""

    def __init__(self, how="gradual", entries=1000, kib=512, samples=10**6):
        self.how, self.entries, self.kib, self.samples = how, int(entries), kib, int(samples)

    def __iter__(self):
        return getattr(self, self.how)(self.rows())

    def rows(self):
        for index in own_share(self.samples):
            time.sleep(0.004)
            yield decoded(index, self.kib)

    def gradual(self, rows):
        pool = []
        for row in rows:
            pool.append(row)
            if len(pool) < self.entries:
                pool.append(next(rows, row))
            yield pool.pop(random.randrange(len(pool)))[:8].clone()

    def at_once(self, rows):
        pool = []
        for row in rows:
            pool.append(row)
            if len(pool) >= self.entries:
                yield pool.pop(random.randrange(len(pool)))[:8].clone()

    def endless(self, rows):
        history = {}
        for number, row in enumerate(rows):
            history[number] = row
            yield row[:8].clone()


class Cached(Dataset):
    """A million samples, of which it keeps those that were used last. `leaks` keeps more."""

    def __init__(self, how="ordered", entries=8000, kib=32, leaks=None):
        self.entries, self.kib, self.leaks = int(entries), kib, leaks
        self.cache, self.store, self.log = collections.OrderedDict(), {}, []
        self.recent = collections.deque(maxlen=self.entries)
        self.read = getattr(self, how)
        if how == "decode":
            self.read = functools.lru_cache(self.entries or None)(self.decode)

    def __len__(self):
        return 1_000_000

    def decode(self, index):
        time.sleep(0.001)
        return decoded(index, self.kib)

    def ordered(self, index):
        if index not in self.cache:
            self.cache[index] = self.decode(index)
            if len(self.cache) > self.entries:
                self.cache.popitem(last=False)
        self.cache.move_to_end(index)
        return self.cache[index]

    def counted(self, index):
        """Its bound is nowhere to be read."""
        if index not in self.store:
            self.store[index] = self.decode(index)
            while self.entries - len(self.store) < 0:
                del self.store[next(iter(self.store))]
        return self.store[index]

    def remembered(self, index):
        self.recent.append(self.decode(index))
        return self.recent[-1]

    def __getitem__(self, index):
        if self.leaks:
            self.log.append(os.urandom(int(self.leaks) * KIB))
        return self.read(index)[:8].clone()


class Clips(Dataset):
    def __init__(self, clones, frames):
        self.clones, self.frames = clones, frames

    def __len__(self):
        return 200

    def __getitem__(self, index):
        video = torch.full((self.frames, 3, 112, 112), index, dtype=torch.uint8)
        return {"clip": video[4:8].clone() if self.clones else video[4:8], "label": index % 2}


def clips(how="views", frames=600):
    collate = None if how == "stacked" else list
    return DataLoader(Clips(how == "cloned", int(frames)), batch_size=4, collate_fn=collate)


class Busy(Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        started = time.thread_time()
        while time.thread_time() < started + 0.002:
            pass
        return torch.full((8,), index / 2000), index % 2


def onto_the_first_cpu(worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def onto_its_own_cpu(worker):
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[worker % len(cpus)]})


def pinned(how, workers=0):
    if how == "trainer":
        onto_the_first_cpu(None)
    init = {"together": onto_the_first_cpu, "apart": onto_its_own_cpu}.get(how)
    return DataLoader(Busy(), batch_size=16, num_workers=workers, worker_init_fn=init)


def linear():
    return torch.nn.Linear(8, 2)


def train_until_watched(loader):
    """End once the record of `dltune run` lists the workers."""
    model, record, deadline = linear(), Path("dltune.run.json"), time.monotonic() + 60
    while time.monotonic() < deadline:
        for rows, _ in loader:
            model(rows).sum().backward()
            if record.exists() and '"workers"' in record.read_text():
                return
