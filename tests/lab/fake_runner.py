"""A Runner with no processes: it answers from a simulated World, on a clock of its own."""

import itertools
import math
import random

import numpy as np
from world import BATCH_SIZES, GIB

from autotune.core.answers import Answer, Setup, TrialFailed
from autotune.core.config import Config
from autotune.core.errors import OutOfTime
from autotune.core.events import Listener
from autotune.core.finding import OverMemory, Stall
from autotune.core.job import Job
from autotune.core.resources import Host, Reading, Usage
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import diagnose
from autotune.stages.check import Gate, check_settings
from autotune.stages.context import Budget, Context, Log
from autotune.stages.profile import profile
from autotune.wire import requests
from autotune.wire.delivery import How, ReadInNewWorkers, StateChange, TrySetEpoch, WorkerRead
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import Mode, Phase, ProcessState
from autotune.wire.loading import LoadingProfile, PlaceCost, ProfileLoading, SampleTraits, Work
from autotune.wire.replies import (
    BadSample,
    DeviceInfo,
    EpochReport,
    Fingerprint,
    Lengths,
    Load,
    Mutation,
    RankError,
    SampleCosts,
    StepCost,
    Timing,
    Workload,
)
from autotune.wire.settings import Settings

START_S = 3.0
DEVICE_BYTES = 16 * GIB


