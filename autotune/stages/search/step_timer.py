"""Timing the step at each batch size, on a ready batch and on the worst one."""

from dataclasses import replace
from typing import Any

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import UsageError, is_missing_engine
from autotune.core.record import BatchSizeRow
from autotune.stages.context import Context
from autotune.stages.longest import MEMORY_CODES, step_on
from autotune.tune.batch_sizes import Ladder
from autotune.tune.cost_model import interpolate
from autotune.tune.lengths import Longest
from autotune.wire.replies import SampleCosts, StepCost
from autotune.wire.requests import TimeStep

_STEP_TIMING_S = 0.2
_SHARE_OF_TIME_LEFT = 0.3
_SMALL_BATCH = 8
_COMPILED_SIZES = 2
_HARMLESS_SHARE = 0.5  # of the host's memory, to which a trial may go past --max-memory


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
        setup = self._setup
        self._is_on_cpu = setup.workload.device.kind == "cpu"
        own_size = setup.own_batch_size or (
            sizes[0] if setup.step_samples and job.command else None
        )
        self.ladder = Ladder(
            sizes, any_size_between, setup.step_limit_bytes, self._can_try, own_size
        )
        self.longest = longest
        self.costs: list[StepCost] = []
        self.host_bytes: dict[int, int] = {}
        self._eager = setup.compiles and len(sizes) > 1  # each size would compile anew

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

    def _can_try(self, size: int) -> bool:
        points = sorted(self.host_bytes.items())
        step_bytes = interpolate(points, size) if len(self.costs) > 1 else 0
        needed = self._resting_bytes + step_bytes + 2 * size * self._sample_bytes
        host = self._setup.host
        if self._is_on_cpu and needed < min(
            _HARMLESS_SHARE * host.total_bytes, 2 * host.allowed_bytes
        ):
            return True  # the ladder itself predicts that memory
        return needed <= host.allowed_bytes

    def bytes_beyond_setup(self) -> tuple[tuple[int, int], ...]:
        """Return what a step adds at each size. A smaller batch needs no more than a larger one."""
        # A script's first launch had stepped, and held its optimizer's state, when it was read.
        counted_bytes = max(0, self._setup.usage.host_bytes - self._resting_bytes)
        added = []
        for size in sorted(self.host_bytes):
            peak_bytes = min(peak for other, peak in self.host_bytes.items() if other >= size)
            added.append((size, max(0, peak_bytes - counted_bytes)))
        return tuple(added)

    def rows(self) -> tuple[BatchSizeRow, ...]:
        ladder, setup, rows = self.ladder, self._setup, []
        for size in sorted({*ladder.steps, *ladder.too_large}):
            figures: dict[str, Any] = {}
            if size not in ladder.too_large:
                step = ladder.steps[size]
                batches_per_s = setup.job.ranks / step.step_s
                figures = {
                    "peak_device_bytes": step.device_bytes,
                    "peak_host_bytes": self._resting_bytes + self.host_bytes[step.batch_size],
                    "samples_per_s": round(batches_per_s * step.batch_size, 1),
                    "tokens_per_s": step.tokens and round(batches_per_s * step.tokens, 1),
                }
            fits = bool(figures) and ladder.is_within_headroom(size)
            accumulation = setup.accumulation(size)
            rows.append(
                BatchSizeRow(
                    batch_size=size, gradient_accumulation=accumulation, fits=fits, **figures
                )
            )
        return tuple(rows)

    def _has_time(self, size: int, deadline_s: float) -> bool:
        points = sorted((step.batch_size, step.step_s) for step in self.costs)
        batches = self._setup.step_batches(size) if self._setup.workload.script else 1
        needed_s = 2 * batches * interpolate(points, size)
        return not points or self._budget.charged_s + needed_s < deadline_s

    def _try(self, size: int) -> TrialFailed | None:
        try:
            self.ladder.steps[size] = step = self._time(size)
        except TrialFailed as failed:
            code = failed.cause.code
            if code in MEMORY_CODES:
                self.ladder.too_large.add(size)
                self.ladder.has_unread_limit |= (code == "host-memory") != self._is_on_cpu
            elif code == "model-error" and self.costs:
                self.ladder.unusable.add(size)
                self._context.log.tell(f"batch {size}: {code}")
            else:
                raise
            return failed
        on_host_bytes = self._resting_bytes + self.host_bytes[step.batch_size]
        if peak_bytes := on_host_bytes if self._is_on_cpu else step.device_bytes:
            self.ladder.peaks[size] = peak_bytes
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
