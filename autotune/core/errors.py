"""Errors: our own, and recognising torch's, CUDA's and the kernel's."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.core.units import KIB, format_size
from autotune.wire.frames import describe, format_stack
from autotune.wire.replies import Refused

if TYPE_CHECKING:
    from autotune.core.finding import Code

TMPDIR_REMEDY = "Free some space there, or set TMPDIR to another folder."
OUTPUT_REMEDY = "Free some space there, or give another folder with -o."
_MIN_FREE_BYTES = 256 * KIB
# Windows translates its messages, but not their numbers.
_COMMIT_LIMIT = r"WinError 1455|error code: <1455>|paging file is too small|0xC000012D"
# Match in this order: when pinned host memory runs out, CUDA also says "out of memory".
_PATTERNS: tuple[tuple[Code, str], ...] = (
    (
        "open-files",
        r"too many open files|received 0 items of ancdata"
        r"|unable to open shared memory object|could not duplicate a shared memory file",
    ),
    (
        "shared-memory",
        r"unable to allocate shared memory|unable to (write to|resize) file <"
        r"|insufficient shared memory|out of shared memory",
    ),
    (
        "host-memory",
        r"in pin memory thread.*out of memory|DefaultCPUAllocator|_HOST_ALLOCATION_FAILED"
        rf"|(?<!outof)MemoryError|cannot allocate memory|std::bad_alloc|0xC0000017|{_COMMIT_LIMIT}",
    ),
    (
        "device-memory",
        r"OutOfMemoryError|(CUDA|HIP|XPU|MPS backend)( error:)? out of memory"
        r"|would exceed allowed memory|CU(BLAS|DNN|FFT|SOLVER|SPARSE)_\w*ALLOC(ATION)?_FAILED",
    ),
)
_MISSING_ENGINE = r"unable to find an engine|unable to find a valid cuDNN algorithm"
_KERNEL_ASSERTION = re.compile(r"Assertion `.*` failed")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:(?:[ \t]|Traceback ).*\n)+.+")
# A traceback that the user's code caught and logged does not reach back to these.
_OUTERMOST_FRAME = re.compile(r"[/\\](multiprocessing[/\\]\w+|threading|builtin[/\\]loop)\.py")
_NATIVE_ABORT = re.compile(r"(?m)^(?:terminate called|  what\(\)|ERROR: Unexpected bus|.*ABORT$).*")


class UsageError(Exception):
    """dltune could not run: a bad option, target, file or device."""

    may_be_ours = False  # a script that is only watched might not meet it

    def __init__(
        self, message: str, remedy: str, user_traceback: str = "", location: str | None = None
    ) -> None:
        super().__init__(message, remedy, user_traceback)
        self.message, self.remedy, self.user_traceback = message, remedy, user_traceback
        self.location = location  # of the user's line that a guard stopped

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"

    def as_reply(self) -> Refused:
        is_held_back = isinstance(self, GuardRefused)
        told = self.message, self.remedy, self.user_traceback
        return Refused(*told, is_held_back, self.location, self.may_be_ours)


class LoopNotHeld(UsageError):
    """Trials cannot run inside this script's loop. It may do well if it is only watched."""

    may_be_ours = True


class GuardRefused(UsageError):
    """A guard, and not the user's code, is why a trial could not go on."""


class OutOfTime(Exception):
    """The budget ended."""


def suggest(word: str, known: Iterable[str], otherwise: str, cutoff: float = 0.6) -> str:
    """Return a remedy that names the nearest known word, if any is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"Did you mean '{nearest[0]}'?" if nearest else otherwise


@contextlib.contextmanager
def blamed_on_user(doing: str, remedy: str = "Fix the error shown above.") -> Iterator[None]:
    """Turn an error in the user's code into a UsageError that shows its traceback."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raised = describe(error)
        if isinstance(error, SystemExit):
            remedy = 'Put code that parses arguments or exits under `if __name__ == "__main__":`.'
        summary = raised.text.splitlines()[-1 if isinstance(error, SyntaxError) else 0]
        shown = f"{format_stack(raised.frames)}\n{raised.text}".strip()
        raise UsageError(f"{doing} raised {summary.rstrip('.')}.", remedy, shown) from None


def require_space(folder: Path, remedy: str) -> None:
    """Refuse a full disk, so that the user's job is not blamed for it."""
    total_bytes, _, free_bytes = shutil.disk_usage(folder)
    if total_bytes and free_bytes < _MIN_FREE_BYTES:  # some network file systems report no size
        message = f"The disk that holds {folder} is full: {format_size(free_bytes)} are free."
        raise UsageError(message, remedy)


def uncaught_errors(output: str) -> str:
    """Return the errors that ended a process or thread. Other output proves nothing."""
    tracebacks = filter(_OUTERMOST_FRAME.search, _TRACEBACK.findall(output))
    return "\n".join([*_NATIVE_ABORT.findall(output), *tracebacks])


def _mentions(pattern: str) -> Callable[[str], bool]:
    return lambda text: re.search(pattern, text, re.IGNORECASE | re.DOTALL) is not None


is_commit_limit = _mentions(_COMMIT_LIMIT)
is_missing_engine = _mentions(_MISSING_ENGINE)
# These stop a batch that is too large, but also have other causes.
is_size_ceiling = _mentions(
    rf"{_MISSING_ENGINE}|canUse32BitIndexMath|32-bit index math|less than INT_MAX elements"
)
# After these, every CUDA call in the process raises the same error, wherever it is made.
is_failed_kernel = _mentions(
    r"device-side assert|illegal memory access|illegal instruction was encountered"
    r"|CUDA error: (misaligned address|unspecified launch failure)"
)
# CUDA is known to be still usable only after the caching allocator's error.
is_recoverable_oom = _mentions(r"OutOfMemoryError")
is_pickling_error = _mentions(
    r"can(no|')t pickle|PicklingError|can't get (local object|attribute)|through inheritance"
)


def exhausted_resource(text: str) -> Code | None:
    return next((resource for resource, words in _PATTERNS if _mentions(words)(text)), None)


def kernel_assertion(output: str) -> str | None:
    found = _KERNEL_ASSERTION.search(output)
    return found[0] if found else None


def headline(text: str) -> str:
    """Return an error's own line, which torch puts last when it passes one on from a worker."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    is_passed_on = "Original Traceback" in text or "Traceback (most recent" in text
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception)\b", line)]
    return (errors[-1] if is_passed_on and errors else lines[0])[:400].rstrip(".")
