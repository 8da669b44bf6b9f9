"""`dltune run`: what is to be applied, and the parts that start, watch and report the run."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core import placeholders
from autotune.core.answers import Setup
from autotune.core.config import Config, stated_settings
from autotune.core.errors import UsageError
from autotune.core.finding import Finding
from autotune.core.job import Job
from autotune.launch.real_run.start import run_watched
from autotune.launch.real_run.watched import WatchedCommand
from autotune.monitor.limits import read_host
from autotune.report.run_record import RunRecordFile
from autotune.stages.watch.incidents import OnStall
from autotune.stages.watch.watcher import Watch, Watcher
from autotune.wire.mark import LoaderMark
from autotune.wire.real_run import RunPlan
from autotune.wire.settings import Settings

_NODE_VARIABLES = ("SLURM_PROCID", "RANK", "GROUP_RANK", "NODE_RANK")
_FROM_THE_FILE = ("epochs", "max_steps", "max_memory", "hang_timeout", "effective_batch_size")


@dataclass(frozen=True)
class RunRequest:
    command: list[str]
    config: Config
    applies: bool
    on_stall: OnStall
    output: Path | None
    options: Mapping[str, Any]  # keys of the job


def run(request: RunRequest, tell: Callable[[Finding | str], None]) -> int:
    """Return the command's exit status, which is negative for a signal."""
    asked = request.config.job.model_dump(include=set(_FROM_THE_FILE), exclude_unset=True)
    given = {name: value for name, value in request.options.items() if value is not None}
    if "epochs" in given:
        asked.pop("max_steps", None)
    job = Job().with_options(asked | given | {"command": request.command})
    config = request.config if request.applies else Config()
    if request.applies and not stated_settings(config):
        if placeholders.knobs(request.command):
            message = "The file has no dataloader block to fill the command's placeholders from."
            raise UsageError(message, "Run `dltune profile`, or write values in their place.")
        tell("The file has no dataloader block, so the script keeps its own settings.")
    file = RunRecordFile(request.output or _default_output(os.environ), tell)
    setup = Setup(job, read_host(job.max_memory))
    watching = partial(_watch, setup, config, request.on_stall, tell, file)
    plan = _plan(config, request.command, request.on_stall)
    return run_watched(_filled(request.command, config), config.env, plan, watching, tell)


def _watch(
    setup: Setup,
    config: Config,
    on_stall: OnStall,
    tell: Callable[[Finding | str], None],
    file: RunRecordFile,
    command: WatchedCommand,
    folder: Path,
) -> list[int]:
    # The console may be what blocks the run, and must not block the watching too.
    with ThreadPoolExecutor(1) as printer:

        def tell_later(news: Finding | str) -> None:
            printer.submit(tell, news)

        return Watcher(Watch(setup, config, on_stall, folder), command, tell_later, file.save).run()


def _default_output(environ: Mapping[str, str]) -> Path:
    """Nodes often share a folder, so each after the first gets a name of its own."""
    numbers = (int(environ[n]) for n in _NODE_VARIABLES if environ.get(n, "").isdecimal())
    number = next(filter(None, numbers), None)
    return Path(f"dltune.run.{number}.json" if number else "dltune.run.json")


def _plan(config: Config, command: list[str], on_stall: OnStall) -> RunPlan:
    has_accumulation = config.gradient_accumulation > 1 or config.job.effective_batch_size
    passes_it = "gradient_accumulation" in placeholders.used(command)
    mark = config.tuned_loader
    return RunPlan(
        dataloader=stated_settings(config),
        mark=LoaderMark(mark.dataset, tuple(mark.built_by), mark.shuffles, mark.place)
        if mark
        else None,
        location=config.job.loader,
        lacks_accumulation=bool(has_accumulation and not passes_it),
        recovers=on_stall == "recover",
    )


def _filled(command: list[str], config: Config) -> list[str]:
    used, stated = placeholders.used(command), stated_settings(config)
    if not stated:
        return command
    if "scratch" in used:
        message = "{scratch} would throw away what the real run writes."
        raise UsageError(message, "Give a real folder in its place.")
    if "batch_size" in placeholders.knobs(command):
        if "batch_size" not in stated:
            raise UsageError(
                "The file has no batch size for the command.", "Write one in its place."
            )
        if config.gradient_accumulation > 1 and "gradient_accumulation" not in used:
            raise UsageError(
                f"The batch size goes with gradient_accumulation: {config.gradient_accumulation}.",
                "Pass {gradient_accumulation} through the script's own flag too.",
            )
    settings = Settings(None).but(**stated)
    return placeholders.fill(command, settings, config.job.ranks, config.gradient_accumulation, "")
