"""More datasets of the kinds in faults.py, and healthy ones that resemble them."""

import collections
import contextlib
import functools
import mmap
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time

import numpy as np
import torch
from faults import MIB, RECORD_BYTES, Healthy, pixels, sample
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset, get_worker_info


def worker_share():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))


def batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10), nn.BatchNorm1d(10))


class KeepsALittle(nn.Sequential):
    """Leaks 3 MiB in an epoch of 512 samples, which is too little to tell from drift."""

    def __init__(self):
        super().__init__(*linear())
        self.kept = []

    def forward(self, inputs):
        self.kept.append(mmap.mmap(-1, 6144 * len(inputs), mmap.MAP_PRIVATE))
        self.kept[-1].write(bytes([1]) * len(self.kept[-1]))
        return super().forward(inputs)


class KeepsALittleAndStalls(KeepsALittle):
    """One step is held up, as on a busy host, and one frees a buffer from the start."""

    def __init__(self):
        super().__init__()
        self.buffer = np.ones(MIB // 2, np.uint8)

    def forward(self, inputs):
        if len(self.kept) == 14:
            time.sleep(1.2)
        if len(self.kept) == 22:
            self.buffer = None
        return super().forward(inputs)


# Healthy, though each looks like a fault


class HonestAugmentation(Healthy):
    def __getitem__(self, index):
        image, label = sample(index)
        noise = torch.rand(()) + np.random.rand() + random.random()
        return image + noise + np.random.default_rng().random(), label


class RareOwnAugmentation(Healthy):
    def __getitem__(self, index):
        image, label = sample(index)
        return (-image if np.random.default_rng().random() < 0.01 else image), label


class SeededByWorker(Healthy):
    def __getitem__(self, index):
        info = get_worker_info()
        image, label = sample(index)
        return image + np.random.default_rng((info.seed if info else 0, index)).random(), label


class SharedEpoch(Healthy):
    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __getitem__(self, index):
        return sample(int(self.epoch) * self.size + index)


class RecentlyRead(Healthy):
    """Keeps something of every read, as a leak does, but only of the last 200."""

    size = 2048

    def __init__(self):
        self.recent = collections.deque(maxlen=200)

    def __getitem__(self, index):
        self.recent.append(bytes([1 + index % 255]) * (MIB // 4))
        return sample(index)


class SlowToFillCache(Dataset):
    """Its cache is bounded, but is still filling when the usual rehearsal ends."""

    def __len__(self):
        return 1_000_000

    @functools.lru_cache(maxsize=2500)  # noqa: B019
    def load(self, index):
        time.sleep(0.008)
        return os.urandom(20_000)

    def __getitem__(self, index):
        self.load(index)
        return sample(index)


class MixesWithTheLastSample(Healthy):
    last = 0

    def __getitem__(self, index):
        image, label = sample(index)
        mixed, self.last = image + self.last, image
        return mixed, label


class ShufflingStream(IterableDataset):
    """Only shuffling before the split is a fault: each worker shuffles with another seed."""

    def __init__(self, when):
        self.when = when

    def __iter__(self):
        (first, step), order = worker_share(), range(512)
        if self.when == "before":
            order = random.sample(order, len(order))
        order = order[first::step]
        if self.when == "with-replacement":
            order = random.choices(range(512), k=len(order))
        for index in random.sample(order, len(order)):
            time.sleep(0.005)
            yield sample(index)


class SharedArchive(Healthy):
    """Seeks and reads in one open file, microseconds apart. With a lock, that is safe."""

    def __init__(self, guard):
        self.lock = multiprocessing.Lock() if guard == "locked" else contextlib.nullcontext()
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(b"".join(pixels(index).tobytes() for index in range(self.size + 2)))

    def __getitem__(self, index):
        time.sleep(0.002)
        with self.lock:
            self.file.seek(index * RECORD_BYTES)
            raw = self.file.read(RECORD_BYTES)
        return torch.frombuffer(bytearray(raw), dtype=torch.float32), index % 10


class OneSlowSample(Healthy):
    def __getitem__(self, index):
        time.sleep(4 if index == 400 else 0)
        return sample(index)


class MappedFile(Healthy):
    """Touches 600 MiB of a mapped file, which the kernel can drop at any time."""

    size = 600

    def __init__(self):
        with tempfile.TemporaryFile(dir=".") as file:
            self.rows = np.memmap(file, np.uint8, "w+", shape=(self.size, MIB))

    def __getitem__(self, index):
        self.rows[index, ::4096].sum()
        return sample(index)


class NoiseStream(IterableDataset):
    def __iter__(self):
        first, step = worker_share()
        return ((torch.randn(3, 32, 32), n % 10) for n in range(first, 512, step))


class ConstantStream(IterableDataset):
    def __iter__(self):
        first, step = worker_share()
        return ((torch.zeros(3, 32, 32), 0) for _ in range(first, 512, step))


class NeedsAWorker(Healthy):
    def __getitem__(self, index):
        assert get_worker_info().num_workers
        return sample(index)


class Huge(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(0.0005)
        return sample(index)


# Faulty


class AugmentedUnshardedStream(IterableDataset):
    """Endless, and no two copies of a sample are equal."""

    def __iter__(self):
        for index in range(10**9):
            yield torch.from_numpy(pixels(index)) + torch.rand(()), index % 10


class StreamThatDrops(IterableDataset):
    def __iter__(self):
        first, step = worker_share()
        return map(sample, range(first, 512, step * step))


class RefusesIdleWorkers(IterableDataset):
    """Three shards. A worker with none raises, or every worker does."""

    def __init__(self, who):
        self.who = who

    def __iter__(self):
        worker, workers = worker_share()
        if (worker if self.who == "idle" else workers - 1) >= 3:
            raise ValueError("fewer shards than workers")
        for shard in range(worker, 3, workers):
            for index in range(shard, 510, 3):
                time.sleep(0.004)
                yield sample(index)


class ClonedAugmentation(Healthy):
    def __init__(self):
        self.rng = random.Random(0)

    def __getitem__(self, index):
        image, label = sample(index)
        return image + self.rng.random(), label


class LeaksDescriptors(Healthy):
    def __getitem__(self, index):
        if index % 4 == 0:
            os.open(os.devnull, os.O_RDONLY)
        return sample(index)


class LeaksOnRareSamples(Healthy):
    size = 2048

    def __init__(self):
        self.kept = []

    def __getitem__(self, index):
        if index % 64 == 61:
            self.kept.append(bytes([1]) * 2 * MIB)
        return sample(index)


class CachesEverything(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.002)
        self.cache.setdefault(index, bytes([1 + index % 255]) * (MIB // 32))
        return sample(index)


class DeadlocksAroundFork(Healthy):
    def __init__(self, hook):
        self.lock = threading.Lock()
        self.lock.acquire()
        os.register_at_fork(**{hook: self.reopen})

    def reopen(self):
        with self.lock:
            pass


class SleepsForever(Healthy):
    def __getitem__(self, index):
        while index == 400:
            time.sleep(0.1)
        return sample(index)


class HardExit(Healthy):
    def __getitem__(self, index):
        if index == 400:
            os._exit(0)
        return sample(index)


class SegfaultAfterLoggedError(Healthy):
    def __getitem__(self, index):
        if index == 400:
            print("recovered from a MemoryError", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        return sample(index)


class OneBadLabel(Healthy):
    def __getitem__(self, index):
        image, label = sample(index)
        return image, 10 if index == 500 else label


class ManyBadSamples(Healthy):
    def __getitem__(self, index):
        image, label = sample(index)
        if index in (3, 200, 511):
            raise OSError(f"cannot read {index}")
        if index == 300:
            os.kill(os.getpid(), signal.SIGSEGV)
        return image[:1] if index == 100 else image, label


class BulkReads(Healthy):
    def __getitem__(self, index):
        if index == 500:
            raise KeyError("row 500")
        return sample(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def split_with_segfault():
    from faults import DecoderSegfault

    return Subset(DecoderSegfault(), range(100, 512))


class SlowToFeed(Healthy):
    """Workers pay off, so a fault that only they have cannot be avoided by luck."""

    def __init__(self, fault, read_ms=2):
        import faults

        self.read_s = float(read_ms) / 1000
        self.inner = getattr(faults, fault)()
        self.size = len(self.inner)
        if hasattr(self.inner, "set_epoch"):
            self.set_epoch = self.inner.set_epoch

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return self.inner[index]


class SlowByName(Dataset):
    def __getitem__(self, name):
        time.sleep(0.01)
        return sample(int(name.removeprefix("clip-")))


class ByNameFromOneFile(SlowByName):
    def __init__(self):
        self.file = open(__file__, "rb")  # noqa: SIM115, PTH123

    def __getitem__(self, name):
        self.file.seek(0)
        return super().__getitem__(name)


def loader_by_name(shares_a_file=False):
    dataset = ByNameFromOneFile() if shares_a_file else SlowByName()
    names = [f"clip-{number}" for number in range(512)]
    return torch.utils.data.DataLoader(dataset, batch_size=8, sampler=names)
