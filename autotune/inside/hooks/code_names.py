"""Which attributes and globals a function reads and assigns, from its bytecode."""

import dis
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from autotune.wire.frames import is_users_file

_ONLY_REPORTS = re.compile(r"\s*(raise\b|print\(|(self\.)?_?(log|logger|logging|warnings)\.\w+\()")
_FILLS = re.compile(
    r"(\w+)(?=(?:\[[^=]*\])+\s*[-+*/|]?=[^=]"
    r"|(?:\[[^=]*\])*\.(?:append|appendleft|extend|add|update|setdefault|pop|popitem|popleft)\()"
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_ENDLESS_SOURCES = {"count", "cycle", "repeat"}


@dataclass(frozen=True)
class CodeNames:
    attributes: frozenset[str]  # with the texts that could be keys, or arguments of getattr
    globals: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    """A library's globals are left out, and so is what the user's code only prints or raises."""
    codes = list(_with_inner(code))
    texts = {one for inner in codes for one in _texts(inner.co_consts)}
    if not is_users_file(code.co_filename):
        return CodeNames(frozenset(texts.union(*(inner.co_names for inner in codes))))
    steps = [step for inner in codes for step in _steps_that_matter(inner)]
    attributes = texts | {step.argval for step in steps if step.opname in _ATTRIBUTE_LOADS}
    if any(map(_is_length_of_self, steps, steps[1:], steps[2:])):
        attributes.add("__len__")
    return CodeNames(
        frozenset(attributes),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        frozenset(step.argval for step in steps if step.opname in _STORES) | _filled(codes),
    )


def _filled(codes: list[CodeType]) -> set[str]:
    """Return the names of the lists and dicts that the code changes in place."""
    numbers = {number for code in codes for _, number in dis.findlinestarts(code) if number}
    lines = (linecache.getline(codes[0].co_filename, number) for number in numbers)
    return {name for line in lines for name in _FILLS.findall(line)}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _texts(constants: tuple[object, ...]) -> Iterator[str]:
    for one in constants:
        if isinstance(one, tuple):
            yield from _texts(one)
        elif isinstance(one, str) and one.isidentifier():
            yield one


def _steps_that_matter(code: CodeType) -> Iterator[dis.Instruction]:
    lines, line = dict(dis.findlinestarts(code)), None
    for step in dis.get_instructions(code):
        line = lines.get(step.offset, line)
        if not _ONLY_REPORTS.match(linecache.getline(code.co_filename, line or 0)):
            yield step


def _is_length_of_self(
    first: dis.Instruction, second: dis.Instruction, third: dis.Instruction
) -> bool:
    return (first.argval, second.argval) == ("len", "self") and "CALL" in third.opname


def is_endless(code: CodeType | None) -> bool | None:
    """Whether a generator never ends. None where its own code does not show that."""
    if not (code and code.co_flags & inspect.CO_GENERATOR):
        return None
    # The compiler leaves out the return that follows `while True`.
    if not any(
        one.opname in ("RETURN_VALUE", "RETURN_CONST") for one in dis.get_instructions(code)
    ):
        return True
    may_go_on = _ENDLESS_SOURCES.intersection(code.co_names) or not is_users_file(code.co_filename)
    return None if may_go_on else False
