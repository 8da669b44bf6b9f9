"""The files that dltune writes: whole, without secrets, and in place of none but its own."""

import contextlib
import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.core import shell
from autotune.core.config import Config, is_unedited, located, marked, was_written_by_dltune
from autotune.core.errors import OUTPUT_REMEDY, UsageError, require_space
from autotune.core.finding import Cause, Finding
from autotune.core.job import Job
from autotune.core.record import Record
from autotune.core.schema import validate
from autotune.core.secrets.leaves import leaves
from autotune.core.secrets.masking import remember, secrets_in_texts, without_named_secrets
from autotune.core.secrets.records import stored
from autotune.core.yaml_text import Document, dump, read_text
from autotune.report.literal import one_line
from autotune.wire.secret_names import MASK

_HEAD_BYTES, _REASON_COLUMN = 1024, 32
_RECORD_START = re.compile(rb'\s*{\s*"version": \d+,\s*"command": "\w+",\s*"status"')
_REPORT_START = re.compile(rb"## \S+ dltune \w+: |<!doctype html>.*<title>dltune \w+: ", re.DOTALL)
_BLOCKS = (
    *("gradient_accumulation", "env", "tuned_env", "job"),
    *("changed", "tuned_from", "tuned_loader", "other_loaders", "measured", "machine"),
)


def _typed_job(path: Path) -> Job | None:
    data = Document.parse(read_text(path), str(path), allows_unset=True).data
    job = validate(Config, data, str).job
    return job if job.target or job.command else None


def _is_config(path: Path) -> bool:
    return was_written_by_dltune(read_text(path)) or bool(_typed_job(path))


def _is_for_another_job(path: Path, job: Job) -> bool:
    """Whether a file that was typed by hand is for a job that its user may be training with it."""
    if not (path.is_file() and path.stat().st_size) or was_written_by_dltune(read_text(path)):
        return False
    one, other = (
        without_named_secrets(each.model_dump(include={"target", "command", "args", "model"}))
        for each in (_typed_job(path) or Job(), job)
    )
    return bool(one != other)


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
            f"{path} would be replaced, but is not an earlier output of this command.",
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
    def claimed(
        self, force: bool, job: Job | None = None, source: Path | None = None
    ) -> Iterator[None]:
        """Keep other searches from these files, once it is known that they may be written.

        ``source`` is the file that the job was taken from.
        """
        import filelock  # only now: it is slow to import

        if self.config.suffix.lower() == ".json":
            remedy = "Give -o a name ending in .yaml."
            raise UsageError(f"{self.config} is where the JSON result would go.", remedy)
        is_source = source and self.config.exists() and located(source).samefile(self.config)
        is_meant = force or bool(is_source)
        require_replaceable(self.config, _is_config, is_meant)
        if job and not is_meant and _is_for_another_job(self.config, job):
            raise UsageError(
                f"{self.config} would be replaced, and was typed by hand for another job.",
                "Give this job a file of its own with -o, or pass --force.",
            )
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

    def written(self, record: Record) -> list[Path]:
        """Without new settings, an earlier config and its record stay as they are."""
        if record.has_nothing_to_tune and not self.config.exists():
            return [self.record]
        has_settings = record.status == "ok" and not record.has_nothing_to_tune
        return [self.config, self.record] if has_settings else [self.failed_record]

    def save(self, record: Record) -> Record:
        """Write the files, and return the record with a note of any copy that was kept."""
        if record.status == "ok" and not record.has_nothing_to_tune:
            text = config_text(record)
            if copy := _keep_copy(self.config):
                notes = [*record.notes, _note_of_copy(self.config, copy)]
                record = record.model_copy(update={"notes": notes})
            write_atomically(self.record, record.to_json())
            write_atomically(self.config, text)
            if _is_replaceable(self.failed_record, _is_record):
                self.failed_record.unlink(missing_ok=True)
        else:
            write_atomically(self.written(record)[0], record.to_json())
        if record.status != "inconclusive":
            self.journal.unlink(missing_ok=True)
        return record


def replace_config(path: Path, record: Record) -> str | None:
    """Return a note, if a copy of what was there had to be kept."""
    require_writable(path)
    text, copy = config_text(record), _keep_copy(path)
    write_atomically(path, text)
    return _note_of_copy(path, copy) if copy else None


def _note_of_copy(path: Path, copy: Path) -> str:
    note = f"The earlier {path} may hold what you typed, so it is kept as {copy}."
    with contextlib.suppress(UsageError):
        if secrets_in_texts([read_text(copy)]):
            note += " A secret is typed in it: export that as a variable, then delete the copy."
    return note


def _keep_copy(path: Path) -> Path | None:
    """Copy a file, unless it is just as dltune wrote it. No earlier copy is replaced."""
    if _is_replaceable(path, lambda one: is_unedited(read_text(one))):
        return None
    names = (f"{path.stem}.kept{f'-{n}' if n > 1 else ''}{path.suffix}" for n in itertools.count(1))
    copy = next(
        one
        for one in map(path.with_name, names)
        if not os.path.lexists(one) or (one.is_file() and filecmp.cmp(path, one, shallow=False))
    )
    if not copy.exists():
        copy.touch(0o600)  # a secret may have been typed into it
        shutil.copyfile(path, copy)
    return copy


def config_text(record: Record) -> str:
    written = stored(record)
    data = record.model_dump(mode="json") | {"job": written.job, "env": written.env}
    lines = [f"version: {record.version}", "dataloader:"]
    for name, value in record.dataloader.items():
        setting = f"  {dump({name: value}).strip()} "
        reason = one_line(record.reasons.get(name, ""))
        lines.append(f"{setting:<{_REASON_COLUMN}}# {reason}" if reason else setting.rstrip())
    if others := record.other_loaders:
        data["other_loaders"] = [one.model_dump(exclude={"changes"}) for one in others]
    if record.tuned_env:
        data["tuned_env"] = list(record.tuned_env)
    if record.job.command and record.changes is not None:
        data["changed"] = [change.setting for change in record.changes]
        data["tuned_from"] = {change.setting: change.before for change in record.changes}
        if own := record.baseline_gradient_accumulation:
            data["tuned_from"]["gradient_accumulation"] = own
    return marked("\n".join([*lines, dump({key: data[key] for key in _BLOCKS if key in data})]))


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


def remember_variables(record: Record, path: Path) -> None:
    """Only the config beside an old record shows which of its values came from `!env`."""
    config = path.with_name(re.sub(r"(\.failed|\.run(\.\d+)?)?\.\w+$", "", path.name) + ".yaml")
    with contextlib.suppress(UsageError):
        templates = Document.parse(read_text(config), str(config), allows_unset=True).templates
        for leaf in leaves({"job": record.job.stored(), "env": record.env}):
            if leaf.path in templates and MASK not in leaf.text and "${" not in leaf.text:
                remember(leaf.name, leaf.text)


def secret_findings(record: Record) -> Iterator[Finding]:
    for name, place in stored(record).moved.items():
        message = f"The secret in {place} is not stored. The file reads it with `!env {name}`."
        if name in os.environ:
            remedy = f"{name} holds it here. Export it wherever else this job is checked or tuned."
            yield Cause("secret", message, remedy, severity="info").finding()
        else:
            remedy = f"Before you check this job, set it to that secret: {shell.assignment(name)}"
            yield Cause("secret", message, remedy, severity="warning").finding()
