"""Heartbeats: each process of a rank keeps what it is doing in a small mapped file.

The file outlives a crash and stays readable during a hang, and a write costs no system call.
"""

from __future__ import annotations

import ctypes
import mmap
import signal
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Any

MAX_WORKERS = 1024
NO_INDEX = -1
GONE = -1  # in place of the PID of a worker that has been retired
_TRAINER_PLACE = 3  # the places before it hold the instructions
# Asks a trial for its stack. Not SIGUSR1 where there is a choice: Slurm and Lightning use that.
STACK_SIGNAL: int | None = (
    signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR1", None)
)
JOB_CPUS_VARIABLE = "DLTUNE_CPUS"  # set by the start-up hook, before any import can bind it
STACK_THREAD = "dltune-stacks"  # the thread that gives stacks where no signal does
OUTPUT_IS_BLOCKED = "Output is blocked"  # heads a stack, where there is no such signal


class Phase(IntEnum):
    IDLE = 0
    STARTING = 1  # imports, constructors, or a worker that has not reported yet
    READING = 2
    COLLATING = 3
    WAITING = 4  # the trainer, for a batch
    WARMING = 5  # a step that may compile or pick kernels
    STEPPING = 6
    SYNCING = 7  # waiting for the other ranks to agree, or for a worker to end
    BETWEEN = 8  # a script's own work between steps, such as validation or saving
    UNKNOWN = 9  # of a process without a heartbeat


class Mode(IntEnum):
    """How samples are read."""

    PLAIN = 0
    FINGERPRINT = 1  # note a hash of each sample
    TOLERANT = 2  # note a bad sample and carry on
    PROFILED = 3


class Heartbeat(ctypes.Structure):
    """One process's counters. They fill one cache line, so that processes do not contend."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("pid", "phase", "index"),
            "progress",  # rises with every read, collation and step
            "reads",
            "batches",  # made by a worker, or received by the trainer, in this epoch
            *("own_cpu_ns", "pool_cpu_ns"),  # of the reading thread, and of native thread pools
        )
    )


_Layout = Heartbeat * (_TRAINER_PLACE + 1 + MAX_WORKERS)
CHANNEL_BYTES = ctypes.sizeof(_Layout)


class Instructions(ctypes.Structure):
    """What the trainer tells its workers and the supervisor."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("mode", "unseeded_reads"),
            *("notes_loads", "notes_lengths", "notes_holders", "shapes_vary"),
            "is_closing",  # no batch is wanted any more
            "is_ending",  # from the supervisor: stop before the next sample, and wait to be ended
            "locks_reads",  # this epoch may give two processes the same index
            "starts",  # of this loader's workers
            "loader",  # whose workers these are, or which the trainer is using; 0 is the tuned one
            *("channels", "epoch", "steps"),  # so far
            *("fed_batches", "begun_steps"),  # of a script's loop, so far
            "can_recover",  # in a real run: the trainer replaces these workers if one dies
            "must_replace",  # from the watcher: it ends one, and that is no reason to give up
            "job_cpus",  # that the command could use as Python started; 0 if unknown
        )
    )


@dataclass(frozen=True)
class ProcessState:
    """A trainer or a worker at one moment. Without a heartbeat, only its role is known."""

    rank: int
    worker: int | None  # None for the trainer
    pid: int
    phase: Phase = Phase.IDLE
    index: int | None = None
    progress: int = 0
    reads: int = 0
    loader: int = 0
    is_restarting: bool = False  # a worker that replaces an earlier one, and has read nothing yet
    is_closing: bool = False
    job_cpus: int = 0

    @property
    def loading(self) -> bool:
        return self.phase in (Phase.READING, Phase.COLLATING)


def mapped(path: Path, size_bytes: int) -> mmap.mmap:
    with path.open("a+b") as file:
        # Write the zeros: on a full disk, touching a hole in a mapped file kills the process.
        file.write(bytes(max(0, size_bytes - file.tell())))
        file.flush()
        return mmap.mmap(file.fileno(), size_bytes)


def request_path(stack_path: Path) -> Path:
    """Return the file or the pipe that asks for a stack, where no signal does."""
    return stack_path.with_name(f"request-{stack_path.name}")


class HeartbeatFile:
    """The heartbeats of one rank, and where its processes write their stacks and notes.

    Where a script runs several loaders at once, the workers of each have a channel of their own.
    """

    def __init__(
        self,
        folder: Path,
        rank: int,
        channel: int = 0,
        name: str = "",
        memory: mmap.mmap | memoryview | None = None,
    ) -> None:
        self.folder, self.rank, self._channel, self.name = folder, rank, channel, name or str(rank)
        memory = memory or mapped(folder / f"heartbeats-{self.name}-{channel}", CHANNEL_BYTES)
        self.instructions = Instructions.from_buffer(memory)
        self._heartbeats = _Layout.from_buffer(memory)
        self._trainer: Heartbeat = self._heartbeats[_TRAINER_PLACE]
        self._channels: list[HeartbeatFile] = []
        self.notes_path = folder / f"notes-{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return HeartbeatFile, (self.folder, self.rank, self._channel, self.name)

    def channels(self) -> list[HeartbeatFile]:
        while len(self._channels) < self.instructions.channels:
            channel = HeartbeatFile(self.folder, self.rank, len(self._channels) + 1)
            channel._trainer = self._trainer
            self._channels.append(channel)
        return self._channels

    def add_channel(self) -> HeartbeatFile:
        self.instructions.channels += 1
        return self.channels()[-1]

    def of(self, worker: int | None) -> Heartbeat:
        """Return a worker's heartbeat, or the trainer's for None."""
        return self._trainer if worker is None else self._heartbeats[_TRAINER_PLACE + 1 + worker]

    def processes(self) -> list[ProcessState]:
        """Return the trainer, then each worker that has started or is expected to."""
        found, told = list[ProcessState](), self.instructions
        for worker in chain([None], range(MAX_WORKERS)):
            beat = Heartbeat.from_buffer_copy(self.of(worker))
            if worker is not None and not (beat.pid or beat.phase):
                break
            if beat.pid == GONE:
                continue
            index = None if beat.index == NO_INDEX else beat.index
            state = (beat.pid, Phase(beat.phase), index, beat.progress, beat.reads)
            is_restarting = worker is not None and told.starts > 1 and not beat.progress
            flags = (is_restarting, bool(told.is_closing), told.job_cpus)
            found.append(ProcessState(self.rank, worker, *state, told.loader, *flags))
        return found + [one for channel in self.channels() for one in channel.processes()[1:]]

    def expect_workers(self, count: int) -> None:
        """Forget the last workers, and show ``count`` new ones as starting."""
        for worker in range(MAX_WORKERS):
            if worker >= count and not (self.of(worker).pid or self.of(worker).phase):
                break
            phase = Phase.STARTING if worker < count else Phase.IDLE
            self.put(worker, Heartbeat(phase=phase, index=NO_INDEX))

    def put(self, worker: int, heartbeat: Heartbeat) -> None:
        self._heartbeats[_TRAINER_PLACE + 1 + worker] = heartbeat

    def stack_path(self, pid: int) -> Path:
        return self.folder / f"stack-{pid}"
