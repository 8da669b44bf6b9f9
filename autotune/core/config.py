"""dltune.yaml: the settings, the job that they are for, and what was measured."""

from __future__ import annotations

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue, PlainValidator, field_validator, model_validator

from autotune.core.job import Job, Positive, StartMethod, Whole, refuse_worker_settings
from autotune.core.record import Machine, Measured, StoredMark
from autotune.core.schema import FORMAT_VERSION, BadKey, Model, refuse_newer_format, validate
from autotune.core.yaml_text import Document, KeyPath
from autotune.wire.heartbeat import MAX_WORKERS

_THREAD_POOL_OWNERS = ("numpy", "torch", "cv2")
_MAY_BE_NONE = ("batch_size", "prefetch_factor", "multiprocessing_context")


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


class Config(Model):
    """A loaded dltune.yaml. ``DataLoader(dataset, **config.dataloader)`` works as is."""

    version: Positive = FORMAT_VERSION
    dataloader: Annotated[dict[str, Any], PlainValidator(_loader_arguments)] = Field(
        default_factory=dict
    )
    gradient_accumulation: Positive = 1
    env: dict[str, str] = Field(default_factory=dict)
    job: Job = Field(default_factory=Job)
    changed: list[str] | None = None  # the settings that differ from the script's own
    tuned_from: dict[str, JsonValue] | None = None  # the script's own values of those
    tuned_loader: StoredMark | None = None
    measured: Measured = Field(default_factory=Measured)
    machine: Machine = Field(default_factory=Machine)

    @field_validator("env")
    @classmethod
    def _usable_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
                raise BadKey(name, "not an environment variable. Use letters, digits and _")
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


def stated_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.dataloader.items() if value is not None}


def load(path: str | os.PathLike[str] = "dltune.yaml") -> Config:
    """Read a config file. This imports neither torch nor the code that the file names."""
    file = Path(path)
    if not file.exists() and Path(f"{file}.yaml").exists():  # as `profile -o NAME` wrote it
        file = Path(f"{file}.yaml")
    document = Document.read(file)
    refuse_newer_format(document.data, document.name)

    def name_key(keys: KeyPath) -> str:
        return f"{document.place(keys)}: {'.'.join(map(str, keys)) or 'top level'}"

    config = validate(Config, {} if document.data is None else document.data, name_key)
    config.job._templates = document.templates
    return config
