"""From a running stack to the place that a user would change."""

import ast
import functools
import linecache
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from autotune.wire.frames import GUARD_CODE, Frame, is_internal, is_users_file

_OUR_CODE = str(Path(__file__).parents[1])
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Place(NamedTuple):
    file: str = ""  # none where only torch's own code runs
    line: int = 0
    transform: str | None = None


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Return the frames between dltune's call and ``frame``, outermost first."""
    frames: list[FrameType] = []
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(_OUR_CODE):
            frames.append(frame)
        elif not code.co_filename.startswith(GUARD_CODE) and (frames or code.co_name == "run"):
            break
        frame = frame.f_back
    return frames[::-1]


@functools.cache
def _is_librarys(file: str) -> bool:
    return not is_internal(Frame(file, 0, ""))


def place_of(stack: Sequence[FrameType], ended_line: int = 0) -> Place:
    """Return the user's innermost line, or else a library's outermost.

    ``ended_line`` stands for the line of the innermost frame, which has just moved on from it.
    """
    own = (frame for frame in reversed(stack) if is_users_file(frame.f_code.co_filename))
    theirs = (frame for frame in stack if _is_librarys(frame.f_code.co_filename))
    frame = next(own, None) or next(theirs, None)
    if frame is None:
        return Place()
    line = ended_line if ended_line and frame is stack[-1] else frame.f_lineno
    return Place(frame.f_code.co_filename, line or 0, _transform(stack))


def _transform(stack: Sequence[FrameType]) -> str | None:
    """Name the innermost member of a Compose. Every library keeps them in ``transforms``."""
    members: Sequence[Any] = ()
    name = None
    for frame in stack:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_name in ("__call__", "forward") else None
        for member in members:
            if getattr(getattr(member, "func", member), "__code__", None) is code:
                name = code.co_name
            elif member is owner:
                name = type(owner).__name__
        inner = getattr(owner, "transforms", None)
        members = inner if isinstance(inner, list | tuple) else members
    return name


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):  # it has been edited since it was imported
        return []


def _around(place: Place, kinds: tuple[type, ...]) -> list[Any]:
    """Return the statements of these kinds that hold the line, outermost first."""
    found: list[Any] = [node for node in _nodes(place.file) if isinstance(node, kinds)]
    return [node for node in found if node.lineno <= place.line <= node.end_lineno]


def loop_line(place: Place) -> int | None:
    """Return where the innermost loop around a line starts, unless it is a stream's own."""
    loop = next(reversed(_around(place, _LOOPS)), None)
    if loop is None or any(isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(loop)):
        return None
    return int(loop.lineno)


def with_lines(place: Place) -> set[int]:
    """Return the lines of the ``with`` statements that a line runs under."""
    return {node.lineno for node in _around(place, (ast.With,))}
