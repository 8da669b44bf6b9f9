"""A queueing simulation of a loader. It shares no code with dltune's cost model."""

import functools
import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from autotune.wire.settings import Settings

MIB, GIB = 1 << 20, 1 << 30
BATCH_SIZES = [2**power for power in range(3, 11)]
SIMULATED_ROUNDS = 24


LENGTH_DISTRIBUTIONS = {
    "log-normal": lambda rng, n: rng.lognormal(5.6, rng.uniform(0.25, 0.7), n),
    "clipped log-normal": lambda rng, n: rng.lognormal(5.6, 0.45, n).clip(20, 2000),
    "truncated": lambda rng, n: rng.lognormal(5, 0.8, n).clip(1, 512),
    "gamma": lambda rng, n: rng.gamma(rng.uniform(1.5, 6), 80, n),
    "uniform": lambda rng, n: rng.uniform(50, 1500, n),
    "normal": lambda rng, n: rng.normal(600, 120, n),
    "exponential": lambda rng, n: rng.exponential(200, n),
    "Weibull": lambda rng, n: 300 * rng.weibull(rng.uniform(0.8, 2), n),
    "two kinds": lambda rng, n: rng.lognormal(5 + 1.3 * (rng.random(n) < 0.03), 0.3),
    "power law": lambda rng, n: 100 * (1 + rng.pareto(rng.uniform(4, 7), n)),
}


def _in_any_order(workers, prefetch, loads, step_s):
    """The first batch that is ready is taken, and its worker is asked for the next."""
    free_at, ready, done_at = [0.0] * workers, [], 0.0

    def ask(worker, now_s):
        if (load_s := next(loads, None)) is not None:
            free_at[worker] = max(free_at[worker], now_s) + load_s
            heapq.heappush(ready, (free_at[worker], worker))
        return load_s is not None

    has_more = all(ask(number % workers, 0.0) for number in range(workers * prefetch))
    while has_more:  # stop before the end, where the queues only empty
        ready_at, worker = heapq.heappop(ready)
        taken_at = max(ready_at, done_at)
        yield taken_at + step_s, taken_at - done_at
        done_at, has_more = taken_at + step_s, ask(worker, taken_at)


