"""Whether other programs took the CPUs while something was being timed."""

import contextlib
import time
from typing import NamedTuple

import psutil

from autotune.monitor.processes import descendants
from autotune.monitor.system import system
from autotune.monitor.system.portable import UNREADABLE

_MIN_S = 0.15  # CPU time is counted in ticks of 10 ms
_MIN_CPUS, _MIN_SHARE = 0.3, 0.15  # that the others take; less is the system's own upkeep
_CROWDED_SHARE = 0.5  # under this, every thread finds a free CPU at once


class CpuTimes(NamedTuple):
    at_s: float
    own_s: float  # of one process tree
    idle_s: list[float]  # of each CPU that this process may use


def read_cpu_times(root_pid: int) -> CpuTimes:
    own_s = 0.0
    for process in [psutil.Process(root_pid), *descendants(root_pid)]:
        with contextlib.suppress(*UNREADABLE):
            own_s += sum(process.cpu_times()[:4])  # its own, and its ended children's
    times = psutil.cpu_times(percpu=True)
    usable = (times[n] for n in system.usable_cpus() if n < len(times))
    idle_s = [one.idle + getattr(one, "iowait", 0) for one in usable]
    return CpuTimes(time.monotonic(), own_s, idle_s)


class CpuWatch:
    """Compares the machine's busy time with one process tree's. It reads no other process."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid, self._before = root_pid, read_cpu_times(root_pid)

    def is_disturbed(self) -> bool:
        """Whether others have been busy, while CPUs were scarce."""
        return self._others_take(_CROWDED_SHARE)

    def are_others_busy(self) -> bool:
        return self._others_take(0.0)

    def _others_take(self, crowded_share: float) -> bool:
        before, after = self._before, read_cpu_times(self._root_pid)
        elapsed_s, cpus = after.at_s - before.at_s, len(after.idle_s)
        # gVisor counts nothing. Nor can ended workers be told from others everywhere.
        if elapsed_s < _MIN_S or not (any(after.idle_s) and system.counts_ended_children):
            return False
        busy_cpus = cpus - (sum(after.idle_s) - sum(before.idle_s)) / elapsed_s
        others_cpus = busy_cpus - (after.own_s - before.own_s) / elapsed_s
        is_crowded = busy_cpus >= crowded_share * cpus
        return is_crowded and others_cpus >= max(_MIN_CPUS, _MIN_SHARE * cpus)
