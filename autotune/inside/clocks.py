"""Telling a wait for storage from a wait for a CPU."""

import sys
import time
from pathlib import Path

SCHEDULER_FILE = "/proc/thread-self/schedstat"
# Windows charges CPU time in ticks of 16 ms, so only its sums mean anything.
CPU_TIME_IS_COARSE = sys.platform == "win32"


def queued_s() -> float:
    """Return how long this thread has waited for a CPU so far, or 0 where that is not known."""
    if sys.platform != "linux":
        return 0.0
    try:
        return int(Path(SCHEDULER_FILE).read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


def sleeps() -> float:
    """Return how often this thread has gone to sleep, or else a number that always rises."""
    if sys.platform != "linux":
        return time.perf_counter()
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or time.perf_counter()
