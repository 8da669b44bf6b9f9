"""Starts the user's own training script as one session of trials."""

import json
import os
import pickle
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from autotune.core import placeholders, shell
from autotune.core.clock import AwakeClock
from autotune.core.disk import TMPDIR_REMEDY, require_space
from autotune.core.error_text import exhausted_resource
from autotune.core.errors import GuardRefused, UsageError
from autotune.core.job import Job
from autotune.core.units import counted, format_duration, format_size
from autotune.diagnose.circumstances import STEP_PHASES
from autotune.launch.cleanup import end_descendants
from autotune.launch.guard import write_guard
from autotune.launch.guard.copies import large_copy
from autotune.launch.network.guard import NetworkGuard
from autotune.launch.process_tree import PACKAGE_ROOT, ProcessTree
from autotune.launch.startup_hook import hook_variables
from autotune.monitor.processes import descendants
from autotune.monitor.stalls import Timeouts
from autotune.monitor.system import system
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import LAUNCH_VARIABLE, Briefing, Launch
from autotune.wire.replies import RankError, ScriptEnded, ScriptFacts
from autotune.wire.settings import Settings

_ENDLESS_EPOCH = "autotune.inside.driver.endless_epoch"
_WHOLE_RUN = "autotune.inside.whole_run.script"
_STATUS_WAIT_S = _LOOK_INTERVAL_S = 1.0
_REFUSED_WRITE = re.compile(
    r"(?:Permission denied|Read-only file system)(?:: '(.+?)')?|File (.+?) cannot be opened"
)


class ScriptStopped(UsageError):
    """The script ended, or failed, before it had answered a request."""

    def __init__(
        self, message: str, remedy: str, output: str, facts: ScriptFacts | None = None
    ) -> None:
        super().__init__(message, remedy, "\n".join(output.strip().splitlines()[-25:]))
        self.facts = facts  # if it only ran out of steps


