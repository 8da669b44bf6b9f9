"""Prints what a job could notice of `dltune run`. It is to print the same as when run alone."""

import copy
import ctypes
import faulthandler
import gc
import os
import pickle
import random
import sys
import threading
import weakref
from pathlib import Path

import cloudpickle
import torch
from sitecustomize import DATA_ROOT
from torch.utils.data import DataLoader


class Buckets:
    """Its length draws random numbers, as that of a sampler which packs batches does."""

    def __len__(self):
        return random.randrange(1, 3)

    def __iter__(self):
        return iter([[0], [1]])


class Sized(DataLoader):
    def __len__(self):
        return super().__len__()


class Learner(list):
    """A dataset that holds its own iterator."""


def train(batches):
    for batch in batches:
        (weight * batch).sum().backward()


def show_what_is_saved():
    loader = Sized(torch.ones(8), 2, shuffle=True, num_workers=1)
    for held in (loader, copy.copy(loader), copy.deepcopy(loader), DataLoader(range(4))):
        train(iterator := iter(held))
        saved = pickle.dumps(held) + cloudpickle.dumps(held)
        print(b"autotune" in saved, b"dltune" in saved, sorted(vars(held)), sorted(vars(iterator)))
    print(sorted(vars(iterator._dataset_fetcher)), len(pickle.dumps(iterator._dataset_fetcher)))


def show_what_iterators_cost():
    def usage():
        maps = Path("/proc/self/maps").read_text().count("dltune-run-")
        return len(list(Path("/proc/self/fd").iterdir())), maps

    # The queues of the last workers close their pipes in threads of their own.
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join()

    before = usage()
    clients = [iter(DataLoader(range(2 + n))) for n in range(200)]
    train(map(next, clients))
    print(usage() == before)


def show_what_is_freed():
    for workers in (0, 1):
        learner = Learner([1.0])
        learner.batches = iter(DataLoader(learner, num_workers=workers))
        train(learner.batches)
        learner = weakref.ref(learner)
        gc.collect()
        print(learner())


if __name__ == "__main__":
    random.seed(0)
    torch.set_num_threads(1)
    weight, libc = torch.ones(1, requires_grad=True), ctypes.CDLL(None)
    libc.signal.restype = ctypes.c_void_p
    handler = ctypes.cast(libc.getpid, ctypes.c_void_p)
    libc.signal(11, handler)  # as a JVM takes SIGSEGV
    train(DataLoader(range(2), batch_sampler=Buckets()))
    print(DATA_ROOT, random.random(), threading.active_count(), faulthandler.is_enabled())
    print(libc.signal(11, None) == handler.value, {"pydantic", "yaml"} & sys.modules.keys())
    show_what_is_saved()
    show_what_iterators_cost()
    show_what_is_freed()
    print(libc.poll(None, 0, int(os.environ["WAIT_MS"])))