class FakeRunner:
    """``before`` sees each request first, and may raise."""

    throttled_by, script_batches = frozenset(), None
    guard_findings, unguarded = (), ()

    def __init__(self, world, job, before=lambda request: None):
        self.world, self.job, self.before = world, job, before
        self.host = Host(
            world.cores, world.host_bytes, world.host_bytes, world.shm_bytes, world.shm_bytes, None
        )
        self.on_poll = lambda is_starting: None
        self.now_s, self.launches, self.requests = 0.0, 0, []
        self.pools = []  # the settings of each that a measurement started
        self._rng, self._draws = random.Random(-world.seed), np.random.default_rng(world.seed + 1)
        self._setup = None
        self.stop()

    def start(self):
        if self._setup:
            return self._setup
        world, is_indexed = self.world, not self.world.shards
        self._launch()
        free_bytes = DEVICE_BYTES if world.reports_device_memory else None
        workload = Workload(
            DeviceInfo("cuda", "Simulated", can_pin=True, free_bytes=free_bytes),
            length=world.samples if is_indexed else None,
            has_length=is_indexed,
            can_replay=is_indexed,
            splits_itself=not is_indexed,
            shuffles=is_indexed and not world.own_settings,
            has_step=True,
            has_set_epoch=world.uses_set_epoch,
            own_settings=world.own_settings,
        )
        self._setup = Setup(self.job, self.host, (workload,), self.read_usage(), START_S)
        return self._setup

    def restart(self, settings):
        if self._is_used:
            self.stop()
        self._launch()

    def stop(self):
        self._is_live = self._is_used = False
        self._open = self._kept = None

    def pose_as_worker(self):
        """No World needs a worker."""

    def read_usage(self):
        return Usage(host_bytes=2 * GIB, trainer_bytes=GIB)

    def run(self, request):
        self.requests.append(request)
        self.before(request)
        self._kept = self._kept if isinstance(request, requests.Measure) else None
        self._launch()
        answer = self._answer(request)
        if not answer.symptom:
            self._is_used = True
            return answer
        settings, epoch = getattr(request, "settings", None), getattr(request, "epoch", None)
        cause = diagnose(answer, Circumstances(self._setup, settings, epoch))
        failed = TrialFailed(cause, not self._is_used, answer)
        self.stop()
        raise failed

    def _launch(self):
        if not self._is_live:
            self._is_live, self.launches = True, self.launches + 1
            self._spend(START_S, is_starting=True)

    def _spend(self, duration_s, is_starting=False):
        """Let time pass, and poll as often as a budget needs to end a request in time."""
        for _ in range(polls := 1 + int(duration_s)):
            self.now_s += duration_s / polls
            try:
                self.on_poll(is_starting)
            except OutOfTime:
                self.stop()
                raise

    def _noisy(self, value, scale=1.0):
        sigma = scale * self.world.noise
        return value * self._rng.lognormvariate(-(sigma**2) / 2, sigma)

    @property
    def _is_crowded(self):
        start_s, end_s = self.world.crowded_s
        return start_s <= self.now_s % self.world.crowded_every_s < end_s

    def wait_for_quiet(self, max_s):
        deadline = self.now_s + max_s
        while self._is_crowded and self.now_s < deadline:
            self._spend(0.2)
        return not self._is_crowded

    def _slowness(self):
        drift = self.world.drift * math.sin(self.now_s / 10 + self.world.seed)
        return self._noisy(1 + drift) * (1 + self._is_crowded)

    def _answer(self, request):
        world = self.world
        match request:
            case requests.TryPickling():
                return Answer([None if world.can_pickle else "a lambda"])
            case requests.FindSetupMistake():
                return Answer([None])
            case requests.CountShards():
                return Answer([world.shards])
            case requests.TimeSamples():
                sample_s = self._slowness() * (world.cpu_s + world.wait_s)
                count = max(8, int(request.max_s / sample_s))
                stalls_s = world.stall_s * self._draws.binomial(count, 1 / world.stall_every)
                self._spend(count * sample_s + stalls_s)
                wall_s = sample_s + stalls_s / count
                costs = (wall_s, min(wall_s, self._noisy(world.cpu_s)), 0.2, 0, None)
                vary = bool(world.draw_lengths) and not world.seems_fixed
                return Answer([SampleCosts(count, *costs, world.sample_bytes, 2, shapes_vary=vary)])
            case requests.TimeStep(size):
                usual = world.lengths[:32].max() if world.draw_lengths else 1
                if world.device_load(size, usual) > 1:
                    return failure(out_of_device_memory())
                # A step on a ready batch is timed far more steadily than a loader.
                is_crowded = self._is_crowded
                step_s = self._noisy(world.step_s(size), 0.2) * (1 + is_crowded)
                self._spend(max(request.min_s, 4 * step_s))
                cost = StepCost(
                    size, step_s, 0.002, self._device_bytes(size, usual), world.host_share
                )
                return Answer([cost], is_disturbed=is_crowded)
            case requests.LookUpLengths():
                indices = [*range(50), *[int(world.lengths.argmax())] * world.lists_lengths]
                column = "dataset.lengths" if world.lists_lengths else None
                return Answer([self._lengths(indices, column)])
            case requests.StepOnLongest(size, _, ((_, length),)):
                self._spend(3 * world.step_s(size))
                if world.device_load(size, length) > 1:
                    return failure(out_of_device_memory())
                return Answer([self._device_bytes(size, length)])
            case requests.CollateLonger(_, ((_, length),)):
                return Answer([length >= world.collate_cuts_at])
            case requests.Measure(settings):
                return self._failure_to_start(settings) or self._measure(request)
            case requests.RunEpoch(settings):
                return self._failure_to_start(settings) or self._epoch(request)
            case ProfileLoading(settings):
                return self._failure_to_start(settings) or self._profile(request)
            case requests.ReadWithoutWorkers(reads, _, epoch):
                self._open, self._epoch_here = None, epoch or self._epoch_here
                prints = [
                    Fingerprint(0, None, n, index, seeded, self._fields(index, self._epoch_here))
                    for n, (index, seeded) in enumerate(reads)
                ]
                return Answer([prints])
            case ReadInNewWorkers(_, roles):
                self._open = None
                return Answer([[self._read_as(role) for role in roles]])
            case TrySetEpoch():
                change = StateChange("dataset.epoch", How.NUMBER, is_read_by_user=True)
                return Answer([(change,) * world.uses_set_epoch])
            case requests.FindMutation():
                return Answer([Mutation(7, "sample[1] changes", None) if world.mutates else None])
            case requests.CompareOrders():
                return Answer([False])
            case requests.CountStream():
                return Answer([world.samples])
        raise TypeError(request)

    def _device_bytes(self, size, length):
        used_bytes = round(DEVICE_BYTES * self.world.device_load(size, length))
        return used_bytes if self.world.reports_device_memory else None

    def _lengths(self, indices, column=None):
        known = (None,) * len(indices) if self.world.shards else tuple(indices)
        return Lengths(known, {"[0]:0": self.world.lengths[indices].tolist()}, column)

    def _failure_to_start(self, settings):
        world, needed_bytes = self.world, self.world.needed_bytes(settings)
        if world.hangs_when_forked and settings.num_workers and self._setup.forks(settings):
            return failure(Stall(ProcessState(0, 0, 2, Phase.READING, 0), "deadlocked", 2.0, ()))
        if world.device_load(settings.batch_size, 1) > 1:
            return failure(out_of_device_memory())
        if needed_bytes > world.host_bytes:  # a trial is ended soon after it passes the limit
            used_bytes = int(min(needed_bytes, 1.05 * world.host_bytes))
            return failure(OverMemory(used_bytes, world.host_bytes))
        return None

    def _usage(self, settings, kept_bytes=0):
        worker_bytes = settings.num_workers * self.world.worker_bytes
        in_workers = kept_bytes * bool(settings.num_workers)
        return Usage(
            host_bytes=self.world.needed_bytes(settings) + kept_bytes,
            trainer_bytes=GIB + kept_bytes - in_workers,
            worker_bytes=worker_bytes + in_workers,
            worker_mapped_bytes=worker_bytes + in_workers,
        )

    def _steps(self, settings, loads):
        """Yield when each step of a window ends, and the wait before it. Fills ``loads``."""
        world, size, slowness = self.world, settings.batch_size, self._slowness()
        load_s = world.period_and_load_s(settings)[1]
        step_s = slowness * world.trainer_s(settings)

        def draw():
            while True:
                for one in world.loads(self._draws, size, slowness * load_s, 64).tolist():
                    loads.append(Load(size, one))
                    yield one

        if settings.num_workers:
            return world.queue(settings, draw(), step_s)
        busy_s = world.host_share * step_s
        periods, again = itertools.tee(max(step_s, one + busy_s) for one in draw())
        return zip(itertools.accumulate(periods), (one - step_s for one in again), strict=True)

    def _measure(self, request):
        world, settings = self.world, request.settings
        is_kept, self._open = self._kept == settings, None
        self._kept = settings if request.keeps_workers else None
        self.pools += [settings] * bool(settings.num_workers and not is_kept)
        size, workers = settings.batch_size, max(1, world.readers(settings))
        loads, ends, starved_s, pruned, is_crowded = [], [], 0.0, False, self._is_crowded
        start_s = world.start_s(settings)
        restart_s = start_s if request.from_cold or not settings.persistent_workers else 0.0
        for batches, (done_s, waited_s) in enumerate(self._steps(settings, loads), 1):
            samples, starved_s = (
                min(batches * size, world.samples),
                starved_s + waited_s * bool(ends),
            )
            if batches % workers == 0 or samples == world.samples:
                ends.append((samples, restart_s + done_s))
                steady_s, rounds = ends[-1][1] - ends[0][1], len(ends) - 1
                rate = (samples - ends[0][0]) / steady_s if rounds >= 2 else math.inf
                pruned = steady_s > 0.25 and rate < request.prune_below_samples_per_s
                if pruned or samples == world.samples or is_enough(request, rounds, steady_s):
                    break
        first_s = loads[0].wall_s
        self._spend(ends[-1][1] + (0 if request.from_cold or is_kept else start_s + ends[0][1]))
        timing = Timing(
            round_ends=tuple(ends),
            complete=samples == world.samples,
            pruned=pruned,
            batches=batches,
            wait_share=starved_s / ends[-1][1],
            starved_share=starved_s / steady_s if steady_s else 0.0,
            cold_first_batch_s=first_s + start_s,
            first_batch_s=first_s + restart_s,
            shutdown_s=0.0,
            pool_cpu_share=self._pool_cpu_share(settings),
        )
        return Answer(
            [timing], [Reading(self._usage(settings))], loads=loads, is_disturbed=is_crowded
        )

    def _profile(self, request):
        """All computing is on one line, and all waiting on another."""
        world, settings, self._open = self.world, request.settings, None
        size, workers = settings.batch_size, max(1, world.readers(settings))
        self._spend(world.start_s(settings) + request.profile_s)
        thrashing = world.thrashing(workers)
        wait_s = world.wait_s * thrashing + world.stall_s / world.stall_every
        costs = {"decode()": (world.cpu_s, 0.0), "fetch()": (0.0, wait_s)}
        places = [
            PlaceCost(Work.READ, self._noisy(cpu_s), self._noisy(wait_s), f"data.py:{line}", source)
            for line, (source, (cpu_s, wait_s)) in enumerate(costs.items(), 1)
        ]
        places.append(PlaceCost(Work.COLLATE, world.sample_bytes / 4e9))
        places.append(PlaceCost(Work.TRANSFER, 0.0005 / size, receive_s=0.0005 / size))
        places.append(PlaceCost(Work.PIN, world.sample_bytes / world.pinning_bytes_per_s))
        return Answer([LoadingProfile(tuple(places), workers * size, SampleTraits())])

    def _pool_cpu_share(self, settings):
        return 0.0 if settings.env else self.world.thread_pool_slowdown - 1

    def _batches(self, request, period_s):
        """Return the sizes of an epoch's batches, and whether that is all that was asked for."""
        world, settings, order = self.world, request.settings, request.order
        size, workers = settings.batch_size, max(1, settings.num_workers)
        full, short = divmod(world.samples * (workers if world.is_unsharded else 1), size)
        tail = [short] if short and not settings.drop_last else []
        if isinstance(order, requests.OneBatch | requests.OneByOne | requests.RepeatedBatches):
            full, tail = order.batches or 1, []
        elif order.batches and (order.batches <= full or thinning(order).reads):
            is_mirrored = isinstance(order, requests.MirroredEpoch) and not world.shards
            full = order.batches + (order.mirrored_rounds * workers if is_mirrored else 0)
            tail = tail if isinstance(order, requests.ShortEpoch) and not world.shards else []
        in_time = max(1, int(min(full + 1, (request.max_s or math.inf) / period_s)))
        return ([size] * full + tail, True) if in_time > full else ([size] * in_time, False)

    def _epoch(self, request):
        world, settings, order = self.world, request.settings, request.order
        if settings != self._open or (settings.num_workers and not settings.persistent_workers):
            self._open, self._epoch_in_readers = settings, request.epoch
            self._reads = self._distinct_reads = self._evictions = 0
        period_s, first_s, starved = world.pace(settings)
        if request.without_steps:
            period_s = world.period_and_load_s(settings)[1] / max(1, world.readers(settings))
        # A thinned batch is as much quicker as it has fewer reads.
        sample_s = world.period_and_load_s(settings)[1] / settings.batch_size
        in_time = thinning(order).max_s and math.ceil(thinning(order).max_s / sample_s)
        thinned = min(settings.batch_size, thinning(order).reads or in_time or math.inf)
        share = 1 if world.shards else thinned / settings.batch_size
        sizes, complete = self._batches(request, share * period_s)
        samples = round(share * sum(sizes))
        self._spend(share * (first_s + len(sizes) * period_s))
        read = list(range(min(samples, world.samples))) if world.draw_lengths else []
        lengths = [self._lengths(read)] if read else []
        longest = world.lengths[read].max() if read else 1
        if not request.without_steps and world.device_load(sizes[0], longest) > 1:
            return Answer([], lengths=lengths, symptom=out_of_device_memory())
        bad = self._bad_sample(request, samples)
        if bad and request.mode is not Mode.TOLERANT:
            return failure(bad)
        is_short = sizes[-1] < settings.batch_size and not request.without_steps
        if is_short and world.fails_on_short_batch:
            raised = Raised("ValueError: Expected more than 1 value per channel", ())
            return failure(RankError(0, raised, Phase.STEPPING, short_batch=sizes[-1]))
        readings = []
        for later in reversed(range(request.pauses)):  # from the first batch to the last
            reads = samples - (samples - round(share * sizes[0])) * later // max(
                1, request.pauses - 1
            )
            usage = self._usage(settings, self._kept_bytes(order, reads))
            readings.append(Reading(usage, self.now_s, reads))
        peak = self._usage(settings, self._kept_bytes(order, samples))
        if peak.host_bytes > world.host_bytes:
            fitting = [one for one in readings if one.usage.host_bytes <= world.host_bytes]
            return Answer([], fitting, peak, symptom=OverMemory(peak.host_bytes, world.host_bytes))
        self._reads, self._distinct_reads = self._reads + samples, self._distinct(order, samples)
        self._evictions = self._evicted(order, samples)
        report = EpochReport(
            samples=sum(sizes) if in_time else samples,
            batches=len(sizes),
            reads=samples,
            steps=0 if request.without_steps else len(sizes),
            complete=complete,
            stepped_short_batch=is_short,
            wait_share=starved,
            largest_batch_bytes=sizes[0] * world.sample_bytes,
            pool_cpu_share=self._pool_cpu_share(settings),
            device_bytes=self._device_bytes(sizes[0], longest),
        )
        prints = self._fingerprints(request) if request.mode is Mode.FINGERPRINT else []
        loads = []
        if in_time:  # every worker is busy, as no step holds them up
            load_s = world.busy_load_s(thinned, workers := max(1, world.readers(settings)))
            loads = [
                Load(thinned, one) for one in world.loads(self._draws, thinned, load_s, workers)
            ]
        return Answer([report], readings, peak, prints, [bad] if bad else [], loads, lengths)

    def _bad_sample(self, request, samples):
        """The samples are read in the order of their indices."""
        index, order = self.world.bad_sample, request.order
        start = getattr(order, "start", 0)
        read = getattr(order, "indices", () if repeats(order) else range(start, start + samples))
        if index is None or index not in read or index in getattr(order, "skip", ()):
            return None
        worker = 0 if request.settings.num_workers else None
        return BadSample(0, worker, index, (index,), Raised("OSError: cannot read it", ()))

    def _distinct(self, order, reads):
        return max(self._distinct_reads, 0 if repeats(order) else reads)

    def _evicted(self, order, reads):
        return self._evictions or (reads if repeats(order) else 0)

    def _kept_bytes(self, order, reads):
        world = self.world
        cached = min(self._distinct(order, reads), world.cache_samples)
        lost = self._evicted(order, reads) * world.fragment_bytes
        return (self._reads + reads) * world.leak_bytes + cached * world.cache_bytes + lost

    def _fields(self, sample, epoch):
        return {"[0]": hash((sample, epoch * self.world.uses_set_epoch))}

    def _read_as(self, role):
        is_split = self.world.shards and not self.world.is_unsharded
        share = range(role.id, 10**9, role.num_workers) if is_split else range(10**9)
        samples = tuple(self._fields(sample, 1) for sample in share[:32])
        return WorkerRead(samples, {}, asks_num_workers=bool(is_split))

    def _fingerprints(self, request):
        """Every worker reads 32 samples as they come, and then 32 of its own under a seed."""
        world, workers = self.world, max(1, request.settings.num_workers)
        prints = []
        for worker, position in itertools.product(
            range(min(workers, world.shards or 8)), range(64)
        ):
            is_seeded, own = position >= 32, position * workers + worker
            index = own if is_seeded and not world.shards else position
            sample = own if world.shards and not world.is_unsharded else index
            fields = self._fields(sample, self._epoch_in_readers)
            prints.append(Fingerprint(0, worker, position, index, is_seeded, fields))
        return prints


