"""Giving the main thread's stack on request, on a system with no signal to ask with."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from pathlib import Path

from autotune.wire.frames import frames_of
from autotune.wire.heartbeat import OUTPUT_IS_BLOCKED, request_path

_POLL_S, _STARVED_S, _WRITE_S = 0.2, 2.0, 0.2


def start_stack_thread(path: Path, descriptor: int) -> None:
    threading.Thread(target=_serve, args=(path, descriptor), name="dltune", daemon=True).start()


def _serve(path: Path, descriptor: int) -> None:
    """Native code that holds the GIL starves this thread. Then faulthandler's timer answers.

    The timer is never the first choice: it could crash on a stack that is changing.
    """
    request = request_path(path)
    with contextlib.suppress(OSError, RuntimeError):  # as when Python is exiting
        while True:
            faulthandler.dump_traceback_later(_STARVED_S, file=descriptor)
            armed_at = time.monotonic()
            time.sleep(_POLL_S)
            if time.monotonic() - armed_at > _STARVED_S:  # the timer's stack is out of date
                faulthandler.cancel_dump_traceback_later()
                path.write_bytes(b"")
            if request.exists():
                os.write(descriptor, _main_stack().encode("ascii", "backslashreplace"))
                with contextlib.suppress(OSError):
                    request.unlink()


def _main_stack() -> str:
    """Return it in faulthandler's words."""
    frames = frames_of(sys._current_frames().get(threading.main_thread().ident or 0))
    lines = [f'  File "{one.file}", line {one.line} in {one.function}' for one in frames[::-1]]
    return "\n".join(["", OUTPUT_IS_BLOCKED * _is_output_blocked(), *lines, ""])


def _is_output_blocked() -> bool:
    """A stream is locked for as long as a write lasts, so writing nothing must wait for it."""

    def write_nothing() -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):
                stream.buffer.write(b"")  # type: ignore[union-attr]

    probe = threading.Thread(target=write_nothing, daemon=True)
    probe.start()
    probe.join(_WRITE_S)
    return probe.is_alive()
