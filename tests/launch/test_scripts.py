"""Tuning unmodified training scripts, with the real libraries."""

import json
import shlex
import shutil
import sys

import pytest
from running import NO_OVERLAY, OLD_KERNEL, ROOT, contents, dltune, faults_row, require, source_at

import autotune

pytestmark = pytest.mark.slow
SHORT = ("--epochs", 4)


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "tests" / "scripts", tmp_path, dirs_exist_ok=True)
    (tmp_path / "runs" / "checkpoint-1").mkdir(parents=True)
    for name in ("last.pt", "log.txt", "checkpoint-1/model.safetensors"):
        (tmp_path / "runs" / name).write_text("a week of training")
    return tmp_path


def tune(folder, *script, options=SHORT, **keywords):
    return dltune(folder, "profile", "--json", *options, "--", sys.executable, *script, **keywords)


@pytest.mark.parametrize(
    ("script", "built_by", "batch_size", "words"),
    [
        faults_row("plain.py", "training = DataLoader(", 32, "--workers 2", weight=3),
        faults_row(
            "with_lightning.py", "DataLoader(self.training", 32, "Data(num_workers=2)", weight=5
        ),
        ("with_hugging_face.py", "transformers.Trainer(", 8, "(dataloader_num_workers=2)"),
    ],
)
def test_an_unmodified_script_is_tuned_and_no_file_changes(
    folder, script, built_by, batch_size, words
):
    before = contents(folder)

    result = tune(folder, script, options=(*SHORT, "--num-workers", 2))

    assert result.status == 0, result
    after = contents(folder)
    assert after.pop("dltune.yaml") and after.pop("dltune.json")
    assert after == before
    record = result.record
    assert built_by in source_at(record["loader_location"])
    assert words in result.stderr
    assert record["dataloader"]["batch_size"] == record["baseline"]["batch_size"] == batch_size
    assert record["baseline"]["num_workers"] == 0
    assert any(trial["dataloader"]["num_workers"] for trial in record["trials"])
    assert record["coverage"]["share"] == 1 and record["coverage"]["script_epochs"]
    assert not any("ends after" in note for note in record["notes"])


@pytest.mark.faults(weight=5)
def test_placeholders_give_a_command_and_a_config_that_passes_check(folder):
    flags = ("--batch-size={batch_size}", "--workers", "{num_workers}", "--ignored", "a b;c")
    options = (*SHORT, "--batch-size", "16,32", "--num-workers", "0..2")

    result = tune(folder, "plain.py", *flags, options=options)

    assert result.status == 0, result
    loader = autotune.load(folder / "dltune.yaml").dataloader
    filled = [flag.format(**loader) for flag in flags]
    assert shlex.join([sys.executable, "plain.py", *filled]) in result.stderr
    assert {trial["dataloader"]["persistent_workers"] for trial in result.record["trials"]} == {
        False
    }
    assert dltune(folder, "check").status == 0


@pytest.mark.faults
def test_a_fault_in_a_script_is_diagnosed(folder):
    result = tune(folder, "plain.py", "--data", "faults:DecoderSegfault", "--workers", 2)

    (finding,) = result.errors
    assert (result.status, finding["code"], finding["index"]) == (1, "worker-death", 400)


OWN_ITERATOR = """
import sys, rich_targets, variations
if __name__ == "__main__":
    loader, model = getattr(rich_targets, sys.argv[1])(), variations.linear()
    for epoch in range(100):
        for inputs, _ in loader:
            model(inputs).sum().backward()
"""


@pytest.mark.faults(weight=3)
@pytest.mark.parametrize("loader", ["stateful", "never_restarts"])
def test_a_loader_with_its_own_iterator_is_tuned(folder, loader):
    (folder / "own.py").write_text(OWN_ITERATOR)

    result = tune(folder, "own.py", loader, options=(*SHORT, "--num-workers", "0,4"))

    assert result.status == 0, result
    assert result.record["dataloader"]["num_workers"] == 4
    assert result.record["coverage"]["samples_read"] == 512
    measured = result.record["measured"]
    assert measured["epoch_s"] * measured["samples_per_s"] == pytest.approx(512, rel=0.25)
    assert "SlowToRead(), 16" in source_at(result.record["loader_location"])


CHANGES_BETWEEN_EPOCHS = """
import rich_targets, variations
class Rows(rich_targets.SlowToRead):
    level = 0
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + self.level, label
if __name__ == "__main__":
    loader, model = rich_targets.NeverRestarts(Rows(), 16), variations.linear()
    for epoch in range(100):
        loader.dataset.level = epoch
        for inputs, _ in loader:
            model(inputs).sum().backward()
"""


