"""Scripts whose loaders are built as frameworks build them, and answers in their own words."""

import json
import re
import shlex
import sys

import pytest
from running import ROOT, dltune

pytestmark = pytest.mark.faults(weight=2)
SCRIPTS = ROOT / "tests" / "scripts"


def tune(folder, script, *flags, options=()):
    command = (sys.executable, SCRIPTS / script, *flags)
    return dltune(folder, "profile", "--json", "--epochs", 3, *options, "--", *command)


@pytest.mark.parametrize(
    ("script", "persists"), [("kept_iterator", False), ("endless_sampler", True)]
)
def test_workers_persist_as_the_loader_makes_them(tmp_path, script, persists):
    options = ("--num-workers", 1, "--prefetch-factor", 2)

    result = tune(tmp_path, f"cases/{script}.py", options=options)

    assert (result.status, result.errors) == (0, []), result
    assert result.record["dataloader"]["persistent_workers"] is persists
    assert [change["setting"] for change in result.record["changes"]] == ["num_workers"]
    assert result.record["coverage"]["script_steps"] > 0


def test_steps_before_the_first_batch_are_only_a_warm_up(tmp_path):
    result = tune(
        tmp_path, "cases/warms_up_first.py", options=("--num-workers", 0, "--no-whole-run")
    )
    assert result.status == 0, result


@pytest.mark.parametrize(("flags", "program"), [((), sys.executable), (("--cap", 1), "dltune")])
def test_the_printed_command_trains_with_the_answer(tmp_path, flags, program):
    knobs = ("--num-workers", 2, "--prefetch-factor", 2, "--persistent-workers", "--no-whole-run")

    result = tune(tmp_path, "with_flags.py", "-j", 0, *flags, options=knobs)

    assert result.status == 0, result
    words = shlex.split(re.search(r"^Train with.*\n(.*)", result.stderr, re.M)[1])
    first, *rest = [word for word in words if not re.match(r"[A-Z_]+=", word)]
    assert first == program
    assert ("-j 2  (was 0)" in result.stderr) == (not flags)  # a flag that is capped is not named
    trained = dltune(tmp_path, *rest, program=["-m", "autotune"] if flags else [])
    assert "trained with 2 True" in trained.stdout, trained


def check(folder, script, **loader):
    job = {"command": [sys.executable, str(SCRIPTS / "cases" / script)], "epochs": 3}
    config = {"dataloader": {"num_workers": 1} | loader, "job": job}
    (folder / "dltune.yaml").write_text(json.dumps(config))
    return dltune(folder, "check", "--json")


def test_a_late_validation_loader_from_the_same_lines_keeps_its_own_settings(tmp_path):
    result = check(tmp_path, "ok_late_validation.py")
    assert result.errors == [] and result.record["coverage"]["other_loaders"], result


def test_a_script_that_spawned_workers_would_run_again_is_told_so(tmp_path):
    (finding,) = check(tmp_path, "no_main_guard.py", multiprocessing_context="spawn").errors
    assert "__main__" in finding["remedy"]
