"""Starts sessions of trials on an importable target, importing torch only once."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from autotune.core.clock import AwakeClock
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.core.units import format_duration
from autotune.launch.cleanup import end_descendants
from autotune.launch.guard.guard import WriteGuard
from autotune.launch.process_tree import ProcessTree
from autotune.launch.system import system
from autotune.monitor.processes import descendants
from autotune.monitor.stalls import Timeouts
from autotune.wire.messages import Briefing, Launch
from autotune.wire.replies import RankError, ScriptEnded
from autotune.wire.settings import Settings

_STATUS_WAIT_S = 1.0


def _torchrun_defaults(job: Job) -> dict[str, str]:
    defaults = {}
    if job.ranks_per_node > 1:  # as torchrun does
        defaults["OMP_NUM_THREADS"] = "1"
    if job.nnodes == 1 and job.ranks > 1 and (loopback := system.loopback):
        # One node needs no port that others can reach.
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {name: value for name, value in defaults.items() if name not in os.environ}


class TargetLauncher:
    """Owns the fork server for one environment, and has it start the ranks."""

    def __init__(self, job: Job, settings: Settings, briefing: Briefing, files: WriteGuard) -> None:
        self.job, self.settings, self.briefing = job, settings, briefing
        self.files, self.tree = files, ProcessTree()
        self.helper_pids: set[int] = set()  # ours, and no part of a real run
        self._control: Connection | None = None
        self._clock = AwakeClock()
        self._launched_at = self._clock()
        env = _torchrun_defaults(job) | dict(settings.env)
        try:
            files.start(self.tree, [sys.executable, "-m", "autotune.inside.builtin"], env)
        except BaseException:
            self.tree.close()
            raise

    @property
    def is_reusable(self) -> bool:
        return self.tree.exit_status() is None

    def launch(self, while_waiting: Callable[[], None], serial: int) -> Path:
        """Start the ranks, and return the folder that holds their heartbeats."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.tree.scratch))
        self._launched_at = self._clock()
        while self._control is None:
            if arrival := self.tree.next_arrival(0.05):
                self._control = arrival[1]
                # On Windows, a venv's python.exe stays as the parent of the real one.
                self.helper_pids = {one.pid for one in descendants(self.tree.reaper_pid)}
                self._control.send(self.job)
            while_waiting()
        import_paths = tuple(filter(None, sys.path))
        launch = Launch(self.job.given(), folder, import_paths, serial, self.briefing)
        with contextlib.suppress(OSError):  # if it has died, the wait for its ranks explains that
            self._control.send(launch)
        return folder

    def require_no_misuse(self, message: RankError | ScriptEnded) -> None:
        """Do nothing: the built-in loop reports misuse itself."""

    def require_starting(self, timeouts: Timeouts) -> None:
        """Explain a process that ended, or got stuck, before any rank had reported."""
        if (status := self.tree.exit_status()) is not None:
            problem = f"Python ended with status {status} before it could load the job."
        elif self._clock() - self._launched_at > timeouts.startup_s:
            problem = f"Python did not import torch in {format_duration(timeouts.startup_s)}."
        else:
            return
        remedy = f"Check that `{sys.executable} -c 'import torch'` works in this folder."
        raise UsageError(problem, remedy, self.tree.output_since(0).strip())

    def rank_status(self, pid: int) -> int | None:
        """Return the exit status of a rank whose connection has closed."""
        deadline = time.monotonic() + _STATUS_WAIT_S
        while time.monotonic() < deadline and self.tree.exit_status() is None:
            with contextlib.suppress(EOFError, OSError):
                if self._control and self._control.poll(0.02):
                    exited = self._control.recv()
                    if exited.pid == pid:
                        return int(exited.status)
        return self.tree.exit_status()

    def end_ranks(self) -> None:
        if self._control:  # until then there is only the fork server, still importing
            end_descendants(self.tree.reaper_pid, self.helper_pids)

    def close(self) -> None:
        self.tree.close()
        if self._control:
            self._control.close()
