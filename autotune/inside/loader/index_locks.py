"""Keeping two processes from reading one index at once, which a real epoch never does.

A dataset that caches each sample on its first read would race for that file.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from autotune.wire.heartbeat import Heartbeat, Phase

if sys.platform != "win32":
    import fcntl


class IndexLocks:
    """Each index is one byte of an empty file. A lock ends with the process that holds it."""

    def __init__(self, folder: Path, heartbeat: Heartbeat) -> None:
        self._path, self._heartbeat = folder / "index-locks", heartbeat

    @cached_property
    def _file(self) -> int:
        file = os.open(self._path, os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, os.close, file).atexit = False
        return file

    @contextlib.contextmanager
    def holding(self, index: int) -> Iterator[None]:
        if sys.platform == "win32":
            yield
            return
        self._heartbeat.phase = Phase.SYNCING  # so that a hang is blamed on the holder
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, index)
        self._heartbeat.phase = Phase.READING
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, index)
