"""The cost model: how fast each choice of settings should be, and what it should need."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist

from autotune.core.units import MIB
from autotune.tune import queues
from autotune.wire.replies import SampleCosts, StepCost
from autotune.wire.settings import Settings

# Rough figures for a Linux server. They only have to rank the first trials; measurement decides.
_RECEIVE_S, _RECEIVE_S_PER_TENSOR, _SEND_S_PER_TENSOR = 0.0002, 0.0004, 0.0003
_SHARED_BYTES_PER_S, _UNPINNED_BYTES_PER_S = 2e9, 1e10
_FORK_S, _SPAWN_S = 0.02, 3.0
_CROWDING_PER_WORKER_PER_CORE = 0.002
_MIN_BATCH_SPREAD, _STORAGE_SPREAD = 0.08, 0.2  # storage has slow reads that a probe misses
_MANY_CORES, _CONTENTION = 1.2, 0.8
ONE_THREAD = ("OMP_NUM_THREADS", "1")
_BEST_CASE_CPU_SHARE = 0.85  # of the CPU time that the probe measured
FORKED_WORKER_BYTES, SPAWNED_WORKER_BYTES = 16 * MIB, 350 * MIB
_SLOWER_STORAGE = 0.2
SATURATED_STORAGE = 1.5  # times as long as a read takes alone
_THRASHING = 1.5  # the highest power of the number of readers that a read's time grows with
_BELL = [NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)]
_BASE_FILES, _FILES_PER_WORKER = 32, 4


def interpolate(points: Sequence[tuple[int, float]], size: int) -> float:
    """Interpolate between sorted points, and extend the nearest pair's line beyond them."""
    if len(points) < 2:
        return points[0][1] * size / points[0][0] if points else 0.0
    upper = next((n for n in range(1, len(points)) if points[n][0] >= size), len(points) - 1)
    (size0, cost0), (size1, cost1) = points[upper - 1], points[upper]
    slope = (cost1 - cost0) / (size1 - size0)
    if size > size1:
        slope = max(0.0, slope)
    return max(cost1 + slope * (size - size1), cost0 * min(1.0, size / size0) / 2)


@dataclass(frozen=True)
class Transfer:
    """What it was measured to cost to get one sample from a worker to the step."""

    send_s: float = 0.0
    receive_s: float = 0.0
    pin_s: float = 0.0


