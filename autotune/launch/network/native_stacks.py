"""Finding the Python code behind a connection that native code opens."""

import os
import re
import time
from pathlib import Path

from autotune.launch.network import seccomp
from autotune.launch.network.callers import Caller, read_proc
from autotune.monitor.stacks import parse_stack
from autotune.traffic.readers import is_in_worker, reader_of
from autotune.wire.frames import Frame, is_users_file
from autotune.wire.network import Origin, stack_signal

Stack = tuple[Frame, ...]
_POLL_S, _MAX_WAIT_S = 0.00005, 3.0


class NativeStacks:
    """The guard's hooks have each Python process write its stacks to ``path`` on a signal."""

    def __init__(self, path: Path, known: seccomp.Numbers) -> None:
        self._path, self._known = path, known
        self._hooked: set[int] = set()

    def origin(self, caller: Caller) -> Origin | None:
        """Return None for a process that has no such hooks."""
        pid, thread = caller.pid, caller.thread
        if not self._has_hooks(pid):
            return None
        own = self._stacks(pid, thread, of_all_threads=False)
        reader, is_main = reader_of(reversed(own[0])) if own else None, thread == pid
        if own and (reader or is_main):
            return Origin(reader, own[0], is_main)
        stacks = self._stacks(pid, pid, of_all_threads=True)
        if worker := next(filter(is_in_worker, stacks), None):
            return Origin(reader_of(reversed(worker)), worker)
        return Origin(None, own[0]) if own else _origin_of_native_thread(stacks)

    def _has_hooks(self, pid: int) -> bool:
        if not _is_set(pid, pid, "SigCgt", stack_signal(False)):
            return False
        if pid not in self._hooked:
            ours, files = self._path.stat(), Path(f"/proc/{pid}/fd").iterdir()
            if any(file.exists() and os.path.samestat(file.stat(), ours) for file in files):
                self._hooked.add(pid)
        return pid in self._hooked

    def _stacks(self, pid: int, thread: int, of_all_threads: bool) -> list[Stack]:
        number = stack_signal(of_all_threads)
        if _is_set(pid, thread, "SigBlk", number):
            return []
        os.truncate(self._path, 0)
        seccomp.signal_thread(self._known, pid, thread, number)
        deadline, quiet_looks = time.monotonic() + _MAX_WAIT_S, 0
        while quiet_looks < 2 and time.monotonic() < deadline:  # blocked while its handler runs
            time.sleep(_POLL_S)
            is_busy = _is_set(pid, thread, "Sig(?:Pnd|Blk)", number)
            quiet_looks = 0 if is_busy else quiet_looks + 1
        threads = self._path.read_text(errors="replace").split("\n\n")
        return list(filter(None, map(parse_stack, threads)))


def _origin_of_native_thread(stacks: list[Stack]) -> Origin:
    """It works for a dataset if that is all that the user's code is doing at the moment."""
    origins = [Origin(reader_of(reversed(stack)), stack) for stack in stacks]
    users = [one for one in origins if any(is_users_file(frame.file) for frame in one.frames)]
    others = [one for one in users if not one.reader]
    return next(iter([*others, *(one for one in origins if one.reader)]), Origin())


def _is_set(pid: int, thread: int, fields: str, number: int) -> bool:
    status = read_proc(f"{pid}/task/{thread}/status")
    masks = re.findall(rf"^{fields}:\s*(\w+)", status, re.M)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
