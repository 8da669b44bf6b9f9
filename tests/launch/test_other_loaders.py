"""Tuning the loaders that a script has besides its training loader, with real processes."""

import json
import shutil
import sys

import pytest
import yaml
from running import ROOT, dltune, faults_row, in_process, slow_row

SCRIPT = ROOT / "tests" / "scripts" / "other_loaders.py"
SAMPLES, SUM = 96, sum(range(96))


def command(kind, *options):
    return [sys.executable, SCRIPT.name, kind, *options]


def tune(folder, kind, *options, **how):
    shutil.copy(SCRIPT, folder)
    result = dltune(folder, "profile", "--json", "--", *command(kind, *options), **how)
    assert result.status == 0, result
    return result


def epochs_under_run(folder, kind, *options):
    result = dltune(folder, "run", "--", *command(kind, *options))
    assert result.status == 0, result
    return [json.loads(line) for line in result.stdout.splitlines()], result


@pytest.mark.slow
def test_the_validation_loader_is_tuned_applied_checked_and_exported(tmp_path):
    result = tune(tmp_path, "plain", verbose=False)

    record, (other,) = result.record, result.record["other_loaders"]
    workers, before = other["dataloader"]["num_workers"], record["baseline_time_shares"]
    assert other["role"] == "validation" and workers > 1 and "batch_size" not in other["dataloader"]
    assert other["changes"][0]["words"] == f"--val-workers {workers}"
    assert record["time_shares"]["validation_data"] < before["validation_data"]
    assert max(before, key=before.get) == "validation_data"
    assert sum(before.values()) == pytest.approx(1) and record["measured"]["gain"] > 1
    assert "dltune run -- " in result.stderr and "validation loader" in result.stderr

    epochs, ran = epochs_under_run(tmp_path, "plain")
    assert epochs == [{"workers": workers, "count": SAMPLES, "sum": SUM}] * 4
    assert f"num_workers={workers} (was 0)" in ran.stderr
    shares = json.loads((tmp_path / "dltune.run.json").read_text())["time_shares"]
    assert sum(shares.values()) == pytest.approx(1) and shares["validation_step"] > 0

    epochs, ran = epochs_under_run(tmp_path, "plain", "--val-workers=1", "--epochs=1")
    assert epochs[0]["workers"] == 1 and "your own value has changed" in ran.stderr

    checked = dltune(tmp_path, "check", "--json")
    assert checked.status == 0 and not checked.findings("wrong-data", "stale-epoch"), checked
    assert checked.record["time_shares"]["validation_step"] > 0

    exported = in_process(tmp_path, "export", "--format", "env")
    assert f"export DLTUNE_VALIDATION_NUM_WORKERS={workers}\n" in exported.stdout


@pytest.mark.parametrize(
    ("kind", "most_workers", "reason"),
    [
        slow_row("names", 0, "reading changes `dataset.names`"),
        faults_row("asks", 0, "differ with and without workers", weight=3),
        faults_row("unsplit", 1, "never asks how many workers", weight=3),
    ],
)
def test_a_gain_that_could_change_the_data_is_offered_and_not_applied(
    tmp_path, kind, most_workers, reason
):
    record = tune(tmp_path, kind).record

    epochs, _ = epochs_under_run(tmp_path, kind, "--epochs=2")

    assert [one for one in record["notes"] if "Not applied" in one and reason in one]
    assert [(one["count"], one["sum"]) for one in epochs] == [(SAMPLES, SUM)] * 2
    assert epochs[0]["workers"] <= most_workers


@pytest.mark.parametrize(
    ("kind", "role", "sums"),
    [
        faults_row("split", "validation", [SUM] * 2, weight=3),
        faults_row("second", "training", [SUM] * 2, weight=3),
        faults_row("inner", "inner", [2 * SUM] * 2, weight=3),
        faults_row("changes", "validation", [SUM, 2 * SUM], weight=5),
    ],
)
def test_each_kind_of_loader_gains_and_delivers_what_it_did(tmp_path, kind, role, sums):
    record = tune(tmp_path, kind).record

    epochs, _ = epochs_under_run(tmp_path, kind, "--epochs=2")

    (other,) = record["other_loaders"]
    assert other["role"] == role and other["dataloader"]["num_workers"] > 1
    assert [one["sum"] for one in epochs] == sums
    assert kind != "changes" or not other["dataloader"]["persistent_workers"]
    assert kind != "inner" or not record["dataloader"]["num_workers"]


def write_config(folder, kind, **settings):
    """Take the mark from a tune, and give that loader other settings."""
    tune(folder, "plain")
    config = yaml.safe_load((folder / "dltune.yaml").read_text())
    config["job"]["command"] = command(kind)
    config["other_loaders"][0]["dataloader"] = settings
    return config


@pytest.mark.faults(weight=5)
def test_run_renews_the_validation_workers_that_it_made_persistent(tmp_path):
    config = write_config(tmp_path, "changes_late", num_workers=8, persistent_workers=True)
    (tmp_path / "dltune.yaml").write_text(yaml.safe_dump(config))

    epochs, _ = epochs_under_run(tmp_path, "changes_late", "--epochs=32")

    assert [one["sum"] for one in epochs[29:]] == [SUM, 31 * SUM, 32 * SUM]
    assert epochs[-1]["workers"] == 8


@pytest.mark.faults(weight=5)
def test_check_fails_settings_that_would_repeat_a_stream(tmp_path):
    config = write_config(tmp_path, "unsplit", num_workers=3)
    config["other_loaders"][0]["tuned_loader"]["dataset"] = "Unsplit"
    (tmp_path / "dltune.yaml").write_text(yaml.safe_dump(config))

    checked = dltune(tmp_path, "check", "--json")

    assert checked.status == 1, checked
    assert "every sample 3 times" in checked.errors[0]["message"]
