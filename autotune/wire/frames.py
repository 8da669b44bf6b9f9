"""Stacks and exceptions as plain data, and telling the user's code from the rest."""

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from autotune.wire.secret_names import without_own_variables

_TRIAL_CODE = str(Path(__file__).parents[1] / "inside")
_SHARED_CODE = [str(Path(__file__).parents[1] / name) for name in ("traffic", "wire")]
# The guards stand between the user's code and the system, and are no part of either's stack.
GUARD_CODE = tuple(str(Path(_TRIAL_CODE, name)) for name in ("network", "files", "patching.py"))
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib"))
_MAX_FRAMES_SHOWN = 12
_MAX_TEXT_CHARACTERS = 4000


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Raised:
    text: str  # type and message, with those of its causes
    frames: tuple[Frame, ...]  # outermost first
    exit_status: int | None = None  # for SystemExit


def describe(error: BaseException) -> Raised:
    """Return an exception as plain data. A signal or an OOM may show only in its causes."""
    chain = [error]
    while len(chain) < 3 and (cause := chain[-1].__cause__):
        chain.append(cause)
    texts = ("".join(traceback.format_exception_only(link)).strip() for link in chain)
    text = without_own_variables("\n".join(texts))
    if len(text) > _MAX_TEXT_CHARACTERS:
        half = _MAX_TEXT_CHARACTERS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    frames = tuple(
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return Raised(text, frames, _exit_status(error))


def _exit_status(error: BaseException) -> int | None:
    if not isinstance(error, SystemExit):
        return None
    return error.code if isinstance(error.code, int) else int(error.code is not None)


def installed_package(frame: Frame) -> str | None:
    found = re.findall(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)", frame.file)
    found = found or re.findall(r"^(\w+)/.*\.(?:pyx|pxi)$", frame.file)  # as Cython names its files
    return found[-1] if found else None


def is_internal(frame: Frame) -> bool:
    """Whether the frame is in dltune, torch or the standard library."""
    if frame.file.startswith((_TRIAL_CODE, *_SHARED_CODE, "<")):
        return True
    if package := installed_package(frame):
        return package == "torch"
    return os.path.normcase(frame.file).startswith(_STANDARD_LIBRARY)


@functools.cache
def is_users_file(file: str) -> bool:
    frame = Frame(file, 0, "")
    return not (is_internal(frame) or installed_package(frame))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it gives, and so keeps old values alive."""
    given = frame.f_locals
    variables = dict(given)
    if type(given) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        given.clear()
    return variables


def running_frames() -> list[FrameType]:
    """Return the frames of the caller's callers, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def frames_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """Return the stack that leads to a running frame, outermost first."""
    stack = traceback.walk_stack(frame)
    return tuple(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack)[::-1]


def definition_of(function: Any) -> str | None:
    """Return the ``file:line`` of a function, or of what a partial or a callable object runs."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def arose_in_whole_run(frames: Sequence[Frame]) -> bool:
    """Whether the code that shortens a script's epochs, and no code of the user's, came last."""
    last = next(
        (f for f in reversed(frames) if f.file.startswith(_TRIAL_CODE) or not is_internal(f)), None
    )
    return bool(
        last
        and Path(last.file).parent == Path(_TRIAL_CODE, "script", "own_epochs")
        and last.function != "length"
    )


def user_location(frames: Sequence[Frame]) -> str | None:
    """Return the innermost ``file:line`` of the user's own code, or else of a library's."""
    foreign = [frame for frame in frames if not is_internal(frame)]
    own = [frame for frame in foreign if not installed_package(frame)] or foreign
    return f"{own[-1].file}:{own[-1].line}" if own else None


def is_at(location: str, wanted: str) -> bool:
    """Whether a ``file:line`` is the one that a user means, who may leave out its folders."""
    file, _, line = location.rpartition(":")
    wanted_file, _, wanted_line = wanted.rpartition(":")
    is_same = Path(file).resolve() == Path(wanted_file).resolve() or Path(file).match(wanted_file)
    return is_same and line == wanted_line


def format_stack(frames: Sequence[Frame]) -> str:
    """Return the stack as Python prints it, from where dltune last handed over to other code."""
    frames = [frame for frame in frames if not frame.file.startswith(GUARD_CODE)]
    start = max((n + 1 for n, f in enumerate(frames) if f.file.startswith(_TRIAL_CODE)), default=0)
    shown = [frame for frame in frames[start:] if not frame.file.startswith("<frozen")]
    if len(shown) > _MAX_FRAMES_SHOWN:
        shown = [frame for frame in shown[:-1] if not is_internal(frame)] + shown[-1:]
    lines = []
    for frame in shown[-_MAX_FRAMES_SHOWN:]:
        lines.append(f'File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := source_line(frame):
            lines.append(f"  {source}")
    return "\n".join(lines)


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()
