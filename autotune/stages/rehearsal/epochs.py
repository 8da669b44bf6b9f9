"""Running a rehearsal's epochs, what they measure, and what the checks of that give back."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from autotune.core.answers import Answer, RequestCutShort, Setup, TrialFailed
from autotune.core.finding import Cause, Origin
from autotune.core.resources import Reading, Usage
from autotune.core.sameness import Doubt
from autotune.findings.projection import Horizon
from autotune.stages.context import Context
from autotune.stages.rehearsal.memory_log import MemoryLog
from autotune.stages.trials import empty_epoch
from autotune.tune import estimates
from autotune.wire.replies import EpochReport, Lengths
from autotune.wire.requests import MirroredEpoch, Order, RunEpoch, ShortEpoch, Thinning
from autotune.wire.settings import Settings

PAUSES = 7  # in a long epoch, to read memory
_WORTH_THINNING = 0.5  # of a batch's samples, at most, that there was time to read
_STEP_CODES = ("last-batch", "non-finite")


@dataclass(frozen=True)
class Skipped:
    """A line of the "Not checked" list."""

    what: str


class Unless(Enum):
    """What a script's own epochs would have to show, to overrule a provisional finding."""

    LOOP_IS_SEEN = auto()  # the ledger of those epochs is then the judge
    LOOP_COPES = auto()  # with ranks that have unequal numbers of batches
    LOOP_SETS_IT = auto()  # the attribute
    LOOP_RENEWS_IT = auto()  # the dataset


@dataclass(frozen=True)
class Provisional:
    """A finding that holds for our stand-in for the loop, and may not for a script's own."""

    cause: Cause
    unless: Unless
    path: str | None = None


Result = Cause | Skipped | Doubt | Provisional
# A check yields each result as soon as it has it, so that none is lost if the budget then ends.
Results = Iterator[Result]


def causes_in(results: Iterable[Result]) -> list[Cause]:
    return [one for one in results if isinstance(one, Cause)]


def unconfirmed(cause: Cause, why: str = "The budget ended") -> Cause:
    """Return an error as a warning, since a check that might have ruled it out did not finish."""
    if cause.severity != "error":
        return cause
    return cause.but(severity="warning").with_remark(f"{why} before that was confirmed.")


@dataclass
class Observations:
    """What the rehearsal's epochs have measured so far. Only ``EpochRunner`` changes it."""

    setup: Setup
    settings: Settings
    horizon: Horizon
    peak: Usage = field(default_factory=Usage)
    readings: list[Reading] = field(default_factory=list)  # the growth table
    reports: list[EpochReport] = field(default_factory=list)  # of every epoch and rank
    long_epoch: EpochReport | None = None  # if it ran to its end or its time limit
    covered_samples: int = 0
    distinct_samples: int = 0  # among those that were noted of a stream
    epoch_starts: int = 0
    batches_by_rank: tuple[int, ...] = ()  # in a real epoch, at least, if they are unequal
    session_steps: int = 0  # when a process failed
    shapes_vary: bool = False
    is_host_busy: bool = False  # with other programs
    is_used_up: bool = False  # the stream gives nothing in a second epoch
    lengths: list[Lengths] = field(default_factory=list)
    memory: MemoryLog = field(default_factory=MemoryLog)

    @property
    def saw_whole_epoch(self) -> bool:
        """Whether the long epoch ended by itself, and not at --steps-per-epoch."""
        report = self.long_epoch
        return bool(report and report.complete and report.batches != self.setup.job.steps_per_epoch)

    @property
    def epoch_samples(self) -> int | None:
        """The samples in one rank's real epoch, if that is known."""
        report = self.long_epoch
        size = self.settings.batch_size or (report.samples / report.batches if report else 1)
        known = estimates.epoch_samples(self.setup.job, self.setup.workload, size)
        return known or (report.samples if report and self.saw_whole_epoch else None)

    @property
    def epoch_batches(self) -> float | None:
        if self.settings.batch_size:
            return self.epoch_samples and math.ceil(self.epoch_samples / self.settings.batch_size)
        return self.setup.job.steps_per_epoch or self.setup.workload.batches

    @property
    def largest_batch_bytes(self) -> int:
        return max((report.largest_batch_bytes for report in self.reports), default=0)

    def with_sampler(self, usage: Usage) -> Usage:
        """Add the memory of the real run's shuffling sampler, which trials do without."""
        sampler_bytes = self.setup.workload.sampler_bytes * self.setup.job.ranks_per_node
        return replace(usage, host_bytes=usage.host_bytes + sampler_bytes)


def planned_batches(setup: Setup, settings: Settings) -> int | None:
    """Return the length of the planned run, if --max-steps gives it."""
    steps = setup.job.max_steps
    script, size = setup.workload.script, settings.batch_size
    own = script.step_batches if script and not setup.step_samples else setup.accumulation(size)
    return steps and steps * own


def in_epochs(setup: Setup, settings: Settings) -> tuple[Setup, Horizon]:
    """Return the setup with a job whose epochs cover the planned steps, and the exact horizon."""
    job, size = setup.job, settings.batch_size or 1
    if not (batches := planned_batches(setup, settings)):
        return setup, Horizon(job.epochs)
    epochs = batches * size / (estimates.epoch_samples(job, setup.workload, size) or math.inf)
    changes = {"epochs": max(1, math.ceil(epochs))}
    if epochs < 1:
        changes["steps_per_epoch"] = batches
    horizon = Horizon(max(1, epochs), job.max_steps)
    return replace(setup, job=job.model_copy(update=changes)), horizon


