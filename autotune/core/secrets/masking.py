"""The one place where secrets are masked.

A secret spreads: the user's code puts it in a message, a path or a URL. So each one that this
process reads is remembered for as long as the process lives, and masked wherever it turns up.
"""

import contextlib
import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from autotune.core.errors import UsageError
from autotune.core.secrets import spans
from autotune.core.secrets.leaves import KeyPath, Leaf, leaves, replaced
from autotune.core.secrets.spans import Span
from autotune.wire.secret_names import MASK, is_named_secret, is_path, opaque_pieces

_MIN_WORD, _MIN_MIXED = 6, 4  # characters; what is shorter turns up elsewhere by chance
_MIN_FRAGMENT = 8
_remembered: set[str] = set()
_short: set[tuple[str, str]] = set()  # values that are masked only under their own name


def spreads(value: str) -> bool:
    """Whether this is distinctive enough to be masked wherever it stands."""
    is_mixed = bool(re.search(r"[A-Za-z]", value)) and not value.isalpha()
    return len(value.strip()) >= (_MIN_MIXED if is_mixed else _MIN_WORD)


def remember(name: str, value: str) -> None:
    """Take a value for a secret, whatever its name and shape."""
    if spreads(value):
        _remembered.add(value)
    elif value:
        _short.add((name, value))


def remember_those_in(data: Any) -> None:
    """Remember the secrets among arguments, options or the words of a command."""
    _remembered.update(filter(spreads, _secrets_among(leaves(data))))


def known_secrets() -> frozenset[str]:
    return _in_environment(tuple(os.environ.items())) | _remembered


def mask(text: str) -> str:
    """Return a message or a line of code without its secrets."""
    return _without(text, _in_text(text), known_secrets())


def masker(also: frozenset[str]) -> Callable[[str], str]:
    """Return ``mask`` for many texts, most of which are repeats."""
    known = known_secrets() | also
    return functools.cache(lambda text: _without(text, _in_text(text), known))


def masked_arguments(data: Any, name: str = "", short_at: Container[KeyPath] | None = None) -> Any:
    """Return arguments, variables or the words of a command without their secrets.

    A short value from `!env` is masked at the places ``short_at``, or else under its name.
    """
    known = known_secrets() | {*filter(spreads, _secrets_among(leaves(data, name)))}
    return _without_in_each(data, name, known, short_at)


def without_named_secrets(data: Any) -> Any:
    """Mask only what a name or shape gives away, which is the same in every process."""
    return _without_in_each(data, "", frozenset(), short_at=())


def secrets_in_texts(texts: Iterable[str]) -> frozenset[str]:
    """Return what one of these texts shows to be a secret, and another may hold unnamed."""
    found = ((text[a:b], name) for text in texts for a, b, name in _in_text(text))
    return frozenset(
        value
        for value, name in found
        if spreads(value) and not (value.isalpha() and "token" in name.lower())  # of a sentence
    )


def mask_refusal(error: UsageError) -> None:
    masked = masker(secrets_in_texts(error.args))
    texts = (error.message, error.remedy, error.user_traceback)
    error.args = tuple(map(masked, texts))
    error.message, error.remedy, error.user_traceback = error.args


@contextlib.contextmanager
def refusals_masked() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        mask_refusal(error)
        error.__context__ = None  # which loggers show, and which may quote the secret too
        raise


def occurrences(text: str, secret: str) -> Iterator[Span]:
    """A secret that could be part of a longer word counts only where it stands alone."""
    if secret not in text:
        return
    pattern = re.escape(secret)
    if len(secret) < _MIN_FRAGMENT or secret.isalpha() or secret.isdecimal():
        pattern = rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
    yield from (Span(*found.span()) for found in re.finditer(pattern, text))


def _is_secret(name: str, value: str) -> bool:
    return (name, value) in _short or is_named_secret(name, value)


def _in_text(text: str) -> list[Span]:
    return [*spans.in_text(text, _is_secret), *spans.generated_keys(text)]


def _secrets_among(found: Iterable[Leaf]) -> Iterator[str]:
    for _, name, text in found:
        yield from (text[a:b] for a, b, _ in spans.in_argument(name, text, is_named_secret))


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(filter(spreads, _secrets_among(leaves(dict(variables)))))


@functools.lru_cache(maxsize=4)
def _spellings(known: frozenset[str]) -> set[str]:
    """Return the secrets as URLs, reprs and shells write them, and their parts that are keys."""
    forms = set[str]()
    for secret in known:
        raw = secret.encode(errors="backslashreplace")
        forms |= {secret, secret.strip(), quote(raw), quote(raw, ""), quote_plus(raw)}
        forms |= {unquote(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        forms.add(shlex.quote(f"{secret} ")[1:-2])
        if not is_path(secret):
            forms.update(opaque_pieces(secret), _secrets_among(leaves(secret)))
    return set(filter(spreads, forms))


def _fragments(text: str, secret: str) -> Iterator[Span]:
    """Find a secret's start where a text was cut off, and its end where a text was cut into."""
    if len(secret) <= _MIN_FRAGMENT or is_path(secret):
        return
    if (start := text.rfind(secret[:_MIN_FRAGMENT])) >= 0:
        end = start + len(os.path.commonprefix([text[start:], secret]))  # noqa: RUF071
        if re.match(r" ?\.\.\.|\.?$|\. ", text[end : end + 4]):
            yield Span(start, end)
    if (start := text.find(secret[-_MIN_FRAGMENT:])) >= 0:
        end = start + _MIN_FRAGMENT
        if secret.endswith(tail := text[:end].rpartition("... ")[2]):
            yield Span(end - len(tail), end)


def _without_in_each(
    data: Any, name: str, known: frozenset[str], short_at: Container[KeyPath] | None
) -> Any:
    changes = {}
    for leaf in leaves(data, name):
        is_secret = _is_secret if short_at is None or leaf.path in short_at else is_named_secret
        text = _without(leaf.text, spans.in_argument(leaf.name, leaf.text, is_secret), known)
        if text != leaf.text:
            changes[leaf.path] = text
    return replaced(data, changes)


def _without(text: str, named: Iterable[Span], known: frozenset[str]) -> str:
    found = list(named)
    for secret in _spellings(known):
        found += [*occurrences(text, secret), *_fragments(text, secret)]
    for span in reversed(spans.merged(found)):
        text = text[: span.start] + MASK + text[span.end :]
    return text
