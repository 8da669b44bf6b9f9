"""The commands of `dltune`. Each imports its own machinery, so that the others start quickly."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, cast, get_args

import typer
from rich.console import Console
from typer import Argument, Option

from autotune import __version__
from autotune.cli.options import Subcommand, TopLevelCommand, job_keys, with_job_options
from autotune.core.config import Config, located, read_config
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.core.record import Record, load_record
from autotune.report import exports
from autotune.report.documents import html, markdown
from autotune.report.literal import one_line
from autotune.report.outputs import (
    Outputs,
    is_report,
    remember_variables,
    require_replaceable,
    write_atomically,
)
from autotune.report.progress import ProgressDisplay
from autotune.report.summary import print_news, print_summary

DEFAULT_CONFIG, DEFAULT_REPORT = Path("dltune.yaml"), Path("dltune.html")
app = typer.Typer(
    cls=TopLevelCommand,
    help="Find the fastest PyTorch DataLoader settings that survive a long run.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
_TARGET_HELP = "A dataset or loader: module:object or file.py:object."
AsJson = Annotated[bool, Option("--json", help="Print the full result as JSON on stdout.")]
Verbose = Annotated[
    bool, Option("--verbose", help="List each trial, each reason, and all that was not checked.")
]
Force = Annotated[bool, Option("--force", help="Replace a file that dltune did not write.")]
HangTimeout = Annotated[
    str | None, Option(metavar="TIME", help="Report a hang after this long without progress.")
]


def console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@app.callback(invoke_without_command=True)
def _top_level(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version or not context.invoked_subcommand:
        print(f"dltune {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


@app.command(cls=Subcommand)
@with_job_options
def profile(
    context: typer.Context,
    target: Annotated[str | None, Argument(help=_TARGET_HELP, show_default=False)] = None,
    config: Annotated[Path | None, Option(help="Read the job's options from this file.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The YAML to write.")] = DEFAULT_CONFIG,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted search.")] = False,
    force: Force = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Find the fastest safe settings for TARGET, or for the training command after --."""
    from autotune import api

    job = {"target": target, "command": context.obj, **job_keys(options)}
    stages = ("probe", "predict", "search", "confirm", "rehearse", "whole job")
    with ProgressDisplay(console(stderr=True), stages, verbose) as progress:
        record, wrote = api.run_profile(config, job, output, resume, force, progress)
    outputs = Outputs.named(output)
    _finish(record, as_json, outputs.config, outputs.written(record) if wrote else [], verbose)


