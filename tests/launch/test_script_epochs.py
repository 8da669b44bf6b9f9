"""A script's own epochs, validation and saving: each kind of fault, and its healthy look-alikes.

`make faults` runs every row, and `make test-slow` those marked `quick`.
"""

import json
import shutil
import sys
from dataclasses import dataclass, field

import pytest
from running import FEW_DESCRIPTORS, ROOT, contents, dltune, source_at

PERSISTENT = {"persistent_workers": True}
WIDE = {"batch_size": 32}


@dataclass
class Row:
    command: str
    codes: tuple = ()  # any one of these, and nothing else
    severity: str = "error"
    says: tuple = ()  # in the message or the remedy
    known: dict = field(default_factory=dict)
    line: str = ""
    loader: dict = field(default_factory=dict)
    job: dict = field(default_factory=dict)
    prefix: tuple = ()
    options: tuple = ()
    quick: bool = False


def case(name, *codes, **rest):
    return Row(f"cases/{name}.py", codes, **rest)


def habit(name, *codes, **rest):
    return Row(f"habits.py {name}", codes, **rest)


# fmt: off
FAULTS = [
    case("cycle_loader", "growth", says=("loop", "itertools.cycle"), line="# culprit"),
    case("boxes_in_place", "dataset-mutated", loader=PERSISTENT, says=("sample[1]",), line="__getitem__"),
    case("long_sequence", "device-memory", loader=WIDE, known={"index": 2718, "epoch": 1}, says=("900",)),
    case("iter_each_step", "loader-restarts", severity="warning", line="# culprit"),
    case("silent_clip", "non-finite", loader=WIDE, known={"index": 1234, "epoch": 1}),
    case("no_set_epoch", "repeated-order", severity="warning", says=("set_epoch",)),
    Row("cases/labels_kept.py 2.2", ("growth",), says=("`seen`",), prefix=FEW_DESCRIPTORS),  # slow steps
    case("labels_kept", "growth", says=("clone", "`seen`"), line="# culprit", prefix=FEW_DESCRIPTORS, quick=True),
    case("wds_with_epoch", "wrong-data", says=("with_epoch", "640")),
    case("save_missing_folder", "script-error", known={"epoch": 10}, line="# culprit"),
    case("val_hang_third_epoch", "hang", loader=PERSISTENT, known={"epoch": 3, "index": None}, says=("validation loader", "restart"), line="with STORAGE", quick=True),
    case("validation_unseen", "sample-error", loader={"num_workers": 0}, known={"index": 77}, says=("validation loader",)),
    Row("cases/check_ignores_script.py 2", ("settings-differ",), "warning", ("num_workers=2",), loader={"num_workers": 0}),
    habit("step_leak", "growth", says=("the trainer", "for each batch of the training loader")),
    habit("epoch_leak", "growth", says=("the trainer", "in each epoch")),
    habit("manager", "growth", says=("SyncManager",)),
    habit("validation_outputs", "growth", says=("for each batch of the validation loader",)),
    habit("validation_workers_leak", "growth", says=("persistent workers", "validation loader")),
    habit("validation_queues", "host-memory", says=("validation loader",)),
    habit("connections", "sample-error", known={"index": None, "epoch": 6}, says=("restart",)),
    habit("second_loader", "sample-error", known={"index": 3000}, says=("training loader built at",), job={"loader": "habits.py:LINE"}, options=("--full",)),
    habit("late_validation", "sample-error", severity="warning", known={"index": 500}, says=("not yet used",)),
    habit("counts_steps", "script-error", known={"epoch": 5}, line="torch.save"),
    habit("exits", "script-error", known={"epoch": 4}, line="sys.exit"),
    Row("with_validation.py lightning steps bad-metric", ("script-error",), says=("acuracy",), line="acuracy"),
    Row("with_validation.py trainer steps bad-metric", ("script-error",), says=("acuracy",), line="acuracy"),
]
HEALTHY = [
    case("ok_metric_reset", prefix=FEW_DESCRIPTORS, quick=True),
    case("ok_while_true", prefix=FEW_DESCRIPTORS),
    case("ok_nan_labels", loader=WIDE),
    habit("persistent_stream", loader=PERSISTENT),
    habit("cache", loader={"num_workers": 0}),
    *map(habit, ["emptied", "recent", "one_cycle", "whole_validation", "statistics", "set_epoch"]),
    *map(habit, ["fixed_order", "rebuilds", "endless_stream", "few_steps", "early_stopping"]),
    *(Row(f"with_validation.py {name} {every}", job={"max_memory": "4G"}) for name in ("lightning", "trainer") for every in ("epochs", "steps")),
    Row("with_validation.py trainer epochs uploads", job={"max_memory": "4G"}),
]
# fmt: on


