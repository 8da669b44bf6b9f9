"""Making a process report what it is doing, and its stack when it crashes or is asked."""

import faulthandler
import os

from autotune.inside.hooks.stack_thread import start_stack_thread
from autotune.wire.heartbeat import NO_INDEX, STACK_SIGNAL, Heartbeat, HeartbeatFile, Phase


def start_heartbeat(
    heartbeats: HeartbeatFile, worker: int | None, is_guest: bool = False
) -> Heartbeat:
    """Send this process's stacks to its own file, and return its heartbeat.

    A guest leaves a trainer's own crash handler alone, and reads no thread that may be running.
    """
    pid = os.getpid()
    stack_file = os.open(heartbeats.stack_path(pid), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if not (is_guest and worker is None and faulthandler.is_enabled()):
        faulthandler.disable()  # so that enable() installs again the handlers that torch replaced
        faulthandler.enable(stack_file)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, stack_file, all_threads=not is_guest)
    else:
        start_stack_thread(heartbeats.stack_path(pid), stack_file)
    heartbeat = heartbeats.of(worker)
    heartbeat.index, heartbeat.phase, heartbeat.pid = NO_INDEX, Phase.STARTING, pid
    return heartbeat