@dataclass(frozen=True)
class CostModel:
    """One rank's costs. Memory is that of the whole node."""

    samples: SampleCosts
    steps: tuple[StepCost, ...]  # by rising batch size
    cpus: float
    epoch_samples: int
    trainer_bytes: int = 0
    step_bytes: tuple[tuple[int, float], ...] = ()  # host memory that a step adds, by batch size
    reader_bytes: int = 0  # what a process gains by reading samples
    spawned_bytes: int | None = None  # what a spawned worker was seen to take besides
    spawn_s: float = _SPAWN_S  # to start as many workers as there are CPUs
    deviations: queues.Deviations = ()  # of the batches that trials have loaded
    slowdowns: tuple[tuple[int, float], ...] = ()  # of each read, by rising number of workers
    shards: int | None = None
    can_pin: bool = False
    default_start_method: str = "fork"
    ranks_per_node: int = 1
    ranks: int = 1
    transfer: Transfer | None = None

    @cached_property
    def on_slower_storage(self) -> "CostModel":
        cpu_s, wall_s = self.samples.cpu_s, self.samples.wall_s
        wall_s += _SLOWER_STORAGE * (wall_s - cpu_s)
        return replace(self, samples=replace(self.samples, wall_s=wall_s))

    def batch_samples(self, settings: Settings) -> int:
        return min(settings.batch_size or self.samples.own_batch_samples or 1, self.epoch_samples)

    def burst_batches(self, settings: Settings) -> float:
        """Return how many batches one slow read fetches, or 0 unless that is several."""
        batches = (self.samples.burst_samples or 0) / self.batch_samples(settings)
        return batches if batches >= 2 else 0.0

    def batch_bytes(self, settings: Settings) -> int:
        return self.batch_samples(settings) * self.samples.sample_bytes

    def forks(self, settings: Settings) -> bool:
        return (settings.multiprocessing_context or self.default_start_method) == "fork"

    @property
    def step_uses_many_cores(self) -> bool:
        return any(step.cpu_s > _MANY_CORES * step.step_s for step in self.steps)

    def one_thread_would_do(self, settings: Settings) -> bool:
        """Whether a CPU step that uses many cores would keep up with the data on one."""
        size = self.batch_samples(settings)
        step_cpu_s = self._step_cpu_s(size)
        keeps_up = step_cpu_s * self.cpus <= step_cpu_s + size * self.samples.cpu_s
        return keeps_up and self.step_uses_many_cores and not self.can_pin

    def _step_cpu_s(self, size: int) -> float:
        return interpolate([(step.batch_size, step.cpu_s) for step in self.steps], size)

    def _host_share(self, size: int) -> float:
        nearest = min(self.steps, key=lambda step: abs(step.batch_size - size), default=None)
        return nearest.host_share if nearest else 1.0

    def read_s_per_sample(self, workers: int) -> float:
        """Return the time that a sample takes when these workers read, and nothing steps."""
        return max(self.samples.wall_s / max(1, workers), self.samples.cpu_s / self.cpus)

    def step_s(self, settings: Settings) -> float:
        points = [(step.batch_size, step.step_s) for step in self.steps]
        return interpolate(points, self.batch_samples(settings))

    def cpu_load(self, settings: Settings, samples_per_s: float) -> float:
        """Return the share of the CPUs that reading and stepping take at this rate."""
        size = self.batch_samples(settings)
        cpu_s = self.samples.cpu_s + self._step_cpu_s(size) / size
        return samples_per_s / self.ranks * cpu_s / min(self.cpus, 1 + settings.num_workers)

    def ceiling_samples_per_s(self, settings: Settings) -> float | None:
        step_s = self.step_s(settings)
        return self.ranks * self.batch_samples(settings) / step_s if step_s else None

    def attainable_samples_per_s(self, settings: Settings) -> float:
        """Return an upper bound on the rate at this batch size."""
        size = self.batch_samples(settings)
        batches, load_s = self.epoch_samples / size, size * self.samples.wall_s
        step_s = self._trainer_s(settings)
        epoch_s = batches * step_s + load_s
        if not settings.num_workers:
            epoch_s = batches * max(step_s, load_s / 2 + self._host_share(size) * step_s)
        cpu_s = self.epoch_samples * self.samples.cpu_s / self.cpus
        return self.ranks * self.epoch_samples / max(epoch_s, _BEST_CASE_CPU_SHARE * cpu_s)

    @cached_property
    def samples_per_s(self) -> Callable[[Settings], float]:
        return cache(self._samples_per_s)

    def _samples_per_s(self, settings: Settings) -> float:
        size, workers = self.batch_samples(settings), settings.num_workers
        batches, load_s = self.epoch_samples / size, size * self.samples.wall_s
        if workers == 0:
            # The next batch is loaded while an accelerator still works on the last.
            trainer_s, host_share = self._trainer_s(settings), self._host_share(size)
            epoch_s = batches * max(trainer_s, load_s + host_share * trainer_s)
        else:
            # All workers make their first batch at once, and the model waits for it.
            first_batch_s = max(load_s, size * self.samples.cpu_s * workers / self.cpus)
            restart_s = 0.0 if settings.persistent_workers else self.start_s(settings)
            epoch_s = self._busy_s(settings, batches) + restart_s
            epoch_s += min(first_batch_s, min(workers, batches) * self._trainer_s(settings))
        return self.ranks * self.epoch_samples / epoch_s

    def _busy_s(self, settings: Settings, batches: float) -> float:
        workers = min(settings.num_workers, self.shards or math.inf, math.ceil(batches))
        if not self.shards:
            return batches * self._period_s(settings, workers)
        # Workers with one shard more than the others finish alone.
        extra = self.shards % workers
        late_share = extra / self.shards
        late_s = late_share * self._period_s(settings, extra) if extra else 0.0
        return batches * ((1 - late_share) * self._period_s(settings, workers) + late_s)

    def uneven_shards_factor(self, settings: Settings) -> float:
        """Return an epoch's pace over the pace at its start, when all workers still have work."""
        if not (self.shards and settings.num_workers):
            return 1.0
        workers = min(settings.num_workers, self.shards)
        return self._period_s(settings, workers) / self._busy_s(settings, self.shards) * self.shards

    def _tensors(self, settings: Settings) -> float:
        per_sample = self.samples.tensors_per_sample * self.batch_samples(settings)
        return self.samples.tensors_per_batch + per_sample

    def _trainer_s(self, settings: Settings) -> float:
        trainer_s = self.step_s(settings)
        if self.can_pin and not settings.pin_memory:
            trainer_s += self.batch_bytes(settings) / _UNPINNED_BYTES_PER_S
        if not self.transfer:
            receive_s = _RECEIVE_S + _RECEIVE_S_PER_TENSOR * self._tensors(settings)
            return trainer_s + receive_s if settings.num_workers else trainer_s
        receive_s = self.batch_samples(settings) * self.transfer.receive_s
        pin_s = self.batch_samples(settings) * self.transfer.pin_s if settings.pin_memory else 0.0
        if not settings.num_workers:
            return trainer_s + pin_s
        # One thread receives and pins every batch, beside the step.
        return max(trainer_s + _RECEIVE_S, receive_s + pin_s) if pin_s else trainer_s + receive_s

    def _send_s(self, settings: Settings) -> float:
        if self.transfer:
            return self.batch_samples(settings) * self.transfer.send_s
        send_s = _SEND_S_PER_TENSOR * self._tensors(settings)
        return send_s + self.batch_bytes(settings) / _SHARED_BYTES_PER_S

    def _period_s(self, settings: Settings, workers: float) -> float:
        """Return the time per batch: that of the slowest of trainer, workers and cores."""
        size, send_s = self.batch_samples(settings), self._send_s(settings)
        trainer_s, step_s = self._trainer_s(settings), self.step_s(settings)
        step_cpu_s = self._step_cpu_s(size)
        cpu_s = size * self.samples.cpu_s + send_s + step_cpu_s + trainer_s - step_s
        has_threads = step_cpu_s > _MANY_CORES * step_s and ONE_THREAD not in settings.env
        if has_threads and workers + step_cpu_s / step_s > self.cpus:
            # A step's threads wait for each other whenever a worker takes one's core.
            cpu_s += _CONTENTION * min(step_cpu_s, size * self.samples.cpu_s)
        load_s = self.load_s(settings, workers) + send_s
        demand_s = max(trainer_s, cpu_s / self.cpus)
        period_s = self.replayed_period_s(settings, int(workers), load_s, demand_s)
        return period_s * (1 + _CROWDING_PER_WORKER_PER_CORE * settings.num_workers / self.cpus)

    def load_s(self, settings: Settings, workers: float) -> float:
        return self.batch_samples(settings) * self.samples.wall_s * self.slowdown(workers)

    def slowdown(self, workers: float) -> float:
        """Return how much longer a read takes with this many workers, if storage is the limit.

        Take the best case on both sides of what was measured, so that it will be tried.
        """
        points = [(1, 1.0), *self.slowdowns]
        lower = [point for point in points if point[0] <= workers]
        count, slowdown = lower[-1]
        if len(lower) < len(points):
            more, worse = points[len(lower)]
            return max(min(slowdown, worse), worse * float((workers / more) ** _THRASHING))
        fewer, better = next((one for one in lower[::-1] if one[0] < count), (count / 2, slowdown))
        power = math.log(slowdown / better) / math.log(count / fewer)
        power = max(power, float(slowdown >= SATURATED_STORAGE))  # where more readers only queue
        return slowdown * float((workers / count) ** power)

    def replayed_period_s(
        self, settings: Settings, workers: int, load_s: float, trainer_s: float
    ) -> float:
        """Return the time per batch, where uneven batches make trainer and workers both wait."""
        if not settings.in_order:
            return max(trainer_s, load_s / workers)
        if burst := self.burst_batches(settings):  # all workers stall at once
            unhidden_s = max(0.0, burst * load_s - settings.queued_batches * trainer_s)
            return max(load_s / workers, trainer_s + unhidden_s / (workers * burst))
        size, prefetch = self.batch_samples(settings), settings.prefetch_factor or 1
        deviations = self.deviations or self._guessed_deviations(size)
        return load_s * queues.period(deviations, size, workers, prefetch, trainer_s / load_s)

    def _guessed_deviations(self, size: int) -> queues.Deviations:
        waiting_share = 1 - self.samples.cpu_s / self.samples.wall_s
        batch_spread = _MIN_BATCH_SPREAD + _STORAGE_SPREAD * waiting_share
        spread = max(batch_spread * math.sqrt(size), self.samples.spread)
        return tuple(spread * z for z in _BELL)

    def start_s(self, settings: Settings) -> float:
        if self.forks(settings) or not settings.num_workers:
            return self.samples.first_read_s + _FORK_S * settings.num_workers
        return self.samples.first_read_s + self.spawn_s * max(1, settings.num_workers / self.cpus)

    def with_start(self, settings: Settings, start_s: float) -> "CostModel":
        """Return the model once it is known how long these settings' workers took to start."""
        spawning_s = start_s - self.samples.first_read_s
        if self.forks(settings) or not settings.num_workers or spawning_s <= 0:
            return self
        return replace(self, spawn_s=spawning_s / max(1, settings.num_workers / self.cpus))

    def shm_bytes(self, settings: Settings) -> int:
        """Return the size of full queues, plus the batch in the step and the one being sent."""
        if not settings.num_workers:
            return 0
        batches = math.ceil(self.epoch_samples / self.batch_samples(settings))
        in_flight = min(batches, settings.queued_batches + 2)
        return self.ranks_per_node * in_flight * self.batch_bytes(settings)

    def worker_bytes(self, settings: Settings) -> int:
        """Return what one worker takes, without its batches."""
        spawned_bytes = self.spawned_bytes or SPAWNED_WORKER_BYTES
        return self.reader_bytes + (FORKED_WORKER_BYTES if self.forks(settings) else spawned_bytes)

    def host_bytes(self, settings: Settings) -> int:
        batch_bytes = self.batch_bytes(settings)
        rank_bytes = settings.num_workers * (self.worker_bytes(settings) + batch_bytes)
        if not settings.num_workers:
            rank_bytes = self.reader_bytes + 3 * batch_bytes
        if settings.pin_memory:  # pinned blocks are rounded up to a power of two, and kept
            block_bytes = 1 << max(0, batch_bytes - 1).bit_length()
            rank_bytes += (settings.queued_batches + 2) * block_bytes
        step_bytes = int(interpolate(self.step_bytes, self.batch_samples(settings)))
        shared_bytes = self.shm_bytes(settings)
        return self.trainer_bytes + step_bytes + self.ranks_per_node * rank_bytes + shared_bytes

    def open_files(self, settings: Settings) -> int:
        """Return the trainer's descriptors when the others' batches pile up behind a slow one."""
        if not settings.num_workers:
            return 0
        prefetch = settings.prefetch_factor or 0
        held = max(prefetch + 1, settings.queued_batches - prefetch + 2)
        own = _BASE_FILES + _FILES_PER_WORKER * settings.num_workers
        return own + math.ceil(held * self._tensors(settings))
