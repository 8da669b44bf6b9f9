"""Keeping two processes from reading one index at once, which a real epoch never does.

A dataset that caches each sample on its first read would race for that file.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from autotune.wire.byte_locks import set_lock
from autotune.wire.heartbeat import Heartbeat, Phase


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
        self._heartbeat.phase = Phase.SYNCING  # so that a hang is blamed on the holder
        set_lock(self._file, index, is_held=True)
        self._heartbeat.phase = Phase.READING
        try:
            yield
        finally:
            set_lock(self._file, index, is_held=False)
