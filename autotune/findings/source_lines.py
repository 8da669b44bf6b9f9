"""Finding, in the user's source, the line that changes an attribute or skips a batch."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from autotune.wire.delivery import StateChange

_SETTING_UP = ("__init__", "__post_init__", "__setstate__", "setup")
_READING = re.compile(r"__(getitems?|iter|next|call)__|forward|_*(load|read|get|collate|generate)")
_IN_PLACE = re.compile(
    r"append|extend|insert|add|update|pop\w*|remove|clear|sort|reverse|setdefault|seed|\w+[^_]_"
)
_LOOPS = (ast.For, ast.While)


class _Statement(NamedTuple):
    node: ast.AST
    location: str
    function: str | None
    is_in_a_loop: bool


@functools.cache
def _statements(file: str) -> list[_Statement]:
    def walk(node: ast.AST, function: str | None, is_in_a_loop: bool) -> Iterator[_Statement]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.Call):
                yield _Statement(child, f"{file}:{child.lineno}", function, is_in_a_loop)
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                yield from walk(child, child.name, False)
            else:
                yield from walk(child, function, is_in_a_loop or isinstance(child, _LOOPS))

    try:
        return list(walk(ast.parse("".join(linecache.getlines(file))), None, False))
    except (SyntaxError, ValueError):
        return []


def _last_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else _last_name(node.value)
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _changes(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Call):
        called = _last_name(node.func) or ""
        if isinstance(node.func, ast.Attribute) and _last_name(node.func.value) == name:
            return bool(_IN_PLACE.fullmatch(called))
        is_given = any(name in (_last_name(one), getattr(one, "value", None)) for one in node.args)
        return called == f"set_{name.lstrip('_')}" or (
            called in ("shuffle", "setattr") and is_given
        )
    return name in map(_last_name, _targets(node))


def _targets(node: ast.AST) -> list[ast.AST]:
    """Return what a statement assigns to or deletes."""
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign | ast.Delete) else []
    return [part for one in targets for part in getattr(one, "elts", [one])]


def _sets_a_variable(node: ast.AST, name: str) -> bool:
    return any(isinstance(one, ast.Name) and one.id == name for one in _targets(node))


def _variables_in(node: ast.AST) -> set[str]:
    changed = _targets(node) or [node]
    return {part.id for one in changed for part in ast.walk(one) if isinstance(part, ast.Name)}


def line_that_changes(change: StateChange, by_reading: bool) -> str | None:
    """Return the likeliest ``file:line``. If none names the last attribute, try its owner."""
    statements = [one for file in change.files for one in _statements(file)]
    statements = [
        one
        for one in statements
        if one.function not in _SETTING_UP and (one.function or one.is_in_a_loop)
    ]

    def likelihood(one: _Statement) -> tuple[bool, ...]:
        reads = bool(_READING.match(one.function or ""))
        is_in_the_loop = one.is_in_a_loop and not by_reading
        names_it = not _variables_in(one.node).isdisjoint(change.variables)
        return reads == by_reading, names_it, is_in_the_loop, not isinstance(one.node, ast.Call)

    names = re.findall(r"[^\W\d]\w*", change.path)
    for position, name in reversed(list(enumerate(names))):
        found = [one for one in statements if _changes(one.node, name)]
        found = [one for one in found if not (position and _sets_a_variable(one.node, name))]
        if found and (position or len(names) == 1):
            return max(found, key=likelihood).location
    return None


def line_that_makes(change: StateChange) -> str | None:
    name = re.findall(r"[^\W\d]\w*", change.path)[-1]
    statements = (one for file in change.files for one in _statements(file))
    return next((one.location for one in statements if _changes(one.node, name)), None)


def line_that_skips(loop_location: str | None) -> str | None:
    """Return the first ``continue`` of the loop at this ``file:line``."""
    file = (loop_location or "").rpartition(":")[0]
    for one in _statements(file):
        if one.location == loop_location and isinstance(one.node, _LOOPS):
            skips = [node.lineno for node in ast.walk(one.node) if isinstance(node, ast.Continue)]
            return f"{file}:{min(skips)}" if skips else None
    return None