@pytest.mark.faults(weight=3)
def test_workers_that_would_never_restart_are_not_added_where_the_loop_changes_the_data(folder):
    (folder / "own.py").write_text(CHANGES_BETWEEN_EPOCHS)

    result = tune(folder, "own.py", options=(*SHORT, "--num-workers", "0,4"))

    assert (result.status, result.record["dataloader"]["num_workers"]) == (0, 0), result
    assert "dataset.level" in result.stderr


TWO_LOADERS = """
import torch
from workloads import Light, fast_device
model = fast_device()
labelled = torch.utils.data.DataLoader(Light(512, 0), 32)
unlabelled = torch.utils.data.DataLoader(Light(512, 0), 16)
while True:
    for (inputs, _), (more, _) in zip(labelled, unlabelled):
        (model(inputs).sum() + model(more).sum()).backward()
"""


@pytest.mark.faults(weight=2)
def test_one_of_several_loaders_can_be_chosen(folder):
    (folder / "two.py").write_text(TWO_LOADERS)

    unchosen = tune(folder, "two.py", options=(*SHORT, "--num-workers", 0))
    chosen = tune(folder, "two.py", options=(*SHORT, "--loader", "two.py:6", "--num-workers", 0))

    assert unchosen.record["loader_location"].endswith("two.py:5"), unchosen
    assert chosen.record["dataloader"]["batch_size"] == 16, chosen


@pytest.mark.parametrize(
    ("script", "says"),
    [
        faults_row(
            ["plain.py", "--ignored", "{num_workers}"],
            "passed num_workers=2, but its training loader",
        ),
        faults_row(["plain.py", "--epochs", "0"], "no training step"),
        faults_row(["plain.py", "--wokers", "2"], "unrecognized arguments: --wokers"),
        (["plain.py", "--workers", "{num_worker}"], "Did you mean 'num_workers'"),
        (["-c", "input('log in? ')"], "waits for input"),
    ],
)
def test_a_script_that_cannot_be_tuned(folder, script, says):
    result = tune(folder, *script)
    assert result.status == 2, result
    assert says in result.stderr


def test_trackers_are_switched_off(folder):
    result = tune(folder, "-c", "import os; print('mode:', os.environ['WANDB_MODE'])")
    assert "mode: disabled" in result.stderr


@pytest.mark.faults(weight=2)
def test_without_an_overlay_the_scripts_writes_are_redirected(folder):
    before = contents(folder / "runs")

    result = tune(folder, "plain.py", options=(*SHORT, "--num-workers", 0), prefix=NO_OVERLAY)

    assert result.status == 0 and contents(folder / "runs") == before, result
    assert result.record["coverage"]["script_epochs"] and not result.findings("held-back")


def test_an_allowed_path_is_really_written(folder):
    tune(
        folder, "-c", "open('runs/new', 'w'); open('other', 'w')", options=("--allow-write", "runs")
    )
    assert (folder / "runs" / "new").exists() and not (folder / "other").exists()


def test_with_no_guard_at_all_it_refuses_unless_told(folder):
    script = ("-c", "open('written', 'w')")

    refused = tune(folder, *script, prefix=OLD_KERNEL)
    assert "--no-write-guard" in refused.stderr and not (folder / "written").exists()

    tune(folder, *script, options=["--no-write-guard"], prefix=OLD_KERNEL)
    assert (folder / "written").exists()


@pytest.mark.faults(weight=2)
@pytest.mark.parametrize(
    "opening",
    ["numpy.memmap('data.bin')", "ctypes.CDLL(None).open(b'data.bin', os.O_RDWR)"],
    ids=["by Python", "by native code"],
)
def test_a_script_that_opens_a_large_file_for_writing_needs_no_option(folder, opening):
    require(["unshare", "-Urm"])
    (folder / "data.bin").write_bytes(bytes(300 << 20))
    (folder / "mapped.py").write_text(
        f"import ctypes, numpy, os, plain\ndata = {opening}\nplain.main()"
    )
    job = {"command": [sys.executable, "mapped.py"], "epochs": 2}
    (folder / "dltune.yaml").write_text(json.dumps({"dataloader": {"num_workers": 0}, "job": job}))

    result = dltune(folder, "check", "--json")

    assert result.status == 0 and not result.findings("held-back"), result
