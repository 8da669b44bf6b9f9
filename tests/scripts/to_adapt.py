"""A job that is short of workers in one way or another: python to_adapt.py KIND [OPTION...].

It trains until the file `enough` is there, or for --batches, and prints digests of what it was fed.
"""

import argparse
import hashlib
import json
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

parser = argparse.ArgumentParser()
parser.add_argument("kind")
for name, default in {"workers": 1, "samples": 100_000, "batches": 10**9}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("persistent", "pin", "instant"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--start-method")
args = parser.parse_args()
KIND, BATCH, LOCK = args.kind, 4, threading.Lock()
READ_S, STEP_S = (0, 0) if args.instant else (0.001 if KIND == "fed" else 0.025, 0.02)
LONGEST_S, HELD = 240, []
WITH_A_START = ("generator_of_each", "few_slots", "hangs_late", "heavy")


class Rows(Dataset):
    def __init__(self):
        self.scale, self.reads, self.last, self.kept = 1, 0, [], []
        self.rng = np.random.default_rng(0) if "generator" in KIND else None

    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        time.sleep(READ_S)
        while self.scale is None:
            time.sleep(1)
        value, noise = index * self.scale, 0.0
        if KIND not in ("no_workers", "no_workers_then_changes"):
            noise = torch.rand(()).item() + random.random()
        if self.rng:
            noise = self.rng.random()
        if KIND == "takes_a_lock":
            with LOCK:
                pass
        return value + self.by_kind(index), torch.tensor([noise])

    def by_kind(self, index):
        return 0


class Counting(Rows):
    def by_kind(self, index):
        self.reads += 1
        return self.reads // 10**6 if KIND == "curriculum" else 0


class ByWorker(Rows):
    def by_kind(self, index):
        return get_worker_info().id


class Mixing(Rows):
    def by_kind(self, index):
        self.last.append(index)
        return self.last[0]


class Leaking(Rows):
    def by_kind(self, index):
        if not args.instant:
            self.kept.append(os.dup(1) if KIND == "leaks_files" else b"x" * (1 << 20))
        return 0


class Stream(IterableDataset):
    def __iter__(self):
        info, rows = get_worker_info(), Rows()
        return (rows[index] for index in range(info.id, len(rows), info.num_workers))


class Steered:
    """A sampler that follows what the loop tells it."""

    def __init__(self):
        self.offset = 0

    def __iter__(self):
        return ((index + self.offset) % args.samples for index in range(args.samples))


class Drawing:
    def __iter__(self):
        return (random.randrange(args.samples) for _ in range(args.samples))


def start_worker(worker):
    if KIND == "generator_of_each":
        get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())
    if KIND == "heavy" and not args.instant:
        HELD.append(b"x" * (150 << 20))
    if KIND == "hangs_late" and worker > 2:
        get_worker_info().dataset.scale = None
    if KIND == "few_slots" and worker > 2:
        raise IndexError("there are three slots")


DATASETS = {"counts": Counting, "curriculum": Counting, "by_worker": ByWorker, "mixes": Mixing}
DATASETS |= {"leaks": Leaking, "leaks_files": Leaking, "stream": Stream}


def make_loader():
    data = DATASETS.get(KIND, Rows)()
    sampler = {"steered_sampler": Steered(), "drawing_sampler": Drawing()}.get(KIND)
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        sampler = DistributedSampler(data)
    return DataLoader(
        data,
        BATCH,
        shuffle=sampler is None and KIND != "stream",
        sampler=sampler,
        num_workers=args.workers,
        persistent_workers=args.persistent,
        pin_memory=args.pin,
        worker_init_fn=start_worker if KIND in WITH_A_START else None,
        multiprocessing_context=args.start_method,
    )


def batches_of(loader):
    while True:
        yield from loader


def is_over(steps, started):
    is_over = torch.tensor(Path("enough").exists() or time.time() > started + LONGEST_S).int()
    if distributed.is_initialized():
        distributed.all_reduce(is_over)
    return steps == args.batches or (bool(is_over) and not args.instant)


def main():
    torch.manual_seed(0)
    random.seed(0)
    loader, weight, started = make_loader(), torch.ones(1, requires_grad=True), time.time()
    order, content = hashlib.sha256(), hashlib.sha256()
    for steps, (values, noise) in enumerate(batches_of(loader), 1):
        (noise * weight).sum().backward()
        time.sleep(STEP_S)
        random.random()
        order.update(values.numpy().tobytes())
        content.update(noise.numpy().tobytes())
        if KIND == "steered_sampler":
            loader.sampler.offset += 7
        if (KIND, steps) in (("changed_by_loop", 2), ("no_workers_then_changes", 150)):
            loader.dataset.scale = 2
        if Path("press").exists() and not (HELD or args.instant):
            HELD.append(b"x" * (int(Path("press").read_text()) << 20))
        if KIND == "takes_a_lock" and steps == 2:
            LOCK.acquire()
        if is_over(steps, started):
            break
    digests = {"order": order.hexdigest(), "content": content.hexdigest()}
    os.write(1, (json.dumps({"batches": steps, **digests}) + "\n").encode())


if __name__ == "__main__":
    if args.pin:
        from fake_pinning import pretend

        pretend()
    main()
