"""What the source says about a variable that holds samples: its line, its bound and its purpose."""

import functools
import linecache
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from autotune.inside.loader.object_sizes import attributes

_SHUFFLING = re.compile(r"shuffl|\.(randrange|randint|integers|choice|permutation)\(", re.I)
_BUFFER_SIZE = re.compile(r"(?:[<>]=?|==) *([\w.]*buf(?:fer)?_?size)\b")


@dataclass(frozen=True)
class Usages:
    filled_at: str | None
    compared_with: tuple[str, ...]  # the numbers and dotted names that its length is compared with
    shuffles: bool


@functools.cache
def usages(variable: str, functions: tuple[CodeType, ...]) -> Usages:
    """Look for the variable in the source of these functions."""
    lines = {place: text for code in functions for place, text in _source(code).items()}
    name = rf"\b{re.escape(variable)}"
    adding = rf"{name}(\[.*\])?(\.(append\w*|extend|add|update|setdefault|put\w*|insert)\(| *\+=)"
    patterns = (rf"{adding}|{name}\[.*\] *= ", rf"{name} *(:.*)?= ")
    places = (place for one in patterns for place, text in lines.items() if re.search(one, text))
    text, size = "".join(lines.values()), rf"len\((?:\w+\.)*{re.escape(variable)}\)"
    bounds = re.findall(rf"{size} *(?:[<>]=?|==) *([\w.]+)(?![\w.]| *[-+*/(\[])", text)
    bounds += re.findall(rf"(?<![-+*/] )(?<![\w.])([\w.]+) *(?:[<>]=?|==) *{size}", text)
    shuffles = bool(_SHUFFLING.search(text))
    if shuffles and not bounds and re.search(adding, text):  # another variable counts its entries
        bounds = _BUFFER_SIZE.findall(text)
    return Usages(next(places, None), tuple(bounds), shuffles)


def _source(code: CodeType) -> dict[str, str]:
    last = max((line for _, _, line in code.co_lines() if line), default=0)
    file, numbers = code.co_filename, range(code.co_firstlineno, last + 1)
    return {f"{file}:{number}": linecache.getline(file, number) for number in numbers}


def stated_bound(found: Usages, variables: Mapping[str, Any]) -> int | None:
    """Return the largest number that the code compares the variable's length with."""
    values = (_value_of(expression, variables) for expression in found.compared_with)
    return max((value for value in values if type(value) is int), default=None)


def _value_of(expression: str, variables: Mapping[str, Any]) -> Any:
    if re.fullmatch(r"\d[\d_]*", expression):
        return int(expression)
    first, *others = expression.split(".")
    value = variables.get(first)
    for name in others:
        scopes = (attributes(value), *map(vars, type(value).__mro__))
        value = next((scope[name] for scope in scopes if name in scope), None)
    return value
