"""Streams that shuffle with a generator of their own, before or after they take their share."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.findings.overlap import misshared_list
from autotune.inside.checks.new_workers import read_in_new_workers
from autotune.wire.delivery import LISTING_ROLES, ReadInNewWorkers
from autotune.wire.settings import Settings

FILES = [f"shard-{number}.tar" for number in range(48)]


def rebinds(info, seed):
    files = list(FILES)
    random.Random(seed).shuffle(files)
    files = files[info.id :: info.num_workers]
    yield from files


def slices_in_the_loop(info, seed):
    for index in np.random.default_rng(seed).permutation(100_000)[info.id :: info.num_workers]:
        yield int(index)


def chunks_a_tensor(info, seed):
    generator = torch.Generator().manual_seed(seed or random.Random().getrandbits(32))
    order = torch.randperm(601, generator=generator).tensor_split(info.num_workers)[info.id]
    yield from map(int, order)


def takes_every_nth(info, seed):
    files = random.Random(seed).sample(FILES, len(FILES))
    for position, file in enumerate(files):
        if position % info.num_workers == info.id:
            yield file


def shuffles_its_share(info, seed):
    generator, files = random.Random(seed), FILES[info.id :: info.num_workers]
    order = generator.sample(range(len(files)), len(files))
    for position in order:
        rows = generator.sample(range(100), 100)
        words = ["a", *map(str, generator.sample(range(10**6), generator.randint(1, 5)))]
        yield from ((files[position], row, words) for row in rows)


def draws_its_part(info, seed):
    files = random.Random(seed).choices(FILES, k=4 * len(FILES) // info.num_workers)
    yield from files


SEEDS = {
    "none": lambda info: None,
    "the worker's": lambda info: info.seed,
    "its id": lambda info: 7 + info.id,
    "fixed": lambda info: 7,
    "common": lambda info: info.seed - info.id,
    "torch's common": lambda info: torch.initial_seed() - info.id,
}
BY_WORKER = ("none", "the worker's", "its id")
SHUFFLE_FIRST = (rebinds, slices_in_the_loop, chunks_a_tensor, takes_every_nth)


class Stream(IterableDataset):
    def __init__(self, read, seed):
        self.read, self.seed = read, seed

    def __iter__(self):
        info = get_worker_info()
        return self.read(info, SEEDS[self.seed](info))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("read", [*SHUFFLE_FIRST, shuffles_its_share, draws_its_part])
def test_only_shuffling_by_worker_before_sharing_out_is_named(read, seed):
    loader, heartbeat = DataLoader(Stream(read, seed)), SimpleNamespace(phase=0, progress=0)
    settings = Settings(1).but(num_workers=2)
    requests = (ReadInNewWorkers(settings, roles, 1, 1.0, 60.0) for roles in LISTING_ROLES)

    listings = [read_in_new_workers(loader, [], request, heartbeat) for request in requests]

    assert all(map(all, listings))
    assert bool(misshared_list(listings)) == (read in SHUFFLE_FIRST and seed in BY_WORKER)
