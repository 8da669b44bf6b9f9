"""A record as one HTML page that needs no network."""

import base64
from typing import Any

import jinja2

from autotune.core.record import Record
from autotune.core.secrets.records import masked
from autotune.core.units import format_duration, format_rate
from autotune.report import advice, wording
from autotune.report.charts import charts
from autotune.report.literal import literal


def _shown(value: Any) -> Any:
    return literal(value) if type(value) is str else value


def html(record: Record) -> str:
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
    pictures = [(c.title, base64.b64encode(c.svg.encode()).decode()) for c in charts(record)]
    template = environment.get_template("page.html.jinja")
    return template.render(record=record, wording=wording, advice=advice, pictures=pictures)
