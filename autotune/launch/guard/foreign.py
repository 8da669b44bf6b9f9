"""Folders of another user or group, as a project's are, which an overlay cannot copy by itself."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from autotune.core.units import MIB
from autotune.launch.guard.stopped import nearest_existing

_MAX_ENTRIES, _MAX_BYTES = 20_000, 256 * MIB


def take_over(path: Path, folder: Path, upper: Path) -> None:
    """Make our own of the path and its neighbours in ``upper``, which lies over ``folder``."""
    found = nearest_existing(path)
    home = found if found.is_dir() else found.parent
    above = [one for one in reversed((home, *home.parents)) if folder in one.parents]
    left_bytes = _MAX_BYTES
    for real in [*above, found, *islice(_below(home), _MAX_ENTRIES)]:
        ours = upper / real.relative_to(folder)
        with contextlib.suppress(OSError):
            if ours.exists() or real.is_symlink():
                continue
            if real.is_dir():
                ours.mkdir()
            elif real == found or (_needs_a_copy(real) and real.stat().st_size <= left_bytes):
                left_bytes -= real.stat().st_size
                shutil.copy2(real, ours)
            else:
                continue
            ours.chmod(real.stat().st_mode | (0o700 if real.is_dir() else 0o600))


def _below(home: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(home):
        yield from (Path(parent, name) for name in (*folders, *files))


def _needs_a_copy(file: Path) -> bool:
    status = file.stat()
    is_foreign = (status.st_uid, status.st_gid) != (os.getuid(), os.getgid())
    return is_foreign and file.is_file() and os.access(file, os.W_OK)
