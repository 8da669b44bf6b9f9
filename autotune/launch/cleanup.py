"""Ending our own descendants, and removing what they left behind."""

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from autotune.monitor.processes import descendants, named_shm_files
from autotune.monitor.system import system
from autotune.monitor.system.portable import UNREADABLE

# These get a moment to finish: they remove semaphores and files once their clients are gone.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANER_GRACE_S = 1.0
_GIVE_UP_S = 10.0  # a process in uninterruptible sleep dies only when it wakes


def _is_cleaner(pid: int) -> bool:
    return any(name in system.command(pid) for name in _CLEANERS)


def end_descendants(pid: int, spared: Collection[int] = ()) -> None:
    started, ended = time.monotonic(), set()
    while (alive := descendants(pid, spared)) and time.monotonic() - started < _GIVE_UP_S:
        in_grace = time.monotonic() - started < _CLEANER_GRACE_S
        for process in alive:
            ended.add(process.pid)
            if not (in_grace and _is_cleaner(process.pid)):
                with contextlib.suppress(*UNREADABLE):
                    process.kill()
        time.sleep(0.005)
    for path in named_shm_files(ended, seen_by=spared):
        with contextlib.suppress(OSError):
            path.unlink()


def remove_scratch(folder: Path) -> None:
    """Remove our own folder. An overlay leaves folders in it with no permissions."""
    for parent, names, _ in os.walk(folder):
        for child in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
