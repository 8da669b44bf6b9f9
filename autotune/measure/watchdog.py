"""Telling a hang from slow work."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.board import Phase, Slot
from autotune.evidence import Stuck
from autotune.measure import procfs

DEFAULT_HANG_TIMEOUT_S = 30.0
_LONGEST_PAUSE_FACTOR = 10
_STARTUP_FACTOR, _MIN_STARTUP_S = 60, 120.0
# A proven deadlock, a prompt or a lost batch will not end by itself, so these need no long wait.
_PROOF_AFTER_S = 1.5
_SPINNING_CPU_SHARE = 0.3
_FEEDER_TRACEBACK = re.compile(r'queues\.py", line \d+, in _feed')


@dataclass
class Patience:
    """How long a trial may go without progress. It is shared by all sessions of a run."""

    fixed_s: float | None
    floor_s: float = DEFAULT_HANG_TIMEOUT_S
    longest_pause_s: float = 0.0

    @property
    def timeout_s(self) -> float:
        return self.fixed_s or max(self.floor_s, _LONGEST_PAUSE_FACTOR * self.longest_pause_s)

    @property
    def startup_s(self) -> float:
        return max(_MIN_STARTUP_S, _STARTUP_FACTOR * (self.fixed_s or DEFAULT_HANG_TIMEOUT_S))


def is_starting(slot: Slot) -> bool:
    return slot.phase in (Phase.STARTING, Phase.WARMING)


class Watchdog:
    def __init__(self, patience: Patience, output: Callable[[], str]) -> None:
        self._patience, self._output = patience, output
        self._slots: Sequence[Slot] = ()
        self._since = time.monotonic()
        self._cpu_s_at_pause: dict[int, float] = {}

    def stalled(self, slots: Sequence[Slot]) -> tuple[Slot, Stuck, float] | None:
        """Return the process that holds everything up, its state, and for how many seconds."""
        paused_s = time.monotonic() - self._since
        if slots != self._slots:
            if not any(map(is_starting, self._slots)):
                self._patience.longest_pause_s = max(self._patience.longest_pause_s, paused_s)
            self._slots, self._since, self._cpu_s_at_pause = slots, time.monotonic(), {}
            return None
        suspects = _suspects(slots)
        if not suspects or paused_s < min(_PROOF_AFTER_S, self._patience.timeout_s / 2):
            return None
        if not self._cpu_s_at_pause:
            self._cpu_s_at_pause = {slot.pid: procfs.cpu_s(slot.pid) for slot in slots if slot.pid}
            return None
        for slot in suspects:
            if state := self._proven_state(slot):
                return slot, state, paused_s
        slot = suspects[0]
        if paused_s < (self._patience.startup_s if is_starting(slot) else self._patience.timeout_s):
            return None
        used_s = procfs.cpu_s(slot.pid) - self._cpu_s_at_pause[slot.pid] if slot.pid else 0.0
        return (
            slot,
            "spinning" if used_s > _SPINNING_CPU_SHARE * paused_s / 2 else "blocked",
            paused_s,
        )

    def _proven_state(self, slot: Slot) -> Stuck | None:
        if procfs.is_reading_input(slot.pid):
            return "waiting for input"
        if procfs.is_deadlocked(slot.pid):
            time.sleep(0.1)  # threads are read one by one, and one may have just woken another
            if procfs.is_deadlocked(slot.pid):
                return "deadlocked"
        if slot.phase is Phase.WAITING and _FEEDER_TRACEBACK.search(self._output()):
            return "dropped batch"
        return None


def _suspects(slots: Sequence[Slot]) -> list[Slot]:
    """Return the busy processes that wait for no other of ours, likeliest first."""
    loading = [slot for slot in slots if slot.loading]
    workers_starting = [s for s in slots if s.worker is not None and s.phase is Phase.STARTING]
    trainers = [slot for slot in slots if slot.worker is None and slot.phase is not Phase.IDLE]
    waiting = [slot for slot in trainers if slot.phase is Phase.WAITING]
    return loading or workers_starting or waiting or trainers
