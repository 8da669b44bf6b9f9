"""Under `run`, a change that the loop makes reaches the data as it would without dltune."""

import json
import sys

import pytest
from running import ROOT, dltune, faults_row

SCRIPT = ROOT / "tests" / "scripts" / "changes_its_data.py"
LINE = next(n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "Mixer(), **" in text)


def run(folder, how, workers, epochs, **dataloader):
    config = {"dataloader": dataloader, "job": {"loader": f"{SCRIPT.name}:{LINE}"}}
    (folder / "dltune.yaml").write_text(json.dumps(config))
    options = () if dataloader else ("--watch-only",)
    result = dltune(folder, "run", *options, "--", sys.executable, SCRIPT, how, workers, epochs)
    assert result.status == 0, result
    record = json.loads((folder / "dltune.run.json").read_text())
    return [line.split()[1:] for line in result.stdout.splitlines()], record


@pytest.mark.parametrize(
    ("how", "workers", "last", "path"),
    [
        ("method", "2", ["256", "8", "1.0"], "dataset.mixes"),
        faults_row("library", "0", ["256", "12", "2.0"], "dataset.resize.size"),
    ],
)
def test_workers_that_it_made_persistent_are_renewed(tmp_path, how, workers, last, path):
    epochs, record = run(tmp_path, how, workers, 6, num_workers=2, persistent_workers=True)

    assert (epochs[0], epochs[-1]) == (["256", "8", "2.0"], last)
    assert any(path in note and "restarted" in note for note in record["notes"])
    assert record["findings"] == []


@pytest.mark.slow
def test_workers_that_it_gave_are_taken_back_in_mid_epoch_and_no_sample_is_lost(tmp_path):
    epochs, record = run(tmp_path, "mid_epoch", "0", 2, num_workers=2, persistent_workers=True)

    assert epochs == [["256", "8", "3.0"], ["256", "8", "4.0"]]
    assert any("dataset.level" in note and "none now" in note for note in record["notes"])


@pytest.mark.slow
def test_the_scripts_own_stale_workers_are_named_and_left_alone(tmp_path):
    epochs, record = run(tmp_path, "global", "2p", 8)

    assert epochs == [["256", "8", "2.0"]] * 8
    assert [(one["code"], one["severity"]) for one in record["findings"]] == [
        ("stale-epoch", "warning")
    ]


@pytest.mark.faults
@pytest.mark.healthy
def test_workers_stay_where_nothing_that_they_read_changes(tmp_path):
    _, record = run(tmp_path, "unread", "0", 4, num_workers=2, persistent_workers=True)

    assert record["findings"] == [] and not any(
        "The loop changed" in one for one in record["notes"]
    )
