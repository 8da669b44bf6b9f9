"""A real run: what its processes are told, and what they leave for the watcher to read."""

from __future__ import annotations

import ctypes
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune.wire.heartbeat import HeartbeatFile, ProcessState, mapped
from autotune.wire.mark import LoaderMark
from autotune.wire.settings import Settings
from autotune.wire.whole_run import LoaderUse

RUN_VARIABLE = "DLTUNE_RUN"
START_ERRORS_FILE = "start-errors"  # the tracebacks of spawned processes that could not start


@dataclass(frozen=True)
class RunPlan:
    """It travels in the environment, so that the settings apply even where no file can be made."""

    dataloader: dict[str, Any] = field(default_factory=dict)  # empty if nothing is to change
    mark: LoaderMark | None = None
    location: str | None = None  # of the loader, if the user has given it
    lacks_accumulation: bool = False  # which the batch size was chosen with
    recovers: bool = False
    folder: str | None = None

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> RunPlan:
        fields = json.loads(text)
        return cls(**fields | {"mark": fields["mark"] and LoaderMark(**fields["mark"])})


class Counters(ctypes.Structure):
    """A trainer's progress. The batches and times are those of its training loader."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("ranks", "channels", "has_ended"),
            *("epoch", "epoch_batches", "batches_in_epoch"),
            *("batches", "samples"),
            *("wait_ns", "step_ns"),  # the second leaves out validation, and the ends of epochs
        )
    )


class TrainerFiles:
    """The files of one process that iterates loaders. Each live iterator has a channel."""

    def __init__(self, folder: Path, rank: int, pid: int) -> None:
        self.pid, self._name = pid, f"{rank}-{pid}"
        self.main = HeartbeatFile(folder, rank, name=self._name)
        memory = mapped(folder / f"trainer-{self._name}", ctypes.sizeof(Counters))
        self.counters = Counters.from_buffer(memory)

    def channel(self, number: int) -> HeartbeatFile:
        return HeartbeatFile(self.main.folder, self.main.rank, name=f"{self._name}-{number}")

    @staticmethod
    def listed(folder: Path) -> set[tuple[int, int]]:
        """Return the rank and the PID of each trainer."""
        names = (path.name.split("-") for path in folder.glob("trainer-*"))
        return {(int(rank), int(pid)) for _, rank, pid in names}

    def start_errors(self) -> str:
        path = self.main.folder / START_ERRORS_FILE
        return path.read_text("utf-8", "replace") if path.exists() else ""

    def paths(self) -> list[Path]:
        folder = self.main.folder
        return [*folder.glob(f"*-{self._name}"), *folder.glob(f"*-{self._name}-*")]


@dataclass(frozen=True)
class LoaderSeen:
    number: int
    use: LoaderUse


@dataclass(frozen=True)
class Applied:
    location: str
    before: Settings
    after: Settings  # read back from the loader that is iterated
    is_stream: bool
    is_guessed: bool  # nothing in the file says which loader it is for


@dataclass(frozen=True)
class NotApplied:
    location: str
    setting: str | None  # None if the script trains on a loader that was not recognised
    reason: str = ""


@dataclass(frozen=True)
class Unsent:
    """A worker could not pickle or send a batch."""

    text: str


@dataclass(frozen=True)
class WorkerDied:
    process: ProcessState
    status: int
    epoch: int
    can_recover: bool


@dataclass(frozen=True)
class Replaced:
    workers: int
    batches: int  # that were asked for again
    epoch: int


@dataclass(frozen=True)
class GaveUp:
    reason: str
