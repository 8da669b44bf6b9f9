"""Locks on single bytes of a file, which the system frees if their holder dies."""

import errno
import os
import sys
import time

if sys.platform == "win32":
    import msvcrt

    def set_lock(file: int, position: int, is_held: bool) -> None:
        os.lseek(file, position % 2**31, os.SEEK_SET)
        while True:  # LK_LOCK would try only once a second, and give up after ten
            try:
                return msvcrt.locking(file, msvcrt.LK_NBLCK if is_held else msvcrt.LK_UNLCK, 1)
            except OSError as error:
                if not (is_held and error.errno in (errno.EACCES, 0)):  # Wine sets none
                    raise
                time.sleep(0.001)
else:
    import fcntl

    def set_lock(file: int, position: int, is_held: bool) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN, 1, position)
