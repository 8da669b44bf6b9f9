"""Whether other programs took the CPUs while something was being timed."""

import contextlib
import time

import psutil

from autotune.monitor.processes import descendants
from autotune.monitor.system import system
from autotune.monitor.system.portable import UNREADABLE

_MIN_S = 0.15  # CPU time is counted in ticks of 10 ms
_MIN_CPUS, _MIN_SHARE = 0.3, 0.15  # that the others take; less is the system's own upkeep
_CROWDED_SHARE = 0.5  # under this, every thread finds a free CPU at once


def is_disturbing(others_cpus: float, own_cpus: float, cpus: int) -> bool:
    is_much = others_cpus >= max(_MIN_CPUS, _MIN_SHARE * cpus)
    return is_much and others_cpus + own_cpus >= _CROWDED_SHARE * cpus


def _idle_s() -> list[float]:
    """Return the idle time of each CPU that this process may use."""
    times = psutil.cpu_times(percpu=True)
    usable = system.usable_cpus()
    return [times[n].idle + getattr(times[n], "iowait", 0) for n in usable if n < len(times)]


class CpuWatch:
    """Compares the machine's busy time with one process tree's. It reads no other process."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._own_s, self._idle_s, self._started = self._tree_s(), _idle_s(), time.monotonic()

    def _tree_s(self) -> float:
        total_s = 0.0
        for process in [psutil.Process(self._root_pid), *descendants(self._root_pid)]:
            with contextlib.suppress(*UNREADABLE):
                total_s += sum(process.cpu_times()[:4])  # its own, and its ended children's
        return total_s

    def is_disturbed(self) -> bool:
        idle_s, elapsed_s = _idle_s(), time.monotonic() - self._started
        # gVisor counts nothing. Nor can ended workers be told from others everywhere.
        if elapsed_s < _MIN_S or not (any(idle_s) and system.counts_ended_children):
            return False
        busy_cpus = len(idle_s) - (sum(idle_s) - sum(self._idle_s)) / elapsed_s
        own_cpus = (self._tree_s() - self._own_s) / elapsed_s
        return is_disturbing(busy_cpus - own_cpus, own_cpus, len(idle_s))
