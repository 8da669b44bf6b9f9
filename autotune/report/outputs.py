"""The files that `profile` and `report` write, which replace none but dltune's own."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.core.config import Config
from autotune.core.disk import OUTPUT_REMEDY, require_space
from autotune.core.errors import UsageError
from autotune.core.record import Record
from autotune.core.yaml_text import Document
from autotune.report.config_text import config_text
from autotune.report.files import require_writable, write_atomically
from autotune.report.secrets import masked

_HEAD_BYTES = 1024
_RECORD_START = re.compile(rb'\s*{\s*"version": \d+,\s*"command": "\w+",\s*"status"')
_REPORT_START = re.compile(rb"## \S+ dltune \w+: |<!doctype html>.*<title>dltune \w+: ", re.DOTALL)


def _is_config(path: Path) -> bool:
    """A file typed by hand counts too, since `profile --config FILE` may replace it."""
    data = Document.read(path, resolves=False).data
    job = data.get("job") if isinstance(data, dict) else None
    is_ours = isinstance(job, dict) and set(data) <= set(Config.model_fields)
    return is_ours and bool({"target", "command"} & set(job or ()))


def _is_record(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_RECORD_START.match(file.read(_HEAD_BYTES)))


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_REPORT_START.match(file.read(_HEAD_BYTES)))


def _is_replaceable(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    with contextlib.suppress(OSError, UsageError):
        return not path.is_file() or not path.stat().st_size or is_ours(path)
    return False


def require_replaceable(path: Path, is_ours: Callable[[Path], bool], force: bool) -> None:
    require_writable(path)
    require_space(path.resolve().parent, OUTPUT_REMEDY)
    if not (force or _is_replaceable(path, is_ours)):
        raise UsageError(
            f"{path} would be replaced, and is not such a file of dltune's.",
            "Give another name with -o, or pass --force.",
        )


@dataclass(frozen=True)
class Outputs:
    config: Path

    @classmethod
    def named(cls, path: Path) -> "Outputs":
        """A name without a suffix, such as run or lr0.1, is the stem of the files."""
        is_whole = path.suffix[1:].isalpha() or path.is_dir() or not path.name
        is_whole = is_whole or (path.is_file() and _is_replaceable(path, _is_config))
        return cls(path if is_whole else path.with_name(f"{path.name}.yaml"))

    @property
    def record(self) -> Path:
        return self.config.with_suffix(".json")

    @property
    def failed_record(self) -> Path:
        return self.config.with_suffix(".failed.json")

    @property
    def journal(self) -> Path:
        return self.config.with_name(f".{self.config.stem}.journal")

    @contextlib.contextmanager
    def claimed(self, force: bool) -> Iterator[None]:
        """Keep other searches from these files, once it is known that they may be written."""
        import filelock  # only now: it is slow to import

        if self.config.suffix.lower() == ".json":
            remedy = "Give -o a name ending in .yaml."
            raise UsageError(f"{self.config} is where the record would go.", remedy)
        require_replaceable(self.config, _is_config, force)
        for record in (self.record, self.failed_record):
            require_replaceable(record, _is_record, force)
        lock = filelock.FileLock(path := self.journal.with_suffix(".lock"), timeout=0)
        try:
            with contextlib.suppress(NotImplementedError):  # on a file system without locks
                lock.acquire()
        except filelock.Timeout:
            message = f"Another search is running, and will write {self.config}."
            raise UsageError(message, "Give this one files of its own with -o.") from None
        try:
            yield
        except OSError:
            require_space(self.config.resolve().parent, OUTPUT_REMEDY)
            raise
        finally:
            with contextlib.suppress(OSError):  # on Windows, releasing removes it
                path.unlink()
            lock.release()

    def save(self, record: Record, templates: Mapping[str, str]) -> None:
        if record.status == "ok":
            write_atomically(self.record, masked(record).to_json())
            write_atomically(self.config, config_text(record, templates))
            if _is_replaceable(self.failed_record, _is_record):
                self.failed_record.unlink(missing_ok=True)
        else:
            write_atomically(self.failed_record, masked(record).to_json())
        if record.status != "inconclusive":
            self.journal.unlink(missing_ok=True)
