"""Whether more workers are proved to be harmless for a long stream, with real workers."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.core.sameness import Doubt
from autotune.inside.checks.new_workers import read_in_new_workers
from autotune.stages.pace import Pace
from autotune.stages.rehearsal.shares import FIRST_READS, ShareCheck
from autotune.stages.rehearsal.worker_state import NewWorkers
from autotune.wire.delivery import WorkerRole
from autotune.wire.settings import Settings

SHARDS, ROWS = 96, 400


def rows_of(shard):
    labels = random.Random(shard).choices(range(10), k=ROWS)
    return [(torch.tensor([shard, row / ROWS]), label) for row, label in enumerate(labels)]


ROWS_BY_SHARD = {f"{shard}.tar": rows_of(shard) for shard in range(SHARDS)}
UNSEEDED = random.SystemRandom()


def opened(shards):
    for shard in shards:
        yield from ROWS_BY_SHARD[shard["url"]]


def augmented(samples):
    for inputs, label in samples:
        yield inputs + UNSEEDED.random(), label


def pipeline(*stages):
    return webdataset.DataPipeline(webdataset.SimpleShardList(list(ROWS_BY_SHARD)), *stages)


class ShuffledRange(IterableDataset):
    def __init__(self, shuffles):
        self.shuffles = shuffles

    def __iter__(self):
        info = get_worker_info()
        generator = np.random.default_rng(7 + info.id)
        shards = generator.permutation(SHARDS) if self.shuffles == "shards" else range(SHARDS)
        for position, shard in enumerate(shards):
            if position % info.num_workers == info.id:
                rows = generator.permutation(ROWS) if self.shuffles == "rows" else range(ROWS)
                yield from (ROWS_BY_SHARD[f"{shard}.tar"][row] for row in rows)


def doubts_about(stream):
    loader, heartbeat = DataLoader(stream), SimpleNamespace(phase=0, progress=0)
    runner = SimpleNamespace(
        run=lambda request: SimpleNamespace(
            reply=read_in_new_workers(loader, [], request, heartbeat)
        )
    )
    setup = SimpleNamespace(workload=SimpleNamespace(resamples=False, length=None, batches=None))
    context = SimpleNamespace(runner=runner, setup=setup, pace=Pace())
    workers = NewWorkers(context, Settings(1).but(num_workers=2), start_s=0.0)
    first, second = workers.read([WorkerRole(0, 2), WorkerRole(1, 2)], FIRST_READS)
    results = ShareCheck(workers, WorkerRole(0, 2), first, second).run(follows_up=True)
    return [one for one in results if isinstance(one, Doubt)]


SPLIT, SHUFFLE = webdataset.split_by_worker, webdataset.shuffle(100)
STREAMS = {
    "a library shuffles, then splits": (pipeline(SHUFFLE, SPLIT, opened), False),
    "and augments": (pipeline(SHUFFLE, SPLIT, opened, SHUFFLE, augmented), False),
    "every n-th of a shuffled range": (ShuffledRange("shards"), False),
    "a library splits, then shuffles": (pipeline(SPLIT, SHUFFLE, opened, SHUFFLE), True),
    "and augments too": (pipeline(SPLIT, SHUFFLE, opened, SHUFFLE, augmented), True),
    "only augments": (pipeline(SPLIT, opened, augmented), True),
    "the rows of each shard are shuffled": (ShuffledRange("rows"), True),
}


@pytest.mark.parametrize("name", STREAMS)
def test_only_shares_that_follow_the_workers_ids_are_proved(name):
    stream, is_proved = STREAMS[name]

    assert (not doubts_about(stream)) == is_proved
