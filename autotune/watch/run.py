"""`dltune run`: deciding what to apply, then starting the command with a watcher beside it."""

import gc
import os
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autotune.core import run_plan
from autotune.core.answers import Setup
from autotune.core.commands import ranks_per_node
from autotune.core.config import Config, stated_settings
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.core.record import load_record
from autotune.core.run_plan import OnStall, WatchPlan
from autotune.launch.process_tree import hook_variables
from autotune.monitor.limits import read_host
from autotune.watch.adapting.settled import ADAPTED_PATH
from autotune.watch.command import WatchedCommand, run_command, start
from autotune.watch.log import Teller
from autotune.watch.record_file import RunRecordFile
from autotune.watch.watcher import Watcher
from autotune.wire.messages import LAUNCH_VARIABLE
from autotune.wire.real_run import RUN_VARIABLE, TRAINER_VARIABLE, RunPlan

_GUEST, _ADAPTING_GUEST = "autotune.inside.guest.policy", "autotune.inside.adapting.policy"
_NODE_VARIABLES = ("SLURM_PROCID", "RANK", "GROUP_RANK", "NODE_RANK")
_FROM_THE_FILE = {"epochs", "max_steps", "max_memory", "hang_timeout", "effective_batch_size"}


@dataclass(frozen=True)
class RunRequest:
    command: list[str]
    config: Config
    applies: bool  # false without a file, and under --watch-only
    on_stall: OnStall
    output: Path | None
    options: Mapping[str, Any]  # keys of the job
    adapts: bool = False


def run_training(request: RunRequest, tell: Teller) -> int:
    """Return the command's exit status, which is negative for a signal."""
    job, config = _job_of(request), request.config if request.applies else Config()
    command = run_plan.filled(request.command, config, _ranks(request.command, config.job))
    if LAUNCH_VARIABLE in os.environ:  # a wrapper that is being tuned: the trial has the settings
        return start(command, os.environ).wait()
    if request.applies and not stated_settings(config):
        tell("The file has no dataloader block, so the script keeps its own settings.")
    path = request.output or _default_output()
    setup, file = Setup(job, read_host(job.max_memory)), RunRecordFile(path, tell)
    plan = WatchPlan(setup, config, request.on_stall, _last_run_workers(path), request.adapts)
    try:
        folder = tempfile.mkdtemp(prefix="dltune-run-")
    except OSError as error:
        tell(f"The run is not watched: there is no temporary folder ({error.strerror}).")
        return run_command(command, _environment(plan, None), None)
    try:
        watch = partial(_watch, plan, Path(folder), file, tell)
        return run_command(command, _environment(plan, folder), watch)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _last_run_workers(path: Path) -> int | None:
    """A checkpoint that this run resumes from was most likely written by the last one."""
    try:
        return load_record(path).dataloader.get("num_workers") if path.is_file() else None
    except (UsageError, OSError):
        return None


def _job_of(request: RunRequest) -> Job:
    """Return the limits to watch for: the command line's, and else the file's."""
    in_file = request.config.job.model_dump(include=_FROM_THE_FILE, exclude_unset=True)
    given = {name: value for name, value in request.options.items() if value is not None}
    if "epochs" in given:
        in_file.pop("max_steps", None)
    return Job().with_options(in_file | given | {"command": request.command})


def _ranks(command: list[str], tuned: Job) -> int:
    """Return the ranks for {global_batch_size}: the file's, or the launcher's if it has none."""
    is_stated = tuned.command or tuned.nproc_per_node
    return tuned.ranks if is_stated else (ranks_per_node(command) or 1) * tuned.nnodes


def _node_number() -> int | None:
    """Return None on the first node. Nodes often share a folder."""
    values = (os.environ.get(name, "") for name in _NODE_VARIABLES)
    return next(filter(None, (int(value) for value in values if value.isdecimal())), None)


def _default_output() -> Path:
    number = _node_number()
    return Path(f"dltune.run.{number}.json" if number else "dltune.run.json")


def _environment(plan: WatchPlan, folder: str | None) -> dict[str, str]:
    """Return ours, with the file's variables and those that bring in the hooks."""
    replaced = {name: os.environ.get(name) for name in plan.env}
    sought, recovers = run_plan.sought_of(plan.config), plan.on_stall == "recover"
    for_hooks = RunPlan(plan.wishes, sought, replaced, recovers, folder).to_text()
    env = {**os.environ, **plan.env, RUN_VARIABLE: for_hooks, TRAINER_VARIABLE: ""}
    return env | hook_variables(_ADAPTING_GUEST if plan.adapts else _GUEST, env)


def _watch(
    plan: WatchPlan, folder: Path, file: RunRecordFile, tell: Teller, pid: int, parent: Connection
) -> None:
    command = WatchedCommand(pid, parent)
    try:
        # The console may be what blocks the run, and must not block the watcher too.
        with ThreadPoolExecutor(1) as printer:
            adapted = None if _node_number() else ADAPTED_PATH
            watcher = Watcher(
                plan, folder, command, lambda news: printer.submit(tell, news), file.save, adapted
            )
            lost_pids = watcher.run()
        command.remove_shm_files(lost_pids)
        gc.collect()  # to unmap the heartbeats, since Windows deletes no file that is mapped
        shutil.rmtree(folder, ignore_errors=True)
    except Exception as error:
        tell(f"The watcher has failed, and the run goes on without it: {error!r}")
