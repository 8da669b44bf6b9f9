"""Running the command. This process only waits, so that the watcher's death changes nothing."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from autotune.core.errors import UsageError
from autotune.launch.real_run import signals
from autotune.launch.real_run.watched import ENDING, STOPPING, WatchedCommand, remove_shm_files
from autotune.launch.script_launcher import hook_variables
from autotune.wire.real_run import RUN_VARIABLE, RunPlan

# Watches until the command has ended, and returns the workers that were lost.
Watching = Callable[[WatchedCommand, Path], list[int]]
STOPPED_STATUS = 124
_GUEST = "autotune.inside.real_run.guest"
_FINISHING_S = 20.0


def run_watched(
    command: list[str],
    env: Mapping[str, str],
    plan: RunPlan,
    watching: Watching,
    tell: Callable[[str], None],
) -> int:
    """Return the command's exit status, which is negative for a signal."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="dltune-run-"))
        plan = replace(plan, folder=str(folder))
    except OSError as error:
        tell(f"The run is not watched: there is no temporary folder ({error.strerror}).")
    env = {**os.environ, **env, RUN_VARIABLE: plan.to_text()}
    env |= hook_variables(_GUEST, env)
    received = signals.Signals()
    try:
        child = _start(command, env)
        ours, theirs = multiprocessing.Pipe()
        watcher = None
        with contextlib.suppress(OSError), theirs, signals.held_back():
            if plan.folder:
                watcher = _start_watcher(watching, child.pid, theirs, ours, folder, tell)
        return _wait(child, received, ours, watcher)
    finally:
        received.close()
        if plan.folder:
            shutil.rmtree(plan.folder, ignore_errors=True)


def _start(command: list[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        remedy = "Put the whole command after --, as in: -- python train.py"
        raise UsageError(f"Cannot start '{command[0]}': {error.strerror}.", remedy) from None


def _wait(
    child: "subprocess.Popen[bytes]",
    received: signals.Signals,
    pipe: Connection,
    watcher: BaseProcess | None,
) -> int:
    while child.poll() is None:
        numbers = received.wait(1.0)
        with contextlib.suppress(OSError):
            if set(numbers) & set(signals.ENDING):
                pipe.send(ENDING)
        for number in numbers if numbers and received.came_to_us_alone() else ():
            child.send_signal(number)
    with contextlib.suppress(OSError):
        pipe.send(child.returncode)
    if watcher:
        watcher.join(_FINISHING_S)
        watcher.kill()
    with contextlib.suppress(EOFError, OSError):
        if pipe.poll() and pipe.recv() == STOPPING:
            return STOPPED_STATUS
    return child.returncode


def _start_watcher(*arguments: object) -> BaseProcess:
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    watcher = multiprocessing.get_context(method).Process(target=_watch, args=arguments)  # type: ignore[attr-defined]
    watcher.start()
    return watcher  # type: ignore[no-any-return]


def _watch(
    watching: Watching,
    pid: int,
    parent: Connection,
    parents_end: Connection,
    folder: Path,
    tell: Callable[[str], None],
) -> None:
    parents_end.close()
    signal.set_wakeup_fd(-1)
    for number in signals.PASSED_ON:  # it ends with the command
        signal.signal(number, signal.SIG_IGN)
    if hasattr(os, "setsid"):
        os.setsid()
    command = WatchedCommand(pid, parent)
    try:
        remove_shm_files(watching(command, folder) + command.ended_pids)
        shutil.rmtree(folder, ignore_errors=True)
    except Exception as error:
        tell(f"The watcher has failed, and the run goes on without it: {error!r}")
