"""Runs a command, and ends it and all its descendants once the supervisor is gone.

    python -m autotune.launch.reaper SCRATCH WORKING_DIRECTORY COMMAND...

The supervisor holds the other end of standard input, which closes however the supervisor ends,
SIGKILL included. The command's exit status is written to SCRATCH/status.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from autotune.launch.cleanup import end_descendants, remove_scratch
from autotune.launch.last_reads import let_reads_finish

STATUS_FILE, OUTPUT_FILE = "status", "output"
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.1


def _collect_children(child: subprocess.Popen[bytes]) -> int | None:
    """Collect every child that has ended, adopted ones too. Return the command's status."""
    if sys.platform != "linux":
        return child.poll()
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
    return child.returncode


def reap(scratch: Path, directory: str, command: list[str]) -> None:
    supervisor, finished = os.getppid(), threading.Event()
    if sys.platform == "linux":  # adopt orphans, even those that have left the process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: finished.set())

    def wait_for_supervisor() -> None:
        os.read(0, 1)
        finished.set()

    threading.Thread(target=wait_for_supervisor, daemon=True).start()
    with (scratch / OUTPUT_FILE).open("ab") as output:
        # Keep its input open and empty, so that a prompt hangs as it would in a terminal.
        child = subprocess.Popen(
            command, cwd=directory, stdin=subprocess.PIPE, stdout=output, stderr=output
        )
    status = None
    while not finished.wait(_POLL_S) and os.getppid() == supervisor:
        if (collected := _collect_children(child)) != status:
            status = collected
            (scratch / STATUS_FILE).write_text(str(status))
    with contextlib.suppress(OSError):  # they must be ended whatever happens
        let_reads_finish(scratch, os.getpid())
    end_descendants(os.getpid())
    _collect_children(child)


if __name__ == "__main__":
    try:
        reap(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    finally:
        remove_scratch(Path(sys.argv[1]))
