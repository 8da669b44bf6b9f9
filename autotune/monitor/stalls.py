"""Telling a hang from slow work, from a suspension, and from a wait for another rank."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.core.finding import Stall, Stuck, Symptom
from autotune.core.job import Job
from autotune.monitor.processes import WORKER_NAME, descendants
from autotune.monitor.system import system
from autotune.monitor.system.portable import UNREADABLE
from autotune.wire.heartbeat import Phase, ProcessState
from autotune.wire.replies import RankError

Clock = Callable[[], float]  # in seconds, like time.monotonic
_SUSPENDED_S, _MIN_SUSPENDED_S = 8.0, 2.0  # a longer gap between two readings is a suspension
_SPINNING_SHARE, _STARVED_SPINNING_SHARE = 0.15, 0.02  # of a core
_DEFAULT_TIMEOUT_S, _MIN_TIMEOUT_S, _TIMEOUT_SHARE_OF_BUDGET = 30.0, 10.0, 0.2
_LONGEST_WAIT_FACTOR = 10
_STARTUP_FACTOR, _MIN_STARTUP_S = 60, 120.0
# Report a proven deadlock, a prompt or a lost batch this soon, since none ends by itself.
_PROOF_AFTER_S = 1.5
_DEADLOCK_CONFIRMED_S = 0.1  # threads are read one by one, and one may have just woken another
_WORK_S = 0.1  # of CPU time, which shows that a process is not idle
_STARTING = (Phase.STARTING, Phase.WARMING)
_FEEDER_TRACEBACK = re.compile(r'queues\.py", line \d+, in _feed')
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport|NCCL (error|communicator)"
    r"|DistNetworkError|DistBackendError|DistStoreError",
    re.IGNORECASE,
)
_COLLECTIVES = re.compile(r"[/\\]torch[/\\](distributed|autograd|nn.parallel|cuda)[/\\]")


class AwakeClock:
    """It stands still under `scontrol suspend`. Read it often: a long gap counts as a second."""

    def __init__(self, clock: Clock = time.monotonic, suspended_s: float = _SUSPENDED_S) -> None:
        self._suspended_s = suspended_s
        self._clock, self._last_s, self.skipped_s = clock, clock(), 0.0

    def __call__(self) -> float:
        now_s = self._clock()
        if now_s - self._last_s > self._suspended_s:
            self.skipped_s += now_s - self._last_s - 1
        self._last_s = now_s
        return now_s - self.skipped_s


@dataclass
class Timeouts:
    """How long there may be no progress. Unless it is fixed, it grows with the longest wait."""

    fixed_s: float | None
    floor_s: float = _DEFAULT_TIMEOUT_S
    ceiling_s: float = math.inf
    longest_wait_s: float = 0.0

    @classmethod
    def for_job(cls, job: Job) -> Timeouts:
        """Return timeouts that are short enough to name a hang within the job's budget."""
        floor_s = max(_MIN_TIMEOUT_S, _TIMEOUT_SHARE_OF_BUDGET * (job.budget or math.inf))
        return cls(job.hang_timeout, min(_DEFAULT_TIMEOUT_S, floor_s))

    @property
    def timeout_s(self) -> float:
        adapted_s = max(self.floor_s, _LONGEST_WAIT_FACTOR * self.longest_wait_s)
        return self.fixed_s or min(adapted_s, self.ceiling_s)

    @property
    def startup_s(self) -> float:
        """The timeout for imports, constructors and compilation."""
        return max(_MIN_STARTUP_S, _STARTUP_FACTOR * (self.fixed_s or _DEFAULT_TIMEOUT_S))


