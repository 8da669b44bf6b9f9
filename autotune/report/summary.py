"""What a command ends with: a short summary, or with --verbose the long one."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.core.errors import UsageError
from autotune.core.finding import Finding
from autotune.core.record import Record
from autotune.core.secrets.records import masked, masked_prose
from autotune.core.units import counted, format_duration
from autotune.report import advice, gains, wording
from autotune.report.batch_table import batch_table
from autotune.report.literal import literal, one_line
from autotune.report.next_steps import Step, check_step, next_steps, train_steps
from autotune.report.printer import BLANK, Lines, Printer, text, verbatim

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_STATUS_STYLES = {"ok": "bold green", "inconclusive": "bold yellow"}
_FINDINGS_IN_FULL, _FINDINGS_LISTED, _SHORT_TABLE_ROWS = 8, 50, 5
_MAX_LINES = 23  # and one of progress, if that takes a minute
# What the short summary has if there is room for it, the least needed first.
_OPTIONAL = ("check", "Speed", "Not checked", "hotspot", "Bottleneck", "Assumed", "time", "sizes")
_HTML = '<pre style="line-height:1.3">{code}</pre>'


@dataclass(frozen=True)
class _Summary:
    """Without ``config_path``, no file was written."""

    printer: Printer
    record: Record
    config_path: Path | None
    written: list[Path]

    @property
    def _has_next_steps(self) -> bool:
        is_answer = self.record.command == "profile" and self.record.status == "ok"
        return is_answer and bool(self.written or not self.config_path)

    def findings(self, with_information: bool) -> Lines:
        lines = []
        for position, finding in enumerate(self.record.findings[:_FINDINGS_LISTED]):
            style = _SEVERITY_STYLES[finding.severity]
            label = text(f"{finding.severity} {finding.code}: ", style)
            message = Text.assemble(label, text(finding.message), overflow="fold")
            lines += self.printer.wrapped(message, indent=0)
            if position < _FINDINGS_IN_FULL and (with_information or finding.severity != "info"):
                lines += verbatim(wording.whereabouts(finding), "cyan")
                if finding.stack and finding.severity == "error":
                    lines += verbatim(finding.stack, "dim", indent=4)
                lines += self.printer.wrapped(text(f"Remedy: {finding.remedy}")) + BLANK
        if (unlisted := len(self.record.findings) - _FINDINGS_LISTED) > 0:
            lines += verbatim(f"And {unlisted:,} more, which --json lists.", indent=0) + BLANK
        return lines

    def _verdict(self) -> Lines:
        record = self.record
        verdict = text(wording.verdict(record), _STATUS_STYLES.get(record.status, "bold red"))
        took = (f" ({format_duration(record.duration_s)})", "dim")
        return self.printer.wrapped(Text.assemble(verdict, took), indent=0)

    def _time(self) -> Lines:
        return self.printer.rows(gains.time_table(self.record), ["bold", *[""] * len(gains.PARTS)])

    def _sizes(self, most_rows: int | None = None) -> Lines:
        table = batch_table(self.record, most_rows)
        return self.printer.rows(table, ["bold", *[""] * max(map(len, table), default=0)])

    def _hotspots(self, rows: list[advice.HotspotRow]) -> Lines:
        lines = BLANK + verbatim("Where loading time goes", "bold") if rows else []
        for row in rows:
            lines += verbatim(f"{row.share:>4}  {one_line(row.label)}", "bold")
            lines += verbatim(row.location, "cyan", indent=8)
            lines += self.printer.wrapped(text(f"{row.outlook} {row.remedy}".rstrip()), indent=8)
        return lines

    def _ending(self, steps: list[Step]) -> Lines:
        lines = list(BLANK) if self.written or steps else []
        if self.written:
            lines += verbatim(f"Wrote {' and '.join(map(str, self.written))}.", indent=0)
        for heading, its_lines in steps:
            lines += verbatim(heading, indent=0) + verbatim("\n".join(its_lines), "green")
        return lines

    def long(self) -> Lines:
        record, rows = self.record, self.printer.rows
        remarks = [("Note", note) for note in record.notes]
        remarks += [("Not checked", skipped) for skipped in record.skipped_checks]
        steps = list(next_steps(record, self.config_path)) if self._has_next_steps else []
        return [
            *BLANK,
            *self.findings(with_information=True),
            *self._verdict(),
            *rows(wording.settings(record), ("", "bold cyan", "dim")),
            *rows(wording.processes(record), ("bold", "", "dim")),
            *self._sizes(),
            *self._time(),
            *rows(wording.facts(record), ("bold", "")),
            *self._hotspots(advice.hotspots(record)),
            *rows(remarks, ("yellow", "")),
            *self._ending(steps),
        ]

    def short(self) -> Lines:
        """Problems come on top of the usual length, and are never left out."""
        findings = self.findings(with_information=False)
        is_healthy = all(one.severity == "info" for one in self.record.findings)
        room = _MAX_LINES - (len(findings) if is_healthy else 0)
        for left_out in range(len(_OPTIONAL) + 1):
            if len(lines := self._short(_OPTIONAL[:left_out])) <= room:
                break
        return findings + lines

    def _short(self, left_out: tuple[str, ...]) -> Lines:
        record, rows, steps = self.record, self.printer.rows, []
        facts = [row for row in wording.main_facts(record) if row[0] not in left_out]
        if record.skipped_checks and "Not checked" in left_out:
            count = counted(len(record.skipped_checks), "thing")
            facts.append(("Not checked", f"{count} (--verbose)"))
        is_asked = record.job.batch_size or record.job.effective_batch_size
        if self._has_next_steps:
            steps = list(train_steps(record, self.config_path, only_the_best=True))
            steps += [] if "check" in left_out else check_step(record, self.config_path)
        return [
            *self._verdict(),
            *rows(gains.changes(record), ("", "bold cyan", "dim")),
            *(self._sizes(_SHORT_TABLE_ROWS) if is_asked and "sizes" not in left_out else []),
            *([] if "time" in left_out else self._time()),
            *rows(facts, ("bold", "")),
            *self._hotspots([] if "hotspot" in left_out else advice.hotspots(record)[:1]),
            *self._ending(steps),
        ]


def print_summary(
    console: Console,
    record: Record,
    config_path: Path | None,
    written: list[Path],
    verbose: bool = True,
) -> None:
    summary = _Summary(printer := Printer(console), masked(record), config_path, written)
    printer.print(summary.long() if verbose else summary.short())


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
    Printer(console).print(verbatim(error.user_traceback, "dim", indent=0))
    message = Text.assemble(("error: ", "bold red"), one_line(error.message))
    console.print(message, soft_wrap=True)
    console.print(text(error.remedy), soft_wrap=True)


class NotebookRecord(Record):
    """Everything about a run, as in dltune.json. Its public name is ``autotune.Record``."""

    @classmethod
    def of(cls, record: Record) -> "NotebookRecord":
        return cls.model_construct(record.model_fields_set, **dict(record))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        console = Console(file=io.StringIO(), width=100, record=True, force_jupyter=False)
        print_summary(console, self, None, [], verbose=False)
        return {
            "text/plain": console.export_text(clear=False).strip(),
            "text/html": console.export_html(code_format=_HTML, inline_styles=True),
        }
