"""Making a process report what it is doing, and its stack when it crashes or is asked."""

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path

from autotune.inside.hooks.stack_thread import answer_through_pipe, start_stack_thread
from autotune.wire.heartbeat import NO_INDEX, STACK_SIGNAL, Heartbeat, HeartbeatFile, Phase


def start_heartbeat(
    heartbeats: HeartbeatFile, worker: int | None, is_guest: bool = False
) -> Heartbeat:
    """Send this process's stacks to its own file, and return its heartbeat.

    A guest leaves a trainer's own crash handler alone. It takes no signal, since one ends a wait
    in native code.
    """
    pid = os.getpid()
    path = heartbeats.stack_path(pid)
    stack_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if not (is_guest and worker is None and _has_crash_handler()):
        faulthandler.disable()  # so that enable() installs again the handlers that torch replaced
        faulthandler.enable(stack_file)
    if not STACK_SIGNAL:
        start_stack_thread(path, stack_file)
    elif is_guest:
        with contextlib.suppress(OSError, RuntimeError):  # no pipes there, or no more threads
            answer_through_pipe(path, stack_file)
    else:
        faulthandler.register(STACK_SIGNAL, stack_file)
    heartbeat = heartbeats.of(worker)
    heartbeat.index, heartbeat.phase, heartbeat.pid = NO_INDEX, Phase.STARTING, pid
    return heartbeat


def _has_crash_handler() -> bool:
    """Python's own, or a library's: a JVM needs SIGSEGV for its ordinary work."""
    with contextlib.suppress(OSError):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return bool(int(caught[1], 16) >> (signal.SIGSEGV - 1) & 1)
    return faulthandler.is_enabled()
