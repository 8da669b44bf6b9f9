"""Telling from an error whether the guard, and not the user's code, has caused it."""

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.core import shell
from autotune.wire.files import Note
from autotune.wire.frames import Frame, user_location

_WORDS = {
    "Permission denied": errno.EACCES,
    "Read-only file system": errno.EROFS,
    "Value too large for defined data type": errno.EOVERFLOW,
    "Invalid cross-device link": errno.EXDEV,
    "No space left on device": errno.ENOSPC,
    "Too many levels of symbolic links": errno.ELOOP,
    "No such file or directory": errno.ENOENT,
}
_QUOTED = re.compile(r"""['"‘`]([^'"‘’`\n]+)['"’]""")  # noqa: RUF001  (as coreutils quotes)
_BARE = re.compile(
    r"(?:create|open|write|remove|mkdir|Error:)\s+(?:file\s+|directory\s+)?([^\s:'\"]+):"
)
_WRITING = re.compile(r"(?i)creat|writ|remov|mkdir|touch|move|renam|save|open|lmdb")
_READ_ONLY = re.compile(r"(?i)read-?only|write intent|not writ|Bad file descriptor|Errno 9\b")


def failed_calls(text: str) -> Iterator[Note]:
    """Yield each path that an error names beside the system's words for why, the last first."""
    for line in reversed(text.splitlines()):
        for number in (number for words, number in _WORDS.items() if words in line):
            # It may as well come from reading a file, or from running it.
            if number == errno.EACCES and not _WRITING.search(_QUOTED.sub("", line)):
                continue
            for name in reversed(_QUOTED.findall(line) or _BARE.findall(line)):
                if name not in _WORDS:
                    yield Note("stopped", os.path.realpath(name), number)


def last_location(traceback: str) -> str | None:
    """Return the user's innermost line in a printed traceback."""
    found = re.findall(r'File "(.+?)", line (\d+)', traceback)
    return user_location([Frame(file, int(line), "") for file, line in found])


def says_read_only(text: str) -> bool:
    return bool(_READ_ONLY.search(text))


def nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if os.path.lexists(one))


def is_writable_alone(path: Path) -> bool:
    """Whether the write would succeed without the guard."""
    return os.access(nearest_existing(path), os.W_OK)


def narrowest_option(path: Path) -> str:
    """Never offer a folder that holds the user's other files."""
    found = nearest_existing(path)
    if found == path or not (found.is_dir() and any(found.iterdir())):
        return f"--allow-write {shell.quote(str(found))}"
    new = found / path.relative_to(found).parts[0]
    return f"create it, and pass --allow-write {shell.quote(str(new))}"
