"""A record as dltune.yaml, with a comment on why each knob has its value."""

from collections.abc import Mapping

from autotune.core.record import Record
from autotune.core.yaml_text import dump, with_templates
from autotune.report.literal import one_line

_COMMENT_COLUMN = 32


def config_text(record: Record, templates: Mapping[str, str] | None = None) -> str:
    """``templates`` gives the !env from which a value of the job came."""
    data = record.model_dump(mode="json") | {
        "job": with_templates(record.job.stored(), templates or {})
    }
    lines = [f"version: {record.version}", "dataloader:"]
    for name, value in record.dataloader.items():
        setting = f"  {dump({name: value}).strip()} "
        reason = one_line(record.reasons.get(name, ""))
        lines.append(f"{setting:<{_COMMENT_COLUMN}}# {reason}" if reason else setting.rstrip())
    if record.job.command and record.changes is not None:
        data["changed"] = [change.setting for change in record.changes]
        data["tuned_from"] = {change.setting: change.before for change in record.changes}
    blocks = (
        "gradient_accumulation",
        "env",
        "job",
        "changed",
        "tuned_from",
        "tuned_loader",
        "measured",
        "machine",
    )
    return "\n".join([*lines, dump({key: data[key] for key in blocks if key in data})])
