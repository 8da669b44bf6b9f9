"""Files that earlier releases wrote open whole, and the commands take them.

In tests/samples/, commit 7e102e7 wrote version-1.*. The others are named for their commit or keys.
"""

import json

import pytest
import yaml
from running import SAMPLES
from typer.testing import CliRunner

import autotune
from autotune.cli.commands import app
from autotune.core.record import load_record
from autotune.report.exports import FORMATS

CONFIGS, RECORDS = sorted(SAMPLES.glob("*.yaml")), sorted(SAMPLES.glob("*.json"))


def named(paths):
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


def values(data, keys=()):
    """Yield each value with the keys that lead to it."""
    if isinstance(data, dict | list) and data:
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from values(value, (*keys, key))
    else:
        yield keys, data


def lost(stored, opened):
    kept = dict(values(opened.model_dump(mode="json")))
    return {keys: value for keys, value in values(stored) if kept.get(keys, ...) != value}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@named(CONFIGS)
def test_a_config_opens_whole(path):
    assert lost(yaml.safe_load(path.read_text()), autotune.load(path)) == {}


@named(RECORDS)
def test_a_record_opens_whole(path):
    assert lost(json.loads(path.read_text()), load_record(path)) == {}


@named(CONFIGS)
def test_export_gives_the_stored_settings(path):
    stored = yaml.safe_load(path.read_text())["dataloader"]
    exported = {name: command("export", path, "--format", name) for name in FORMATS}

    names = {}
    exec(exported["python"], names)
    assert names["dataloader_kwargs"] == stored
    assert [name for name, text in exported.items() if str(stored["num_workers"]) not in text] == []


@named(RECORDS)
@pytest.mark.parametrize("output", ["report.md", "report.html"])
def test_report_shows_the_stored_settings_and_findings(tmp_path, path, output):
    stored = json.loads(path.read_text())

    command("report", path, "-o", tmp_path / output)

    text = (tmp_path / output).read_text(encoding="utf-8").replace("\\", "")
    expected = [*stored["dataloader"], *(finding["code"] for finding in stored["findings"])]
    expected += ["Nothing to tune"] * load_record(path).has_nothing_to_tune
    assert expected and [word for word in expected if word not in text] == []
