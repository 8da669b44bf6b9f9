"""The Monitor: the usage and the symptoms of any process tree, read from outside."""

import contextlib
import pickle
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.core.symptoms import Death, Stall, Symptom
from autotune.core.usage import Usage
from autotune.monitor.cgroups import Cgroups
from autotune.monitor.failing_rank import is_bystander
from autotune.monitor.memory import TreeMemory
from autotune.monitor.processes import find_roles
from autotune.monitor.stacks import read_stack, request_stack
from autotune.monitor.stalls import StallDetector, Timeouts
from autotune.monitor.system import system
from autotune.wire.frames import Frame
from autotune.wire.heartbeat import HeartbeatFile, ProcessState
from autotune.wire.replies import BadSample

_SIGKILL = -getattr(signal, "SIGKILL", 9)


class Monitor:
    """Reads the process tree under ``root_pid``, and leaves all action to its caller.

    Heartbeats, where they are added, let it name stalls and samples. ``helper_pids`` are no part
    of the run, and ``output`` returns the end of what the run has printed.
    """

    def __init__(
        self,
        root_pid: int,
        limit_bytes: int,
        timeouts: Timeouts,
        helper_pids: Collection[int] = (),
        output: Callable[[], str] = str,
    ) -> None:
        self._root_pid, self._timeouts, self._output = root_pid, timeouts, output
        self.memory = TreeMemory(root_pid, helper_pids, limit_bytes)
        self.heartbeats: dict[int, HeartbeatFile] = {}
        self._note_offsets: dict[int, int] = {}  # by rank
        self._oom_kills = Cgroups().oom_kills()
        self.reset()

    def add(self, heartbeats: HeartbeatFile) -> None:
        self.heartbeats[heartbeats.rank] = heartbeats
        self._note_offsets[heartbeats.rank] = 0
        self.memory.count_libraries()
        self._stalls = StallDetector(self._timeouts, self._output)  # its start-up was no pause

    def reset(self, tolerant: bool = False) -> None:
        """Forget the peak and the notes. If ``tolerant``, a sample that raises is no symptom."""
        self._tolerant, self.memory.peak = tolerant, Usage()
        self._stalls = StallDetector(self._timeouts, self._output)
        self.notes: dict[type, list[Any]] = defaultdict(list)  # by their class

    def processes(self) -> list[ProcessState]:
        reported = [one for file in self.heartbeats.values() for one in file.processes()]
        return reported or find_roles(self._root_pid)

    def trainer(self, rank: int) -> ProcessState:
        return self.heartbeats[rank].processes()[0]

    def usage(self) -> Usage:
        return self.memory.read(self.processes())

    def symptom(self) -> Symptom | None:
        processes = self.processes()
        found = self.fatal_sample() or self.dead_worker({})
        return found or self.memory.over_limit(processes) or self._stall(processes)

    def fatal_sample(self) -> BadSample | None:
        """Read the new notes, and return the first bad sample that the run does not survive."""
        for note in self._new_notes():
            self.notes[type(note)].append(note)
        bad: list[BadSample] = self.notes[BadSample]
        exits = (note for note in bad if note.raised.exit_status is not None)
        return next(exits if self._tolerant else iter(bad), None)

    def _new_notes(self) -> Iterator[object]:
        for rank, heartbeats in self.heartbeats.items():
            # Stop at the end of the file, or at a note that is half written.
            ends = contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError)
            with ends, heartbeats.notes_path.open("rb") as file:
                file.seek(self._note_offsets[rank])
                while note := pickle.load(file):
                    self._note_offsets[rank] = file.tell()
                    yield note

    def _stall(self, processes: list[ProcessState]) -> Stall | None:
        """Prefer a stalled process that is not just waiting for another rank."""
        stalls = (
            Stall(process, state, stalled_s, self._stack(process))
            for process, state, stalled_s in self._stalls.stalled(processes)
        )
        first = next(stalls, None)
        if first is None or not is_bystander(first):
            return first
        return next((stall for stall in stalls if not is_bystander(stall)), first)

    def _stack(self, process: ProcessState) -> tuple[Frame, ...]:
        return request_stack(process.pid, self._stack_path(process))

    def _stack_path(self, process: ProcessState) -> Path:
        """Return its stack file. A forked worker uses its trainer's until it has its own."""
        file = self.heartbeats[process.rank]
        own = file.stack_path(process.pid)
        return own if own.exists() else file.stack_path(self.trainer(process.rank).pid)

    def dead_worker(self, statuses: Mapping[int, int]) -> Death | None:
        """Return a worker that died. ``statuses`` are those that its trainer collected, by PID."""
        for worker in [one for one in self.processes() if one.worker is not None and one.pid]:
            status = statuses.get(worker.pid)
            is_gone = worker.loading and not worker.is_closing and not system.is_running(worker.pid)
            # Read again: it may have finished its batch and exited in the meantime.
            if status or (is_gone and worker in self.processes()):
                status = system.zombie_status(worker.pid) if status is None else status
                return self.death(worker, status)
        return None

    def death(self, process: ProcessState, status: int | None) -> Death:
        by_oom_killer = status == _SIGKILL and Cgroups().oom_kills() > self._oom_kills
        return Death(process, status, read_stack(self._stack_path(process)), by_oom_killer)
