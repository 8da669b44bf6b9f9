"""Jobs made from a few choices, whose samples show the state that they were read from.

python generated_jobs.py SEED prints a digest of what that job trains on.
"""

import copy
import os
import random
import sys
import time
import zlib
from collections import Counter
from dataclasses import dataclass

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as worker_state

from autotune.wire.settings import Settings

BATCH, EPOCHS, SHARD = 16, 3, 64
SPLITS = ("by id", "by id", "shuffled share", "not", "not, shuffled", "after shuffling")
LOOP_CHANGES = (None, "shared", "unread", "attribute", "method", "transform", "config", "mid-epoch")
WORKER_CHANGES = (None, "cache", "handle", "statistic", "counter", "late counter", "cuts its list")


@dataclass(frozen=True)
class Spec:
    split: str | None  # None for a map-style dataset
    loop_change: str | None
    worker_change: str | None
    ranks: int
    own: Settings

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)
        split = rng.choice(SPLITS) if rng.random() < 0.5 else None
        loop = rng.choice(LOOP_CHANGES) if rng.random() < 0.6 else None
        worker = rng.choice(WORKER_CHANGES) if rng.random() < 0.6 else None
        if worker == "cuts its list" and split != "by id":
            worker = None
        own = Settings(BATCH).but(
            num_workers=rng.choice([0, 0, 1, 2]), persistent_workers=rng.random() < 0.3
        )
        return cls(split, loop, worker, rng.choice([1, 2]), own)

    @property
    def is_ordinary(self):
        return (
            self.split in (None, "by id", "shuffled share")
            and self.loop_change in (None, "shared", "unread")
            and self.worker_change in (None, "cache", "handle", "statistic")
        )


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Source:
    def __init__(self, spec, rank, length, read_s):
        self.how, self.split, self.rank, self.ranks = (
            spec.worker_change,
            spec.split,
            rank,
            spec.ranks,
        )
        self.length, self.read_s = length, read_s
        self.level, self.transform, self.config = 0, Scale(1), {"offset": 0, "lr": 0.1}
        self.flag = torch.zeros((), dtype=torch.int64).share_memory_()
        self.cache, self.handle, self.reads, self.count, self.best_loss = {}, None, 0, 0, None
        self.shards = list(range(length // SHARD))[rank :: spec.ranks]

    def raise_level(self):
        self.level += 1

    def read(self, index):
        if self.read_s:
            time.sleep(self.read_s)
        if self.how == "cache":
            index = self.cache.setdefault(index, index)
        if self.how == "handle" and self.handle is None:
            self.handle = os.getpid()
        if self.how == "statistic":
            self.reads += 1
        counted = self.count * (self.how == "counter")
        counted += self.count >= self.late and self.how == "late counter"
        return (
            index,
            self.transform(1 + self.level) + self.config["offset"] + int(self.flag),
            int(counted),
        )


class Rows(Source):
    @property
    def late(self):
        return self.length // self.ranks * 3 // 2

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.read(index)
        if self.how in ("counter", "late counter"):
            self.count += 1
        return sample


class Stream(Source, IterableDataset):
    late = EPOCHS - 1

    def __iter__(self):
        shards = list(self.shards)
        if self.split in ("not, shuffled", "after shuffling"):
            random.shuffle(shards)
        if not self.split.startswith("not") and (info := get_worker_info()):
            shards = shards[info.id :: info.num_workers]
        if self.split == "shuffled share":
            random.shuffle(shards)
        if self.how == "cuts its list":
            self.shards = shards
        for shard in shards:
            yield from map(self.read, range(shard * SHARD, (shard + 1) * SHARD))
        if self.how in ("counter", "late counter"):
            self.count += 1


def dataset_of(spec, rank=0, length=4096, read_s=0.0):
    return (Stream if spec.split else Rows)(spec, rank, length, read_s)


def before_epoch(spec, dataset, epoch):
    dataset.config["lr"] /= 2
    if spec.loop_change == "shared":
        dataset.flag.fill_(epoch)
    elif spec.loop_change == "unread":
        dataset.best_loss = 1 / (1 + epoch)
    elif spec.loop_change == "attribute":
        dataset.level = epoch
    elif spec.loop_change == "method":
        dataset.raise_level()
    elif spec.loop_change == "transform":
        dataset.transform = Scale(1 + epoch)
    elif spec.loop_change == "config":
        dataset.config["offset"] = epoch


def after_step(spec, dataset):
    if spec.loop_change == "mid-epoch":
        dataset.level += 1


def in_worker(dataset, worker, workers, samples):
    """Yield ``samples`` as a worker would read them, with a generator of its own."""
    random.seed(worker)
    info = worker_state.WorkerInfo(id=worker, num_workers=workers, seed=worker, dataset=dataset)
    worker_state._worker_info = info
    try:
        return list(samples)
    finally:
        worker_state._worker_info = None


def forked(dataset):
    twin = copy.deepcopy(dataset)
    twin.flag = dataset.flag
    return twin


def trained_on(spec, settings):
    """Return each epoch's samples, from a model of torch's workers."""
    epochs = [Counter() for _ in range(EPOCHS)]
    for rank in range(spec.ranks):
        dataset, count, copies = dataset_of(spec, rank), settings.num_workers, None
        order = range(rank, dataset.length, spec.ranks)
        for epoch, seen in enumerate(epochs):
            before_epoch(spec, dataset, epoch)
            if not (copies and settings.persistent_workers):
                copies = [forked(dataset) for _ in range(count)]
            own = iter(dataset) if spec.split else map(dataset.__getitem__, order)
            samples = [] if count else own
            for worker, twin in enumerate(copies):
                share = (n for place, n in enumerate(order) if place // BATCH % count == worker)
                reads = iter(twin) if spec.split else map(twin.__getitem__, share)
                samples += in_worker(twin, worker, count, reads)
            for number, sample in enumerate(samples, 1):
                seen[sample] += 1
                if number % BATCH == 0:
                    after_step(spec, dataset)
    return epochs


def main():
    spec = Spec.random(int(sys.argv[1]))
    rank = int(os.environ.get("RANK", 0))
    dataset, model = dataset_of(spec, rank, length=1024, read_s=0.004), torch.nn.Linear(1, 1)
    if spec.ranks > 1:
        distributed.init_process_group("gloo")
    sampler = None if spec.split else DistributedSampler(dataset, spec.ranks, rank, shuffle=False)
    options = {"persistent_workers": spec.own.persistent_workers}
    loader = DataLoader(
        dataset, BATCH, sampler=sampler, num_workers=spec.own.num_workers, **options
    )
    for epoch in range(EPOCHS):
        before_epoch(spec, dataset, epoch)
        seen = []
        for batch in loader:
            model(batch[0][:, None].float()).sum().backward()
            seen += zip(*(column.tolist() for column in batch), strict=True)
            after_step(spec, dataset)
        digest = zlib.crc32(repr(sorted(seen)).encode())
        sys.stdout.write(f"rank {rank} epoch {epoch}: {len(seen)} samples, {digest:08x}\n")


if __name__ == "__main__":
    main()
