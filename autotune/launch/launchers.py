"""Starting the processes of trials: the user's own script, or the built-in loop on a TARGET."""

import contextlib
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from autotune.core import placeholders, shell
from autotune.core.commands import ranks_per_node
from autotune.core.errors import TMPDIR_REMEDY, UsageError, exhausted_resource, require_space
from autotune.core.job import Job
from autotune.core.units import counted, format_duration
from autotune.launch.guard.guard import WriteGuard
from autotune.launch.process_tree import ProcessTree, hook_variables
from autotune.launch.reaper import end_descendants
from autotune.launch.system import system
from autotune.monitor.processes import descendants
from autotune.monitor.stalls import AwakeClock, Timeouts
from autotune.monitor.system import system as reader
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import LAUNCH_VARIABLE, Briefing, Launch
from autotune.wire.replies import RankError, ScriptEnded, ScriptFacts, Workload
from autotune.wire.settings import Settings

_ENDLESS_EPOCH = "autotune.inside.script.endless_epoch"
_FIRST_STEPS = "autotune.inside.script.first_steps"
_OWN_EPOCHS = "autotune.inside.script.own_epochs.policy"
_TIMED_EPOCHS = "autotune.inside.script.own_epochs.short_epochs"
_STATUS_WAIT_S = _LOOK_INTERVAL_S = 1.0
_FIRST_BATCH_SIZE, _FIRST_WORKERS = 8, 2


class ScriptStopped(UsageError):
    """The script ended, or failed, before it had answered a request."""

    def __init__(
        self, message: str, remedy: str, output: str, facts: ScriptFacts | None = None
    ) -> None:
        super().__init__(message, remedy, "\n".join(output.strip().splitlines()[-25:]))
        self.facts = facts  # if it only ran out of steps


class ScriptFailed(ScriptStopped):
    """It ended with an error."""


class ScriptLauncher:
    is_reusable = False

    def __init__(self, job: Job, settings: Settings, briefing: Briefing, files: WriteGuard) -> None:
        self.job, self.settings, self.briefing, self.files = job, settings, briefing, files
        self.helper_pids: set[int] = set()
        if shutil.which(job.script_command[0]) is None:
            remedy = "Put the whole command after --, as in: -- python train.py"
            raise UsageError(f"There is no program '{job.script_command[0]}'.", remedy)
        self._clock = AwakeClock()
        self._started = self._next_look_at = self._clock()
        self.tree = ProcessTree()
        accumulation, outputs = job.accumulation(settings.batch_size), self.tree.scratch / "files"
        outputs.mkdir()
        self._command = placeholders.fill(
            job.script_command, settings, job.ranks, accumulation, outputs
        )

    def launch(self, while_waiting: Callable[[], None], serial: int) -> Path:
        scratch = self.tree.scratch
        launch = Launch(self.job.given(), scratch, (), serial, self.briefing)
        (scratch / "launch").write_bytes(pickle.dumps(launch))
        driver = _FIRST_STEPS if self.briefing.only_watches else _ENDLESS_EPOCH
        if plan := self.briefing.whole_run:
            driver = _TIMED_EPOCHS if plan.is_timed else _OWN_EPOCHS
        env = {
            **dict(self.settings.env),
            LAUNCH_VARIABLE: str(scratch / "launch"),
            **hook_variables(driver, os.environ),
        }
        self.files.start(self.tree, self._command, env, saves=bool(self.briefing.whole_run))
        return scratch

    def require_starting(self, timeouts: Timeouts) -> None:
        """Watch the script until it first uses a loader."""
        if (status := self.tree.exit_status()) is not None:
            error = self._stopped(steps=0, failed=status != 0)
            error.may_be_ours = bool(self.briefing.facts)  # len(loader) has been changed
            raise error
        now = self._clock()
        if now < self._next_look_at:
            return
        self._next_look_at = now + _LOOK_INTERVAL_S
        output, family = self.tree.output_since(0), descendants(self.tree.reaper_pid)
        inputs = [reader.standard_input(process.pid) for process in family]
        ours = [p for p, name in zip(family, inputs, strict=True) if name == inputs[0]]
        if any(reader.is_reading_input(process.pid) for process in ours):
            remedy = "Answer that prompt beforehand, or switch it off with a flag."
            raise ScriptStopped("The script waits for input before it trains.", remedy, output)
        if now - self._started > timeouts.startup_s:
            message = f"The script used no DataLoader in {format_duration(timeouts.startup_s)}."
            raise ScriptStopped(message, "If it is only slow, raise --hang-timeout.", output)

    def require_no_misuse(self, message: RankError | ScriptEnded) -> None:
        """Raise a UsageError if the user's command is at fault, and not a trial's settings."""
        if isinstance(message, ScriptEnded):
            error = self._stopped(message.steps, failed=False, facts=message.facts)
            error.may_be_ours = bool(message.steps)
            raise error
        if message.phase is Phase.STARTING and not exhausted_resource(message.raised.text):
            error = self._stopped(steps=0, failed=True)
            error.may_be_ours = True
            raise error

    def _stopped(self, steps: int, failed: bool, facts: ScriptFacts | None = None) -> UsageError:
        """Return the error that says why the script ended early."""
        require_space(self.tree.scratch.parent, TMPDIR_REMEDY)
        output = self.tree.output_since(0)
        if failed or "Traceback (most recent call last)" in output[-4000:]:
            message = f"The script failed, when run as: {shell.join(self._command)}"
            return ScriptFailed(message, "Fix the error shown above.", output)
        if not steps:
            return ScriptStopped(
                "The script ended with no training step: it never called backward().",
                "Check that this command trains.",
                output,
            )
        return ScriptStopped(
            f"The script stopped after {counted(steps, 'step')}, and earlier on each relaunch.",
            "Look for what ends it, such as a marker file.",
            output,
            facts,
        )

    def rank_status(self, pid: int) -> int | None:
        """Return the command's exit status if it is the only rank. Others' cannot be seen."""
        deadline = time.monotonic() + _STATUS_WAIT_S
        while self.tree.exit_status() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.tree.exit_status() if self.job.ranks == 1 else None

    def end_ranks(self) -> None:
        if self.tree.is_started:
            end_descendants(self.tree.reaper_pid)

    def close(self) -> None:
        self.tree.close()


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


