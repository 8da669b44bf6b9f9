"""Masking tokens, keys and passwords in what only people read."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

from autotune.core.finding import make_warning
from autotune.core.record import Record

MASK = "***"
_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|(?<![a-z])(pass|auth|sig)|authorization|signature"
    r"|credentials?|(api|access|secret|private|account|auth|license|wandb|subscription)[-_.]?key"
    r"(_id)?)$",
    re.I,
)
_OF_A_TOKENIZER = re.compile(
    r"(?<![a-z])(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|class|image|per|placeholder)"
    r"[-_]?token$",
    re.I,
)
_NO_SECRET = re.compile(r"true|false|none|null|\d{1,3}|\*+|-.*|\$\{?\w+\}?", re.I)
_ASSIGNED = re.compile(
    r"""(?<![\w.-])(?:(--[\w.-]{1,80}) +|([\w.-]{1,80})(?:=|['"]: ?))['"]?(?=([^\s'"&,;)]+))"""
)
_SHAPES = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|://([^\s/:@]{20,})@|[?&]key=([^\s&'\"]+)|Bearer +([\w.~+/=-]{6,})"
    r"|\b((?:hf_[A-Za-z0-9]|gh[pousr]_|github_pat_|sk-|xox[abp]-|glpat-)[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
)
_MIN_ANYWHERE, _MIN_FROM_ENVIRONMENT = 4, 8  # characters; a shorter value may be a word elsewhere


def _is_secret(name: str, value: Any) -> bool:
    is_named = _NAME.search(name) and not _OF_A_TOKENIZER.search(name)
    is_text = isinstance(value, str | int) and str(value) and not _NO_SECRET.fullmatch(str(value))
    return bool(is_named and is_text)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _ASSIGNED.finditer(text):
        if _is_secret(found[1] or found[2], found[3]):
            yield found.span(3)
    for found in _SHAPES.finditer(text):
        yield found.span(found.lastindex or 0)


def secrets_in(data: Any) -> Iterator[str]:
    """Yield what looks secret, by its name or its shape, anywhere in nested data."""
    if isinstance(data, str):
        yield from (data[start:end] for start, end in _spans(data))
    elif isinstance(data, Mapping):
        for name, value in data.items():
            yield from [str(value)] if _is_secret(str(name), value) else secrets_in(value)
    elif isinstance(data, list | tuple):
        words = [word for word in data if isinstance(word, str)]
        yield from (b for a, b in pairwise(words) if a.startswith("-") and _is_secret(a, b))
        for item in data:
            yield from secrets_in(item)


def mask(text: str, known: Collection[str] = ()) -> str:
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _MIN_ANYWHERE or text == secret:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    parts, done = [], 0
    for start, end in sorted(_spans(text)):
        parts += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join([*parts, text[done:]])


def known_secrets(*data: Any) -> set[str]:
    named = (value for name, value in os.environ.items() if _is_secret(name, value))
    return {*secrets_in(data), *(value for value in named if len(value) >= _MIN_FROM_ENVIRONMENT)}


def masked(record: Record) -> Record:
    """Return the record without the secrets of its job, wherever they have spread to."""
    known = known_secrets(record.job.args, record.job.model_args, record.job.command, record.env)

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: MASK if _is_secret(str(k), v) else hide(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(hide, value))
        return mask(value, known) if isinstance(value, str) else value

    def hidden(model: Any, *names: str) -> Any:
        return model.model_copy(update={name: hide(getattr(model, name)) for name in names})

    parts = {
        "job": hidden(record.job, "target", "command", "args", "model", "model_args"),
        "findings": [hidden(one, "message", "remedy", "stack", "file") for one in record.findings],
        "hotspots": [hidden(one, "label", "remedy") for one in record.hotspots],
        "processes": record.processes and [hidden(one, "stack") for one in record.processes],
    }
    texts = ("env", "notes", "skipped_checks", "train_command", "snippet")
    result: Record = hidden(record, *texts).model_copy(update=parts)
    return result


def warning_of_secrets(record: Record, templates: Collection[str]) -> Record:
    """Warn if the config will hold a secret. Those of ``templates`` come from the environment."""
    found = set(secrets_in(record.job.stored()))
    if record.status != "ok" or all(any(one in value for value in templates) for one in found):
        return record
    warning = make_warning(
        "secret",
        "The config holds what looks like a token, key or password, since it must stay runnable.",
        "Before you commit it, replace that value by `!env NAME`, or by `!env 'text ${NAME}'`.",
    )
    return record.model_copy(update={"findings": [*record.findings, warning]})