def prepare(folder, row):
    shutil.copytree(ROOT / "tests" / "scripts", folder, dirs_exist_ok=True)
    (folder / "runs").mkdir()
    (folder / "runs" / "last.pt").write_text("a week of training")
    lines = (folder / "habits.py").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "worker_init_fn=connect" in text)
    job = {"command": [sys.executable, *row.command.split()], "max_memory": "1G", **row.job}
    config = {"dataloader": {"batch_size": 16, "num_workers": 2, **row.loader}, "job": job}
    (folder / "dltune.yaml").write_text(json.dumps(config).replace("LINE", str(line)))


def run_check(folder, row):
    prepare(folder, row)
    before = contents(folder)
    result = dltune(folder, "check", "--json", *row.options, prefix=row.prefix)
    assert contents(folder) == before
    return result


def alarms(result):
    return [finding for finding in result.findings() if finding["severity"] != "info"]


def rows(listed):
    def mark(row):
        weight = 4 if row.command.startswith("with_validation.py") else 2  # it imports a framework
        return pytest.mark.slow if row.quick else pytest.mark.faults(weight=weight)

    return [pytest.param(row, id=row.command, marks=mark(row)) for row in listed]


@pytest.mark.parametrize("row", rows(FAULTS))
def test_a_fault_gets_its_verdict(tmp_path, row):
    result = run_check(tmp_path, row)

    assert result.status == int(row.severity == "error"), result
    assert {finding["code"] for finding in alarms(result)} == set(row.codes), result
    finding = alarms(result)[0]
    assert all(words in finding["message"] + finding["remedy"] for words in row.says), result
    assert {key: finding.get(key) for key in row.known} == row.known, result
    assert not row.line or row.line in source_at(finding["location"]), result


@pytest.mark.healthy
@pytest.mark.parametrize("row", rows(HEALTHY))
def test_a_healthy_script_runs_its_own_epochs_without_an_alarm(tmp_path, row):
    result = run_check(tmp_path, row)

    assert (result.status, alarms(result)) == (0, []), result
    assert result.record["coverage"]["script_epochs"] >= 2, result


@pytest.mark.faults(weight=2)
@pytest.mark.healthy
def test_a_stream_whose_workers_share_out_an_epoch_of_the_right_length_passes(tmp_path):
    prepare(tmp_path, case("wds_with_epoch"))
    script = tmp_path / "cases" / "wds_with_epoch.py"
    script.write_text(script.read_text().replace("with_epoch(320)", "with_epoch(160)"))

    result = dltune(tmp_path, "check", "--json")

    assert (result.status, alarms(result)) == (0, []), result


@pytest.mark.faults(weight=4)
@pytest.mark.parametrize(
    ("row", "is_right"),
    [
        (
            case("boxes_in_place"),
            lambda pick: pick["num_workers"] and not pick["persistent_workers"],
        ),
        (case("iter_each_step"), lambda pick: not pick["num_workers"]),
        (case("labels_kept", prefix=FEW_DESCRIPTORS), lambda pick: not pick["num_workers"]),
        (habit("connections"), lambda pick: pick["persistent_workers"] or not pick["num_workers"]),
        (habit("few_steps"), lambda pick: pick["batch_size"] == 16),
    ],
    ids=lambda value: getattr(value, "command", ""),
)
def test_profile_finds_settings_that_avoid_it(tmp_path, row, is_right):
    prepare(tmp_path, row)
    options = ("--json", "--config", "dltune.yaml", "-o", "tuned.yaml")

    result = dltune(tmp_path, "profile", *options, prefix=row.prefix)

    assert result.status == 0 and is_right(result.record["dataloader"]), result


@pytest.mark.faults
@pytest.mark.parametrize(
    ("job", "runs_own_epochs"),
    [
        ({"write_guard": False}, False),
        ({"whole_run": False}, False),
        ({"allow_write": "runs"}, True),
    ],
)
def test_checkpoints_that_the_guard_does_not_cover_are_safe_too(tmp_path, job, runs_own_epochs):
    result = run_check(tmp_path, habit("plain", job=job | {"epochs": 3}))

    assert result.status == 0, result
    assert ("script_epochs" in result.record["coverage"]) == runs_own_epochs
    assert any("--whole-run" in one for one in result.record["skipped_checks"]) != runs_own_epochs
