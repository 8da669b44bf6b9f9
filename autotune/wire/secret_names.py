"""Whether a value is a secret, going by the name that it was given under."""

import os
import re
from itertools import pairwise

MASK = "***"
# These two match the end of a name, once its words are joined by _.
_SERVICES = (
    "api|access|secret|private|account|auth|license|subscription|encryption|signing|master|app"
    "|client|service|storage|admin|consumer|hf|hub|wandb|openai|anthropic|kaggle|comet|aws|azure"
)
_CERTAIN = re.compile(
    r"(secrets?|passw(or)?ds?|pass_?phrase|(\b|_)(pwd?|creds)|credentials?|authorization"
    rf"|webhook(_url)?|(\b|_)({_SERVICES})_?keys?(_id)?|(\b|_)({_SERVICES}|bearer|refresh)_?token"
    r"|^token|(db|sql|pg|redis|ftp|smtp|ssh|user|admin|proxy)_?(pass|pwd?)|^cookie)$"
)
_DOUBTFUL = re.compile(
    r"(keys|pass|pwd|auth|(\b|_)(sig|sas|pat|jwt|salt)|signature|cookies?|dsn|tokens|bearer)$"
)
_SWITCH = re.compile(r"(use|no|with|without|ask|add|has|is|enable|disable|require|skip)_")
_OF_A_TOKENIZER = re.compile(
    r"(\b|_)(pad|padding|eos|bos|eot|unk|sep|cls|mask|start|end|stop|special|class|image|video"
    r"|audio|per|placeholder|blank|first|last|next|max|min|num|prefix|lang|delimiter)_?tokens?$"
)
_OF_A_TABLE = re.compile(
    r"(\b|_)(sort|label|image|img|text|target|input|output|feature|mask|metric|monitor|column|index"
    r"|group|partition|cache|object|blob|public|dict|checkpoint|ckpt|split)_?keys?$"
)
_WITHIN = re.compile(r"(\b|_)(secrets?|password|credentials|api_?key)_")
_WITHIN_A_VARIABLE = re.compile(r"(\b|_)(token|key)_")
_ABOUT_ONE = re.compile(r"_(file|path|dir|ids?|name|type|env|var|url|uri|arn|host|region|user)$")

_NO_SECRET = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|auto|anon|(google_)?default|cloud|cache|prompt"
    r"|cls|char|word|bpe|subword|patch|mean)|[01]|\d*\.\d+|\de-\d+"
    r"|\W*|(-[A-Za-z]|--[a-z][a-z0-9_.-]*)(=.*)?|<[^<>]*>|\[[A-Za-z_]*\]|%\(?\w*\)?s|%\w+%"
    r"|\$[A-Z_][A-Z0-9_]*|\$\{.*|\$\(.*|\{([A-Z0-9_]*|[a-z_][a-z_.]*\d?)([}\[(!:].*)?"
)
_PATH = re.compile(
    r"(\.{1,2}|~|[A-Za-z]:|\$\{?\w+\}?)[/\\].*|/[\w.@ -]+/[\w./@ -]*"
    r"|[\w./\\-]+\.(json|ya?ml|toml|txt|pem|key|crt|p12|env|ini|cfg|tar|csv|pt|png|jpg|py)"
)
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_WORD = re.compile(r"[A-Za-z]+|\d+[a-z]*|[A-Z]?[a-z]+\d{1,4}[a-z]{0,2}")  # such as imagenet21k
_LONG_PIECE, _RANDOM_CHANGES = 20, 0.45


def looks_random(text: str) -> bool:
    """Whether case and digits alternate as in a generated key. In a hash or a name, they do not."""
    kinds = [(c.isupper(), c.isdigit()) for c in text if c.isalnum()]
    if len(kinds) < _LONG_PIECE or len(set(kinds)) < 3:
        return False
    return sum(a != b for a, b in pairwise(kinds)) >= _RANDOM_CHANGES * len(kinds)


def is_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) and ("." in text or not looks_random(text))


def opaque_pieces(text: str) -> list[str]:
    """Return the runs of letters and digits that are no words."""
    pieces = re.findall(rf"{_UUID}|[A-Za-z0-9]{{8,}}", text)
    return [one for one in pieces if len(one) >= _LONG_PIECE or not _WORD.fullmatch(one)]


def is_opaque(text: str) -> bool:
    """Whether this reads like a key or password, and not like a word, a column or a path."""
    has_symbols = len(text) >= 8 and re.search(r"\w[!#$%&@^]", text) and " " not in text
    return bool(has_symbols or opaque_pieces(text)) and not is_path(text)


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _is_harmless(words: str, value: str) -> bool:
    if words.endswith("pwd") and value.startswith("/"):  # the working folder
        return True
    is_count = value.isdecimal() and len(value) < 4 and "pass" not in words
    return bool(is_count or _NO_SECRET.fullmatch(value) or is_path(value))


def is_named_secret(name: str, value: str) -> bool:
    """A name that may mean something else, such as `key`, counts only with an opaque value."""
    words = _words(name)
    if _OF_A_TOKENIZER.search(words) or _is_harmless(words, value):
        return False
    if _OF_A_TABLE.search(words):
        return looks_random(value)
    if _CERTAIN.search(words):
        return is_opaque(value) or not _SWITCH.match(words)
    is_variable = bool(re.fullmatch(r"[A-Z0-9]+(_[A-Z0-9]+)+", name))
    if words.endswith("token") or (is_variable and words.endswith(("_pass", "_pat"))):
        return not re.fullmatch(r"[a-z_]{1,7}", value)
    if words.endswith("key"):
        return _is_secret_key(value, is_variable)
    if words == "pass":
        return not (value.isalpha() or value.isdecimal())
    is_within = _WITHIN.search(words) or (is_variable and _WITHIN_A_VARIABLE.search(words))
    is_doubtful = _DOUBTFUL.search(words) or (is_within and not _ABOUT_ONE.search(words))
    return bool(is_doubtful) and is_opaque(value) and "://" not in value  # a URL has a shape


def without_own_variables(text: str) -> str:
    """Mask what the user's code has put into this process's environment, as from a .env file.

    dltune's own process never sees those values. It masks all else, mere words included.
    """
    for name, value in sorted(os.environ.items(), key=lambda one: -len(one[1])):
        if len(value) >= 8 and value in text and not value.isalpha():
            text = text.replace(value, MASK) if is_named_secret(name, value) else text
    return text


def _is_secret_key(value: str, is_variable: bool) -> bool:
    """Tell it from the key of a column or of an object in a bucket."""
    if "/" in value:
        return looks_random(value) or value.endswith("=")
    if is_variable:
        return not re.fullmatch(r"[a-z]{1,7}\d*|[a-z]+_[a-z]+", value)
    return is_opaque(value) or bool(re.fullmatch(r"(?=.*\d)[A-Za-z0-9-]{16,}", value))
