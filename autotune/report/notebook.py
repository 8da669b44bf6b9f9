"""A record as Jupyter shows it: the terminal's summary."""

import io

from rich.console import Console

from autotune.core.record import Record
from autotune.report.summary import print_summary

_HTML = '<pre style="line-height:1.3">{code}</pre>'


def mime_bundle(record: Record) -> dict[str, str]:
    console = Console(file=io.StringIO(), width=100, record=True, force_jupyter=False)
    print_summary(console, record, None, [])
    plain = console.export_text(clear=False).strip()
    return {
        "text/plain": plain,
        "text/html": console.export_html(code_format=_HTML, inline_styles=True),
    }