@dataclass(frozen=True)
class World:
    """A machine, a dataset and a model. The defaults are healthy, and need about ten workers."""

    seed: int = 0
    noise: float = 0.0  # of the machine's speed, from one request to the next
    drift: float = 0.0  # and over a minute
    cores: int = 64
    cpu_s: float = 0.004  # per sample
    wait_s: float = 0.0  # per sample, on storage
    batch_spread: float = 0.05
    stall_every: float = math.inf  # one read in so many, at random, takes stall_s longer
    stall_s: float = 0.0
    readers_before_thrashing: float = math.inf
    thrash_power: float = 1.0
    sample_bytes: int = 100_000
    samples: int = 100_000
    launch_s: float = 0.002
    step_s_per_sample: float = 0.0004
    unpinned_bytes_per_s: float = 1e10
    pinning_bytes_per_s: float = 1e10  # one thread pins every batch, which can hurt
    device_capacity: int = 2000  # in samples
    host_bytes: int = 64 * GIB
    worker_bytes: int = 20 * MIB  # which the probe cannot see
    worker_start_s: float = 0.05
    fixed_batch: int | None = 32
    reports_device_memory: bool = True
    own_settings: Settings | None = None
    shards: int | None = None  # makes it a stream
    can_pickle: bool = True
    shm_bytes: int | None = None
    host_share: float = 1.0  # of a step, for which the host is busy
    crowded_s: tuple[float, float] = (0, 0)  # when another program halves the machine's speed
    crowded_every_s: float = math.inf
    # Where lengths vary: a function of a generator and a count. Capacity is then for a length of 1.
    draw_lengths: Callable | None = None
    length_power: int = 1  # of the device's memory
    collate_cuts_at: float = math.inf
    lists_lengths: bool = False
    seems_fixed: bool = False  # to the probe
    # Faults, which World.random leaves out.
    bad_sample: int | None = None
    leak_bytes: int = 0  # kept for every read
    cache_bytes: int = 0  # kept for every new sample
    cache_samples: float = math.inf  # at most
    fragment_bytes: int = 0  # lost for each read of the first replay, while a full cache evicts
    hangs_when_forked: bool = False
    fails_on_short_batch: bool = False
    uses_set_epoch: bool = False
    is_unsharded: bool = False
    mutates: bool = False
    thread_pool_slowdown: float = 1.0  # of workers, unless the pools are capped

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)

        def between(low, high):
            return math.exp(rng.uniform(math.log(low), math.log(high)))

        cores, capacity = rng.choice([4, 8, 12, 16, 32, 48, 64, 96, 128, 192]), between(60, 2000)
        world = cls(
            seed=seed,
            noise=0.03,
            drift=0.03,
            cores=cores,
            cpu_s=between(2e-4, 2e-2),
            wait_s=between(1e-4, 2e-2) * (rng.random() < 0.6),
            batch_spread=between(0.03, 0.5),
            readers_before_thrashing=between(2, 32) if rng.random() < 0.3 else math.inf,
            thrash_power=rng.uniform(1.1, 1.6),
            sample_bytes=int(between(4e3, 2e6)),
            samples=int(between(2e4, 2e6)),
            launch_s=between(2e-3, 6e-2),
            step_s_per_sample=between(5e-5, 4e-3),
            unpinned_bytes_per_s=between(3e9, 3e10),
            pinning_bytes_per_s=between(1e9, 3e10),
            device_capacity=int(capacity),
            host_bytes=int(cores * between(1, 8) * GIB) + 4 * GIB,
            worker_bytes=int(between(20, 4000 if rng.random() < 0.3 else 100) * MIB),
            worker_start_s=between(0.01, 0.5),
            fixed_batch=32 if rng.random() < 0.5 else None,
        )
        if rng.random() < 0.4:  # full size: a batch takes a worker seconds
            wait_s, fixed_batch = between(5e-3, 0.15), rng.choice([16, 32, 64, 256])
            wait_s = min(wait_s, 4 / fixed_batch)
            world = replace(
                world,
                samples=int(between(3e5, 5e6)),
                wait_s=wait_s,
                fixed_batch=fixed_batch,
                device_capacity=2000,
                step_s_per_sample=(wait_s + world.cpu_s) / between(4, 40),
            )
        if world.wait_s and rng.random() < 0.5:
            stall_every = between(30, 500)
            stall_s = min(5.0, world.wait_s * stall_every * between(0.05, 0.4))
            world = replace(world, stall_every=stall_every, stall_s=stall_s)
        if world.fixed_batch and rng.random() < 0.4:
            own = Settings(world.fixed_batch, pin_memory=rng.random() < 0.7)
            world = replace(world, own_settings=own.but(num_workers=rng.choice([0, 2, 4, 8, 16])))
        return world

    @classmethod
    def with_lengths(cls, seed, **changes):
        """Return a world that rewards large batches, of which 60 survive its longest sample."""
        draws = list(LENGTH_DISTRIBUTIONS.values())
        world = cls(seed, cores=8, cpu_s=0.0004, wait_s=0.004, launch_s=0.06, samples=280_000)
        world = replace(world, fixed_batch=None, draw_lengths=draws[seed % len(draws)])
        world = replace(world, **{"length_power": 1 + seed // len(draws) % 2} | changes)
        return replace(world, device_capacity=60 * int(world.lengths.max()) ** world.length_power)

    @functools.cached_property
    def lengths(self):
        drawn = self.draw_lengths(np.random.default_rng(self.seed), self.samples)
        return np.maximum(1, drawn).astype(int)

    def device_load(self, size, length=None):
        """Return the share of the device that a batch takes, by default one with the longest."""
        length = length or (self.lengths.max() if self.draw_lengths else 1)
        return (
            size
            * float(min(length, self.collate_cuts_at)) ** self.length_power
            / self.device_capacity
        )

    def step_s(self, size):
        return self.launch_s + size * self.step_s_per_sample

    def needed_bytes(self, settings):
        in_flight = (settings.queued_batches + 2) * settings.batch_size * self.sample_bytes
        workers = settings.num_workers * self.worker_bytes
        return 2 * GIB + workers + in_flight * (1 + settings.pin_memory)

    def fits(self, settings):
        fits_device = self.device_load(settings.batch_size) <= 1
        return fits_device and self.needed_bytes(settings) <= self.host_bytes

    def samples_per_s(self, settings):
        """Return the true rate over an epoch after the first."""
        period_s, first_s, _ = self.pace(settings)
        return self.samples / (self.samples / settings.batch_size * period_s + first_s)

    def start_s(self, settings):
        return self.worker_start_s * (1 + settings.num_workers / 8) * bool(settings.num_workers)

    def trainer_s(self, settings):
        """Return the time per batch of a trainer that never starves."""
        batch_bytes, step_s = (
            settings.batch_size * self.sample_bytes,
            self.step_s(settings.batch_size),
        )
        if settings.pin_memory:
            return max(step_s + 0.0005, batch_bytes / self.pinning_bytes_per_s)
        return step_s + 0.0005 + batch_bytes / self.unpinned_bytes_per_s

    def readers(self, settings):
        return min(settings.num_workers, self.shards or math.inf)

    def pace(self, settings):
        """Return the time per batch, the wait at an epoch's start, and the share spent starving."""
        period_s, load_s = self.period_and_load_s(settings)
        first_s = load_s + self.start_s(settings) * (not settings.persistent_workers)
        starved = max(0.0, 1 - self.trainer_s(settings) / period_s)
        return period_s, first_s * bool(settings.num_workers), starved

    @functools.cache  # noqa: B019  (worlds are few and small)
    def period_and_load_s(self, settings):
        """Return the long run's time per batch, and the time to load one that meets no stall."""
        size, workers, step_s = (
            settings.batch_size,
            self.readers(settings),
            self.trainer_s(settings),
        )
        stalls_s = size * self.stall_s / self.stall_every
        if not workers:
            pin_s = size * self.sample_bytes / self.pinning_bytes_per_s * settings.pin_memory
            load_s = size * (self.cpu_s + self.wait_s) + pin_s
            return max(step_s, load_s + stalls_s + self.host_share * step_s), load_s
        busy, slowdown = float(workers), 1 if settings.env else self.thread_pool_slowdown
        rounds = max(400 // workers, SIMULATED_ROUNDS) * (8 if stalls_s else 1)
        for _ in range(6):  # the number of busy workers, and their speed, depend on each other
            load_s = self.busy_load_s(size, busy) * slowdown
            loads = self.loads(np.random.default_rng(self.seed), size, load_s, rounds * workers)
            loads *= (load_s + stalls_s) / loads.mean()
            done_at = [done for done, _ in self.queue(settings, loads.tolist(), step_s)]
            warm = rounds // 6 * workers
            period_s = (done_at[-1] - done_at[warm - 1]) / (len(done_at) - warm)
            busy = (busy + min(workers, load_s / period_s)) / 2
            if self.busy_load_s(size, busy) * slowdown > 0.995 * load_s:
                break
        return max(period_s, step_s), load_s

    def loads(self, rng, size, load_s, count):
        """Return how long each of so many batches takes its worker."""
        usual = load_s * rng.lognormal(-(self.batch_spread**2) / 2, self.batch_spread, count)
        return usual + self.stall_s * rng.binomial(size, 1 / self.stall_every, count)

    def thrashing(self, busy):
        readers = busy * self.wait_s / (self.cpu_s + self.wait_s)
        return max(1.0, readers / self.readers_before_thrashing) ** self.thrash_power

    def busy_load_s(self, size, busy):
        cpu_bound_s = busy * self.cpu_s / (self.cores - 0.5) * max(1.0, busy / self.cores) ** 0.05
        alone_s = self.cpu_s + self.wait_s * self.thrashing(busy)
        return size * (max(alone_s, cpu_bound_s) + self.sample_bytes / 4e9)

    def queue(self, settings, loads, step_s):
        """Deal batches round the workers, each asked for when an earlier one is taken.

        Yields when each step ends, and how long the trainer starved before it.
        """
        workers = self.readers(settings)
        if not settings.in_order:
            yield from _in_any_order(workers, settings.prefetch_factor, iter(loads), step_s)
            return
        depth, free_at, taken_at, done_at = workers * settings.prefetch_factor, {}, [], 0.0
        for number, load_s in enumerate(loads):
            asked_at = taken_at[number - depth] if number >= depth else 0.0
            ready_at = max(free_at.get(number % workers, 0.0), asked_at) + load_s
            free_at[number % workers] = ready_at
            taken_at.append(max(ready_at, done_at))
            starved_s, done_at = taken_at[-1] - done_at, taken_at[-1] + step_s
            yield done_at, starved_s

    @functools.cache  # noqa: B019
    def best_rate(self):
        """The best safe rate, with batch sizes kept 10% under the device's limit."""
        largest = min(int(0.9 / self.device_load(1)), BATCH_SIZES[-1])
        sizes = (
            [self.fixed_batch]
            if self.fixed_batch
            else [largest, *(n for n in BATCH_SIZES if largest / 8 < n < largest)]
        )
        counts = {round(1.25**power) for power in range(25)} | {0, self.cores - 1, self.cores}
        counts = {n for n in counts if n <= max(64, 4 * self.cores)}
        options = {
            Settings(size, pin_memory=pin).but(
                num_workers=n, prefetch_factor=depth, persistent_workers=True
            )
            for size in sizes
            for pin in (False, True)
            for n in counts
            for depth in (2, 8)
        }
        best = 0.0
        for one in sorted(
            options,
            key=lambda one: (
                -one.batch_size,
                one.num_workers,
                -one.queued_batches,
                not one.pin_memory,
            ),
        ):
            load_s = self.busy_load_s(one.batch_size, 1) / max(1, one.num_workers)
            could_win = one.batch_size / max(self.trainer_s(one), load_s) > 1.003 * best
            if could_win and self.fits(one):
                best = max(best, self.samples_per_s(one))
        return best