class ScriptLauncher:
    is_reusable = False

    def __init__(
        self, job: Job, settings: Settings, briefing: Briefing, network: NetworkGuard
    ) -> None:
        self.job, self.settings, self.briefing = job, settings, briefing
        self._network = network
        self.helper_pids: set[int] = set()
        if shutil.which(job.script_command[0]) is None:
            remedy = "Put the whole command after --, as in: -- python train.py"
            raise UsageError(f"There is no program '{job.script_command[0]}'.", remedy)
        self._writable = [_existing(path) for path in job.allow_write]
        if briefing.whole_run:  # it saves checkpoints, and earlier launches have filled any cache
            self._writable = [path for path in self._writable if not Path(path).is_dir()]
        self._is_launched = False
        self._clock = AwakeClock()
        self._started = self._next_look_at = self._next_copy_look_at = self._clock()
        self.tree = ProcessTree()
        accumulation, files = job.accumulation(settings.batch_size), self.tree.scratch / "files"
        files.mkdir()
        self._command = placeholders.fill(
            job.script_command, settings, job.ranks, accumulation, files
        )

    def launch(self, while_waiting: Callable[[], None], serial: int) -> Path:
        scratch, self._is_launched = self.tree.scratch, True
        launch = Launch(self.job.given(), scratch, (), serial, self.briefing)
        (scratch / "launch").write_bytes(pickle.dumps(launch))
        driver = _WHOLE_RUN if self.briefing.whole_run else _ENDLESS_EPOCH
        env = {
            **dict(self.settings.env),
            LAUNCH_VARIABLE: str(scratch / "launch"),
            **hook_variables(driver, os.environ),
        }
        if not self.job.write_guard:
            self._network.start(self.tree, self._command, env, Path.cwd())
            return scratch
        places = [str(scratch), str(Path.cwd()), json.dumps(self._writable)]
        guard = [sys.executable, "-m", write_guard.__name__, *places]
        self._network.start(self.tree, [*guard, *self._command], env, PACKAGE_ROOT)
        return scratch

    def require_starting(self, timeouts: Timeouts) -> None:
        """Watch the script until it first uses a loader."""
        status = self.tree.exit_status()
        if status is None:
            self._require_progress(timeouts)
            return
        guard = self.tree.scratch / write_guard.GUARD_FILE
        if guard.exists() and guard.read_text() == write_guard.UNGUARDED:
            raise UsageError(
                "The write guard needs Linux, with an overlay or Landlock. Without it, a trial "
                "could overwrite or delete your checkpoints.",
                "Point the script's outputs at {scratch}, and pass --no-write-guard.",
            )
        raise self._stopped(steps=0, failed=status != 0)

    def _require_progress(self, timeouts: Timeouts) -> None:
        now = self._clock()
        if now < self._next_look_at:
            return
        self._next_look_at = now + _LOOK_INTERVAL_S
        output, family = self.tree.output_since(0), descendants(self.tree.reaper_pid)
        inputs = [system.standard_input(process.pid) for process in family]
        ours = [p for p, name in zip(family, inputs, strict=True) if name == inputs[0]]
        if any(system.is_reading_input(process.pid) for process in ours):
            remedy = "Answer that prompt beforehand, or switch it off with a flag."
            raise ScriptStopped("The script waits for input before it trains.", remedy, output)
        if now - self._started > timeouts.startup_s:
            message = f"The script used no DataLoader in {format_duration(timeouts.startup_s)}."
            raise ScriptStopped(message, "If it is only slow, raise --hang-timeout.", output)

    def keeps_writes(self, path: Path) -> bool:
        return not self.job.write_guard or any(map(path.is_relative_to, self._writable))

    def require_no_copying(self) -> None:
        """Stop if the overlay copies a large file, which it does when one is opened for writing."""
        if time.monotonic() < self._next_copy_look_at:
            return
        self._next_copy_look_at = time.monotonic() + _LOOK_INTERVAL_S / 2
        if found := large_copy(self.tree.scratch, self.tree.reaper_pid, self._writable):
            path, size_bytes = found
            raise GuardRefused(
                f"The script opens {path} ({format_size(size_bytes)}) for writing, so the write "
                "guard copies it at every launch, and trials would time the copy.",
                'Open it read-only (np.memmap(..., mode="r"), h5py.File(..., "r"), '
                f"lmdb.open(..., readonly=True)), or pass --allow-write {shell.quote(str(path))}",
            )

    def require_no_misuse(self, message: RankError | ScriptEnded) -> None:
        """Raise a UsageError if the user's command is at fault, and not a trial's settings."""
        if isinstance(message, ScriptEnded):
            raise self._stopped(message.steps, failed=False, facts=message.facts)
        in_script = message.phase in (*STEP_PHASES, Phase.BETWEEN)
        if in_script and (blocked := self._blocked_write(message.raised.text)):
            raise blocked
        if message.phase is Phase.STARTING and not exhausted_resource(message.raised.text):
            raise self._stopped(steps=0, failed=True)

    def _stopped(self, steps: int, failed: bool, facts: ScriptFacts | None = None) -> UsageError:
        """Return the error that says why the script ended early."""
        require_space(self.tree.scratch.parent, TMPDIR_REMEDY)
        output = self.tree.output_since(0)
        if blocked := self._blocked_write(output[-2000:]):
            return blocked
        if failed or "Traceback (most recent call last)" in output[-4000:]:
            message = f"The script failed, when run as: {shell.join(self._command)}"
            return ScriptStopped(message, "Fix the error shown above.", output)
        if not steps:
            return ScriptStopped(
                "The script ended with no training loader: no DataLoader's batch was followed "
                "by backward().",
                "Check that this command trains, and reads through a torch DataLoader.",
                output,
            )
        message = (
            f"The script ended after {counted(steps, 'step')}, and ever sooner when run again."
        )
        return ScriptStopped(
            message, "Look for what ends it, such as a marker file.", output, facts
        )

    def _blocked_write(self, text: str) -> UsageError | None:
        if self.job.write_guard and "Invalid cross-device link" in text:
            message = "The write guard cannot rename an existing folder, or move a file far."
            return GuardRefused(message, "Point that output at {scratch}.")
        found = list(_REFUSED_WRITE.finditer(text))
        if not (found and self.job.write_guard and "Error" in text):
            return None
        path = found[-1][1] or found[-1][2]
        if path is None:
            return GuardRefused(
                "The write guard stopped the script from writing a file.",
                "Point that output at {scratch}, or pass --allow-write PATH.",
                "\n".join(text.strip().splitlines()[-25:]),
            )
        folder = next(parent for parent in Path(path).resolve().parents if parent.exists())
        if not os.access(path if Path(path).exists() else folder, os.W_OK):
            return None  # it would fail without the guard too
        message = f"The write guard stopped the script from writing {path}."
        return GuardRefused(message, _narrowest_remedy(Path(path).resolve(), folder))

    def rank_status(self, pid: int) -> int | None:
        """Return the command's exit status if it is the only rank. Others' cannot be seen."""
        deadline = time.monotonic() + _STATUS_WAIT_S
        while self.tree.exit_status() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.tree.exit_status() if self.job.ranks == 1 else None

    def end_ranks(self) -> None:
        if self._is_launched:
            end_descendants(self.tree.reaper_pid)

    def close(self) -> None:
        self.tree.close()


def _narrowest_remedy(path: Path, folder: Path) -> str:
    """``folder`` is the nearest that exists. Never offer one that holds the user's other files."""
    start = "Point that output at {scratch}, or let trials really overwrite it"
    if path.exists():
        return f"{start}: --allow-write {shell.quote(str(path))}"
    if not any(folder.iterdir()):
        return f"{start}: --allow-write {shell.quote(str(folder))}"
    new = folder / path.relative_to(folder).parts[0]
    return f"{start}: create it, and pass --allow-write {shell.quote(str(new))}"


def _existing(path: str) -> str:
    if not Path(path).expanduser().exists():
        raise UsageError(f"--allow-write {path} does not exist.", "Create it first.")
    return str(Path(path).expanduser().resolve())
