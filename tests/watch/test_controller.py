"""What the controller of `run --adapt` decides from scripted ledgers, with a window a second."""

import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

from autotune.core.record import Limits
from autotune.core.resources import HOST_MEMORY, OPEN_FILES, SHARED_MEMORY, Usage
from autotune.core.units import GIB, MIB
from autotune.watch.adapting.controller import BatchTimes, Controller
from autotune.watch.adapting.room import Cost, Headroom, WorkerGrowth, queue_cost

SEEDS = range(5)


@dataclass(frozen=True)
class Load:
    """Times are for a batch."""

    waiting_s: float = 0.1
    computing_s: float = 0.002
    step_s: float = 0.03
    cpus: int = 8
    best_readers: float = math.inf  # beyond which the storage serves no more
    thrashes: bool = False  # and then even less
    start_s_each: float = 0.0  # that a worker adds to each batch, by starting in short epochs

    def window(self, workers, rng=None, noise=0.0):
        def noisy(value):
            return value * rng.lognormvariate(0, noise) if rng else value

        readers = max(1, workers)
        crowding = max(1, readers / self.best_readers) ** (2 if self.thrashes else 1)
        load_s = noisy(self.waiting_s * crowding + self.computing_s)
        load_s = max(load_s, readers * self.computing_s / self.cpus)
        step_s = noisy(self.step_s)
        wait_s = max(0.0002, load_s / workers - step_s) if workers else load_s
        return BatchTimes(
            wait_s, step_s, load_s, self.computing_s, 0.0, self.start_s_each * workers
        )

    def share(self, workers):
        window = self.window(workers)
        return self.step_s / (window.period_s + window.start_s)


def run(load_at, own=4, seconds=3600, noise=0.05, seed=0, most=128, epoch_batches=0):
    """Return the number of workers in each second, and how often it has changed."""
    controller, rng, counts, changes = Controller(own, load_at(0).cpus), random.Random(seed), [], 0
    for second in range(seconds):
        window = load_at(second).window(controller.workers, rng, noise)
        changes += bool(controller.add(window, most, epoch_batches))
        counts.append(controller.workers)
    return counts, changes


@pytest.mark.parametrize("seed", SEEDS)
def test_it_follows_a_step_change_and_gives_the_workers_back(seed):
    slow = Load(waiting_s=0.4)

    counts, changes = run(lambda second: slow if 600 <= second < 1200 else Load(), seed=seed)

    assert set(counts[:600]) == {4} and set(counts[1260:]) == {4} and changes <= 4
    assert min(map(slow.share, counts[610:1200])) >= 0.94 and max(counts) <= 20


@pytest.mark.parametrize("seed", SEEDS)
def test_it_follows_a_slow_drift_in_few_steps(seed):
    def load_at(second):
        return Load(waiting_s=0.1 + second / 9000)

    counts, changes = run(load_at, seed=seed)

    shares = [load_at(second).share(count) for second, count in enumerate(counts)]
    assert sum(shares) / len(shares) >= 0.97 and changes <= 12 and counts[-1] <= 26


