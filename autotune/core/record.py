"""The full record of a run, as stored in dltune.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, field_serializer, model_serializer

from autotune.core.errors import GuardRefused, UsageError
from autotune.core.finding import Cause, Code, Finding
from autotune.core.job import Job
from autotune.core.schema import FORMAT_VERSION, Model, Sparse, refuse_newer_format, validate
from autotune.core.secrets.records import masked
from autotune.core.units import MIB
from autotune.core.yaml_text import read_text
from autotune.wire.times import Role

MAX_RECORD_BYTES = 64 * MIB
CommandName = Literal["profile", "check", "run", "diagnose"]
Status = Literal["ok", "unsafe", "error", "inconclusive"]
MODEL_BOUND_SHARE, _NEGLIGIBLE_WAIT_SHARE = 0.85, 0.05
_OPTIONAL_BLOCKS = (
    *("typed_env", "tuned_loader", "changes", "train_command", "snippet"),
    *("time_shares", "baseline_time_shares", "other_loaders", "workers", "run", "processes"),
    *("baseline_gradient_accumulation", "run_command", "batch_sizes"),
)
_EXIT_CODES = {"ok": 0, "unsafe": 1, "error": 2, "inconclusive": 3}


class Measured(Sparse):
    samples_per_s: float | None = None
    interval: tuple[float, float] | None = None
    baseline_samples_per_s: float | None = None
    baseline_interval: tuple[float, float] | None = None
    baseline_is_predicted: bool | None = None
    ceiling_samples_per_s: float | None = None
    data_wait_share: float | None = None
    baseline_data_wait_share: float | None = None
    step_s: float | None = None  # between two backward passes, of a script without a loader
    epoch_s: float | None = None  # of a script, with its validation
    baseline_epoch_s: float | None = None
    epoch_is_predicted: bool | None = None  # with its shares, from a rehearsal's few batches
    gain: float | None = None  # of the whole job
    gain_interval: tuple[float, float] | None = None
    device_utilization: float | None = None
    peak_host_bytes: int | None = None
    peak_shm_bytes: int | None = None
    peak_device_bytes: int | None = None
    peak_open_files: int | None = None

    @property
    def is_at_ceiling(self) -> bool:
        ceiling = self.ceiling_samples_per_s
        return bool(ceiling and (self.samples_per_s or 0) >= MODEL_BOUND_SHARE * ceiling)

    @property
    def never_waits(self) -> bool:
        return self.data_wait_share is not None and self.data_wait_share < _NEGLIGIBLE_WAIT_SHARE


class TimeShares(Model):
    """The parts of a whole epoch's time."""

    step: float
    data: float  # waiting for training batches, and for their workers to start
    validation_step: float = 0.0
    validation_data: float = 0.0
    other: float = 0.0

    @classmethod
    def of(cls, *parts: float) -> "TimeShares | None":
        """The largest takes up the rounding, so that they sum to one."""
        if (total := sum(parts)) <= 0:
            return None
        shares = [round(part / total, 3) for part in parts]
        largest = shares.index(max(shares))
        shares[largest] = round(shares[largest] + 1 - sum(shares), 3)
        return cls(**dict(zip(cls.model_fields, shares, strict=False)))


class Hotspot(Model):
    """A place that takes much of the time of loading."""

    location: str | None = None
    label: str
    share: float
    waiting_share: float = 0.0  # of its own time; the rest is computing
    predicted_samples_per_s: float | None = None  # without it
    remedy: str | None = None


class Needs(Sparse):
    """What one node is predicted to need, to keep the model fed or to come as near as it can."""

    cpus: int
    host_bytes: int
    shm_bytes: int
    num_workers: int = 0
    samples_per_s: float | None = None
    feeds_model: bool = True
    request: str | None = None  # in the words of Slurm, Docker or Kubernetes


