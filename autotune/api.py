"""`autotune.profile` and `autotune.check`, and the runs that they share with the command line."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.answers import Setup
from autotune.core.config import Config, read_config, stated_settings, typed_env
from autotune.core.errors import UsageError
from autotune.core.events import Listener
from autotune.core.job import Job
from autotune.core.placeholders import LOADER_KNOBS
from autotune.core.record import Record
from autotune.core.run_plan import changes_accumulation, sought_of
from autotune.core.schema import validate
from autotune.core.secrets.masking import refusals_masked
from autotune.core.secrets.records import masked
from autotune.core.units import BadValue, parse_share
from autotune.launch import live
from autotune.launch.cluster.nodes import FollowerNode
from autotune.launch.cluster.relay import placed
from autotune.launch.launchers import first_settings, require_usable_command, with_expected_ranks
from autotune.launch.runner import ProcessRunner
from autotune.report.outputs import Outputs, secret_findings
from autotune.report.summary import NotebookRecord
from autotune.stages.context import DEFAULT_BUDGET_S, Budget, Context, Log
from autotune.wire.applying import Sought
from autotune.wire.settings import Settings

_Stages = Callable[[Context], Record]


def profile(
    target: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = "dltune.yaml",
    resume: bool = False,
    force: bool = False,
    **options: Any,
) -> NotebookRecord:
    """Tune ``target`` as `dltune profile` does, and return the record.

    ``options`` are the keys of a file's ``job`` block. With ``output=None`` nothing is written.
    ``target``, ``model``, ``step``, ``collate`` and ``transform`` take names or live objects.
    Bad input raises ``UsageError``; every other outcome is in the record's ``status``.
    """
    options, objects = live.split({"target": target, **options}, sys._getframe(1).f_locals)
    source, path = Path(config) if config else None, Path(output) if output else None
    with refusals_masked():
        record, _ = run_profile(source, options, path, resume, force, Listener(), objects)
    return NotebookRecord.of(record)


def check(
    path: str | os.PathLike[str] = "dltune.yaml",
    *,
    full: bool = False,
    max_slowdown: str | float | None = None,
    strict: bool = False,
    **options: Any,
) -> NotebookRecord:
    """Check a config file as `dltune check` does, and return the record.

    This runs the code that the file names. ``options`` override keys of its ``job`` block.
    """
    options, objects = live.split(options, sys._getframe(1).f_locals)
    with refusals_masked():
        record = run_check(Path(path), options, full, max_slowdown, strict, Listener(), objects)
    return NotebookRecord.of(record)


def _runnable(job: Job) -> Job:
    job.require_variables()
    if not (job.target or job.command):
        raise UsageError(
            "There is nothing to run: no target is named.",
            "Give one, as in `dltune profile mymodule:MyDataset`, or set job.target in the file.",
        )
    if job.command:
        require_usable_command(job)
    return placed(with_expected_ranks(job), os.environ)


def run_profile(
    source: Path | None,
    options: Mapping[str, Any],
    output: Path | None,
    resume: bool,
    force: bool,
    listener: Listener,
    objects: live.Objects | None = None,
) -> tuple[Record, bool]:
    """Return the record, and whether this node wrote the files. ``source`` holds the job."""
    config = read_config(source) if source else Config()
    # Drop what was assumed about the data last time: it may have changed.
    job = _runnable(config.job.with_options(options).model_copy(update={"assumed": None}))
    if job.node_rank:
        return FollowerNode(job).follow(), False
    outputs, typed = Outputs.named(output) if output else None, typed_env(config)

    def run_stages(context: Context) -> Record:
        from autotune.stages import profile  # only now, while torch loads: it imports Optuna

        return profile.profile(context, outputs.journal if outputs else None, resume)

    env, budget = {name: config.env[name] for name in typed}, Budget(job.budget)
    with outputs.claimed(force, job, source) if outputs else contextlib.nullcontext():
        record = _run(job, first_settings(job), budget, listener, run_stages, objects, env)
        if typed:
            record = record.model_copy(update={"env": record.env | typed, "typed_env": list(typed)})
        if outputs and record.status == "ok":
            findings = [*record.findings, *secret_findings(record)]
            record = record.model_copy(update={"findings": findings})
        return masked(outputs.save(record) if outputs else record), bool(outputs)


def run_check(
    path: Path,
    options: Mapping[str, Any],
    full: bool,
    max_slowdown: str | float | None,
    strict: bool,
    listener: Listener,
    objects: live.Objects | None = None,
) -> Record:
    # Import this only now. It imports NumPy, and `apply_env` must be able to come before that.
    from autotune.stages.check import Gate, check_settings

    config = read_config(path)
    job = _runnable(config.job.with_options(options))
    if job.node_rank:
        return FollowerNode(job).follow().model_copy(update={"command": "check"})
    config = _with_loader_options(config, job, options)
    if not config.dataloader:
        raise UsageError(
            f"{path} has no dataloader block to check.",
            f"Add one, or run `dltune profile --config {path}` to find the settings.",
        )
    batch_size = config.dataloader.get("batch_size")
    if batch_size and changes_accumulation(config) and not job.effective_batch_size:
        effective = config.gradient_accumulation * batch_size * job.ranks
        job = job.with_options({"effective_batch_size": effective})
    gate = Gate(
        full=full,
        strict=strict,
        max_slowdown=_allowed_slowdown(max_slowdown, config, path),
        uses_whole_budget=options.get("budget") is not None,
    )
    budget = Budget(job.budget, math.inf if full else DEFAULT_BUDGET_S)
    first = first_settings(job).but(**stated_settings(config)).with_env(config.env)
    stages = partial(check_settings, config=config, gate=gate)
    return masked(_run(job, first, budget, listener, stages, objects, {}, sought_of(config)))


def _run(
    job: Job,
    first: Settings,
    budget: Budget,
    listener: Listener,
    stages: _Stages,
    objects: live.Objects | None,
    env: Mapping[str, str],
    sought: Sought | None = None,
) -> Record:
    with live.stored(job, objects or {}) as live_objects:
        runner = ProcessRunner(job, first, budget.tick, live_objects, env, sought)
        context = Context(runner, budget, Log(listener), Setup(job, runner.host))
        return runner.supervise(lambda: stages(context), context.log.tell)


def _with_loader_options(config: Config, job: Job, options: Mapping[str, Any]) -> Config:
    """Let loader settings given as options replace the file's, for this check only."""
    changes = {name: getattr(job, name) for name in LOADER_KNOBS if options.get(name) is not None}
    for name, knob in changes.items():
        changes[name] = getattr(knob, "fixed", knob)
        if changes[name] is None:
            option = f"--{name.replace('_', '-')}"
            raise UsageError(f"check tries one value of {option}.", "Give a single number.")
    kept = dict(config.dataloader)
    if changes.get("num_workers") == 0:
        kept.update(persistent_workers=False, prefetch_factor=None, multiprocessing_context=None)
    elif options.get("start_method") and (kept | changes).get("num_workers"):
        changes["multiprocessing_context"] = job.start_method
    checked = validate(Config, {"dataloader": kept | changes}, lambda keys: str(keys[-1]))
    return config.model_copy(update={"dataloader": checked.dataloader})


def _allowed_slowdown(value: str | float | None, config: Config, path: Path) -> float | None:
    if value is None:
        return None
    if not config.measured.samples_per_s:
        message = f"--max-slowdown needs measured.samples_per_s, which {path} lacks."
        raise UsageError(message, "Run `dltune profile` to record it.")
    try:
        return parse_share(value)
    except BadValue as error:
        raise UsageError(f"--max-slowdown: {error.problem}.", error.remedy) from None
