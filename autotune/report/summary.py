"""What a command ends with: the summary, and the code or command that applies the answer."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autotune.core import placeholders, shell
from autotune.core.errors import UsageError
from autotune.core.finding import Finding
from autotune.core.job import is_live, live_name
from autotune.core.record import Record
from autotune.core.secrets.records import masked, masked_prose, stored
from autotune.core.secrets.templates import Template
from autotune.core.units import format_duration
from autotune.report import advice, wording
from autotune.report.literal import literal, one_line

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_STATUS_STYLES = {"ok": "bold green", "inconclusive": "bold yellow"}
_FINDINGS_IN_FULL = 8
Step = tuple[str, list[str]]  # a heading, and the lines below it
_HTML = '<pre style="line-height:1.3">{code}</pre>'


def _text(content: str, style: str = "") -> Text:
    return Text(literal(content), style, overflow="fold")


class _Printer:
    def __init__(self, console: Console) -> None:
        self._console = console

    def block(self, content: RenderableType, indent: int = 2) -> None:
        """Print wrapped lines, without the spaces that Rich pads them with."""
        console = self._console
        for segments in console.render_lines(Padding(content, (0, 0, 0, indent)), pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)

    def verbatim(self, text: str, style: str = "", indent: int = 2) -> None:
        """Print lines that are to be copied or clicked, so they are never broken."""
        for line in text.splitlines():
            self._console.print(_text(" " * indent + line, style), soft_wrap=True)

    def rows(self, rows: list[tuple[str, ...]], styles: tuple[str, ...]) -> None:
        if not rows:
            return
        grid = Table.grid(padding=(0, 2))
        for row in rows:
            grid.add_row(*(_text(cell, style) for cell, style in zip(row, styles, strict=True)))
        self._console.print()
        self.block(grid)

    def hotspots(self, record: Record) -> None:
        if record.hotspots:
            self._console.print()
            self.block(_text("Where loading time goes", "bold"))
        for row in advice.hotspots(record):
            self.verbatim(f"{row.share:>4}  {one_line(row.label)}", "bold")
            self.verbatim(row.location, "cyan", indent=8)
            self.block(_text(f"{row.outlook} {row.remedy}".rstrip()), indent=8)

    def finding(self, finding: Finding, in_full: bool) -> None:
        label = _text(f"{finding.severity} {finding.code}: ", _SEVERITY_STYLES[finding.severity])
        self.block(Text.assemble(label, _text(finding.message), overflow="fold"), indent=0)
        if not in_full:
            return
        self.verbatim(wording.whereabouts(finding), "cyan")
        if finding.stack and finding.severity == "error":
            self.verbatim(finding.stack, "dim", indent=4)
        self.block(_text(f"Remedy: {finding.remedy}"))
        self._console.print()


def print_summary(
    console: Console, record: Record, config_path: Path | None, written: list[Path]
) -> None:
    printer, record = _Printer(console), masked(record)
    console.print()
    for position, finding in enumerate(record.findings):
        printer.finding(finding, in_full=position < _FINDINGS_IN_FULL)
    verdict = _text(wording.verdict(record), _STATUS_STYLES.get(record.status, "bold red"))
    printer.block(Text.assemble(verdict, (f" ({format_duration(record.duration_s)})", "dim")), 0)
    printer.rows(list(wording.settings(record)), ("", "bold cyan", "dim"))
    printer.rows(wording.processes(record), ("bold", "", "dim"))
    printer.rows(list(wording.facts(record)), ("bold", ""))
    printer.hotspots(record)
    remarks: list[tuple[str, ...]] = [("Note", note) for note in record.notes]
    remarks += [("Not checked", skipped) for skipped in record.skipped_checks]
    printer.rows(remarks, ("yellow", ""))
    if written:
        console.print()
        printer.verbatim(f"Wrote {' and '.join(map(str, written))}.", indent=0)
    if record.command == "profile" and record.status == "ok" and (written or not config_path):
        for heading, lines in next_steps(record, config_path):
            printer.verbatim(heading, indent=0)
            printer.verbatim("\n".join(lines), "green")


def print_news(console: Console, news: Finding | str) -> None:
    """Print amid a real run's own output: in one write, in whole lines, and never failing."""
    lines = [f"dltune: {one_line(news)}"] if isinstance(news, str) else _finding_lines(news)
    with contextlib.suppress(OSError, ValueError):
        console.file.write("".join(f"{line}\n" for line in lines))
        console.file.flush()