@pytest.mark.parametrize("seed", SEEDS)
def test_noise_alone_changes_nothing(seed):
    assert run(lambda _: Load(), own=6, noise=0.12, seed=seed)[1] == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_it_settles_on_a_host_whose_storage_stalls_now_and_then(seed):
    stalls = random.Random(seed).sample(range(12_000 // 4), 100)
    slow = {4 * stall + offset for stall in stalls for offset in range(4)}

    counts, changes = run(lambda s: Load(0.3 if s in slow else 0.1), seconds=12_000, seed=seed)

    assert changes <= 12 and sum(a != b for a, b in pairwise(counts[6000:])) <= 2


@pytest.mark.parametrize(("own", "cpus"), [(1, 8), (8, 8), (12, 8), (2, 2)])
def test_work_that_is_bound_by_the_cpu_gets_no_more_workers_than_cores(own, cpus):
    counts, changes = run(lambda _: Load(0.0, computing_s=1.0, cpus=cpus), own)

    assert max(counts) == counts[-1] == max(own, cpus) and changes <= 2


@pytest.mark.parametrize("seed", SEEDS)
def test_workers_that_gain_nothing_are_taken_back_and_seldom_tried_again(seed):
    counts, changes = run(
        lambda _: Load(0.4, best_readers=4), seconds=12_000, noise=0.02, seed=seed
    )

    assert counts.count(4) >= 0.97 * len(counts) and changes <= 24


def test_it_keeps_only_as_many_as_the_storage_serves():
    counts, _ = run(lambda _: Load(0.8, best_readers=8), seconds=300, noise=0.0)

    assert 8 <= counts[-1] <= 10


def test_storage_that_thrashes_still_gets_the_few_more_that_help():
    load = Load(0.8, best_readers=9, thrashes=True)

    counts, _ = run(lambda _: load, seconds=300, noise=0.0)

    assert load.share(counts[-1]) >= 1.5 * load.share(4)


def test_workers_that_cost_more_to_start_than_they_save_are_not_kept():
    assert run(lambda _: Load(0.2, start_s_each=0.01), seconds=300)[0][-1] == 4


@pytest.mark.parametrize(("bound", "workers"), [({"most": 6}, 6), ({"epoch_batches": 32}, 8)])
def test_it_keeps_to_the_room_and_to_what_an_epoch_can_use(bound, workers):
    assert max(run(lambda _: Load(0.8), seconds=100, **bound)[0]) == workers


def test_a_wait_while_the_workers_are_idle_is_not_theirs():
    controller, unpickling = Controller(4, 8), BatchTimes(wait_s=0.02, work_s=0.03, load_s=0.01)

    assert not any(controller.add(unpickling, 128) for _ in range(100))


LIMITS = Limits(host_bytes=10 * GIB, shm_bytes=GIB, open_files=1024)
USAGE = Usage(host_bytes=4 * GIB, trainer_files=50, worker_files=20)


@pytest.mark.parametrize(
    ("batch_mib", "tensors", "ranks", "own_mib", "more", "bound"),
    [
        (1, 2, 1, 1020, 4, HOST_MEMORY),
        (1, 2, 4, 1020, 1, HOST_MEMORY),
        (50, 2, 1, 32, 4, SHARED_MEMORY),
        (50, 2, 2, 32, 2, SHARED_MEMORY),
        (1, 100, 1, 32, 2, OPEN_FILES),
    ],
)
def test_the_room_counts_full_queues_and_every_rank(
    batch_mib, tensors, ranks, own_mib, more, bound
):
    each = queue_cost(batch_mib * MIB, tensors, 2, False, ranks).plus(Cost(own_mib * MIB), ranks)

    assert Headroom(USAGE, LIMITS).more_workers(each, Cost(), 0) == (more, bound)


def test_memory_that_cannot_be_read_leaves_no_room():
    unread = Headroom(replace(USAGE, host_is_unread=True), LIMITS)

    assert unread.more_workers(Cost(MIB), Cost(), 0)[0] == 0


@pytest.mark.parametrize(
    ("used_gib", "coming_gib", "gained_mib", "renewed", "is_pressed"),
    [
        (8, 0, 2000, None, False),
        (8, 1, 2000, (2, HOST_MEMORY), False),
        (9, 0, 10, None, False),  # a job that fits, if barely
        (9.7, 0, 10, None, True),
    ],
)
def test_the_largest_leak_is_renewed_in_time(used_gib, coming_gib, gained_mib, renewed, is_pressed):
    headroom = Headroom(replace(USAGE, host_bytes=used_gib * GIB), LIMITS, coming_gib * GIB)
    rises = {1: WorkerGrowth(gained_mib * MIB // 2, 0), 2: WorkerGrowth(gained_mib * MIB, 0)}

    assert (headroom.to_renew(rises), bool(headroom.pressure())) == (renewed, is_pressed)
