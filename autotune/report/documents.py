"""A record as Markdown, or as one HTML page that needs no network. The verdict comes first."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any

from autotune.core.finding import Finding
from autotune.core.record import Record
from autotune.core.secrets.records import masked
from autotune.core.units import format_duration, format_rate
from autotune.report import advice, gains, wording
from autotune.report.batch_table import batch_table
from autotune.report.literal import literal, one_line

_MAX_FINDINGS = 50  # GitHub drops a step summary over 1 MiB
_MAX_FINDINGS_ON_A_PAGE = 500
_MARKS = {"ok": "✅", "inconclusive": "⚠️"}


def _escaped(text: str) -> str:
    text = re.sub(r"([\\`*\[\]|~$#@!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))", r"\\\1", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    body = [f"| {' | '.join(map(_escaped, row))} |" for row in rows]
    return [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *body, ""] if body else []


def _finding(finding: Finding) -> list[str]:
    lines = [f"**{finding.severity} `{finding.code}`**: {_escaped(finding.message)}", ""]
    if where := wording.whereabouts(finding):
        lines += [f"At {_escaped(where)}.", ""]
    if finding.stack:
        fence = "`" * (1 + max((len(run) for run in re.findall("`+", finding.stack)), default=2))
        lines += [fence.ljust(3, "`") + "text", literal(finding.stack), fence.ljust(3, "`"), ""]
    return [*lines, f"Remedy: {_escaped(finding.remedy)}", ""]


def markdown(record: Record) -> str:
    record = masked(record)
    mark = _MARKS.get(record.status, "❌")
    lines = [f"## {mark} dltune {record.command}: {wording.verdict(record)}", ""]
    if subject := wording.subject(record):
        lines += [f"For {_escaped(subject)}.", ""]
    lines += _table(("Loader", "Change", "Where"), gains.changes(record))
    if sizes := batch_table(record):
        lines += _table(sizes[0], sizes[1:])
    if time := gains.time_table(record):
        lines += _table(time[0], time[1:])
    lines += [f"- **{name}:** {_escaped(text)}" for name, text in wording.facts(record)] + [""]
    lines += _table(("Setting", "Value", "Why"), wording.settings(record))
    lines += _table(("Loading time", "Code", "At", "Effect", "Remedy"), advice.hotspots(record))
    if record.findings:
        lines += ["### Findings", ""]
        lines += [line for one in record.findings[:_MAX_FINDINGS] for line in _finding(one)]
    if (unshown := len(record.findings) - _MAX_FINDINGS) > 0:
        lines += [f"The JSON record has {unshown:,} more.", ""]
    lines += [f"- Note: {_escaped(note)}" for note in record.notes]
    lines += [f"- Not checked: {_escaped(skipped)}" for skipped in record.skipped_checks]
    return "\n".join(lines).rstrip() + "\n"


def _shown(value: Any) -> Any:
    return literal(value) if type(value) is str else value


def _encoded(svg: str) -> str:
    return base64.b64encode(svg.encode()).decode()


def html(record: Record) -> str:
    import jinja2  # only now: these two are slow to import

    from autotune.report.charts import charts, time_chart

    record = masked(record)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"rate": format_rate, "duration": format_duration}
    pictures = [(title, _encoded(svg)) for title, svg in charts(record)]
    template = environment.get_template("page.html.jinja")
    modules = {"wording": wording, "advice": advice, "gains": gains}
    shown = {"sizes": batch_table(record), "most_findings": _MAX_FINDINGS_ON_A_PAGE}
    time = _encoded(time_chart(record))
    return template.render(record=record, pictures=pictures, time_picture=time, **modules, **shown)
