"""Asking the processes of a trial what they hold, before it is ended for lack of memory."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from autotune.monitor.limits import free_bytes
from autotune.monitor.system import system
from autotune.wire.heartbeat import ProcessState
from autotune.wire.memory_notes import CENSUS_SIGNAL

_WAIT_S, _POLL_S = 0.6, 0.02
_STILL_FREE_SHARE = 0.7


def ask_for_census(processes: Sequence[ProcessState], has_answered: Callable[[], bool]) -> None:
    """A buffer can fill within one read. Wait for one answer, while the host has memory left."""
    readers = [one.pid for one in processes if one.pid and one.loading]
    asked = [pid for pid in readers if CENSUS_SIGNAL and _send(pid, CENSUS_SIGNAL)]
    deadline, least_bytes = time.monotonic() + _WAIT_S, _STILL_FREE_SHARE * free_bytes()
    while asked and time.monotonic() < deadline and free_bytes() > least_bytes:
        if has_answered():
            return
        time.sleep(_POLL_S)


def _send(pid: int, signal_number: int) -> bool:
    with contextlib.suppress(OSError):
        if system.catches(pid, signal_number):
            os.kill(pid, signal_number)
            return True
    return False