def require_usable_command(job: Job) -> None:
    knobs = placeholders.knobs(job.command)
    placeholders.refuse_misspelt(job.command)
    for name in placeholders.LOADER_KNOBS:
        if knobs and name not in knobs and getattr(job, name) is not None:
            raise UsageError(
                f"The command has placeholders, but none for --{name.replace('_', '-')}.",
                f"Add {{{name}}} to it, or drop the option.",
            )
    accumulates = placeholders.passes_accumulation(job.command)
    has_both = accumulates and "batch_size" in knobs
    if job.effective_batch_size and (knobs or accumulates) and not has_both:
        raise UsageError(
            "The command has placeholders, but not both that --effective-batch-size needs.",
            "Pass {batch_size} and {gradient_accumulation}, or drop all placeholders.",
        )


def with_expected_ranks(job: Job) -> Job:
    """Read the launcher's count, so that even the first launch gets the right global batch size."""
    ranks = job.command and ranks_per_node(job.script_command)
    return job.with_options({"nproc_per_node": ranks}) if ranks else job


def first_settings(job: Job) -> Settings:
    """Return the values for a script's placeholders at its first launch."""
    size = job.batch_size.low if job.batch_size else _FIRST_BATCH_SIZE
    if job.effective_batch_size:
        per_rank = job.effective_batch_size // job.ranks
        size = next((n for n in range(size, per_rank) if per_rank % n == 0), per_rank)
    asked = job.num_workers
    workers = next((n for n in asked.among([_FIRST_WORKERS]) if n), 0) if asked else _FIRST_WORKERS
    return Settings(size).but(
        num_workers=workers,
        persistent_workers=bool(job.persistent_workers),
        prefetch_factor=job.prefetch_factor and job.prefetch_factor.low,
    )


def require_applied(job: Job, passed: Settings, workload: Workload) -> None:
    """Raise unless the loader that the script iterates has the settings that were passed."""
    found, facts = workload.own_settings, workload.script
    if not (found and facts):
        return
    expected = {name: getattr(passed, name) for name in placeholders.knobs(job.command)}
    if "global_batch_size" in placeholders.used(job.command):
        expected["batch_size"] = (passed.batch_size or 0) * job.ranks // workload.ranks
    if workload.forced_persistence is not None:
        expected.pop("persistent_workers", None)
    if not workload.device.can_pin:
        expected.pop("pin_memory", None)
    if not found.num_workers:
        expected = {k: v for k, v in expected.items() if k in ("batch_size", "num_workers")}
    for name, value in expected.items():
        if getattr(found, name) != value:
            remedy = "Check that the flag reaches this loader unchanged, or drop all placeholders."
            if name == "batch_size" and workload.ranks > 1:
                remedy += " {batch_size} is per rank, and {global_batch_size} is for all ranks."
            raise UsageError(
                f"The script was passed {name}={value}, but its training loader "
                f"({facts.location}) has {name}={getattr(found, name)}.",
                remedy,
            )
