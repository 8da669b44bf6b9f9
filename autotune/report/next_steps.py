"""How to apply the answer: what changes, and the code or command to paste."""

from collections.abc import Iterator
from pathlib import Path

from autotune.core import placeholders, shell
from autotune.core.job import is_live, live_name
from autotune.core.record import Record
from autotune.report.wording import as_settings

Step = tuple[str, list[str]]  # a heading, and the lines below it


def next_steps(record: Record, config_path: Path | None) -> Iterator[Step]:
    """Without ``config_path``, no file was written."""
    if record.changes is not None:
        yield _changes(record)
    file = [str(config_path)] * (config_path != Path("dltune.yaml"))
    job, check = record.job, ["dltune", "check", *file]
    if not job.command:
        yield "In your code:", _snippet(record, config_path)
    elif own := _own_command(record):
        yield "Train with:", [shell.with_variables(record.env, _with_folder(own))]
        check += ["--", *record.train_command] if record.changes and record.train_command else []
    elif config_path:
        run = ["dltune", "run", *file, "--", *_with_folder(job.script_command)]
        yield "Train with this, which applies them all and watches the run:", [shell.join(run)]
    if not config_path:
        return
    specs = {key: getattr(job, key) for key in ("target", "model", "step", "collate", "transform")}
    live = [f"{key}={live_name(spec)}" for key, spec in specs.items() if is_live(spec)]
    in_python = f"autotune.check({', '.join([*map(repr, file), *live])})"
    yield "Before a long run:", [in_python if live else shell.join(check)]


def _changes(record: Record) -> Step:
    lines = []
    for one in record.changes or ():
        unreached = "; no flag or line of yours was seen to set it" * (not one.words)
        words = one.words or f"{one.setting}={one.after!r}"
        lines.append(f"{words}  (was {one.before!r}{unreached})")
    lines += [shell.assignment(name, value) for name, value in record.env.items()]
    return ("What changes:", lines) if lines else ("Your settings need no change.", [])


def _own_command(record: Record) -> list[str] | None:
    command = record.job.command or []
    if not placeholders.knobs(command):
        return record.train_command
    chosen, accumulation = as_settings(record.dataloader), record.gradient_accumulation
    return placeholders.fill(command, chosen, record.job.ranks, accumulation, "{scratch}")


def _with_folder(command: list[str]) -> list[str]:
    return [word.replace("{scratch}", "OUTPUT_FOLDER") for word in command]


def _snippet(record: Record, config_path: Path | None) -> list[str]:
    if not config_path:
        given = repr(record.dataloader)
        return [line.replace("config.dataloader", given) for line in record.snippet or ()]
    lines = ["import autotune", f"config = autotune.load({str(config_path)!r})"]
    if record.env:
        lines.append("config.apply_env()  # before importing NumPy or torch")
    return [*lines, *(record.snippet or ())]
