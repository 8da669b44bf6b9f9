"""A record without its secrets, and with variables in the commands and code that it gives."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any, Literal, cast, get_origin

from autotune.core.job import TEXT_KEYS, Job
from autotune.core.schema import Model, ModelT
from autotune.core.secrets.leaves import leaves, replaced
from autotune.core.secrets.masking import (
    mask,
    masked_arguments,
    masker,
    remember_those_in,
    secrets_in_texts,
)
from autotune.core.secrets.templates import Template, Templates, Variables
from autotune.wire.secret_names import MASK

if TYPE_CHECKING:
    from autotune.core.record import Record

# Programs compare these with dltune's own words, which a weak password may equal.
_OWN_WORDS = {"dataloader", "baseline", "stage", "outcome", "setting", "before", "after"}
_NO_PROSE = {*_OWN_WORDS, "job", "env", "typed_env", "train_command", "run_command", "snippet"}


@dataclass(frozen=True)
class Stored:
    """What a record's job and env are written as: each secret is an environment variable."""

    templates: Templates  # by their place in the job
    job: dict[str, Any]
    env: dict[str, str]
    moved: dict[str, str]  # the variables that stand for a value that was typed, and where it was


def stored(record: Record) -> Stored:
    job, own = record.job.stored(), record.job._templates
    own_env = {leaf.path: leaf.text for leaf in leaves({"env": record.env})}
    own = own | {path: text for path, text in own_env.items() if isinstance(text, Template)}
    variables = Variables(own.values())
    data = {key: job[key] for key in TEXT_KEYS if key in job} | {"env": record.env}
    templates = variables.templates(data, own)
    env = replaced(record.env, templates, ("env",))
    in_job = {path: one for path, one in templates.items() if path[0] != "env"}
    return Stored(in_job, replaced(job, in_job), env, variables.places)


def masked(record: Record) -> Record:
    """Return the record without secrets, wherever they have spread to."""
    job, written = record.job, stored(record)
    remember_those_in([job.stored(), record.env, record.train_command, record.run_command])
    parts = {
        "job": _masked_job(job, written.templates),
        "env": masked_arguments(written.env),
        "trials": [
            one.model_copy(update={"env": masked_arguments(one.env)}) for one in record.trials
        ],
        "train_command": record.train_command and _command(record.train_command, job, written),
        "run_command": record.run_command and _command(record.run_command, job, written),
        "snippet": record.snippet and _snippet(record.snippet, job, written),
    }
    return masked_prose(record.model_copy(update=parts))


def _masked_job(job: Job, templates: Templates) -> Job:
    texts = {key: vars(job)[key] for key in TEXT_KEYS}
    # A job that was read from a record does not know where its variables were.
    texts = masked_arguments(texts, short_at=templates if job._templates else None)
    hosts = texts["allow_network"]
    texts["allow_network"] = [MASK if MASK in host else host for host in hosts]
    if job.loader:
        file, _, line = job.loader.rpartition(":")
        texts["loader"] = f"{MASK if ('loader',) in templates else mask(file)}:{line}"
    result = job.model_copy(update=texts)
    result._templates = templates
    return result


def _command(command: list[str], job: Job, written: Stored) -> list[str]:
    """Put the job's variables into an edited copy of its command, each at its own word."""
    words: list[str] = masked_arguments(command, "command", short_at=())
    matcher = SequenceMatcher(None, job.command or [], command, autojunk=False)
    for old, new, count in matcher.get_matching_blocks():
        for n in range(count):
            words[new + n] = written.templates.get(("command", old + n), words[new + n])
    return words


def _snippet(lines: list[str], job: Job, written: Stored) -> list[str]:
    """Have the code read its secrets from the environment."""
    code = "\n".join(lines)
    for key in {path[1] for path in written.templates if path[0] == "args"}:
        given = rf"(?<=[(\s])({re.escape(f'{key}=')}|{re.escape(f'**{{{key!r}: ')})"
        pattern = rf"{given}{re.escape(repr(job.args[str(key)]))}(?=[,)}}])"
        reading = _in_python(written.job["args"][key]).replace("\\", r"\\")
        code = re.sub(pattern, rf"\g<1>{reading}", code)
    imports = ["import os"] if "os.environ" in code and "import os" not in lines else []
    return [*imports, *mask(code).split("\n")]


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _in_python(value: Any) -> str:
    found = (leaf for leaf in leaves(value) if isinstance(leaf.text, Template))
    code = {leaf.path: _Code(Template(leaf.text).in_python()) for leaf in found}
    return repr(replaced(value, code))


def _with_prose(value: Any, change: Callable[[str], object]) -> Any:
    """Change the text in every field, so that one that is added later is masked too."""
    if isinstance(value, Model):
        parts = {
            name: _with_prose(getattr(value, name), change)
            for name, field in type(value).model_fields.items()
            if name not in _NO_PROSE and get_origin(field.annotation) is not Literal
        }
        return value.model_copy(update=parts)
    if isinstance(value, dict):
        return {key: _with_prose(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_prose(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def masked_prose(model: ModelT) -> ModelT:
    """Return a finding, or any model, without secrets in its sentences."""
    texts: list[str] = []
    _with_prose(model, texts.append)
    return cast(ModelT, _with_prose(model, masker(secrets_in_texts(set(texts)))))
