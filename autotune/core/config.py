"""dltune.yaml: the settings, their job and what was measured, and whether the file is whole."""

from __future__ import annotations

import os
import re
import sys
import warnings
import zlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PlainValidator,
    field_validator,
    model_validator,
)

from autotune.core.errors import UsageError
from autotune.core.job import TEXT_KEYS, Job, Positive, StartMethod, Whole, refuse_worker_settings
from autotune.core.record import Machine, Measured, StoredMark
from autotune.core.schema import FORMAT_VERSION, Model, WithVariables, refuse_newer_format, validate
from autotune.core.secrets.leaves import KeyPath, replaced
from autotune.core.secrets.masking import refusals_masked, remember_those_in
from autotune.core.secrets.templates import VARIABLE_NAME
from autotune.core.units import BadValue
from autotune.core.yaml_text import Document, read_text, typed
from autotune.wire.heartbeat import MAX_WORKERS
from autotune.wire.times import Role

_THREAD_POOL_OWNERS = ("numpy", "torch", "cv2")
_MAY_BE_NONE = ("batch_size", "prefetch_factor", "multiprocessing_context")
# Both marks are comments, so a file that a tool has stripped of comments opens as a typed one.
_FIRST_LINE = "# Written by dltune. Edit it, but keep the last line, which shows that it is whole."
_START = re.compile(r"^\s*#\s*Written by dltune\. Edit", re.MULTILINE)
_END = re.compile(r"#\s*End of dltune's file \(([0-9a-f]{8})\)")

# Files from before those marks are known by their layout.
_UNMARKED_START = "version: 1\ndataloader:\n"
_UNMARKED_REASON = re.compile(r"(?=  \w+: \w+ +#).{32}#")
_UNMARKED_BLOCKS = ["version", "dataloader", "gradient_accumulation", "env", "job"]
_UNMARKED_LAST_LINE = re.compile(r"^    torch: \S", re.MULTILINE)


class _LoaderArguments(Model):
    batch_size: Positive | None = None
    num_workers: Annotated[Whole, Field(le=MAX_WORKERS)] = 0
    pin_memory: bool = False
    persistent_workers: bool = False
    prefetch_factor: Positive | None = None
    multiprocessing_context: StartMethod | None = None
    drop_last: bool = False
    in_order: bool = True

    @model_validator(mode="after")
    def _accepted_by_torch(self) -> _LoaderArguments:
        if not self.num_workers:
            names = ("persistent_workers", "prefetch_factor", "multiprocessing_context")
            refuse_worker_settings(self, names)
        return self


def _loader_arguments(data: Any) -> dict[str, Any]:
    arguments = _LoaderArguments.model_validate(data).model_dump()
    stated = [key for key in data if data[key] is not None or key in _MAY_BE_NONE]
    return {key: None if data[key] is None else arguments[key] for key in stated}


def _unquoted(own: dict[str, JsonValue]) -> dict[str, JsonValue]:
    return {key: typed(value) if isinstance(value, str) else value for key, value in own.items()}