class Machine(Sparse):
    device: str | None = None
    device_type: str | None = None
    device_bytes: int | None = None
    usable_cpus: float | None = None
    host_bytes: int | None = None
    shm_bytes: int | None = None
    open_files: int | None = None
    versions: dict[str, str] | None = None


class Limits(Sparse):
    """What this run was allowed to use: what was free when it began, less headroom."""

    host_bytes: int | None = None
    shm_bytes: int | None = None
    device_bytes: int | None = None
    open_files: int | None = None


class StoredTrial(Model):
    stage: str
    dataloader: dict[str, Any]
    env: dict[str, str] = Field(default_factory=dict)
    outcome: str  # "ok", "pruned" or a finding's code
    samples_per_s: float | None = None
    relative_error: float | None = None
    duration_s: float = 0.0


class BatchSizeRow(Model):
    """A size that was tried. The peaks are of its worst batch, and the rates of ready batches."""

    batch_size: int
    gradient_accumulation: int = 1
    fits: bool  # with headroom
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None


class Coverage(Sparse):
    samples_read: int = 0
    dataset_samples: int | None = None
    share: float | None = None
    epoch_starts: int = 0
    planned_epochs: int | None = None
    steps: int = 0
    samples_compared: int = 0
    last_batch: bool = False
    largest_batch_bytes: int = 0
    # Where shapes vary: the length that a step survived, and whether no sample can be longer.
    longest_length: int | None = None
    longest_known_by: str | None = None
    longest_is_bounded: bool | None = None
    # A script's own epochs, shortened, and the samples read of each other loader by its location.
    script_epochs: int | None = None
    script_steps: int | None = None
    other_loaders: dict[str, int] | None = None
    predicted: list[str] | None = None  # what the verdict rests on, and was not measured


class StoredMark(Model):
    """How `run` recognises the tuned loader. The fields are those of a LoaderMark."""

    dataset: str
    built_by: list[str]
    shuffles: bool
    place: int = 0


class RunPoint(Model):
    """One stretch of a real run, up to ``time_s``. Sizes and descriptors are its peaks."""

    time_s: float
    epoch: float  # from 0 at the start of the first
    samples_per_s: float
    data_wait_share: float
    host_bytes: int
    shm_bytes: int
    open_files: int


class WorkerChange(Model):
    """A change that `run --adapt` has made. A renewal leaves the number as it was."""

    time_s: float
    location: str  # of the loader
    before: int
    after: int


class WatchedRun(Sparse):
    is_running: bool = True
    exit_status: int | None = None  # negative for a signal
    epoch: int = 0
    samples: int = 0
    tuned_samples_per_s: float | None = None  # where the rate is compared with it
    timeline: list[RunPoint] = Field(default_factory=list)
    worker_changes: list[WorkerChange] | None = None  # the latest, under --adapt


class SeenProcess(Sparse):
    """A process of a job, as `diagnose` found it."""

    pid: int
    role: Literal["trainer", "worker"]
    state: str
    waits_for: list[int] = Field(default_factory=list)
    location: str | None = None
    index: int | None = None
    stack: str | None = None
    heap_bytes: int = 0
    open_files: int = 0
    threads: int = 0


class SeenWorker(Sparse):
    """What a worker of the tuned loader really had."""

    rank: int
    worker: int
    cpus: str | None = None  # its affinity, such as "0-3,8"
    threads: int


class Change(Model):
    """A setting that differs from the user's own."""

    setting: str
    before: JsonValue = None
    after: JsonValue = None
    words: str | None = None  # their flag, key or line, if it has one


class StoredLoader(Model):
    """The settings of a loader besides the training loader that the file is for."""

    role: Role
    location: str
    tuned_loader: StoredMark
    dataloader: dict[str, Any]
    tuned_from: dict[str, JsonValue] = Field(default_factory=dict)  # the script's own values
    changes: list[Change] = Field(default_factory=list)


