"""The ranks of one launch: sends them commands, and watches until each has answered."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NoReturn

from autotune.board import DELIVERED, Board, Mode, Phase, Slot
from autotune.errors import UsageError
from autotune.evidence import Cause, Death, Failure, Stall, TrialFault, Usage
from autotune.measure import procfs
from autotune.measure.cgroups import Cgroups
from autotune.measure.launcher import Launcher
from autotune.measure.meter import Meter
from autotune.measure.notes import NoteReader
from autotune.measure.stacks import read_stack, request_stack
from autotune.measure.watchdog import Patience, Watchdog
from autotune.protocol import (
    BadSample,
    Command,
    Failed,
    Fingerprint,
    Mark,
    Refused,
    ReplyT,
    Workload,
)

_TICK_S = 0.08
_GOODBYE_S = 1.0  # for the user's atexit handlers
_SIGKILL = -getattr(signal, "SIGKILL", 9)


@dataclass
class Answer(Generic[ReplyT]):
    replies: list[ReplyT]  # by rank
    marks: list[Usage] = field(default_factory=list)
    peak: Usage = field(default_factory=Usage)
    fingerprints: list[Fingerprint] = field(default_factory=list)
    bad_samples: list[BadSample] = field(default_factory=list)
    delivered_batches: int = 0  # on every rank, before a fault
    trainer_reads: int = 0  # in the whole session, before a fault

    @property
    def reply(self) -> ReplyT:
        return self.replies[0]


class Session:
    """``on_tick`` sees the processes at every poll, and may raise to end the wait."""

    def __init__(
        self,
        launcher: Launcher,
        limit_bytes: int,
        patience: Patience,
        on_tick: Callable[[Sequence[Slot]], None],
    ) -> None:
        self._launcher, self._patience, self._on_tick = launcher, patience, on_tick
        self._limit_bytes = limit_bytes
        self._connections: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}
        self._boards: dict[int, Board] = {}
        self._notes: list[NoteReader] = []
        self._output_offset = launcher.tree.output_size()
        self._oom_kills = Cgroups().oom_kills()
        self._tolerant = False
        self._answer: Answer[Any] = Answer([])

    def start(self) -> Answer[Workload]:
        launcher = self._launcher
        folder = launcher.launch(lambda: self._on_tick(()))
        while not self._connections:
            if arrival := launcher.tree.next_arrival(_TICK_S):
                hello, connection = arrival
                assert hello.rank is not None
                self._connections[hello.rank], self._pids[hello.rank] = connection, hello.pid
                self._boards[hello.rank] = Board(folder, hello.rank)
            else:
                launcher.require_running()
                self._on_tick(())
        self._notes = [NoteReader(board.notes_path) for board in self._boards.values()]
        self._meter = Meter(launcher.tree.keeper_pid, launcher.helper_pids, self._limit_bytes)
        self._meter.read(self._slots())
        answer = self._collect()
        self._meter.read(self._slots())
        self._check_memory(self._slots())
        return replace(answer, peak=self._meter.peak, marks=[self._meter.latest])

    def run(self, command: Command[ReplyT]) -> Answer[ReplyT]:
        self._tolerant = getattr(command, "mode", None) is Mode.TOLERANT
        self._output_offset = self._launcher.tree.output_size()
        self._meter.restart_peak(self._slots())
        self._send_all(command)
        return self._collect()

    def read_usage(self) -> Usage:
        return self._meter.read(self._slots())

    @property
    def answer_so_far(self) -> Answer[Any]:
        return self._answer

    def _send_all(self, message: object) -> None:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):  # a dead rank shows when its reply is read
                connection.send(message)

    def _slots(self) -> list[Slot]:
        return [slot for board in self._boards.values() for slot in board.slots()]

    def _output(self) -> str:
        return self._launcher.tree.output_since(self._output_offset)

    def _collect(self) -> Answer[Any]:
        self._answer = Answer([])
        watchdog = Watchdog(self._patience, self._output)
        replies: dict[int, Any] = {}
        marks: list[Mark] = []
        while len(replies) < len(self._connections):
            ready = wait(list(self._connections.values()), _TICK_S)
            for rank in [rank for rank, link in self._connections.items() if link in ready]:
                message = self._receive(rank)
                if isinstance(message, Mark):
                    marks.append(message)
                else:
                    replies[rank] = message
            if len(marks) == len(self._connections):
                self._take_mark(marks)
                marks = []
            self._watch(watchdog)
        self._answer.replies = [replies[rank] for rank in sorted(replies)]
        self._answer.peak = self._meter.peak
        return self._answer

    def _receive(self, rank: int) -> Any:
        try:
            message = self._connections[rank].recv()
        except (EOFError, OSError):
            slot = self._boards[rank].slots()[0]
            self._fail(self._death(slot, self._launcher.rank_status(self._pids[rank])))
        if isinstance(message, Refused):
            raise UsageError(message.message, message.remedy, message.user_traceback)
        if isinstance(message, Failed):
            self._fail(self._dead_worker(message.worker_statuses) or Failure(rank, message))
        return message

    def _take_mark(self, marks: list[Mark]) -> None:
        self._meter.pinned_bytes = sum(mark.pinned_bytes for mark in marks)
        reads = sum(mark.reads for mark in marks)
        device_bytes = max(mark.device_bytes for mark in marks)
        self._answer.marks.append(
            replace(self.read_usage(), reads=reads, device_bytes=device_bytes)
        )
        self._send_all("measured")

    def _watch(self, watchdog: Watchdog) -> None:
        slots = self._slots()
        if fatal := self._read_notes():
            self._fail(Failure(fatal[0].rank, Failed(fatal[0].raised, Phase.READING)))
        if death := self._dead_worker({}):
            self._fail(death)
        self._check_memory(slots)
        if stall := watchdog.stalled(slots):
            slot, state, duration_s = stall
            frames = request_stack(slot.pid, self._boards[slot.rank].stack_path(slot.pid))
            self._fail(Stall(slot, state, duration_s, frames))
        self._on_tick(slots)

    def _check_memory(self, slots: list[Slot]) -> None:
        if over := self._meter.over_limit(slots):
            self._fail(over)

    def _read_notes(self) -> list[BadSample]:
        """Take in new notes, and return the bad samples that end this command."""
        for note in (note for reader in self._notes for note in reader.new_notes()):
            if isinstance(note, Fingerprint):
                self._answer.fingerprints.append(note)
            else:
                self._answer.bad_samples.append(note)
        bad = self._answer.bad_samples
        return [note for note in bad if not self._tolerant or note.raised.exit_status is not None]

    def _dead_worker(self, statuses: dict[int, int]) -> Death | None:
        for slot in self._slots():
            status = statuses.get(slot.pid)
            if slot.worker is None or not slot.pid:
                continue
            if status not in (None, 0):
                return self._death(slot, status)
            if slot.loading and not procfs.is_running(slot.pid) and slot in self._slots():
                if status is None:
                    status = procfs.zombie_status(slot.pid)
                return self._death(
                    slot, self._status_from_trainer(slot) if status is None else status
                )
        return None

    def _status_from_trainer(self, slot: Slot) -> int | None:
        """The trainer has collected this worker's status, and is about to report it."""
        connection = self._connections[slot.rank]
        with contextlib.suppress(EOFError, OSError):
            if connection.poll(_GOODBYE_S) and isinstance(message := connection.recv(), Failed):
                return message.worker_statuses.get(slot.pid)
        return None

    def _death(self, slot: Slot, status: int | None) -> Death:
        frames = read_stack(self._boards[slot.rank].stack_path(slot.pid))
        by_oom_killer = status == _SIGKILL and Cgroups().oom_kills() > self._oom_kills
        return Death(slot, status, frames, by_oom_killer)

    def _fail(self, cause: Cause) -> NoReturn:
        delivered = (board.words(None)[DELIVERED] for board in self._boards.values())
        self._answer.delivered_batches = min(delivered)
        self._answer.trainer_reads = sum(s.reads for s in self._slots() if s.worker is None)
        self._answer.peak = self._meter.peak
        raise TrialFault(cause, self._read_notes(), self._output())

    def close(self) -> None:
        """Let idle trainers leave by themselves, then end whatever remains."""
        slots = self._slots()
        for connection in self._connections.values():
            connection.close()
        idle = [slot.pid for slot in slots if slot.worker is None and slot.phase is Phase.IDLE]
        workers_are_idle = not any(slot.loading for slot in slots)
        deadline = time.monotonic() + _GOODBYE_S * workers_are_idle
        while any(map(procfs.is_running, idle)) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._launcher.end_ranks()
