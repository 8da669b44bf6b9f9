"""Runs a command so that it cannot change the user's files.

    python -m autotune.launch.guard.write_guard SCRATCH WORKING_FOLDER WRITABLE_AS_JSON COMMAND...

The guard that took effect is named in SCRATCH/guard.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from autotune.launch.guard.landlock import forbid_writes
from autotune.launch.guard.overlay import enter_overlay
from autotune.launch.system import system

GUARD_FILE = "guard"
OVERLAY, LANDLOCK, UNGUARDED = "overlay", "landlock", "none"


def _overlay_works(working_folder: Path, scratch: Path, writable: Sequence[Path]) -> bool:
    """Try an overlay in a child process, since one that fails halfway cannot be undone."""
    trial = scratch / "overlay-trial"
    trial.mkdir()
    if (pid := os.fork()) == 0:
        try:
            enter_overlay(working_folder, trial, writable)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def guard(working_folder: Path, scratch: Path, writable: Sequence[Path]) -> str:
    if not system.can_guard_writes:
        return UNGUARDED
    if _overlay_works(working_folder, scratch, writable):
        enter_overlay(working_folder, scratch, writable)
        return OVERLAY
    # Leave /proc and /dev writable, but not /dev if the user's own files are in it.
    kernels = [Path("/proc"), *[Path("/dev")] * (not working_folder.is_relative_to("/dev"))]
    try:
        forbid_writes([scratch, *kernels, *writable])
    except OSError:
        return UNGUARDED
    os.environ["TMPDIR"] = str(scratch)
    return LANDLOCK


def main(arguments: Sequence[str]) -> None:
    scratch, working_folder = Path(arguments[0]).resolve(), Path(arguments[1])
    name = guard(working_folder, scratch, [Path(path) for path in json.loads(arguments[2])])
    (scratch / GUARD_FILE).write_text(name)
    if name == UNGUARDED:
        sys.exit(1)
    os.chdir(working_folder)  # enter it anew, to get the overlay's view of it
    os.execvp(arguments[3], list(arguments[3:]))


if __name__ == "__main__":
    main(sys.argv[1:])
