"""The code or the command that applies an answer. Without ``config_path``, no file was written."""

import os
from collections.abc import Iterator
from pathlib import Path

from autotune.core import placeholders, shell
from autotune.core.commands import ACCUMULATION
from autotune.core.job import is_live, live_name
from autotune.core.record import Change, Record
from autotune.core.secrets.records import stored
from autotune.core.secrets.templates import Template
from autotune.report import wording

Step = tuple[str, list[str]]  # a heading, and the lines below it
_BATCH = ("batch_size", ACCUMULATION)


def next_steps(record: Record, config_path: Path | None) -> Iterator[Step]:
    if record.changes is not None or record.other_loaders:
        yield _changes(record)
    yield from train_steps(record, config_path, only_the_best=False)
    yield from check_step(record, config_path)


def _file(config_path: Path | None) -> list[str]:
    return [] if config_path == Path("dltune.yaml") else [str(config_path)]


def train_steps(record: Record, config_path: Path | None, only_the_best: bool) -> Iterator[Step]:
    if config_path and (unset := _unset_variables(record)):
        yield "Secrets are not stored. Export them first:", list(map(shell.assignment, unset))
    if not (command := stored(record).job.get("command")):
        yield "In your code:", _snippet(record, config_path)
        return
    if record.has_nothing_to_tune:
        watch = shell.join(["dltune", "run", "--watch-only", "--", *_to_paste(command, record)])
        yield "To be told of hangs and leaks, train with:", [watch]
        return
    own = None if record.other_loaders else _own_command(record, command)
    if _lacks_accumulation_flag(record):
        heading = "First make both changes in your script. `dltune run` makes neither:"
        yield heading, [_change_line(one) for one in record.changes or () if one.setting in _BATCH]
    words = _to_paste(record.train_command or record.run_command or command, record)
    run = [shell.join(["dltune", "run", *_file(config_path), "--", *words])]
    is_better_run = config_path and (not own or _is_made_persistent(record))
    if own and not (is_better_run and only_the_best):
        yield "Train with:", [shell.with_variables(record.env, _to_paste(own, record))]
    if is_better_run and only_the_best:
        yield "Train with:", run
    elif is_better_run and own:
        yield "Or with this, if the loop may change its dataset in a late epoch:", run
    elif is_better_run:
        yield "Train with this, which applies them all and watches the run:", run


def check_step(record: Record, config_path: Path | None) -> list[Step]:
    if not config_path or record.has_nothing_to_tune:
        return []
    job, file = record.job, _file(config_path)
    specs = {key: getattr(job, key) for key in ("target", "model", "step", "collate", "transform")}
    live = [f"{key}={live_name(spec)}" for key, spec in specs.items() if is_live(spec)]
    in_python = f"autotune.check({', '.join([*map(repr, file), *live])})"
    check = ["dltune", "check", *file]
    if record.changes and record.train_command:
        check += ["--", *record.train_command]
    return [("Before a long run:", [in_python if live else shell.join(check)])]


def _is_made_persistent(record: Record) -> bool:
    name = "persistent_workers"
    return bool(record.dataloader.get(name) and not record.baseline.get(name))


def _lacks_accumulation_flag(record: Record) -> bool:
    own = record.baseline_gradient_accumulation
    return own not in (None, record.gradient_accumulation) and not record.run_command


def _change_line(one: Change) -> str:
    unreached = "" if one.words else "; no flag or line that sets it was found"
    words = one.words or f"{one.setting}={one.after!r}"
    return f"{words}  (was {one.before!r}{unreached})"


def _changes(record: Record) -> Step:
    others = (one for loader in record.other_loaders or () for one in loader.changes)
    lines = list(map(_change_line, (*(record.changes or ()), *others)))
    shown = {one.setting for one in record.changes or ()}
    lines += [shell.assignment(*pair) for pair in record.tuned_env.items() if pair[0] not in shown]
    return ("What changes:", lines) if lines else ("Your settings need no change.", [])


def _variables(record: Record) -> list[str]:
    templates = [*record.job._templates.values(), *record.env.values()]
    return [name for one in templates if isinstance(one, Template) for name in one.names]


def _unset_variables(record: Record) -> list[str]:
    return [name for name in dict.fromkeys(_variables(record)) if name not in os.environ]


def _own_command(record: Record, command: list[str]) -> list[str] | None:
    if not placeholders.knobs(command):
        return record.train_command
    chosen, accumulation = wording.as_settings(record.dataloader), record.gradient_accumulation
    return placeholders.fill(command, chosen, record.job.ranks, accumulation, "{scratch}")


def _to_paste(command: list[str], record: Record) -> list[str]:
    """Name a folder for {scratch}, and let the shell fill in the variables that hold secrets."""
    references = [f"${{{name}}}" for name in _variables(record)]
    words = (word.replace("{scratch}", "OUTPUT_FOLDER") for word in command)
    return [Template(word) if any(one in word for one in references) else word for word in words]


def _snippet(record: Record, config_path: Path | None) -> list[str]:
    if not config_path:
        given = repr(record.dataloader)
        return [line.replace("config.dataloader", given) for line in record.snippet or ()]
    lines = ["import autotune", f"config = autotune.load({str(config_path)!r})"]
    if record.env:
        lines.append("config.apply_env()  # before importing NumPy or torch")
    return [*lines, *(record.snippet or ())]
