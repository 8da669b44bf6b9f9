"""Passing on to the command each signal that was sent to dltune alone."""

import contextlib
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
ENDING = PASSED_ON[:4]
_SPREAD_S = 0.05  # for a scheduler that signals a job's processes one by one


class Signals:
    """Ctrl-C, `kill -- -PGID` and Slurm reach the command by themselves, and must not come twice.

    A decoy in the same process group tells those apart: they kill it.
    """

    def __init__(self) -> None:
        self._received, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
        for number in PASSED_ON:
            if (
                signal.getsignal(number) != signal.SIG_IGN
            ):  # as under nohup: the command inherits it
                signal.signal(number, lambda *_: None)
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        self._decoy = _start_decoy()

    def wait(self, max_s: float) -> list[int]:
        """Return the signals that have come, once there are any or a child has ended."""
        is_ready = select.select([self._received], [], [], max_s)[0]
        return [n for n in self._received.recv(256) if n in PASSED_ON] if is_ready else []

    def came_to_us_alone(self) -> bool:
        if sys.platform == "win32":  # the console tells every process
            return False
        time.sleep(_SPREAD_S)
        if not (decoy := self._decoy):
            return True
        assert decoy.stdin and decoy.stdout
        with contextlib.suppress(OSError):
            decoy.stdin.write(b".")
            if not select.select([decoy.stdout], [], [], 1)[0] or decoy.stdout.read(1):
                return True
        self.close()
        self._decoy = _start_decoy()
        return False

    def close(self) -> None:
        if self._decoy:
            with self._decoy:
                self._decoy.kill()


def _start_decoy() -> "subprocess.Popen[bytes] | None":
    command, pipe = ["/bin/sh", "-c", "ulimit -c 0; exec cat"], subprocess.PIPE
    with contextlib.suppress(OSError):
        return subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return None


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A process that is forked meanwhile gets none, and so cannot report one as ours."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_as(status: int) -> int:
    """Die of the signal that killed the command, so that the shell sees the same. Or return."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        return 128 - status  # as process 1, which ignores it
    return status
