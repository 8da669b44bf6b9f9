"""The first stage: what a sample, a step and a worker cost."""

import math
from dataclasses import dataclass, replace

from autotune.core.answers import Setup, TrialFailed
from autotune.core.errors import UsageError
from autotune.core.record import BatchSizeRow
from autotune.stages.context import Context, Runner
from autotune.stages.longest import survey, survey_further
from autotune.stages.search.step_timer import StepTimer
from autotune.tune.batch_sizes import Bound, allowed_sizes
from autotune.tune.cost_model import CostModel
from autotune.tune.estimates import ASSUMED_EPOCH_SAMPLES, epoch_samples
from autotune.tune.lengths import Longest
from autotune.wire.replies import SampleCosts
from autotune.wire.requests import TimeSamples, TryPickling

_SAMPLE_TIMING_S = 0.5
_CACHE_SPEEDUP, _WARM_WHOLE_S = 2.0, 3.0
_DECISIVE_SHARE = 0.25  # of the memory, from which the longest sample may limit the batch size


@dataclass(frozen=True)
class Probe:
    model: CostModel
    batch_sizes: tuple[int, ...]
    any_batch_size: bool
    batch_bound: Bound
    too_large_sizes: tuple[int, ...]
    can_pickle: bool
    reads_need_a_worker: bool
    longest: Longest | None = None
    rows: tuple[BatchSizeRow, ...] = ()  # if there was a choice of sizes

    @property
    def ceilings(self) -> list[tuple[int, float | None]]:
        ranks, steps = self.model.ranks, self.model.steps
        rates = [(s.batch_size, round(ranks * s.batch_size / s.step_s, 1)) for s in steps]
        return [*rates, *((size, None) for size in self.too_large_sizes)]

    @property
    def cache_speedup(self) -> float | None:
        """How much faster a second read of a sample was, if that shows a cache."""
        samples = self.model.samples
        speedup = samples.wall_s / samples.reread_s if samples.reread_s else 0.0
        return speedup if speedup >= _CACHE_SPEEDUP else None

    @property
    def warms_whole(self) -> bool:
        """Whether each trial should first fill that cache, so that all are measured alike."""
        epoch_s = self.model.epoch_samples * self.model.samples.wall_s
        return bool(self.cache_speedup) and epoch_s < _WARM_WHOLE_S


def probe(context: Context) -> Probe:
    runner, setup = context.runner, context.setup
    job, workload = setup.job, setup.workload
    sizes = _batch_sizes(setup)
    can_pickle = runner.run(TryPickling()).reply is None
    context.log.doing("timing samples")
    samples, reads_need_a_worker = time_samples(runner, max(sizes, default=None))
    reader_bytes = max(0, runner.read_usage().trainer_bytes - setup.usage.trainer_bytes)
    batch_samples = max(sizes, default=samples.own_batch_samples or 1)
    model = CostModel(
        samples=samples,
        steps=(),
        cpus=setup.host.cpus / job.ranks_per_node,
        epoch_samples=epoch_samples(job, workload, batch_samples) or ASSUMED_EPOCH_SAMPLES,
        trainer_bytes=setup.usage.host_bytes + job.ranks_per_node * workload.sampler_bytes,
        reader_bytes=reader_bytes // job.ranks_per_node,
        can_pin=workload.device.can_pin,
        default_start_method=workload.default_start_method,
        ranks_per_node=job.ranks_per_node,
        ranks=job.ranks,
    )
    listed = setup.step_samples or (job.batch_size and job.batch_size.choices)
    any_size = len(sizes) > 1 and not listed
    found = Probe(model, tuple(sizes), any_size, None, (), can_pickle, reads_need_a_worker)
    if not workload.has_step:
        return found
    if reads_need_a_worker or not (samples.shapes_vary and workload.forms_batches and sizes[1:]):
        return with_steps(context, found, sizes, None)  # the rehearsal looks for the longest
    timed = with_steps(context, found, sizes, survey(context, model))
    if not (timed.longest and timed.longest.basis in ("tail", "seen") and _is_tight(timed, setup)):
        return timed
    longest = survey_further(context, model, timed.longest)
    return timed if longest == timed.longest else with_steps(context, found, sizes, longest)


def _is_tight(found: Probe, setup: Setup) -> bool:
    """Whether memory limits the batch size, or would with samples a few times as long."""
    if found.batch_bound == "memory":
        return True
    on_host = [size_bytes for _, size_bytes in found.model.step_bytes]
    on_device = [step.device_bytes or 0 for step in found.model.steps]
    peaks = on_host if setup.workload.device.kind == "cpu" else on_device
    return max(peaks) > _DECISIVE_SHARE * (setup.step_limit_bytes or math.inf)


def with_steps(context: Context, found: Probe, sizes: list[int], longest: Longest | None) -> Probe:
    """Return the probe with the cost of a step, and those of the batch sizes that are safe."""
    job, workload, samples = context.setup.job, context.setup.workload, found.model.samples
    timer = StepTimer(context, sizes, found.any_batch_size, samples, longest)
    sizes = timer.run()
    batch_samples = max(sizes, default=samples.own_batch_samples or 1)
    model = replace(
        found.model,
        steps=tuple(sorted(timer.costs, key=lambda step: step.batch_size)),
        step_bytes=timer.bytes_beyond_setup(),
        epoch_samples=epoch_samples(job, workload, batch_samples) or ASSUMED_EPOCH_SAMPLES,
    )
    return replace(
        found,
        model=model,
        batch_sizes=tuple(sizes),
        batch_bound=timer.ladder.bound,
        too_large_sizes=tuple(sorted(timer.ladder.too_large)),
        longest=timer.longest,
        rows=timer.rows() if allowed_sizes(context.setup)[1:] else (),
    )


def _batch_sizes(setup: Setup) -> list[int]:
    job, workload = setup.job, setup.workload
    if not workload.can_change_batch_size and (job.batch_size or job.effective_batch_size):
        raise UsageError(
            "This loader forms its own batches (batch_sampler or batch_size=None).",
            "Drop --batch-size and --effective-batch-size.",
        )
    sizes = allowed_sizes(setup)
    if setup.own_step_samples and not sizes:
        raise UsageError(
            f"No allowed batch size divides the script's {setup.own_step_samples} samples in each "
            f"optimizer step ({setup.own_batch_size} x {setup.own_accumulation}).",
            "Allow one that does, or change that number with --effective-batch-size.",
        )
    if workload.can_change_batch_size and not sizes:
        raise UsageError(
            f"No allowed batch size divides --effective-batch-size {job.effective_batch_size}.",
            "Change one of them, or drop --batch-size.",
        )
    return sizes


def time_samples(runner: Runner, batch_size: int | None) -> tuple[SampleCosts, bool]:
    """Return the costs, and whether the dataset can be read only in a worker."""
    request = TimeSamples(_SAMPLE_TIMING_S, batch_size)
    try:
        return runner.run(request).reply, False
    except TrialFailed as first:
        if first.cause.code != "sample-error" or first.so_far.trainer_reads:
            raise
    # No sample could be read, so the dataset may rely on get_worker_info() or worker_init_fn.
    runner.pose_as_worker()
    return runner.run(request).reply, True
