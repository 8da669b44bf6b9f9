"""A fault on its way to the user: the symptom that was seen, its cause, and the finding.

The rule that recognises a cause says what was seen and what to do. Later stages decide by its
typed fields, and add what they learn to them. Only ``Cause.finding`` puts it all into words.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, TypeVar

from autotune.core.schema import Sparse
from autotune.wire.frames import Frame, Raised
from autotune.wire.heartbeat import ProcessState
from autotune.wire.network import Attempt
from autotune.wire.replies import BadSample, NonFinite, RankError
from autotune.wire.script_epochs import LoaderUse, RunScript
from autotune.wire.settings import Settings

Stuck = Literal[
    "deadlocked",
    "blocked",
    "spinning",
    "stopped",
    "waiting for input",
    "dropped batch",
    "blocked on its output",
    "stuck",  # if its CPU time cannot be read
]
FIRST_WINDOWS_ERROR = 0xC0000000  # of the statuses with which Windows itself ends a process
_WINDOWS_CTRL_C = 0xC000013A
_AS_IN_A_FINDING = ("severity", "index", "file", "location", "epoch", "rank", "stack")
_WORKER_ONLY_ADVICE = (
    "Look for an open file or connection that workers share, CUDA used after a fork, or more "
    "workers than shards."
)


RatedT = TypeVar("RatedT", bound="Finding | Cause")
Severity = Literal["error", "warning", "info"]

Code = Literal[
    "hang",
    "worker-death",
    "sample-error",
    "model-error",
    "host-memory",
    "shared-memory",
    "device-memory",
    "open-files",
    "growth",
    "oversubscription",
    "wrong-data",
    "repeated-randomness",
    "stale-epoch",
    "not-picklable",
    "last-batch",
    "dataset-mutated",
    "non-finite",
    "repeated-order",
    "loader-restarts",
    "script-error",
    "settings-differ",
    "recovered",
    "adapted",
    "slowdown",
    "machine-changed",
    "noisy",
    "throttled",
    "device-shared",
    "straggler",
    "secret",
    "held-back",
    "bad-input",
]


class Finding(Sparse):
    code: Code
    severity: Severity = "error"
    message: str
    remedy: str
    index: int | None = None
    file: str | None = None  # of that sample
    location: str | None = None
    epoch: int | None = None
    rank: int | None = None
    stack: str | None = None

    def but(self, **changes: Any) -> Finding:
        return self.model_copy(update=changes)


def errors_in(found: Iterable[RatedT]) -> list[RatedT]:
    return [one for one in found if one.severity == "error"]


@dataclass(frozen=True)
class Stall:
    process: ProcessState
    state: Stuck
    duration_s: float
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Death:
    process: ProcessState
    status: int | None  # negative for a signal
    frames: tuple[Frame, ...]
    by_oom_killer: bool = False
    is_near_memory_limit: bool = False  # killed then, with no proof that the OOM killer did it

    @property
    def is_violent(self) -> bool:
        """Whether it crashed or was killed, and was not just asked to end."""
        status = self.status or 0
        is_abnormal = status >= FIRST_WINDOWS_ERROR or status < 0
        return is_abnormal and status not in (-signal.SIGTERM, _WINDOWS_CTRL_C)


@dataclass(frozen=True)
class OverMemory:
    used_bytes: int
    limit_bytes: int
    process: ProcessState | None = None  # if one took much of the limit during a read
    heaviest_rank: int = 0


@dataclass(frozen=True)
class HeldBack:
    """The network guard has stopped something. That ends no trial, but may be why one fails."""

    attempt: Attempt
    at: float  # the last time, by time.monotonic
    first_at: float  # in the same launch


Symptom = Stall | Death | OverMemory | RankError | BadSample | NonFinite


class Origin(Enum):
    """Where a fault arises, which decides the settings that could avoid it.

    Journals store these by number, so add new ones at the end.
    """

    LOADING = auto()  # in the dataset or collate, which may or may not need workers to fail
    WORKERS = auto()  # in how workers start, share state or compete for resources
    RESTARTS = auto()  # in starting workers again, after the first ones worked
    SENDING = auto()  # in sending a batch from any worker
    READS = auto()  # in whichever process reads, growing for as long as it lives
    TRAINER = auto()  # in the step or the constructor, whatever the loader's settings


@dataclass(frozen=True)
class LongestBatch:
    """The batch that a step was tried on, because it holds the longest sample."""

    size: int | None
    length: int
    known_by: str


@dataclass(frozen=True)
class Reach:
    """How far a script had come when it failed."""

    steps: int
    epoch: int  # 0 if that is not known
    settings: Settings | None = None  # of the training loader, unless it had the script's own
    plan: RunScript | None = None  # if it was running its own epochs


@dataclass(frozen=True)
class Cause:
    code: Code
    what: str  # what was seen, as a sentence
    advice: str  # what to do about it
    _: KW_ONLY
    severity: Severity = "error"
    origin: Origin = Origin.WORKERS
    symptom: Symptom | None = field(default=None, hash=False)
    index: int | None = None
    batch: tuple[int, ...] = ()  # the indices being read
    location: str | None = None
    epoch: int | None = None
    restart_epoch: int | None = None  # if it struck at the first read of restarted workers
    rank: int | None = None
    stack: str | None = None
    used_bytes: int | None = None  # of host memory, if that passed its limit
    is_held_by_readers: bool = False  # so that it is the sum of a like amount in each
    held_host: str | None = None  # to which the network guard held something back
    other_loader: LoaderUse | None = field(default=None, hash=False)  # if not in the tuned one
    reach: Reach | None = field(default=None, compare=False)  # of a script
    # What later stages have learnt about it.
    file: str | None = None  # of the sample
    longest_batch: LongestBatch | None = None
    needs_workers: bool | None = None  # once the same samples have been read without any
    tried_settings: Settings | None = None  # that the search gave up because of it
    is_avoided: bool = False  # by the chosen settings
    remarks: tuple[str, ...] = ()  # further sentences, on which no decision rests
    is_restored: bool = False  # from a journal, so that `what` is the whole message of that time

    def but(self, **changes: Any) -> Cause:
        return replace(self, **changes)

    def with_remark(self, sentence: str) -> Cause:
        return self.but(remarks=(*self.remarks, sentence))

    @property
    def raised(self) -> Raised | None:
        """The exception, if the symptom was one."""
        return getattr(self.symptom, "raised", None)

    @property
    def is_deadlock(self) -> bool:
        return isinstance(self.symptom, Stall) and self.symptom.state == "deadlocked"

    @property
    def names_a_sample(self) -> bool:
        """A deadlock strikes whichever sample comes first."""
        return (self.index is not None or self.code == "sample-error") and not self.is_deadlock

    @property
    def is_about_a_sample(self) -> bool:
        """Whether one sample of the tuned loader is to blame."""
        return self.origin is Origin.LOADING and self.names_a_sample

    def finding(self) -> Finding:
        message = " ".join([*self._lead(), self.what, *self._tail()])
        known = {name: getattr(self, name) for name in _AS_IN_A_FINDING}
        return Finding(code=self.code, message=message, remedy=self._remedy(), **known)

    def _lead(self) -> Iterator[str]:
        if self.tried_settings:
            yield f"With {self.tried_settings}:"
        if batch := self.longest_batch:
            sample = f"a sample of length {batch.length:,} ({batch.known_by})"
            yield f"A batch of {batch.size} fails when it holds {sample}."
        if loader := self.other_loader:
            yield f"In {loader_name(loader)} ({loader.settings}):"
        if long := getattr(self.symptom, "long_sample", None):
            yield (
                f"The step fails on the batch that holds sample {long.index}, of length "
                f"{long.length:,}; the next longest there has {long.next_length:,}."
            )

    def _tail(self) -> Iterator[str]:
        if self.file and not self.is_restored:
            yield f"Its file is {self.file}."
        yield from self.remarks
        if self.needs_workers is False:
            yield "It fails without workers too."
        if self.is_avoided:
            yield "The chosen settings avoid this."

    def _remedy(self) -> str:
        if not self.needs_workers or self.code == "hang":
            return self.advice
        advice = self.advice if self.index is None else _WORKER_ONLY_ADVICE
        return f"It works without workers, so use none, or fix the cause. {advice}"

    def to_data(self, mask: Callable[[Finding], Finding]) -> dict[str, Any]:
        """Return what a resumed search needs of it, as JSON data. ``mask`` removes secrets."""
        told = mask(self.finding()).model_dump()
        return told | {"origin": self.origin.value, "used_bytes": self.used_bytes}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Cause:
        known: dict[str, Any] = {name: data[name] for name in _AS_IN_A_FINDING if name in data}
        known |= {"origin": Origin(data["origin"]), "used_bytes": data["used_bytes"]}
        return Cause(data["code"], data["message"], data["remedy"], is_restored=True, **known)


def loader_name(use: LoaderUse) -> str:
    return loader_words("training" if use.trains else "validation", use.location)


def loader_words(role: str, location: str) -> str:
    kind = "dataset's own" if role == "inner" else role
    return f"the {kind} loader built at {location}"
