"""A real run: what its processes are told, and what they leave for the watcher to read."""

from __future__ import annotations

import ctypes
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune.wire.applying import LoaderMark, OtherLoader, Sought, Why, Wishes
from autotune.wire.delivery import StateChange
from autotune.wire.heartbeat import CHANNEL_BYTES, HeartbeatFile, ProcessState, mapped
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

RUN_VARIABLE = "DLTUNE_RUN"
TRAINER_VARIABLE = "DLTUNE_TRAINER"  # names the trainer to the programs that it starts
START_ERRORS_FILE = "start-errors"  # the tracebacks of spawned processes that could not start
_BLOCK_GROWTH = 4
TIME_COUNTERS = ("step_ns", "wait_ns", "validation_step_ns", "validation_wait_ns", "other_ns")


@dataclass(frozen=True)
class RunPlan:
    """It travels in the environment, so that the settings apply even where no file can be made."""

    wishes: Wishes = field(default_factory=Wishes)
    sought: Sought = field(default_factory=Sought)
    replaced_env: dict[str, str | None] = field(default_factory=dict)  # the user's own values
    recovers: bool = False
    folder: str | None = None

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> RunPlan:
        fields = json.loads(text)
        sought = fields["sought"]
        if mark := sought["mark"]:
            sought["mark"] = LoaderMark.of(mark)
        sought["others"] = tuple(
            OtherLoader(LoaderMark.of(one["mark"]), Wishes(**one["wishes"]))
            for one in sought["others"]
        )
        return cls(**fields | {"wishes": Wishes(**fields["wishes"]), "sought": Sought(**sought)})


class Counters(ctypes.Structure):
    """A trainer's progress. The batches are those of its training loader."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("ranks", "channels", "has_stepped", "has_ended"),
            *("epoch", "epoch_batches", "batches_in_epoch"),
            *("batches", "samples"),
            *TIME_COUNTERS,
            "collective_timeout_s",  # after which its process group gives up on another rank
            "is_in_thread",  # a loader is read beside the loop, so its waits are not the model's
        )
    )


class ChannelFiles:
    """A trainer's channels. They share a few files, since each mapping costs a descriptor."""

    def __init__(self, folder: Path, rank: int, pid: int) -> None:
        self._folder, self._rank, self._pid = folder, rank, pid
        self._blocks: dict[int, memoryview] = {}

    def __reduce__(self) -> tuple[type[ChannelFiles], tuple[Path, int, int]]:
        return ChannelFiles, (self._folder, self._rank, self._pid)

    def channel(self, number: int) -> HeartbeatFile:
        name, place, channels = f"{self._rank}-{self._pid}", number, 1
        while place >= channels:
            place, channels = place - channels, channels * _BLOCK_GROWTH
        if channels not in self._blocks:
            path = self._folder / f"channels-{name}-{channels}"
            self._blocks[channels] = memoryview(mapped(path, channels * CHANNEL_BYTES))
        memory = self._blocks[channels][place * CHANNEL_BYTES :]
        channel = _Channel(self._folder, self._rank, name=f"{name}-{number}", memory=memory)
        channel.place = self, number
        return channel


class _Channel(HeartbeatFile):
    """Unpickling it never fails, since that would end a spawned worker of a real run."""

    place: tuple[ChannelFiles, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, self.place


def _reopened(files: ChannelFiles, number: int) -> HeartbeatFile | None:
    try:
        return files.channel(number)
    except (OSError, ValueError):  # the folder is gone, or the disk is full
        return None


class TrainerFiles:
    """The files of one process that iterates loaders."""

    def __init__(self, folder: Path, rank: int, pid: int) -> None:
        self.pid, self._name = pid, f"{rank}-{pid}"
        self.main = HeartbeatFile(folder, rank, name=self._name)
        memory = mapped(folder / f"trainer-{self._name}", ctypes.sizeof(Counters))
        self.counters = Counters.from_buffer(memory)
        self.channels = ChannelFiles(folder, rank, pid)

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
    dataset: str  # its class
    before: Settings
    after: Settings  # read back from the loader that is iterated
    left_out: dict[str, Why]  # the file's settings that it does not have
    is_stream: bool = False
    is_guessed: bool = False  # nothing in the file says that it is for this loader
    other: int | None = None  # its place in the file's other_loaders


@dataclass(frozen=True)
class Unrecognised:
    """The script trains on a loader that was not taken for the tuned one."""

    location: str


@dataclass(frozen=True)
class Undone:
    """A setting of ours would have kept a change of the dataset from the workers."""

    change: StateChange
    is_in_mid_epoch: bool = False  # so the loader has lost its workers, and not just restarted them
    is_at_once: bool = True
    epoch: int = 0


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
