"""The largest batch that fits, for real scripts under a real limit on host memory."""

import json
import shutil
import sys

import pytest
import yaml
from running import LAB, ROOT, dltune, faults_row, in_process, slow_row, source_at

SCRIPTS, LIMIT = ROOT / "tests" / "scripts", ("--max-memory", "1400MiB", "--epochs", "3")
LIMIT_BYTES = 1400 << 20


def tune(folder, how, *options, flags=(), **rest):
    shutil.copy(SCRIPTS / "accumulates.py", folder)
    command = [sys.executable, "accumulates.py", how, *flags]
    return dltune(folder, "profile", "--json", *LIMIT, *options, "--", *command, **rest)


def step_sizes(folder, *command):
    ran = dltune(folder, "run", "--", *command, "--rows", "32")
    assert ran.status == 0, ran
    return json.loads(ran.stdout), ran


def alarms(result):
    return [
        one for one in result.findings() if one["severity"] != "info" and one["code"] != "noisy"
    ]


@pytest.mark.parametrize(
    ("how", "options"),
    [
        slow_row("flag", ("--batch-size", "1..32")),
        faults_row("flag", ("--effective-batch-size", "16"), weight=4),
        faults_row("derived", ("--batch-size", "1..32"), weight=4),
    ],
)
def test_the_largest_size_with_headroom_keeps_the_optimizers_batch(tmp_path, how, options):
    result = tune(tmp_path, how, *options, verbose=False)

    record = result.record
    assert (result.status, alarms(result)) == (0, []), result
    assert (record["dataloader"]["batch_size"], record["gradient_accumulation"]) == (4, 4)
    assert record["measured"]["peak_host_bytes"] <= 0.9 * LIMIT_BYTES
    rows = {row["batch_size"]: row for row in record["batch_sizes"]}
    assert [size for size, row in rows.items() if row["fits"]] == [2, 4] and 8 in rows
    assert all(size * row["gradient_accumulation"] == 16 for size, row in rows.items())
    assert 4 < rows[4]["tokens_per_s"] / rows[4]["samples_per_s"] < 16
    assert "tokens/s" in result.stderr and "headroom" in record["reasons"]["batch_size"]
    assert step_sizes(tmp_path, *record["run_command"])[0] == [16]
    assert step_sizes(tmp_path, sys.executable, "accumulates.py", how)[0] == [16]
    exported = in_process(tmp_path, "export", "--format", "hf").stdout
    assert "gradient_accumulation_steps" in exported


@pytest.mark.faults(weight=4)
def test_placeholders_give_the_same_size(tmp_path):
    flags = ("--batch-size", "{batch_size}", "--accumulate", "{gradient_accumulation}")

    result = tune(tmp_path, "flag", "--effective-batch-size", "16", flags=flags)

    assert (result.status, alarms(result)) == (0, []), result
    assert "--batch-size 4 --accumulate 4" in result.stderr


@pytest.mark.faults(weight=4)
def test_without_a_flag_for_the_accumulation_run_changes_neither(tmp_path):
    result = tune(tmp_path, "constant", "--batch-size", "1..32")

    changes = {one["setting"]: one for one in result.record["changes"]}
    assert (changes["batch_size"]["after"], changes["gradient_accumulation"]["after"]) == (4, 4)
    place = changes["gradient_accumulation"]["words"].rpartition(" ")[2]
    assert "optimizer.step()" in source_at(place) and "makes neither" in result.stderr
    assert not {"train_command", "run_command"} & result.record.keys()
    sizes, ran = step_sizes(tmp_path, sys.executable, "accumulates.py", "constant")
    assert sizes == [16] and "batch_size=4 does not take effect" in ran.stderr


