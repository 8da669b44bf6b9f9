"""The first stage: what a sample, a step and a worker cost."""

from dataclasses import dataclass, replace

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import UsageError, is_missing_engine
from autotune.core.job import Job
from autotune.stages.context import Context, Runner
from autotune.stages.longest import MEMORY_CODES, step_on, survey
from autotune.tune.batch_sizes import Bound, Ladder, allowed_sizes
from autotune.tune.cost_model import CostModel, interpolate
from autotune.tune.estimates import ASSUMED_EPOCH_SAMPLES, epoch_samples
from autotune.tune.lengths import Longest
from autotune.wire.replies import SampleCosts, StepCost, Workload
from autotune.wire.requests import TimeSamples, TimeStep, TryPickling

_SAMPLE_TIMING_S = 0.5
_CACHE_SPEEDUP, _WARM_WHOLE_S = 2.0, 3.0
_STEP_TIMING_S = 0.2
_SHARE_OF_TIME_LEFT = 0.3
_SMALL_BATCH = 8
_COMPILED_SIZES = 2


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
    sizes = _batch_sizes(job, workload)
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
    listed = job.effective_batch_size or (job.batch_size and job.batch_size.choices)
    any_size = len(sizes) > 1 and not listed
    found = Probe(model, tuple(sizes), any_size, None, (), can_pickle, reads_need_a_worker)
    if not workload.has_step:
        return found
    if reads_need_a_worker or not (samples.shapes_vary and workload.forms_batches and sizes[1:]):
        return with_steps(context, found, sizes, None)  # the rehearsal looks for the longest
    return with_steps(context, found, sizes, survey(context, model))


def with_steps(context: Context, found: Probe, sizes: list[int], longest: Longest | None) -> Probe:
    """Return the probe with the cost of a step, and those of the batch sizes that are safe."""
    job, workload, samples = context.setup.job, context.setup.workload, found.model.samples
    timer = StepTimer(context, sizes, found.any_batch_size, samples, longest)
    sizes = timer.run()
    batch_samples = max(sizes, default=samples.own_batch_samples or 1)
    model = replace(
        found.model,
        steps=tuple(sorted(timer.costs, key=lambda step: step.batch_size)),
        step_bytes=tuple(sorted(timer.host_bytes.items())),
        epoch_samples=epoch_samples(job, workload, batch_samples) or ASSUMED_EPOCH_SAMPLES,
    )
    return replace(
        found,
        model=model,
        batch_sizes=tuple(sizes),
        batch_bound=timer.ladder.bound,
        too_large_sizes=tuple(sorted(timer.ladder.too_large)),
        longest=timer.longest,
    )


def _batch_sizes(job: Job, workload: Workload) -> list[int]:
    if not workload.can_change_batch_size and (job.batch_size or job.effective_batch_size):
        raise UsageError(
            "This loader forms its own batches (batch_sampler or batch_size=None).",
            "Drop --batch-size and --effective-batch-size.",
        )
    sizes = allowed_sizes(job, workload)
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