class StallDetector:
    """Times how long the heartbeats stay the same, and asks the system what the processes do."""

    def __init__(self, timeouts: Timeouts, output: Callable[[], str], clock: Clock) -> None:
        self._timeouts, self._output = timeouts, output
        suspended_s = min(_SUSPENDED_S, max(_MIN_SUSPENDED_S, timeouts.timeout_s / 2))
        self._clock = AwakeClock(clock, suspended_s)
        self._start_timing(())

    def _start_timing(self, processes: Sequence[ProcessState]) -> None:
        self._processes, self._since = processes, self._clock()
        self._cpu_s_at_stop: dict[int, float | None] = {}
        self._helpers_s_at_stop: dict[int, float] = {}
        self._cpu_read_at_s = 0.0  # into the stall
        self._last_work: dict[int, tuple[float | None, float]] = {}  # its CPU time, and when
        self._deadlocked_at: dict[int, float] = {}

    def stalls(self, processes: Sequence[ProcessState]) -> list[Stall]:
        """Return the stalled processes without their stacks, the likeliest cause first."""
        stalled_s, timeouts = self._clock() - self._since, self._timeouts
        if processes != self._processes:
            if self._processes and not any(one.phase in _STARTING for one in self._processes):
                timeouts.longest_wait_s = max(timeouts.longest_wait_s, stalled_s)
            self._start_timing(processes)
            return []
        suspects = _suspects(processes)
        if not suspects or stalled_s < min(_PROOF_AFTER_S, timeouts.timeout_s / 2):
            return []
        if not self._cpu_s_at_stop:
            self._cpu_s_at_stop = {process.pid: system.cpu_s(process.pid) for process in processes}
            self._helpers_s_at_stop = {one.pid: _helpers_cpu_s(one) for one in suspects}
            self._cpu_read_at_s = stalled_s
            return []
        for process in suspects:
            if state := self._proven_state(process, stalled_s):
                return [Stall(process, state, stalled_s, ())]
        if stalled_s < timeouts.timeout_s or self._deadlocked_at:  # the next poll may prove one
            return []
        # A worker that has started before gets the longer timeout only while it computes.
        if stalled_s < timeouts.startup_s and any(
            one.phase in _STARTING
            and not (one.is_restarting and self._has_idled(one.pid, stalled_s))
            for one in suspects
        ):
            return []
        # A stopped worker may hold a lock that the others wait for, but it holds up no step.
        if suspects[0].worker is not None or suspects[0].phase is Phase.WAITING:
            for one in processes:
                if one.worker is not None and one.pid and system.is_stopped(one.pid):
                    return [Stall(one, "stopped", stalled_s, ())]
        return [Stall(one, self._apparent_state(one, stalled_s), stalled_s, ()) for one in suspects]

    def standstill(self) -> Stall | None:
        """Return the likeliest cause of the wait so far, however short that is."""
        stalled_s = self._clock() - self._since
        first = next(iter(_suspects(self._processes)), None)
        if not (first and self._cpu_s_at_stop):
            return None
        return Stall(first, self._apparent_state(first, stalled_s), stalled_s, ())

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
        span_s = stalled_s - self._cpu_read_at_s
        helpers_s = _helpers_cpu_s(process) - self._helpers_s_at_stop.get(process.pid, 0.0)
        cpu_s = now_s - before_s + max(0.0, helpers_s)
        return spinning_or_blocked(cpu_s, span_s, system.is_runnable(process.pid))

    def _proven_state(self, process: ProcessState, stalled_s: float) -> Stuck | None:
        if system.is_reading_input(process.pid):
            return "waiting for input"
        if system.is_deadlocked(process.pid):
            first_seen_s = self._deadlocked_at.setdefault(process.pid, stalled_s)
            return "deadlocked" if stalled_s - first_seen_s >= _DEADLOCK_CONFIRMED_S else None
        self._deadlocked_at.pop(process.pid, None)
        if process.phase is Phase.WAITING and _FEEDER_TRACEBACK.search(self._output()):
            return "dropped batch"
        return None


def _helpers_cpu_s(process: ProcessState) -> float:
    """Return the CPU time of the programs that a trainer may be waiting for, such as compilers."""
    if process.worker is not None or process.phase is Phase.WAITING or not process.pid:
        return 0.0
    total_s = 0.0
    for helper in descendants(process.pid):
        with contextlib.suppress(*UNREADABLE):
            if helper.name() != WORKER_NAME:
                total_s += sum(helper.cpu_times()[:4])  # its own, and its ended children's
    return total_s


def spinning_or_blocked(cpu_s: float, span_s: float, is_runnable: bool) -> Stuck:
    """On a crowded host, a process that spins gets little CPU time, but always asks for more."""
    share = _STARVED_SPINNING_SHARE if is_runnable else _SPINNING_SHARE
    return "spinning" if cpu_s > share * span_s else "blocked"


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


def is_bystander(symptom: Symptom | None) -> bool:
    """Whether a rank has only lost its peer, or is waiting for one in a collective."""
    if isinstance(symptom, RankError):
        return bool(_PEER_GONE.search(symptom.raised.text))
    frames = symptom.frames if isinstance(symptom, Stall) else ()
    return bool(frames and _COLLECTIVES.search(frames[-1].file))
