"""The heartbeats of a real run, where a long pause is often no fault and a stall may end."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from autotune.core.finding import Death, Stall
from autotune.monitor.monitor import HeartbeatReader
from autotune.monitor.stacks import says_output_is_blocked
from autotune.monitor.stalls import Timeouts
from autotune.monitor.system import system
from autotune.watch.command import WatchedCommand
from autotune.wire.heartbeat import HeartbeatFile, Phase, ProcessState
from autotune.wire.real_run import LoaderSeen, TrainerFiles, Unsent
from autotune.wire.script_epochs import LoaderUse

_DEBUGGER = re.compile(r"[/\\](i?pdb|bdb|pudb|debugpy|_?pydevd?\w*)(\.py|[/\\])")
_CLOSING_S = 10.0  # that torch waits for each worker, before it goes on without it
_TORCH_POLL_S = 6.0  # within which a trainer finds a death that sent it no SIGCHLD
_STACK_INTERVAL_SHARE = 0.25  # of a pause's length so far, until its stack is read again


def _is_in_a_debugger(stall: Stall) -> bool:
    return any(_DEBUGGER.search(frame.file) for frame in stall.frames)


class _RunReader(HeartbeatReader):
    def __init__(self, file: HeartbeatFile, timeouts: Timeouts, command: WatchedCommand) -> None:
        self.file, self._command = file, command
        self.send_error = ""  # the traceback of a worker that could not send a batch
        super().__init__(timeouts, lambda: self.send_error, command.clock)
        self.add(file)

    def _with_stack(self, stall: Stall) -> Stall:
        """Add the stack, and tell a write to a blocked console from other blocked calls."""
        if stall.state == "stopped":  # it cannot answer
            return stall
        pid, path = stall.process.pid, self.stack_path(stall.process)
        frames = self._command.stack(pid, self.file.stack_path(pid)) if pid else ()
        is_printing = says_output_is_blocked(path) or system.is_writing_output(pid)
        with contextlib.suppress(OSError):
            path.write_bytes(b"")  # or a later death would be given this stack
        if stall.state == "blocked" and is_printing:
            return replace(stall, frames=frames, state="blocked on its output")
        return replace(stall, frames=frames)


class IteratorReader(_RunReader):
    """One iterator of a loader, with its workers. It stalls only while the trainer waits for it."""

    _stalled: list[ProcessState] | None = None  # as they were at the stall that is going on
    _stalled_since: float | None = None  # if that stall was reported
    _has_told_wait = False

    def new_notes(self) -> Iterator[object]:
        for note in super().new_notes():
            self.send_error = note.text if isinstance(note, Unsent) else self.send_error
            yield note

    @property
    def is_awaited(self) -> bool:
        return bool(self.file.of(None).phase != Phase.IDLE)

    def worker_pids(self) -> list[int]:
        return [one.pid for one in self.processes()[1:] if one.pid]

    def new_stall(self, is_warming_up: bool) -> Stall | None:
        """Return each stall once. ``is_warming_up`` is for a stream that fills its buffer."""
        processes = self.processes()
        if self._stalled:
            if processes != self._stalled and not self._has_progressed(processes):
                self.forget_stall()  # it was interrupted, as by Ctrl-C
            return None
        stall = next(iter(self.stalls(self.is_awaited)), None)
        if not stall or stall.duration_s < self._patience_s(stall, is_warming_up):
            return None
        self._stalled, stall = processes, self._with_stack(stall)
        if _is_in_a_debugger(stall):
            return None
        self._stalled_since = self._clock() - stall.duration_s
        return stall

    def wait_beyond(self, limit_s: float) -> Stall | None:
        """Return, once, a wait without progress that is this long and not yet taken for a hang."""
        stall = self._detector.standstill() if self.is_awaited and not self._stalled else None
        if not stall or stall.duration_s < limit_s:
            self._has_told_wait = False
            return None
        is_new, self._has_told_wait = not self._has_told_wait, True
        return self._with_stack(stall) if is_new else None

    def _patience_s(self, stall: Stall, is_warming_up: bool) -> float:
        """Return how long this stall must last, where that is longer than in a trial."""
        timeouts, instructions = self._timeouts, self.file.instructions
        if instructions.is_closing and not instructions.can_recover:
            return timeouts.timeout_s + _CLOSING_S * len(self.processes()[1:])
        if is_warming_up and stall.state in ("blocked", "spinning", "stopped"):
            return max(timeouts.startup_s, timeouts.timeout_s + _TORCH_POLL_S)
        if not all(map(system.is_running, self.worker_pids())):  # the trainer will note the death
            return timeouts.timeout_s + _TORCH_POLL_S
        return timeouts.timeout_s if stall.state == "waiting for input" else 0.0

    def resumed_after_s(self) -> float | None:
        """Return the length of a reported stall that has just ended by itself."""
        if not (self._stalled and self._has_progressed(self.processes())):
            return None
        since = self._stalled_since
        self.forget_stall()
        if since is None:
            return None
        stalled_s = self._clock() - since
        self._timeouts.longest_wait_s = max(self._timeouts.longest_wait_s, stalled_s)
        return stalled_s

    def _has_progressed(self, processes: list[ProcessState]) -> bool:
        pairs = zip(processes, self._stalled or (), strict=False)
        return any(now.progress > then.progress for now, then in pairs)

    def forget_stall(self) -> None:
        self._stalled = self._stalled_since = None
        self.send_error = ""
        self.restart_timer()


class TrainerReader(_RunReader):
    """One training process: its pauses outside the loaders, and a reader for each iterator."""

    def __init__(self, files: TrainerFiles, timeouts: Timeouts, command: WatchedCommand) -> None:
        # Its own copy, since a slow checkpoint says nothing about how long a batch may take.
        super().__init__(files.main, replace(timeouts), command)
        self.files, self.pid, self.counters = files, files.pid, files.counters
        self._loader_timeouts = timeouts
        self._iterators: list[IteratorReader] = []
        self.loaders: dict[int, LoaderUse] = {}
        self.pause: Stall | None = None  # longer than the timeout, and still going on
        self._next_stack_at_s = 0.0

    def iterators(self) -> list[IteratorReader]:
        while len(self._iterators) < self.counters.channels:
            file = self.files.channels.channel(len(self._iterators))
            self._iterators.append(IteratorReader(file, self._loader_timeouts, self._command))
        return self._iterators

    def new_notes(self) -> Iterator[object]:
        """Yield its workers' notes, and then its own: a bad sample comes before its death."""
        own = list(super().new_notes())  # read first, since these name the loaders
        self.loaders |= {note.number: note.use for note in own if isinstance(note, LoaderSeen)}
        for iterator in self.iterators():
            yield from iterator.new_notes()
        yield from own

    def with_workers(self) -> list[ProcessState]:
        workers = [one for iterator in self.iterators() for one in iterator.processes()[1:]]
        return [replace(self.processes()[0], pid=self.pid), *workers]

    def forget_stalls(self) -> None:
        for iterator in self.iterators():
            iterator.forget_stall()
        self.restart_timer()
        self.pause = None

    def awaited_loaders(self) -> list[LoaderUse | None]:
        awaited = (one.file for one in self.iterators() if one.is_awaited)
        return [self.loaders.get(file.instructions.loader) for file in awaited]

    def look_for_pause(self) -> None:
        """Set ``pause``. A trainer that computes is not asked for its stack until it is overdue."""
        pause = next(iter(self.stalls(not self.awaited_loaders())), None)
        if not pause:
            self.pause, self._next_stack_at_s = None, 0.0
            return
        earlier, paused_s = self.pause or pause, pause.duration_s
        if paused_s >= self._next_stack_at_s and (pause.state != "spinning" or self.is_overdue):
            interval_s = max(self._timeouts.timeout_s, _STACK_INTERVAL_SHARE * paused_s)
            self._next_stack_at_s, pause = paused_s + interval_s, self._with_stack(pause)
        elif (pause.state, earlier.state) == ("blocked", "blocked on its output"):
            pause = replace(pause, state=earlier.state)
        self.pause = replace(pause, frames=pause.frames or earlier.frames)
        if _is_in_a_debugger(self.pause):
            self.pause = replace(self.pause, state="waiting for input")

    @property
    def collective_timeout_s(self) -> int | None:
        return int(self.counters.collective_timeout_s) if self.counters.ranks > 1 else None

    @property
    def is_overdue(self) -> bool:
        """Whether its pause is longer than any start-up or compilation should be."""
        return bool(self.pause and self.pause.duration_s > self._timeouts.startup_s)

    def own_death(self, status: int | None) -> Death:
        """Blame the read that it was in, if it loads without workers."""
        states = [reader.processes()[0] for reader in (*self.iterators(), self)]
        busy = next((one for one in states if one.phase is not Phase.IDLE), states[-1])
        return self.death(replace(busy, pid=self.pid), status)