@app.command(cls=Subcommand)
@with_job_options
def check(
    context: typer.Context,
    config: Annotated[Path, Argument(help="The settings to check.")] = DEFAULT_CONFIG,
    target: Annotated[str | None, Option(help="Check with another dataset.")] = None,
    full: Annotated[bool, Option("--full", help="Read every sample; list all bad ones.")] = False,
    max_slowdown: Annotated[
        str | None, Option(metavar="SHARE", help="Fail if this much slower, such as 20%.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Rehearse a long run with a config's settings. This runs the code that the config names."""
    from autotune import api

    overrides = {"target": target, "command": context.obj, **job_keys(options)}
    with ProgressDisplay(console(stderr=True), ("rehearse", "measure"), verbose) as progress:
        record = api.run_check(config, overrides, full, max_slowdown, strict, progress)
    append_step_summary(record)
    _finish(record, as_json, config, [], verbose)


@app.command(cls=Subcommand)
def run(
    context: typer.Context,
    config: Annotated[
        Path | None, Argument(help="The settings to apply. Default: dltune.yaml, if it is there.")
    ] = None,
    watch_only: Annotated[bool, Option("--watch-only", help="Apply no settings.")] = False,
    adapt: Annotated[
        bool, Option("--adapt", help="Add, remove and renew workers while the job runs.")
    ] = False,
    on_stall: Annotated[
        str, Option(metavar="ACTION", help="When a loader hangs or dies: report, stop or recover.")
    ] = "report",
    output: Annotated[
        Path | None, Option("--output", "-o", help="The JSON to write. Default: dltune.run.json.")
    ] = None,
    hang_timeout: HangTimeout = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Host memory the run may use, such as 8GiB.")
    ] = None,
    epochs: Annotated[
        str | None, Option(metavar="N", help="Warn only of limits reached within N epochs.")
    ] = None,
) -> None:
    """Run the training command after -- with a config's settings, and watch it."""
    from autotune.core.run_plan import OnStall
    from autotune.launch.system import system
    from autotune.watch.run import RunRequest, run_training

    if not context.obj:
        raise UsageError("There is no command to run.", "Write: dltune run -- python train.py")
    if (action := on_stall.strip().lower()) not in get_args(OnStall):
        raise UsageError(f"--on-stall: '{on_stall}' is not valid.", "Give report, stop or recover.")
    if adapt and watch_only:
        raise UsageError("--adapt changes the workers, and --watch-only nothing.", "Drop one.")
    path = config or (DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None)
    options = {"hang_timeout": hang_timeout, "max_memory": max_memory, "epochs": epochs}
    loaded, stall_action = read_config(path) if path else Config(), cast(OnStall, action)
    applies = bool(path) and not watch_only
    request = RunRequest(context.obj, loaded, applies, stall_action, output, options, adapt)
    raise typer.Exit(
        system.exit_as(run_training(request, partial(print_news, console(stderr=True))))
    )


@app.command(cls=Subcommand)
def diagnose(
    pid: Annotated[int, Argument(help="The process id of the script, or of its launcher.")],
    hang_timeout: HangTimeout = None,
    as_json: AsJson = False,
) -> None:
    """Say why a running job is stuck. This changes nothing in it."""
    from autotune.watch.diagnose import DEFAULT_WATCH_S, diagnose_job

    max_s = Job().with_options({"hang_timeout": hang_timeout}).hang_timeout
    _finish(diagnose_job(pid, max_s or DEFAULT_WATCH_S), as_json, DEFAULT_CONFIG, [])


@app.command(cls=Subcommand)
def export(
    format_name: Annotated[str, Option("--format", help=", ".join(exports.FORMATS))],
    config: Annotated[Path, Argument(help="The settings to export.")] = DEFAULT_CONFIG,
    renames: Annotated[
        list[str] | None,
        Option("--map", metavar="SETTING=NAME", help="The other tool's name for a setting."),
    ] = None,
) -> None:
    """Print the settings as Python, as flags, or in a framework's own format."""
    exported = exports.export(read_config(config), format_name, renames or [], located(config))
    for warning in exported.warnings:
        console(stderr=True).print(f"warning: {one_line(warning)}", soft_wrap=True)
    sys.stdout.write(exported.text)


@app.command(cls=Subcommand)
def report(
    record: Annotated[Path, Argument(help="A result that dltune saved.")] = Path("dltune.json"),
    output: Annotated[Path, Option("--output", "-o", help="A .html or .md file.")] = DEFAULT_REPORT,
    force: Force = False,
) -> None:
    """Turn a saved result into one HTML page that works offline, or into Markdown."""
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".md"):
        raise UsageError(f"Cannot tell the format of {output}.", "End its name in .html or .md.")
    require_replaceable(output, is_report, force)
    saved = load_record(record)
    remember_variables(saved, record)
    write_atomically(output, markdown(saved) if suffix == ".md" else html(saved))
    console(stderr=True).print(f"Wrote {one_line(str(output))}.", soft_wrap=True)


def _finish(
    record: Record, as_json: bool, config: Path, written: list[Path], verbose: bool = True
) -> NoReturn:
    print_summary(console(stderr=as_json), record, config, written, verbose)
    if as_json:
        sys.stdout.write(record.to_json())
    raise typer.Exit(record.exit_code)


def append_step_summary(record: Record) -> None:
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with Path(path).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"\n{markdown(record)}")
    except OSError as error:
        console(stderr=True).print(f"Could not append to GITHUB_STEP_SUMMARY: {error.strerror}.")