class Record(Model):
    version: int = FORMAT_VERSION
    command: CommandName = "profile"
    status: Status
    dataloader: dict[str, Any] = Field(default_factory=dict)
    gradient_accumulation: int = 1
    baseline_gradient_accumulation: int | None = None  # a script's own
    env: dict[str, str] = Field(default_factory=dict)
    typed_env: list[str] | None = None  # those of `env` that came from `profile --config`
    job: Job = Field(default_factory=Job)
    measured: Measured = Field(default_factory=Measured)
    time_shares: TimeShares | None = None
    baseline_time_shares: TimeShares | None = None
    other_loaders: list[StoredLoader] | None = None
    machine: Machine = Field(default_factory=Machine)
    limits: Limits = Field(default_factory=Limits)
    epoch_samples: int | None = None
    shuffles: bool = False  # whether the trials shuffled a map-style dataset themselves
    loader_location: str | None = None  # where a script builds its training loader
    tuned_loader: StoredMark | None = None
    baseline: dict[str, Any] = Field(default_factory=dict)
    changes: list[Change] | None = None
    train_command: list[str] | None = None  # the script's own, if that gives every setting
    run_command: list[str] | None = None  # for `run`, with the batch size and the accumulation
    snippet: list[str] | None = None  # code that builds the loader, given `config`
    reasons: dict[str, str] = Field(default_factory=dict)
    trials: list[StoredTrial] = Field(default_factory=list)
    # The model fed a ready batch, by batch size; null where that size ran out of memory.
    step_ceilings: list[tuple[int, float | None]] = Field(default_factory=list)
    batch_sizes: list[BatchSizeRow] | None = None
    hotspots: list[Hotspot] = Field(default_factory=list)
    needs: Needs | None = None
    workers: list[SeenWorker] | None = None
    findings: list[Finding] = Field(default_factory=list)
    coverage: Coverage = Field(default_factory=Coverage)
    projected_host_bytes: list[tuple[int, int]] = Field(default_factory=list)  # (epoch, bytes)
    skipped_checks: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    duration_s: float = 0.0
    run: WatchedRun | None = None
    processes: list[SeenProcess] | None = None

    @model_serializer(mode="wrap")
    def _without_other_commands_blocks(self, serialize: Callable[[Any], Any]) -> dict[str, Any]:
        stored: dict[str, Any] = serialize(self)
        return {k: v for k, v in stored.items() if v is not None or k not in _OPTIONAL_BLOCKS}

    @field_serializer("job")
    def _stored_job(self, job: Job) -> dict[str, Any]:
        return job.stored()

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    @property
    def has_nothing_to_tune(self) -> bool:
        """Whether `profile` has found a script that no DataLoader feeds."""
        is_answer = self.command == "profile" and self.status == "ok"
        return bool(is_answer and self.job.command and not self.dataloader)

    @property
    def tuned_env(self) -> dict[str, str]:
        return {name: text for name, text in self.env.items() if name not in (self.typed_env or ())}

    def to_json(self) -> str:
        return json.dumps(masked(self).model_dump(), indent=2) + "\n"


def refusal_record(command: CommandName, error: UsageError, job: Job | None = None) -> Record:
    stack = error.user_traceback or None
    location = error.location if isinstance(error, GuardRefused) else None
    code: Code = "held-back" if isinstance(error, GuardRefused) else "bad-input"
    finding = Cause(code, error.message, error.remedy, stack=stack, location=location).finding()
    return Record(command=command, status="error", job=job or Job(), findings=[finding])


def load_record(path: Path) -> Record:
    try:
        data = json.loads(read_text(path, MAX_RECORD_BYTES))
    except (ValueError, RecursionError) as error:
        remedy = "Give the .json file that `dltune profile` wrote."
        raise UsageError(f"{path} is not valid JSON: {error}.", remedy) from None
    refuse_newer_format(data, str(path))
    return validate(Record, data, lambda keys: f"{path}: {'.'.join(map(str, keys)) or 'top level'}")