@pytest.mark.parametrize("how", [faults_row("packs", weight=4), faults_row("cuts", weight=4)])
def test_the_worst_batch_is_the_one_that_the_collate_function_makes(tmp_path, how):
    result = tune(tmp_path, how, "--batch-size", "1..32")

    assert result.status == 0, result
    fits = {row["batch_size"]: row["fits"] for row in result.record["batch_sizes"]}
    assert fits == {2: True, 4: True, 8: True, 16: True}
    size = result.record["dataloader"]["batch_size"]
    flags = result.record["run_command"][-4:]
    assert flags == ["--batch-size", str(size), "--accumulate", str(16 // size)]
    sizes, ran = step_sizes(tmp_path, sys.executable, "accumulates.py", how)
    assert how == "packs" or sizes == [16]
    assert f"batch_size={size} does not take effect" in ran.stderr


@pytest.mark.faults(weight=3)
def test_a_script_that_does_not_accumulate_is_told_that_its_optimizers_batch_changes(tmp_path):
    result = tune(tmp_path, "flag", "--batch-size", "4", flags=("--accumulate", "1"))

    assert result.record["gradient_accumulation"] == 1, result
    assert [one for one in result.record["notes"] if "optimizer's batch from 2 to 4" in one]


@pytest.mark.faults(weight=2)
def test_a_size_that_does_not_divide_the_optimizers_batch_is_refused(tmp_path):
    result = tune(tmp_path, "flag", "--batch-size", "5")

    assert result.status == 2 and "(2 x 8)" in result.stderr, result


@pytest.mark.parametrize(
    ("how", "status"), [faults_row("never_steps", 3, weight=4), faults_row("flag", 0, weight=3)]
)
def test_an_optimizer_that_never_steps_is_inconclusive(tmp_path, how, status):
    shutil.copy(SCRIPTS / "accumulates.py", tmp_path)
    command = [sys.executable, "accumulates.py", how, "--accumulate", "40"]
    config = {"dataloader": {"batch_size": 2}, "job": {"command": command}}
    (tmp_path / "dltune.yaml").write_text(yaml.safe_dump(config))

    result = dltune(tmp_path, "check", "--json", *LIMIT)

    assert result.status == status, result
    assert any("--budget" in note for note in result.record["notes"]) == bool(status)
    assert status or result.record["gradient_accumulation"] == 40


def check_evaluation(folder, how):
    shutil.copy(SCRIPTS / "keeps_logits.py", folder)
    config = {
        "dataloader": {"num_workers": 0},
        "job": {"command": [sys.executable, "keeps_logits.py", how]},
    }
    (folder / "dltune.yaml").write_text(yaml.safe_dump(config))
    return dltune(folder, "check", "--json", "--max-memory", "1500MiB", "--epochs", "10")


@pytest.mark.parametrize(
    ("how", "remedy"),
    [
        faults_row("trainer", "preprocess_logits_for_metrics", weight=4),
        faults_row("trainer_at_the_end", "preprocess_logits_for_metrics", weight=4),
        slow_row("list", "Reduce"),
        faults_row("numpy", "Reduce", weight=3),
    ],
)
def test_what_an_evaluation_keeps_is_projected_to_its_real_length(tmp_path, how, remedy):
    result = check_evaluation(tmp_path, how)

    (finding,) = alarms(result)
    assert (result.status, finding["code"]) == (1, "host-memory"), result
    assert "keeps 8.0 MiB" in finding["message"] and "120 batches" in finding["message"]
    assert remedy in finding["remedy"]


@pytest.mark.healthy
@pytest.mark.parametrize(
    "how",
    [faults_row(how, weight=3) for how in ("trainer_reduces", "first_few", "last_few", "sorted")],
)
def test_an_evaluation_that_keeps_little_stays_quiet(tmp_path, how):
    result = check_evaluation(tmp_path, how)

    assert (result.status, alarms(result)) == (0, []), result


@pytest.mark.faults(weight=4)
def test_on_an_asynchronous_gpu(tmp_path):
    command = [sys.executable, LAB / "language_model.py", "--fake", "--accumulate", "16"]

    result = dltune(tmp_path, "profile", "--json", "--batch-size", "1..64", "--", *command)

    record = result.record
    assert (result.status, alarms(result)) == (0, []), result
    assert (record["dataloader"]["batch_size"], record["gradient_accumulation"]) == (8, 4)
    rows = {row["batch_size"]: row for row in record["batch_sizes"]}
    assert rows[8]["peak_device_bytes"] >= 8 * 1024 << 20 and not rows[16]["fits"]
    assert dltune(tmp_path, program=record["run_command"][1:]).stdout == "[32]\n"


@pytest.mark.parametrize(
    ("framework", "flags", "words"),
    [
        faults_row(
            "trainer",
            ["--per_device_train_batch_size", "8", "--gradient_accumulation_steps", "1"],
            None,
            weight=6,
        ),
        faults_row(
            "lightning",
            ["--data.batch_size", "8", "--trainer.accumulate_grad_batches", "1"],
            None,
            weight=6,
        ),
        faults_row(
            "trainer_in_code", None, "TrainingArguments(gradient_accumulation_steps=1)", weight=5
        ),
    ],
)
def test_a_frameworks_own_flags_keep_the_optimizers_batch(tmp_path, framework, flags, words):
    shutil.copy(SCRIPTS / "accumulates_in_a_framework.py", tmp_path)
    command = [sys.executable, "accumulates_in_a_framework.py", framework]

    result = dltune(tmp_path, "profile", "--json", "--batch-size", "8", "--", *command)

    assert result.status == 0, result
    assert result.record.get("run_command") == (flags and [*command, *flags])
    assert not words or words in result.stderr
