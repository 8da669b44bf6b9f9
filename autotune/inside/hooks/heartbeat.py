"""Making a process report what it is doing, and its stack when it crashes or is asked."""

import _thread
import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

from autotune.wire.frames import Frame, frames_of
from autotune.wire.heartbeat import (
    JOB_CPUS_VARIABLE,
    NO_INDEX,
    OUTPUT_IS_BLOCKED,
    STACK_SIGNAL,
    STACK_THREAD,
    Heartbeat,
    HeartbeatFile,
    Phase,
    request_path,
)

_POLL_S, _STARVED_S, _WRITE_S = 0.2, 2.0, 0.2
_BACKWARD_CALL = "_engine_run_backward"


def start_heartbeat(
    heartbeats: HeartbeatFile, worker: int | None, is_guest: bool = False
) -> Heartbeat:
    """Send this process's stacks to its own file, and return its heartbeat.

    A guest leaves a trainer's own crash handler alone. It takes no signal, since one ends a wait
    in native code.
    """
    pid = os.getpid()
    path = heartbeats.stack_path(pid)
    stack_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if not (is_guest and worker is None and _has_crash_handler()):
        faulthandler.disable()  # so that enable() installs again the handlers that torch replaced
        faulthandler.enable(stack_file)
    if not STACK_SIGNAL:
        start_stack_thread(path, stack_file)
    elif is_guest:
        with contextlib.suppress(OSError, RuntimeError):  # no pipes there, or no more threads
            answer_through_pipe(path, stack_file)
    else:
        faulthandler.register(STACK_SIGNAL, stack_file)
    if worker is None:
        heartbeats.instructions.job_cpus = int(os.environ.get(JOB_CPUS_VARIABLE, 0))
    heartbeat = heartbeats.of(worker)
    heartbeat.index, heartbeat.phase, heartbeat.pid = NO_INDEX, Phase.STARTING, pid
    return heartbeat


def _has_crash_handler() -> bool:
    """Python's own, or a library's: a JVM needs SIGSEGV for its ordinary work."""
    with contextlib.suppress(OSError):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return bool(int(caught[1], 16) >> (signal.SIGSEGV - 1) & 1)
    return faulthandler.is_enabled()


def answer_through_pipe(path: Path, descriptor: int) -> None:
    """The thread sleeps until it is asked, and the ``threading`` module does not list it."""
    if sys.platform != "win32":
        request = request_path(path)
        request.unlink(missing_ok=True)  # of an earlier process with this id
        os.mkfifo(request, 0o600)
        _thread.start_new_thread(_answer, (os.open(request, os.O_RDWR), descriptor))


def _answer(requests: int, descriptor: int) -> None:
    """Each request is the time until which its answer is wanted."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(STACK_THREAD)
    with contextlib.suppress(OSError, ValueError):
        while deadlines := os.read(requests, 4096).split():
            if time.time() < float(deadlines[-1]):
                _write_main_stack(descriptor, is_output_blocked=False)


def start_stack_thread(path: Path, descriptor: int) -> None:
    threading.Thread(target=_serve, args=(path, descriptor), name=STACK_THREAD, daemon=True).start()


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
                _write_main_stack(descriptor, _is_output_blocked())
                with contextlib.suppress(OSError):
                    request.unlink()


def _main_stack() -> tuple[Frame, ...]:
    """On a GPU, a backward pass goes on in autograd's own thread, which may be compiling it."""
    stacks = {thread: frames_of(frame) for thread, frame in sys._current_frames().items()}
    main = stacks.pop(threading.main_thread().ident or 0, ())
    stacks.pop(_thread.get_ident(), None)
    if not any(frame.function == _BACKWARD_CALL for frame in main):
        return main
    return main + next(filter(_works_for_backward, stacks.values()), ())


def _works_for_backward(stack: tuple[Frame, ...]) -> bool:
    """Python has not started autograd's threads. Those of the compiler's pool wait all the time."""
    if stack and stack[0].file != threading.__file__:
        return True
    first = next((frame.file for frame in stack if "_inductor" in frame.file), None)
    return bool(first and "compile_worker" not in first)


def _write_main_stack(descriptor: int, is_output_blocked: bool) -> None:
    """Write it in faulthandler's words."""
    frames = _main_stack()
    lines = [f'  File "{one.file}", line {one.line} in {one.function}' for one in frames[::-1]]
    text = "\n".join(["", OUTPUT_IS_BLOCKED if is_output_blocked else "", *lines, ""])
    os.write(descriptor, text.encode("ascii", "backslashreplace"))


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
