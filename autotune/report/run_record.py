"""The file that holds the record of a real run."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from autotune.core.errors import UsageError
from autotune.core.record import Record
from autotune.report.files import require_writable, write_atomically
from autotune.report.secrets import masked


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