def _finding_lines(finding: Finding) -> list[str]:
    finding = masked_prose(finding)
    stack = literal(finding.stack or "").splitlines()
    details = [one_line(wording.whereabouts(finding)), *(f"  {line}" for line in stack)]
    return [
        f"dltune: {finding.severity} {finding.code}: {one_line(finding.message)}",
        *(f"  {line}" for line in details if line),
        f"  Remedy: {one_line(finding.remedy)}",
    ]


def print_refusal(console: Console, error: UsageError) -> None:
    _Printer(console).verbatim(error.user_traceback, "dim", indent=0)
    message = Text.assemble(("error: ", "bold red"), one_line(error.message))
    console.print(message, soft_wrap=True)
    console.print(_text(error.remedy), soft_wrap=True)


def next_steps(record: Record, config_path: Path | None) -> Iterator[Step]:
    """Without ``config_path``, no file was written."""
    if record.changes is not None:
        yield _changes(record)
    file = [] if config_path == Path("dltune.yaml") else [str(config_path)]
    job = record.job.model_copy(update={"command": stored(record).job.get("command")})
    check = ["dltune", "check", *file]
    if config_path and (unset := _unset_variables(record)):
        yield "Secrets are not stored. Export them first:", list(map(shell.assignment, unset))
    if not job.command:
        yield "In your code:", _snippet(record, config_path)
    elif own := _own_command(record, job.command):
        yield "Train with:", [shell.with_variables(record.env, _to_paste(own, record))]
        if config_path and _is_made_persistent(record):
            run = [
                "dltune",
                "run",
                *file,
                "--",
                *_to_paste(record.train_command or job.command, record),
            ]
            yield (
                "Or with this, if the loop may change its dataset in a late epoch:",
                [shell.join(run)],
            )
        if record.changes and record.train_command:
            check += ["--", *record.train_command]
    elif config_path:
        run = ["dltune", "run", *file, "--", *_to_paste(job.script_command, record)]
        yield "Train with this, which applies them all and watches the run:", [shell.join(run)]
    if not config_path:
        return
    specs = {key: getattr(job, key) for key in ("target", "model", "step", "collate", "transform")}
    live = [f"{key}={live_name(spec)}" for key, spec in specs.items() if is_live(spec)]
    in_python = f"autotune.check({', '.join([*map(repr, file), *live])})"
    yield "Before a long run:", [in_python if live else shell.join(check)]


def _is_made_persistent(record: Record) -> bool:
    name = "persistent_workers"
    return bool(record.dataloader.get(name) and not record.baseline.get(name))


def _changes(record: Record) -> Step:
    lines = []
    for one in record.changes or ():
        unreached = "" if one.words else "; no flag or line that sets it was found"
        words = one.words or f"{one.setting}={one.after!r}"
        lines.append(f"{words}  (was {one.before!r}{unreached})")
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


class NotebookRecord(Record):
    """Everything about a run, as in dltune.json. Its public name is ``autotune.Record``."""

    @classmethod
    def of(cls, record: Record) -> "NotebookRecord":
        return cls.model_construct(record.model_fields_set, **dict(record))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        console = Console(file=io.StringIO(), width=100, record=True, force_jupyter=False)
        print_summary(console, self, None, [])
        return {
            "text/plain": console.export_text(clear=False).strip(),
            "text/html": console.export_html(code_format=_HTML, inline_styles=True),
        }
