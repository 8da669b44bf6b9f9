"""Starting and ending processes on Windows."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.launch.system.posix import Child, System
from autotune.wire import kernel32

assert sys.platform == "win32"
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_LAST_OUTPUT_S = 0.2


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on a 64-bit system, which torch needs."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("unused", ctypes.c_uint64 * 15),
    )


class Windows(System):
    can_signal_one_process = False  # the console tells them all
    loopback = None

    def temporary_folder(self) -> Path:
        return Path(tempfile.gettempdir()).resolve()  # the write guard knows no short names

    def socket_address(self, folder: Path) -> str | None:
        return None  # for a named pipe

    def start_python(self, arguments: Sequence[Any], env: Mapping[str, str], folder: Path) -> Child:
        # A venv's python.exe starts the real one, with another PID. Skip it, like multiprocessing.
        python = getattr(sys, "_base_executable", sys.executable)
        launcher = {"__PYVENV_LAUNCHER__": sys.executable} if python != sys.executable else {}
        return subprocess.Popen(
            [python, *arguments],
            cwd=folder,
            env={**env, **launcher},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )

    def located(self, command: Sequence[str]) -> list[str]:
        """Windows would look beside the base Python first, and so miss the venv's."""
        return [shutil.which(command[0]) or command[0], *command[1:]]

    def parent_pid(self) -> int:
        return 0  # it would never change, and asking lists every process

    def adopt_descendants(self) -> None:
        """The job's handle closes however this process ends, and that kills the rest."""
        job = kernel32.call("CreateJobObjectW", None, kernel32.job_name(os.getpid()))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        given = (ctypes.byref(limits), ctypes.sizeof(limits))
        kernel32.call("SetInformationJobObject", job, _EXTENDED_LIMITS, *given)
        kernel32.call("AssignProcessToJobObject", job, kernel32.call("GetCurrentProcess"))

    def start_logged(self, command: Sequence[str], folder: str, log: Path) -> Child:
        """Go through a pipe, since writers do not append to one file without colliding."""
        # A console takes any character. A pipe's legacy code page would raise in the script.
        env, pipe = {"PYTHONIOENCODING": "utf-8", **os.environ}, subprocess.PIPE
        child = subprocess.Popen(
            command, 0, cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        )

        def copy() -> None:
            assert child.stdout
            with log.open("ab", buffering=0) as output:
                shutil.copyfileobj(child.stdout, output)

        self._copier = threading.Thread(target=copy, daemon=True)
        self._copier.start()
        return child

    def collect_children(self, child: Child) -> int | None:
        if child.poll() is not None:
            self._copier.join(_LAST_OUTPUT_S)
        return child.returncode

    def start_beside(
        self, work: Callable[[Any], None], ignored: Sequence[int]
    ) -> tuple[Any, Callable[[float], None]]:
        ours, theirs = multiprocessing.Pipe()
        thread = threading.Thread(target=work, args=(theirs,), daemon=True)
        thread.start()
        return ours, thread.join

    def exit_as(self, status: int) -> int:
        return ctypes.c_int32(status).value  # Python exits with -1 if it is over 31 bits