class StepTimer:
    """Times the step at each batch size. Where shapes vary, a size must survive ``longest`` too."""

    def __init__(
        self,
        context: Context,
        sizes: list[int],
        any_size_between: bool,
        samples: SampleCosts,
        longest: Longest | None,
    ) -> None:
        self._context, self._runner, self._budget = context, context.runner, context.budget
        self._setup, job = context.setup, context.setup.job
        self._sample_bytes = samples.sample_bytes * job.ranks_per_node
        free_bytes = self._setup.workload.device.free_bytes
        self.ladder = Ladder(sizes, any_size_between, free_bytes, self._fits_host)
        self.longest = longest
        self.costs: list[StepCost] = []
        self.host_bytes: dict[int, float] = {}
        self._eager = job.compile and len(sizes) > 1  # each size would compile anew

    def run(self) -> list[int]:
        """Return the sizes that are safe."""
        self._resting_bytes = self._runner.read_usage().host_bytes
        if not self.ladder.sizes:
            self._time(None)
            return []
        failure = self._climb()
        if not self.costs and self.longest and self.longest.is_predicted:
            # Fit what was seen, since no size fits the prediction. The verdict names that length.
            self.longest, self.ladder.too_large = self.longest.as_seen(), set()
            failure = self._climb()
        if failure and not self.costs:
            raise self._refusal(failure) or failure
        sizes = self.ladder.safe_sizes() or sorted(self.ladder.steps)[:1]
        return self._compile_largest(sizes) if self._eager else sizes

    def _climb(self) -> TrialFailed | None:
        deadline_s = self._budget.charged_s + _SHARE_OF_TIME_LEFT * self._budget.left_s
        failure = None
        while (size := self.ladder.next_size()) and self._has_time(size, deadline_s):
            failure = self._try(size) or failure
        return failure

    def _compile_largest(self, sizes: list[int]) -> list[int]:
        """Time the largest size that fits when compiled, and scale the others' costs alike."""
        self._eager, eager_costs, failure = False, self.costs, None
        eager_points = sorted((step.batch_size, step.step_s) for step in eager_costs)
        for count in range(len(sizes), 0, -1):
            size, self.costs = sizes[count - 1], list(eager_costs)
            self._runner.stop()
            failure = self._try(size)
            if failure or (count > 1 and not self.ladder.is_within_headroom(size)):
                continue
            compiled = self.costs[-1]
            scale = compiled.step_s / interpolate(eager_points, compiled.batch_size)
            smaller = [step for step in eager_costs if step.batch_size < compiled.batch_size]
            self.costs = [*(replace(one, step_s=scale * one.step_s) for one in smaller), compiled]
            return sizes[:count][-_COMPILED_SIZES:]
        assert failure is not None
        raise failure

    def _refusal(self, failure: TrialFailed) -> UsageError | None:
        """Return a refusal if cuDNN found no kernel even for a batch too small to lack memory."""
        is_small, raised = min(self.ladder.too_large) <= _SMALL_BATCH, failure.cause.raised
        if not (is_small and raised and is_missing_engine(raised.text)):
            return None
        return UsageError(
            f"cuDNN has no kernel for this step, even at batch {min(self.ladder.too_large)}.",
            "Check that the cuDNN on LD_LIBRARY_PATH is the one that torch was built for, and that "
            "this GPU supports the --precision.",
            failure.cause.stack or "",
        )

    def _fits_host(self, size: int) -> bool:
        points = sorted(self.host_bytes.items())
        step_bytes = interpolate(points, size) if len(self.costs) > 1 else 0
        needed = self._resting_bytes + step_bytes + 2 * size * self._sample_bytes
        return needed <= self._setup.host.allowed_bytes

    def _has_time(self, size: int, deadline_s: float) -> bool:
        points = sorted((step.batch_size, step.step_s) for step in self.costs)
        return not points or self._budget.charged_s + 2 * interpolate(points, size) < deadline_s

    def _try(self, size: int) -> TrialFailed | None:
        try:
            self.ladder.steps[size] = self._time(size)
        except TrialFailed as failed:
            code = failed.cause.code
            if code in MEMORY_CODES:
                self.ladder.too_large.add(size)
            elif code == "model-error" and self.costs:
                self.ladder.unusable.add(size)
            else:
                raise
            self._context.log.tell(f"batch {size}: {code}")
            return failed
        return None

    def _run_undisturbed(self, request: TimeStep) -> Answer[StepCost]:
        """All predictions rest on this. If it stays disturbed, take the fastest of several."""
        answers = [self._runner.run(request)]
        while answers[-1].is_disturbed:
            if not self._context.may_retake(request.min_s + 4 * answers[-1].reply.step_s):
                return min(answers, key=lambda one: one.reply.step_s)
            answers.append(self._runner.run(request))
        self._context.retakes.was_quiet()
        return answers[-1]

    def _time(self, size: int | None) -> StepCost:
        self._context.log.doing(f"timing the step{f' at batch {size}' if size else ''}")
        length = self._setup.workload.length
        fitting = min(size, length) if size and length else size
        request = TimeStep(fitting, _STEP_TIMING_S, self._eager)
        try:
            answer = self._run_undisturbed(request)
        except TrialFailed as failed:
            if failed.cause.code != "model-error" or self.costs:
                raise
            told = failed.cause.with_remark("The model cannot take this batch.").finding()
            raise UsageError(told.message, told.remedy, told.stack or "") from None
        peaks, usage = [one.device_bytes for one in answer.replies], answer.peak
        if self.longest:
            self.longest, worst = step_on(self._context, self.longest, fitting, self._eager)
            peaks, usage = peaks + worst.replies, usage.highest(worst.peak)
        step = max(answer.replies, key=lambda one: one.step_s)
        step = replace(step, device_bytes=max(filter(None, peaks), default=None))
        usage = usage.highest(self._runner.read_usage())
        self.host_bytes[step.batch_size] = max(0, usage.peak_bytes - self._resting_bytes)
        self.costs.append(step)
        return step
