"""Letting readers finish their sample before they are ended, since it may be filling a cache."""

import time
from collections.abc import Iterable
from pathlib import Path

from autotune.monitor.processes import descendants
from autotune.monitor.system import system
from autotune.wire.heartbeat import HeartbeatFile, Phase

GRACE_S = 5.0
_NOT_FILES = (Path("/dev"), Path("/proc"))


def let_reads_finish(scratch: Path, root_pid: int, max_s: float = GRACE_S) -> list[int]:
    """Stop each reader before its next sample. Return the processes that did not get there."""
    paths = [*scratch.glob("heartbeats-*-0"), *scratch.glob("*/heartbeats-*-0")]
    files = [HeartbeatFile(path.parent, int(path.name.split("-")[1])) for path in paths]
    files = [one for one in files if not one.instructions.is_ending]
    for file in files:
        for channel in (file, *file.channels()):
            channel.instructions.is_ending = True
    deadline = time.monotonic() + max_s
    while True:
        states = [one for file in files for one in file.processes()]
        busy = [one for one in states if one.loading or one.phase is Phase.STARTING]
        alive = {process.pid for process in descendants(root_pid)} if busy else set()
        busy = [one for one in busy if one.pid in alive]
        if time.monotonic() >= deadline or not any(one.loading for one in busy):
            return [one.pid for one in busy]
        time.sleep(0.005)


def files_being_written(pids: Iterable[int], scratch: Path) -> list[Path]:
    found = {Path(path) for pid in pids for path in system.files_being_written(pid)}
    ours = (scratch.resolve(), *_NOT_FILES)
    return sorted(path for path in found if not any(map(path.is_relative_to, ours)))