class LoaderEntry(Model):
    """A loader of a script's besides the training loader, and the settings that `run` gives it."""

    role: Role
    location: str = ""
    tuned_loader: StoredMark
    dataloader: Annotated[dict[str, Any], PlainValidator(_loader_arguments)]
    tuned_from: Annotated[dict[str, JsonValue], AfterValidator(_unquoted)] = Field(
        default_factory=dict
    )

    @field_validator("dataloader")
    @classmethod
    def _keeps_its_batches(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments.keys() & {"batch_size", "drop_last"}:
            raise BadValue(
                "only the training loader's can be changed", "Set it in the script.", name
            )
        return arguments


class Config(WithVariables):
    """A loaded dltune.yaml. ``DataLoader(dataset, **config.dataloader)`` works as is."""

    version: Positive = FORMAT_VERSION
    dataloader: Annotated[dict[str, Any], PlainValidator(_loader_arguments)] = Field(
        default_factory=dict
    )
    gradient_accumulation: Positive = 1
    env: dict[str, str] = Field(default_factory=dict)
    tuned_env: list[str] | None = None  # those of `env` that dltune chose; the rest were typed
    job: Job = Field(default_factory=Job)
    changed: list[str] | None = None  # the settings that differ from the script's own
    # The script's own values of those.
    tuned_from: Annotated[dict[str, JsonValue], AfterValidator(_unquoted)] | None = None
    tuned_loader: StoredMark | None = None
    other_loaders: list[LoaderEntry] = Field(default_factory=list)
    measured: Measured = Field(default_factory=Measured)
    machine: Machine = Field(default_factory=Machine)

    @field_validator("env")
    @classmethod
    def _usable_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not VARIABLE_NAME.fullmatch(name) or "\0" in value:
                raise BadValue("not an environment variable", "Use letters, digits and _.", name)
        return env

    def apply_env(self) -> None:
        """Set the variables in ``env``. Call this before importing NumPy or torch."""
        changed = [name for name, value in self.env.items() if os.environ.get(name) != value]
        too_early = [module for module in _THREAD_POOL_OWNERS if module in sys.modules]
        os.environ.update(self.env)
        if changed and too_early:
            warnings.warn(
                f"{', '.join(changed)} may have no effect, because {too_early[0]} is already "
                "imported. Call apply_env() before that import.",
                RuntimeWarning,
                stacklevel=2,
            )


def stated_settings(config: Config | LoaderEntry) -> dict[str, Any]:
    return {key: value for key, value in config.dataloader.items() if value is not None}


def written_env(config: Config) -> dict[str, str]:
    """Return ``env`` as the file has it, with a Template for each !env."""
    env: dict[str, str] = replaced(config.env, config._templates, ("env",))
    return env


def typed_env(config: Config) -> dict[str, str]:
    """Return the part of ``written_env`` that is the user's own. dltune only ever sets a 1."""
    tuned = config.tuned_env or ()
    return {k: v for k, v in written_env(config).items() if k not in tuned or v != "1"}


def load(path: str | os.PathLike[str] = "dltune.yaml") -> Config:
    """Read a config file. This imports neither torch nor the code that the file names.

    A variable that `!env` names for ``env`` or the job is needed only once that key is read.
    """
    with refusals_masked():
        config = _read(located(Path(path)))
    config.withhold_unset()
    config.job.withhold_unset()
    return config


def read_config(path: Path) -> Config:
    """Read a file for a command. One that runs the job must call its ``require_variables``."""
    config = _read(located(path))
    config.require_variables()
    return config


def located(path: Path) -> Path:
    """Find a file that `profile -o NAME` wrote by that name too."""
    with_suffix = Path(f"{path}.yaml")
    return with_suffix if not path.exists() and with_suffix.exists() else path


def _read(file: Path) -> Config:
    text = read_text(file)
    refuse_cut(text, str(file))
    document = Document.parse(text, str(file), allows_unset=True)
    refuse_newer_format(document.data, document.name)
    _refuse_empty(document)
    for path, error in document.unset.items():
        if path[:1] != ("env",) and path[:2] not in [("job", key) for key in TEXT_KEYS]:
            raise error
    remember_those_in(document.data)

    def name_key(keys: KeyPath) -> str:
        return f"{document.place(keys)}: {'.'.join(map(str, keys)) or 'top level'}"

    config = validate(Config, document.data, name_key)
    remember_those_in(config.job.command)  # now that it is split into words
    for path, template in document.templates.items():
        model, own = (config.job, path[1:]) if path[0] == "job" else (config, path)
        model._templates[own] = template
        if path in document.unset:
            model._unset[own] = document.unset[path]
    return config


def _refuse_empty(document: Document) -> None:
    data = {} if document.data is None else document.data
    if isinstance(data, dict) and all(v is None or k == "version" for k, v in data.items()):
        raise UsageError(
            f"{document.name} is empty: it holds no settings and no job.",
            "Restore it, or run `dltune profile` to write it again.",
        )


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def marked(text: str) -> str:
    return f"{_FIRST_LINE}\n{text}# End of dltune's file ({_checksum(text)})\n"


def is_unedited(text: str) -> bool:
    lines = _plain(text).splitlines(keepends=True)
    return marked("".join(lines[1:-1])) == "".join(lines)


def was_written_by_dltune(text: str) -> bool:
    return bool(_START.search(text)) or _has_unmarked_layout(_plain(text))


def refuse_cut(text: str, name: str) -> None:
    is_cut = not _END.search(text) if _START.search(text) else _is_unmarked_and_cut(_plain(text))
    if is_cut:
        raise UsageError(
            f"{name} is cut short: dltune wrote it, and its end is missing.",
            "Restore it, or run `dltune profile` again. "
            "If you shortened it yourself, delete the lines above `dataloader:`.",
        )


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n")


def _has_unmarked_layout(text: str) -> bool:
    rest = text.removeprefix(_UNMARKED_START)
    return rest != text and bool(_UNMARKED_REASON.match(rest))


def _is_unmarked_and_cut(text: str) -> bool:
    """Missing whole lines after the job pass: people delete those, and no setting is among them."""
    if re.fullmatch(rf"{_UNMARKED_START} +(\w+(:( \w* *)?)?)?", text):  # before the first reason
        return True
    if not _has_unmarked_layout(text) or _UNMARKED_LAST_LINE.search(text):
        return False
    if not text.endswith("\n") or text.endswith(":\n"):
        return True
    blocks = re.findall(r"^(\w+):", text, re.MULTILINE)
    has_whole_job = re.search(r"^  (command|optimizer): ", text, re.MULTILINE)
    return blocks == _UNMARKED_BLOCKS[: len(blocks)] and not has_whole_job
