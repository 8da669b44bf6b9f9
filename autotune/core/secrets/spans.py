"""Where the secrets are in a text: after a name that says so, or wherever they have a shape."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autotune.wire.secret_names import is_named_secret, is_opaque, looks_random

Judge = Callable[[str, str], bool]  # whether a value is secret under a name


class Span(NamedTuple):
    start: int
    end: int
    name: str = ""  # that it was given under


_NAME = r"[-+]{0,2}[A-Za-z_][\w.-]{0,80}"
_LEADING_NAME = re.compile(rf"({_NAME})(?:=|: +)")
_MAX_NESTING = 3  # as in --set=db.password=VALUE
_ASSIGNMENT = re.compile(
    rf"""(?<![\w.-])(?P<name>{_NAME})(?P<quote>\\?['"]\]?)?"""
    r"""(?P<sign>(?:: *str)? *=(?!=) *|: *|(?<=['"]), *| +)"""
)
_QUOTED = re.compile(r"""[bfru]{0,2}(\\?['"])(?![\s,)]|\.\w+\()((?:\\.|.)*?)(?:\1|$)""", re.M)
_SCHEME = re.compile(r"(?i:bearer|basic|token|key|apikey|digest) +")
_REST_OF_LINE = re.compile(r"""[^\n'"]+""")
_BARE = re.compile(r"""[^\s'"]+""")
_BARE_AFTER = {
    "?": re.compile(r"""[^\s'"&#]+"""),
    "&": re.compile(r"""[^\s'"&#]+"""),
    ";": re.compile(r"""\{[^}]*\}|[^\s'";]+"""),
}
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*|[(\[{].*|[a-z_]+(\.[A-Za-z_]+)+")
_USER_FLAGS = ("-u", "--user", "--proxy-user", "--auth", "--login", "auth")
_USER_AND_PASSWORD = re.compile(r"[\w.@-]+:(?!//)(.+)")
_SHAPES = [
    (
        "password",
        r"""://[^\s/:@'"]*:(?!\d{1,5}[/?#])([^\s'"]{1,2000}?)@(?=[^\s@/'"]*(?:[/\s'"]|$))""",
    ),
    ("token", r"://([\w.~%-]{20,})@"),
    ("token", r"\bBearer +((?![a-z]+\b)[\w.~+/=-]{6,})"),
    ("token", r"(?<![A-Za-z0-9])((?:hf_|gh[pousr]_|gsk_|r8_|npm_|dapi)[A-Za-z0-9]{20,})"),
    (
        "token",
        r"(?<![\w-])((?:github_pat_|sk-|sk_live_|xox[bp]-|glpat-)(?=[\w-]*\d)[\w-]{20,})",
    ),
    ("token", r"(?<![\w-])((?:AIza|ya29\.|pypi-AgE|wandb_v1_)[\w-]{30,})"),
    ("token", r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    ("access_key", r"\b(A[KS]IA[A-Z0-9]{16})\b"),
    ("private_key", r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))"),
    ("webhook", r"/services/T\w+/B\w+/(\w+)"),
    ("webhook", r"/(?:api/webhooks/\d+/|bot\d+:|webhookb2/)([\w@/-]{8,})"),
    ("password", r"""(?i:auth|login|credentials?)['"]? *[=:]? *\([^,()]+, *b?['"]([^'"\n]+)"""),
]
_SHAPE_PATTERNS = [(name, re.compile(pattern)) for name, pattern in _SHAPES]
_LITERAL = re.compile(r"""['"]([\w+/=-]{20,})(?=['"]|\.\.\.)""")
_URL_PATH = re.compile(r"""://[^\s/'"]+/([^\s'"]+)""")


def in_text(text: str, is_secret: Judge) -> Iterator[Span]:
    """Search a message, a line of code or a whole command, where a value's end must be guessed."""
    done = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() >= done and (span := _assigned(text, assignment, is_secret)):
            done = span.end
            yield span
    for name, pattern in _SHAPE_PATTERNS:
        for found in pattern.finditer(text):
            if is_named_secret("password", found[1]):  # and so no placeholder
                yield Span(*found.span(1), name)


def in_argument(name: str, value: str, is_secret: Judge) -> Iterator[Span]:
    """Search one value, such as a word of a command. A secret in it may hold any character."""
    is_line = re.fullmatch(r"-l?c|--wrap", name) or re.search(r"[;\s]\w+=", value)
    start = 0
    for _ in range(_MAX_NESTING):
        if span := _in_value(name, value[start:], is_secret):
            yield _moved(span, start)
            return
        if is_line or not (inner := _LEADING_NAME.match(value, start)):
            break
        name, start = inner[1], inner.end()
    yield from in_text(value, is_secret)


def generated_keys(text: str) -> Iterator[Span]:
    """Find what only its randomness gives away. That is enough to hide it, but not to store it."""
    for found in _LITERAL.finditer(text):
        if looks_random(found[1]):
            yield Span(*found.span(1))
    for url in _URL_PATH.finditer(text):
        for part in re.compile(r"[\w%-]+").finditer(text, *url.span(1)):
            if looks_random(part[0]):
                yield Span(*part.span())


def merged(spans: list[Span]) -> list[Span]:
    """Return the spans in order, with those that overlap made one."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda one: (one.start, -one.end, not one.name)):
        if result and span.start < result[-1].end:
            result[-1] = result[-1]._replace(end=max(span.end, result[-1].end))
        else:
            result.append(span)
    return result


def _moved(span: Span, by: int) -> Span:
    return Span(span.start + by, span.end + by, span.name)


def _in_value(name: str, value: str, is_secret: Judge) -> Span | None:
    login = _USER_AND_PASSWORD.fullmatch(value) if name in _USER_FLAGS else None
    if login and not re.fullmatch(r"\d+|root|users|main", login[1]):  # as in docker's 1000:1000
        return Span(*login.span(1), "password") if is_secret("password", login[1]) else None
    scheme = _SCHEME.match(value)
    start = scheme.end() if scheme else 0
    return Span(start, len(value), name) if is_secret(name, value[start:]) else None


def _assigned(text: str, assignment: re.Match[str], is_secret: Judge) -> Span | None:
    name, sign, start = assignment["name"], assignment["sign"], assignment.end()
    is_flag, is_listed = name.startswith("-"), sign.startswith(",")
    if sign.isspace() and not is_flag:
        return None
    if quoted := _QUOTED.match(text, start):
        start, value = quoted.start(2), quoted[2]
        is_pair = text.endswith("(", 0, assignment.start() - 1)  # such as getenv(name, default)
        if is_listed and not is_flag and (not is_pair or re.fullmatch(r"[A-Za-z_]*", value)):
            return None  # a list of names
    elif is_listed or not (value := _bare_value(text, assignment)):
        return None
    span = _in_value(name, value, is_secret)
    return span and _moved(span, start)


def _bare_value(text: str, assignment: re.Match[str]) -> str | None:
    """Return a value that has no quotes, unless it is code or prose."""
    name, sign = assignment["name"], assignment["sign"]
    before = text[assignment.start() - 1 : assignment.start()]
    is_header = sign.startswith(":") and name.lower().endswith(("authorization", "cookie"))
    pattern = _REST_OF_LINE if is_header else _BARE_AFTER.get(before, _BARE)
    if not (found := pattern.match(text, assignment.end())):
        return None
    if is_header or before in _BARE_AFTER:
        return found[0]
    value = found[0].rstrip(",;.:)]}")
    if re.search(r";\w+=", value):  # the first field of a connection string
        value = value.partition(";")[0]
    is_in_command = name.startswith("-") or (name.isupper() and sign == "=")
    if not is_in_command and _is_code_or_prose(assignment, before, value, found[0][len(value) :]):
        return None
    return value


def _is_code_or_prose(assignment: re.Match[str], before: str, value: str, after: str) -> bool:
    """Whether this is like `f(token=token)` or `Bad token: expired`."""
    name, sign = assignment["name"], assignment["sign"]
    if _CODE.fullmatch(value) or (sign == ":" and "/" in value):
        return True
    if not re.fullmatch(r"[A-Za-z_]+\d?", value) or is_opaque(value):
        return False
    if "=" not in sign:
        return not (before == "{" or "-" in name or "}" in after)  # a mapping, or a header
    return sign != "=" or before == "(" or after.startswith((",", ")"))
