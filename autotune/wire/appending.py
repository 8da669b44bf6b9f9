"""Files to which several processes add records at once."""

import os
import sys
from pathlib import Path

from autotune.wire.byte_locks import set_lock

_BEYOND_THE_END = 2**31 - 2  # Windows would keep readers from a locked byte


def open_to_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0))


def write_whole(descriptor: int, data: bytes) -> None:
    if sys.platform != "win32":
        os.write(descriptor, data)
        return
    set_lock(descriptor, _BEYOND_THE_END, is_held=True)  # O_APPEND seeks, and only then writes
    try:
        os.write(descriptor, data)
    finally:
        set_lock(descriptor, _BEYOND_THE_END, is_held=False)


def append(path: Path, data: bytes) -> None:
    descriptor = open_to_append(path)
    try:
        write_whole(descriptor, data)
    finally:
        os.close(descriptor)
