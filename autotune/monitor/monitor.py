"""Reading heartbeats for stalls and deaths. Trials and `run` differ only in how long they wait."""

import contextlib
import pickle
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.core.finding import Death, OverMemory, Stall, Symptom
from autotune.core.resources import ProcessCpus, Usage
from autotune.monitor.cpus import read_cpus
from autotune.monitor.last_census import ask_for_census
from autotune.monitor.limits import Cgroups
from autotune.monitor.memory import TreeMemory
from autotune.monitor.processes import find_roles
from autotune.monitor.stacks import read_stack, request_stack
from autotune.monitor.stalls import Clock, StallDetector, Timeouts, is_bystander
from autotune.monitor.system import system
from autotune.wire.heartbeat import HeartbeatFile, ProcessState
from autotune.wire.memory_notes import Census, LiveWorkers, MemoryNote, SentViews
from autotune.wire.real_run import WorkerDied
from autotune.wire.replies import BadSample

KILLED = -getattr(signal, "SIGKILL", 9)  # as an exit status
_RECENT_OOM_S = 30.0  # an OOM kill explains a death for at least this long, and at most twice


class HeartbeatReader:
    """Reads a heartbeat file for each rank. ``output`` returns what the workers last printed."""

    def __init__(
        self, timeouts: Timeouts, output: Callable[[], str] = str, clock: Clock = time.monotonic
    ) -> None:
        self._timeouts, self._output, self._clock = timeouts, output, clock
        self.heartbeats: dict[int, HeartbeatFile] = {}  # by rank
        self._note_offsets: dict[int, int] = {}
        self._old_oom_kills = self._newer_oom_kills = Cgroups().oom_kills()
        self._oom_counted_at = clock()
        self.restart_timer()

    def add(self, heartbeats: HeartbeatFile) -> None:
        self.heartbeats[heartbeats.rank] = heartbeats
        self._note_offsets[heartbeats.rank] = 0
        self.restart_timer()  # the time that it took to start was no wait

    def restart_timer(self) -> None:
        """Time stalls from now on. The wait so far does not lengthen the timeout."""
        self._detector = StallDetector(self._timeouts, self._output, self._clock)

    def processes(self) -> list[ProcessState]:
        return [one for file in self.heartbeats.values() for one in file.processes()]

    def trainer(self, rank: int) -> ProcessState:
        return self.heartbeats[rank].processes()[0]

    def new_notes(self) -> Iterator[object]:
        """Yield what the processes have noted since the last call. Call this at every poll."""
        if self._clock() > self._oom_counted_at + _RECENT_OOM_S:
            self._oom_counted_at, self._old_oom_kills = self._clock(), self._newer_oom_kills
            self._newer_oom_kills = Cgroups().oom_kills()
        for rank, heartbeats in self.heartbeats.items():
            # Stop at the end of the file, or at a note that is half written.
            ends = contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError)
            with ends, heartbeats.notes_path.open("rb") as file:
                file.seek(self._note_offsets[rank])
                while note := pickle.load(file):
                    self._note_offsets[rank] = file.tell()
                    yield note

    def stalls(self, is_progress_due: bool = True) -> list[Stall]:
        """Return the stalled processes without their stacks, the likeliest cause first."""
        return self._detector.stalls(self.processes() if is_progress_due else [])

    def vanished_worker(self) -> Death | None:
        """Return a worker that has died in a read, whether or not its trainer has noticed."""
        for worker in self.processes():
            is_busy = worker.worker is not None and worker.loading and not worker.is_closing
            is_gone = is_busy and worker.pid and not system.is_running(worker.pid)
            # Read again: it may have finished its batch and exited in the meantime.
            if is_gone and worker in self.processes():
                return self.death(worker, system.zombie_status(worker.pid))
        return None

    def death(self, process: ProcessState, status: int | None) -> Death:
        """Describe a death, with the stack that the process wrote if it crashed."""
        by_oom_killer = status == KILLED and self.has_recent_oom_kill()
        return Death(process, status, read_stack(self.stack_path(process)), by_oom_killer)

    def has_recent_oom_kill(self) -> bool:
        return Cgroups().oom_kills() > self._old_oom_kills

    def stack_path(self, process: ProcessState) -> Path:
        """Return its stack file. A forked worker uses its trainer's until it has its own."""
        file = self.heartbeats[process.rank]
        own = file.stack_path(process.pid)
        return own if own.exists() else file.stack_path(self.trainer(process.rank).pid)


class Monitor(HeartbeatReader):
    """Reads a trial: the processes under ``root_pid``, except dltune's own ``helper_pids``."""

    def __init__(
        self,
        root_pid: int,
        limit_bytes: int,
        timeouts: Timeouts,
        helper_pids: Collection[int] = (),
        output: Callable[[], str] = str,
    ) -> None:
        super().__init__(timeouts, output)
        self._root_pid = root_pid
        self.memory = TreeMemory(root_pid, helper_pids, limit_bytes)
        self.reset()

    def add(self, heartbeats: HeartbeatFile) -> None:
        self.memory.count_libraries()
        super().add(heartbeats)

    def reset(self, tolerant: bool = False) -> None:
        """Forget the peak and the notes. If ``tolerant``, a sample that raises is no symptom."""
        self._tolerant, self.memory.peak = tolerant, Usage()
        self.notes: dict[type, list[Any]] = defaultdict(list)  # by their class
        self.restart_timer()

    def processes(self) -> list[ProcessState]:
        return super().processes() or find_roles(self._root_pid)

    def usage(self) -> Usage:
        return self.memory.read(self.processes())

    def cpus(self) -> tuple[ProcessCpus, ...]:
        return read_cpus(self.processes())

    def memory_notes(self) -> list[MemoryNote]:
        return [*self.notes[Census], *self.notes[SentViews], *self.notes[LiveWorkers]]

    def symptom(self) -> Symptom | None:
        if not self.heartbeats:  # it is still starting, and only its memory can be judged
            return self.memory.over_limit(self.processes())
        found = self.fatal_sample() or self.dead_worker()
        return found or self._over_memory() or self._stall()

    def _over_memory(self) -> OverMemory | None:
        if not (over := self.memory.over_limit(self.processes())):
            return None
        known = len(self.notes[Census])

        def has_answered() -> bool:
            self.fatal_sample()  # reads the new notes
            return len(self.notes[Census]) > known

        ask_for_census(self.processes(), has_answered)
        return over

    def fatal_sample(self) -> BadSample | None:
        """Read the new notes, and return the first bad sample that the run does not survive."""
        for note in self.new_notes():
            self.notes[type(note)].append(note)
        bad: list[BadSample] = self.notes[BadSample]
        exits = (note for note in bad if note.raised.exit_status is not None)
        return next(exits if self._tolerant else iter(bad), None)

    def dead_worker(self) -> Death | None:
        """Return a worker that has died. Its trainer's note comes first: it has the status."""
        for note in self.notes[WorkerDied]:
            return self.death(note.process, note.status)
        return self.vanished_worker()

    def _stall(self) -> Stall | None:
        """Prefer a stalled process that is not just waiting for another rank."""
        stalls = (
            replace(one, frames=request_stack(one.process.pid, self.stack_path(one.process)))
            for one in self.stalls()
        )
        first = next(stalls, None)
        if first is None or not is_bystander(first):
            return first
        return next((stall for stall in stalls if not is_bystander(stall)), first)
