"""Writing a file whole or not at all, and the record of a real run."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from autotune.core.errors import UsageError
from autotune.core.record import Record
from autotune.report.secrets import masked


def require_writable(path: Path) -> None:
    """Raise unless the file can be written, so that this is known before any slow work."""
    problem = None
    try:
        if path.exists() and not path.is_file():
            problem = "it is a folder or a device, not a file"
        elif path.exists() and not os.access(path, os.W_OK):
            problem = "it is read-only"
        else:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        problem = error.strerror
    if problem:
        raise UsageError(f"Cannot write {path}: {problem}.", "Give another file with -o.")


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # write through a symbolic link, and keep the link
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}."
        raise UsageError(message, "Free some space, or give another file with -o.") from None
    finally:
        partial.unlink(missing_ok=True)


class RunRecordFile:
    """The record of a real run, which goes on whether or not this can be written."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self._path, self._tell = path, tell
        if path.is_file() and path.stat().st_size and not _is_run_record(path):
            raise UsageError(f"{path} is not the record of a run.", "Give another file with -o.")

    def save(self, record: Record) -> None:
        try:
            require_writable(self._path)
            write_atomically(self._path, masked(record).to_json())
        except (UsageError, OSError) as error:
            self._tell(f"{getattr(error, 'message', error)} The run goes on.")
            self._tell = lambda _: None


def _is_run_record(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b'"command": "run"' in file.read(200)
    return False