def repeats(order):
    return isinstance(order, requests.RepeatedBatches | requests.OneBatch)


def thinning(order):
    if isinstance(order, requests.TimedBatches):
        return requests.Thinning(max_s=order.max_read_s)
    return getattr(order, "thinning", requests.Thinning(getattr(order, "reads_per_batch", None)))


def is_enough(request, rounds, steady_s):
    """Whether a window is over: it outlasts the queues, unless that takes far too long."""
    if steady_s >= request.max_s:
        return rounds >= 2 or steady_s >= 1.5 * request.max_s
    return steady_s >= request.min_s and rounds >= max(
        3, 1 + (request.settings.prefetch_factor or 0)
    )


def failure(symptom):
    return Answer([], symptom=symptom)


def out_of_device_memory():
    return RankError(0, Raised("torch.OutOfMemoryError: CUDA out of memory", ()), Phase.STEPPING)


def context_for(
    world, before=lambda request: None, tell=lambda text: None, runner=FakeRunner, **options
):
    sizes = world.fixed_batch or f"{BATCH_SIZES[0]}..{BATCH_SIZES[-1]}"
    sizes = None if world.own_settings else sizes
    job = Job(target="simulated:world", model="simulated:model", batch_size=sizes)
    job = Job() if "command" in options else job
    runner = runner(world, job.with_options(options), before)
    budget = Budget(runner.job.budget, clock=lambda: runner.now_s)
    runner.on_poll = budget.tick
    listener = Listener()
    listener.tell = tell
    return Context(runner, budget, Log(listener), Setup(runner.job, runner.host))


def tune(world, journal=None, resume=False, **options):
    """Run the real stages of `profile` on a World."""
    return profile(context_for(world, **options), journal, resume)


def check(world, settings, gate=None, measured=None, **options):
    """Run the real stages of `check` on a World."""
    config = Config(dataloader=settings.dataloader(), measured=measured)
    return check_settings(context_for(world, **options), config, gate or Gate())


def pick_of(record):
    return Settings(**record.dataloader).with_env(record.env)
