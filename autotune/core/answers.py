"""What a Runner gives the stages: what it has started, its answers, and its failures."""

from dataclasses import dataclass, field
from typing import Any, Generic

from autotune import __version__
from autotune.core import placeholders
from autotune.core.commands import BatchFlags
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, Symptom
from autotune.core.job import Job
from autotune.core.record import Limits, Machine
from autotune.core.resources import Host, Reading, Usage
from autotune.wire.delivery import Delivery, StepCount
from autotune.wire.memory_notes import MemoryNote
from autotune.wire.replies import BadSample, Fingerprint, Lengths, Load, Workload
from autotune.wire.requests import ReplyT
from autotune.wire.script_epochs import LoaderUse, ScriptReport
from autotune.wire.settings import Settings

DEVICE_SHARE = 0.9  # of the memory that steps may use, or of the largest batch size seen to work


@dataclass(frozen=True)
class Setup:
    """What the first launch found. Before it, there are no workloads."""

    job: Job  # with the number of ranks that a script really started
    host: Host
    workloads: tuple[Workload, ...] = ()  # by rank
    usage: Usage = field(default_factory=Usage)  # once the dataset and model were built
    start_s: float = 0.0
    others_utilization: float = 0.0  # of the GPU, before any trial had used it
    own_step_samples: int | None = None  # a script's batch size times its accumulation, if kept
    batch_flags: BatchFlags | None = None  # through which each launch gets its batch size

    @property
    def workload(self) -> Workload:
        return self.workloads[0]

    @property
    def compiles(self) -> bool:
        script = self.workload.script
        return script.compiles if script else self.job.compile

    @property
    def own_batch_size(self) -> int | None:
        own, is_passed = self.workload.own_settings, placeholders.knobs(self.job.command)
        return own.batch_size if own and "batch_size" not in is_passed else None

    @property
    def own_accumulation(self) -> int:
        """A script with placeholders has no settings of its own."""
        script = self.workload.script
        return (script and not placeholders.knobs(self.job.command) and script.accumulation) or 1

    @property
    def step_samples(self) -> int | None:
        """The samples in one rank's optimizer step, if every batch size is to keep them."""
        job = self.job
        return (job.effective_batch_size or 0) // job.ranks or self.own_step_samples

    def accumulation(self, batch_size: int | None) -> int:
        """Return the batches in an optimizer step that go with this size."""
        if self.step_samples and batch_size:
            return max(1, self.step_samples // batch_size)
        return self.own_accumulation

    def step_batches(self, batch_size: int | None) -> int:
        """Return those that a trial has, whose script may have no flag for them."""
        script, is_passed = self.workload.script, placeholders.passes_accumulation(self.job.command)
        if script and not (self.batch_flags or is_passed):
            return script.step_batches
        return self.accumulation(batch_size)

    @property
    def step_limit_bytes(self) -> int | None:
        """What a step may use, without any headroom. On the CPU, that is host memory."""
        if self.workload.device.kind != "cpu":
            return self.shown_limits.device_bytes
        usable_bytes = int(self.host.allowed_bytes / DEVICE_SHARE)
        return min(self.job.max_memory or usable_bytes, usable_bytes)

    @property
    def limits(self) -> Limits:
        free_bytes = min((one.device.free_bytes or 0 for one in self.workloads), default=0)
        return Limits(
            host_bytes=self.host.allowed_bytes,
            shm_bytes=self.host.shm_free_bytes,
            device_bytes=int(DEVICE_SHARE * free_bytes) or None,
            open_files=self.host.open_files,
        )

    @property
    def shown_limits(self) -> Limits:
        """The limits that no peak may pass. The device's headroom is only worth a warning."""
        free_bytes = min((one.device.free_bytes or 0 for one in self.workloads), default=0)
        return self.limits.model_copy(update={"device_bytes": free_bytes or None})

    @property
    def machine(self) -> Machine:
        workload = next(iter(self.workloads), None)
        return Machine(
            device=workload.device.name if workload else None,
            device_type=workload.device.kind if workload else None,
            device_bytes=workload.device.total_bytes if workload else None,
            usable_cpus=self.host.cpus,
            host_bytes=self.host.total_bytes,
            shm_bytes=self.host.shm_total_bytes,
            open_files=self.host.open_files,
            versions={"dltune": __version__, **(workload.versions if workload else {})},
        )

    def forks(self, settings: Settings) -> bool:
        return (settings.multiprocessing_context or self.workload.default_start_method) == "fork"


@dataclass
class Answer(Generic[ReplyT]):
    """The ranks' replies to a request, or the symptom that ended it, and what else was seen."""

    replies: list[ReplyT]  # by rank
    readings: list[Reading] = field(default_factory=list)  # one for each pause
    peak: Usage = field(default_factory=Usage)
    fingerprints: list[Fingerprint] = field(default_factory=list)
    bad_samples: list[BadSample] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    lengths: list[Lengths] = field(default_factory=list)  # noted only where shapes vary
    deliveries: list[Delivery] = field(default_factory=list)  # as they were noted
    step_counts: list[StepCount] = field(default_factory=list)  # of a script's ranks on this node
    is_disturbed: bool = False  # other programs took CPUs that this request could have used
    delivered_batches: int = 0  # in the last epoch, by the rank with the fewest
    trainer_reads: int = 0  # in the whole session
    longest_wait_s: float = 0.0  # the longest time without progress, in any request so far
    device_utilization: float | None = None
    script: ScriptReport | None = None  # the latest, while a script runs its own epochs
    epoch: int = 0  # by the script's own count
    steps: int = 0  # in the whole session
    loader: int = 0  # that the trainer was using
    symptom: Symptom | None = None
    output: str = ""  # the end of what the processes printed, if there is a symptom
    memory_notes: list[MemoryNote] = field(default_factory=list)

    @property
    def reply(self) -> ReplyT:
        return self.replies[0]

    @property
    def other_loader(self) -> LoaderUse | None:
        """The loader that the symptom arose in, unless it is the tuned one."""
        number = getattr(getattr(self.symptom, "process", self.symptom), "loader", self.loader)
        return self.script.loaders.get(number) if self.script and number else None


class RequestCutShort(OutOfTime):
    """The budget ended during a request."""

    def __init__(self, so_far: Answer[Any]) -> None:
        self.so_far = so_far


class TrialFailed(Exception):
    """A request failed. ``in_fresh_process`` says that no earlier trial can have caused it."""

    def __init__(
        self, cause: Cause, in_fresh_process: bool = True, so_far: Answer[Any] | None = None
    ) -> None:
        super().__init__(cause.code)
        self.cause, self.in_fresh_process = cause, in_fresh_process
        self.so_far = so_far or Answer([])
