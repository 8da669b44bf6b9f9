"""Writing a file whole or not at all."""

import os
import tempfile
from pathlib import Path

from autotune.core.errors import UsageError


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
