"""Telling the user which secrets became variables, and knowing those that an old record holds."""

import contextlib
import os
import re
from pathlib import Path

from autotune.core import shell
from autotune.core.errors import UsageError
from autotune.core.finding import Finding, make_finding
from autotune.core.record import Record
from autotune.core.secrets.leaves import leaves
from autotune.core.secrets.masking import remember
from autotune.core.secrets.records import stored
from autotune.core.yaml_text import Document, read_text
from autotune.wire.secret_names import MASK


def remember_variables(record: Record, path: Path) -> None:
    """Only the config beside an old record shows which of its values came from `!env`."""
    config = path.with_name(re.sub(r"(\.failed|\.run(\.\d+)?)?\.\w+$", "", path.name) + ".yaml")
    with contextlib.suppress(UsageError):
        templates = Document.parse(read_text(config), str(config), allows_unset=True).templates
        for leaf in leaves({"job": record.job.stored(), "env": record.env}):
            if leaf.path in templates and MASK not in leaf.text and "${" not in leaf.text:
                remember(leaf.name, leaf.text)


def secret_findings(record: Record) -> list[Finding]:
    return [_finding(name, place) for name, place in stored(record).moved.items()]


def _finding(name: str, place: str) -> Finding:
    message = f"The secret in {place} is not stored. The file reads it with `!env {name}`."
    if name in os.environ:
        remedy = f"{name} holds it here. Export it wherever else this job is checked or tuned."
        return make_finding("secret", message, remedy, severity="info")
    remedy = f"Before you check this job, set it to that secret: {shell.assignment(name)}"
    return make_finding("secret", message, remedy, severity="warning")
