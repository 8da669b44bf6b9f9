"""Telling a hang from slow work."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.core.clock import SUSPENDED_S, AwakeClock
from autotune.core.job import Job
from autotune.core.symptoms import Stuck
from autotune.monitor.system import system
from autotune.wire.heartbeat import Phase, ProcessState

DEFAULT_HANG_TIMEOUT_S = 30.0
_LONGEST_WAIT_FACTOR = 10
_STARTUP_FACTOR, _MIN_STARTUP_S = 60, 120.0
# Report a proven deadlock, a prompt or a lost batch this soon, since none ends by itself.
_PROOF_AFTER_S = 1.5
_SPINNING_CPU_SHARE, _WORK_S = 0.15, 0.1
_MIN_HANG_TIMEOUT_S, _HANG_SHARE_OF_BUDGET = 10.0, 0.2
_FEEDER_TRACEBACK = re.compile(r'queues\.py", line \d+, in _feed')


@dataclass
class Timeouts:
    """How long there may be no progress. It adapts over all the sessions of a command."""

    fixed_s: float | None
    floor_s: float = DEFAULT_HANG_TIMEOUT_S
    longest_wait_s: float = 0.0

    @classmethod
    def for_job(cls, job: Job) -> Timeouts:
        """Return timeouts that are short enough to name a hang within the job's budget."""
        floor_s = max(_MIN_HANG_TIMEOUT_S, _HANG_SHARE_OF_BUDGET * (job.budget or float("inf")))
        return cls(job.hang_timeout, min(DEFAULT_HANG_TIMEOUT_S, floor_s))

    @property
    def timeout_s(self) -> float:
        return self.fixed_s or max(self.floor_s, _LONGEST_WAIT_FACTOR * self.longest_wait_s)

    @property
    def startup_s(self) -> float:
        return max(_MIN_STARTUP_S, _STARTUP_FACTOR * (self.fixed_s or DEFAULT_HANG_TIMEOUT_S))


def _is_starting(process: ProcessState) -> bool:
    return process.phase in (Phase.STARTING, Phase.WARMING)


class StallDetector:
    def __init__(self, timeouts: Timeouts, output: Callable[[], str]) -> None:
        self._timeouts, self._output = timeouts, output
        self._processes: Sequence[ProcessState] = ()
        self._clock = AwakeClock(suspended_s=min(SUSPENDED_S, max(2.0, timeouts.timeout_s / 2)))
        self._since = self._clock()
        self._cpu_s_at_stop: dict[int, float | None] = {}
        self._last_work: dict[int, tuple[float | None, float]] = {}  # its CPU time, and when

    def stalled(self, processes: Sequence[ProcessState]) -> list[tuple[ProcessState, Stuck, float]]:
        """Return the stalled processes, likeliest cause first, with their state and its length."""
        stalled_s, timeouts = self._clock() - self._since, self._timeouts
        if processes != self._processes:
            if self._processes and not any(map(_is_starting, self._processes)):
                timeouts.longest_wait_s = max(timeouts.longest_wait_s, stalled_s)
            self._processes, self._since, self._cpu_s_at_stop = processes, self._clock(), {}
            self._last_work = {}
            return []
        suspects = _suspects(processes)
        if not suspects or stalled_s < min(_PROOF_AFTER_S, timeouts.timeout_s / 2):
            return []
        if not self._cpu_s_at_stop:
            self._cpu_s_at_stop = {process.pid: system.cpu_s(process.pid) for process in processes}
            return []
        for process in suspects:
            if state := self._proven_state(process):
                return [(process, state, stalled_s)]
        if stalled_s < timeouts.timeout_s:
            return []
        found = [(one, self._apparent_state(one, stalled_s), stalled_s) for one in suspects]
        # A worker that has started before gets longer only for as long as it computes.
        is_starting = any(
            _is_starting(one) and not (one.is_restarting and self._has_idled(one.pid, stalled_s))
            for one in suspects
        )
        return [] if is_starting and stalled_s < timeouts.startup_s else found

    def _has_idled(self, pid: int, stalled_s: float) -> bool:
        """Whether it used no CPU for a whole timeout. Imports from slow storage use a little."""
        before_s, seen_at_s = self._last_work.get(pid, (self._cpu_s_at_stop[pid], 0.0))
        if not pid or before_s is None or (now_s := system.cpu_s(pid)) is None:
            return False
        if now_s - before_s > _WORK_S:
            self._last_work[pid] = (now_s, seen_at_s := stalled_s)
        return stalled_s - seen_at_s >= self._timeouts.timeout_s

    def _apparent_state(self, process: ProcessState, stalled_s: float) -> Stuck:
        before_s, now_s = self._cpu_s_at_stop[process.pid], system.cpu_s(process.pid)
        if before_s is None or now_s is None:
            return "stuck"
        used_s = now_s - before_s
        return "spinning" if used_s > _SPINNING_CPU_SHARE * stalled_s else "blocked"

    def _proven_state(self, process: ProcessState) -> Stuck | None:
        if system.is_reading_input(process.pid):
            return "waiting for input"
        if system.is_deadlocked(process.pid):
            time.sleep(0.1)  # threads are read one by one, and one may have just woken another
            if system.is_deadlocked(process.pid):
                return "deadlocked"
        if process.phase is Phase.WAITING and _FEEDER_TRACEBACK.search(self._output()):
            return "dropped batch"
        return None


def _suspects(processes: Sequence[ProcessState]) -> list[ProcessState]:
    """Return the busy processes that are not just waiting for another, likeliest first."""
    resting = (Phase.IDLE, Phase.SYNCING)
    loading = [process for process in processes if process.loading]
    workers_starting = [s for s in processes if s.worker is not None and s.phase is Phase.STARTING]
    trainers = [one for one in processes if one.worker is None and one.phase not in resting]
    waiting = [process for process in trainers if process.phase is Phase.WAITING]
    if workers_starting and not loading:  # the trainer may be stuck in starting them
        return workers_starting + waiting
    return loading or waiting or trainers