class EpochRunner:
    def __init__(self, context: Context, seen: Observations) -> None:
        self.context, self.seen = context, seen
        self._started_s = context.budget.elapsed_s
        self._epochs_run = self._reads = 0
        self.reads_per_batch: int | None = None  # where batches are thinned
        self.longest_wait_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self.context.budget.elapsed_s - self._started_s

    @property
    def next_epoch(self) -> int:
        return min(self.seen.epoch_starts + 1, self.seen.setup.job.epochs)

    def long_request(self, order: Order, max_s: float, step_share: float = 0.0) -> RunEpoch:
        return RunEpoch(self.seen.settings, self.next_epoch, order, max_s, step_share, PAUSES)

    def run(self, request: RunEpoch, is_new: bool = False) -> Answer[EpochReport]:
        """``is_new`` says that the epoch repeats no earlier read."""
        seen, self._epochs_run = self.seen, self._epochs_run + 1
        seen.epoch_starts = max(seen.epoch_starts, request.epoch)
        try:
            answer = self.context.runner.run(request)
        except (TrialFailed, RequestCutShort) as stopped:
            self._add(stopped.so_far, is_new)
            if isinstance(stopped, TrialFailed):
                seen.session_steps = stopped.so_far.steps
                stopped.cause = stopped.cause.but(epoch=self._real_epoch(stopped))
            raise
        if not answer.reply.batches:
            raise empty_epoch(request.settings)
        if self._epochs_run == 1:  # later starts are part of what the allowance is for
            self._started_s += answer.reply.spawn_s
        self._add(answer, is_new)
        self.add_readings(answer, is_new)
        seen.reports += answer.replies
        self._reads += answer.reply.reads * seen.setup.job.ranks_per_node
        self.longest_wait_s = answer.longest_wait_s
        return answer

    def run_thinned(self, request: RunEpoch) -> Answer[EpochReport]:
        """Run a short epoch. The first shows how many samples of a batch there is time to read."""
        assert isinstance(request.order, ShortEpoch | MirroredEpoch)
        max_s = None if self._epochs_run else self.context.pace.thinned_batch_s
        order = replace(request.order, thinning=Thinning(self.reads_per_batch, max_s))
        report = (answer := self.run(replace(request, order=order))).reply
        is_slow = max_s and report.reads < _WORTH_THINNING * report.samples
        if is_slow and self.seen.setup.workload.forms_batches:
            self.reads_per_batch = math.ceil(report.reads / report.batches)
        return answer

    def run_long_epoch(self, request: RunEpoch) -> Answer[EpochReport]:
        """Run the epoch whose samples count as covered, or what is left of it after a failure."""
        try:
            answer = self.run(request, is_new=True)
        except (TrialFailed, RequestCutShort) as stopped:
            batches = stopped.so_far.delivered_batches * self.seen.setup.job.ranks
            self.seen.covered_samples += batches * (request.settings.batch_size or 0)
            raise
        self.seen.covered_samples += sum(report.samples for report in answer.replies)
        self.seen.long_epoch = answer.reply
        return answer

    def forget_long_epoch(self, earlier_readings: int) -> None:
        """Let another one take its place."""
        seen = self.seen
        del seen.readings[earlier_readings:]
        seen.covered_samples, seen.memory = 0, MemoryLog()

    def start_only(self, request: RunEpoch) -> EpochReport:
        """Run an epoch that is there for its start alone, and leave it out of the measurements."""
        self.seen.epoch_starts = max(self.seen.epoch_starts, request.epoch)
        try:
            return self.context.runner.run(request).reply
        except TrialFailed as failed:
            failed.cause = failed.cause.but(epoch=self._real_epoch(failed))
            raise

    def replay(self, request: RunEpoch) -> EpochReport:
        """Leave out its peak, since a replay makes a leak larger than the real run would."""
        peak, report = self.seen.peak, self.run(request).reply
        self.seen.peak = peak
        return report

    def add_readings(self, answer: Answer[Any], is_new: bool) -> None:
        """Add an epoch's readings to the growth table, with counts for the whole rehearsal."""
        readings = self.seen.readings
        new_before = readings[-1].new_reads if readings else 0
        for one in answer.readings:
            reads, new_reads = self._reads + one.reads, new_before + (one.reads if is_new else 0)
            readings.append(replace(one, reads=reads, new_reads=new_reads, epoch=self._epochs_run))

    def _add(self, answer: Answer[Any], is_new: bool) -> None:
        seen = self.seen
        self.context.odd_labels.add(seen.settings, answer)
        self.context.cpus.add(seen.settings, answer.readings, seen.setup)
        seen.memory.add(answer, is_new)
        seen.peak = seen.peak.highest(answer.peak)
        seen.is_host_busy |= answer.is_disturbed
        seen.shapes_vary |= bool(answer.lengths)
        if is_new or seen.setup.workload.can_replay:  # a stream's repeats cannot be told apart
            seen.lengths += answer.lengths

    def _real_epoch(self, failed: TrialFailed) -> int | None:
        """Return when the real run meets this. Only the starts of workers count alike in both."""
        cause, settings = failed.cause, self.seen.settings
        if cause.is_about_a_sample or cause.index is not None or cause.code in _STEP_CODES:
            return 1
        restarts = settings.num_workers and not settings.persistent_workers
        is_at_start = restarts and cause.code == "hang" and not failed.so_far.delivered_batches
        return cause.epoch if is_at_start or cause.origin is Origin.RESTARTS else None
