"""From timings to samples per second over an epoch, with their uncertainty."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from autotune.core.finding import Cause
from autotune.core.job import Job
from autotune.wire.replies import Load, Timing, Workload
from autotune.wire.settings import Settings

# The least error that is claimed: rounds of one window always agree better than reruns do.
MIN_RELATIVE_ERROR = 0.01
_UNKNOWN_RELATIVE_ERROR = 0.05
_LONG_WINDOW_S, _LONG_WINDOW_ERROR = 2.0, 0.02
_BLOCKS = 5
_NOISY_RELATIVE_ERROR = 0.08
# A stream with no known end is taken to be so long that its rate is the steady one.
ASSUMED_EPOCH_SAMPLES = 1_000_000
_DRIFT, _DRIFT_OF_BUSY_CPUS = 0.02, 0.04
SHUTDOWN_S_PER_WORKER = 0.008


@dataclass(frozen=True)
class Measurement:
    settings: Settings
    samples_per_s: float
    relative_error: float = _UNKNOWN_RELATIVE_ERROR
    wait_share: float = 0.0
    step_s_per_sample: float = 0.0  # on one rank
    starved_share: float = 1.0
    restart_share: float = 0.0  # of an epoch, that restarting persistent workers would add
    start_s: float = 0.0  # of its workers, where that was timed
    pool_cpu_share: float = 0.0
    kept_workers: bool = False  # alive, for a rerun
    is_whole_epoch: bool = False
    is_pruned: bool = False  # cut short for being far slower than the best
    device_utilization: float | None = None
    worker_bytes: int = 0  # of all the workers on a node
    # The window after its first round.
    steady_s: float = 0.0
    steady_batches: int = 0
    had_head_start: bool = False
    loads: tuple[Load, ...] = ()
    is_disturbed: bool = False  # by other programs
    duration_s: float = 0.0
    is_replayed: bool = False  # the rate owes more to pooled load times than to this window

    @property
    def period_s(self) -> float:
        return self.steady_s / max(1, self.steady_batches)

    @property
    def trainer_s(self) -> float:
        """The time per batch that the trainer did not spend starving."""
        return self.period_s * (1 - self.starved_share)


Measurements = Sequence[Measurement]


@dataclass(frozen=True)
class Estimate:
    samples_per_s: float
    relative_error: float

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval, roughly."""
        spread = math.exp(2 * self.relative_error)
        return self.samples_per_s / spread, self.samples_per_s * spread


def epoch_samples(job: Job, workload: Workload, batch_samples: float) -> int | None:
    """Return how many samples one rank takes in an epoch, if that is known."""
    batches = filter(None, (job.steps_per_epoch, workload.batches))
    bounds = [workload.length, *(round(count * batch_samples) for count in batches)]
    return min(filter(None, bounds), default=None)


def from_timing(settings: Settings, timing: Timing, epoch_samples: int) -> Measurement:
    """Extend the start of an epoch at its steady rate, and add what ending it costs."""
    (warm_samples, warm_s), (samples, epoch_s) = timing.round_ends[0], timing.round_ends[-1]
    timed_samples = samples
    steady_s, steady_batches = epoch_s - warm_s, timing.batches * (1 - warm_samples / samples)
    if not timing.complete:
        steady_s_per_sample = steady_s / (samples - warm_samples)
        epoch_s += max(0, epoch_samples - samples) * steady_s_per_sample
        epoch_s += 0.0 if settings.persistent_workers else timing.shutdown_s
        samples = max(samples, epoch_samples)
    start_s = max(0.0, timing.cold_first_batch_s - timing.first_batch_s)
    restart_s = start_s + SHUTDOWN_S_PER_WORKER * settings.num_workers
    return Measurement(
        settings,
        samples_per_s=samples / epoch_s,
        relative_error=_relative_error(timing),
        wait_share=timing.wait_share,
        step_s_per_sample=(1 - timing.wait_share) * timing.round_ends[-1][1] / timed_samples,
        starved_share=timing.starved_share,
        restart_share=restart_s / epoch_s,
        start_s=start_s,
        pool_cpu_share=timing.pool_cpu_share,
        is_whole_epoch=timing.complete,
        is_pruned=timing.pruned,
        steady_s=steady_s,
        steady_batches=round(steady_batches),
        had_head_start=timing.had_head_start,
    )


def _relative_error(timing: Timing) -> float:
    """Estimate the error from a few long blocks, since neighbouring rounds are correlated."""
    ends = timing.round_ends[:-1] if timing.complete else timing.round_ends
    blocks = min(_BLOCKS, len(ends) - 1)
    edges = [ends[n * (len(ends) - 1) // blocks] for n in range(blocks + 1)] if blocks > 0 else []
    paces = [(s1 - s0) / (n1 - n0) for (n0, s0), (n1, s1) in pairwise(edges) if n1 > n0]
    # Require more blocks of a whole epoch, whose last rounds only empty the queues.
    if len(paces) < (_BLOCKS if timing.complete else 2):
        is_long = ends and ends[-1][1] - ends[0][1] > _LONG_WINDOW_S
        return _LONG_WINDOW_ERROR if is_long else _UNKNOWN_RELATIVE_ERROR
    error = statistics.stdev(paces) / math.sqrt(len(paces)) / statistics.fmean(paces)
    return max(MIN_RELATIVE_ERROR, error)


def mean_and_error(values: Sequence[float], errors: Sequence[float]) -> tuple[float, float]:
    """Combine repeats. The error is the larger of their own and that of their disagreement."""
    own = math.hypot(*errors) / len(values)
    between = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return statistics.fmean(values), max(own, between)


def pooled(measurements: Sequence[Measurement]) -> Estimate:
    logs = [math.log(one.samples_per_s) for one in measurements]
    mean, error = mean_and_error(logs, [one.relative_error for one in measurements])
    return Estimate(math.exp(mean), error)


def with_drift(estimate: Estimate, cpu_load: float) -> Estimate:
    """Widen the error by what a window of seconds cannot see: a CPU's speed drifts over minutes."""
    drift = _DRIFT + _DRIFT_OF_BUSY_CPUS * min(1.0, cpu_load)
    return Estimate(estimate.samples_per_s, math.hypot(estimate.relative_error, drift))


def is_slower(now: Estimate, recorded: Estimate, allowed_share: float) -> bool:
    """Whether the slowdown is more than is allowed, by more than the noise of both."""
    noise = 2 * math.hypot(now.relative_error, recorded.relative_error)
    return now.samples_per_s * math.exp(noise) < recorded.samples_per_s * (1 - allowed_share)


def noisy(estimate: Estimate, is_disturbed: bool = False) -> Cause | None:
    message = f"Timings are uncertain by about {2 * estimate.relative_error:.0%}."
    if is_disturbed:
        message = "Other programs took the CPUs during timing, so the results may be wrong."
    elif estimate.relative_error <= _NOISY_RELATIVE_ERROR:
        return None
    remedy = "Measure while nothing else uses this machine or its storage."
    return Cause("noisy", message, remedy, severity="warning")
