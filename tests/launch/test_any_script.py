"""Any script that trains gets an answer, and a failure of dltune's own is never the script's."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from running import ROOT, dltune, faults_row, slow_row

SCRIPTS = ROOT / "tests" / "scripts"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
FEW = ("--epochs", 3, "--num-workers", "0..2", "--prefetch-factor", 2)


def command(kind, launcher=""):
    return [sys.executable, *launcher.split(), str(SCRIPTS / "unusual_loops.py"), kind]


def alarms(result):
    return [
        one for one in result.findings() if one["severity"] != "info" and one["code"] != "noisy"
    ]


def check(folder, kind, *options, launcher="", **loader):
    job = {"command": command(kind, launcher), "epochs": 3}
    config = {"dataloader": loader or {"num_workers": 0}, "job": job}
    (folder / "dltune.yaml").write_text(yaml.safe_dump(config))
    return dltune(folder, "check", "--json", *options, env=LOOPBACK)


@pytest.mark.healthy
@pytest.mark.parametrize(
    ("kind", "is_relaunched"),
    [
        faults_row("own_iterator", False, weight=5),
        faults_row("look_alike", False, weight=5),
        faults_row("autograd_grad", False, weight=5),
        faults_row("indexes_by_step", True, weight=7),
    ],
)
def test_it_gets_more_workers_and_trains_on_the_same_samples(tmp_path, kind, is_relaunched):
    result = dltune(tmp_path, "profile", "--json", *FEW, "--", *command(kind))

    assert (result.status, alarms(result)) == (0, []), result
    assert result.record["dataloader"]["num_workers"] == 2
    assert result.record["job"].get("relaunch", False) == is_relaunched
    assert ("only watched" in result.stderr) == is_relaunched
    ran = dltune(tmp_path, "run", "--", *command(kind))
    assert (ran.status, ran.stdout) == (0, "120 1908\n") and "num_workers=2" in ran.stderr


@pytest.mark.healthy
@pytest.mark.slow
def test_check_does_not_blame_it_for_what_only_a_trial_meets(tmp_path):
    result = check(tmp_path, "indexes_by_step", "--strict")

    assert (result.status, alarms(result)) == (0, []), result
    assert result.record["coverage"]["script_epochs"] >= 2


@pytest.mark.healthy
@pytest.mark.faults(weight=3)
def test_a_long_evaluation_after_the_first_step_is_not_waited_for(tmp_path):
    result = check(tmp_path, "evaluates_at_once", "--budget", "120s")

    assert (result.status, result.errors) == (0, []), result
    assert not result.record["job"].get("relaunch")


@pytest.mark.slow
def test_an_error_that_comes_back_in_the_control_stands(tmp_path):
    result = check(tmp_path, "fails_at_step_20")

    (finding,) = result.errors
    assert "the log is full" in finding["message"] and "Unconfirmed" not in finding["message"]


@pytest.mark.faults(weight=2)
def test_without_a_guard_no_control_runs_that_could_save_files(tmp_path):
    result = check(tmp_path, "indexes_by_step", "--no-write-guard")

    (finding,) = result.errors
    assert "Unconfirmed" in finding["message"]


@pytest.mark.healthy
@pytest.mark.parametrize(
    ("kind", "is_relaunched"),
    [faults_row("peeks", False, weight=3), faults_row("one_rank_reads", True, weight=4)],
)
def test_ranks_that_read_otherwise(tmp_path, kind, is_relaunched):
    result = check(tmp_path, kind, launcher=TORCHRUN)

    assert (result.status, result.errors) == (0, []), result
    assert result.record["job"]["nproc_per_node"] == 2
    assert result.record["job"].get("relaunch", False) == is_relaunched


@pytest.mark.healthy
@pytest.mark.faults(weight=4)
def test_slurms_tasks_find_each_other_and_one_writes_the_answer(tmp_path):
    job_id = os.getpid()
    step = {"SLURM_JOB_ID": job_id, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1}
    step |= {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 15000 + job_id % 5000}

    def task(rank):
        own = step | LOOPBACK | {"SLURM_PROCID": rank, "SLURM_NODEID": 0, "RANK": rank}
        options = ("--json", "--epochs", 3, "--num-workers", 0)
        env = {name: str(value) for name, value in own.items()}
        return dltune(tmp_path, "profile", *options, "--", *command("peeks"), env=env)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(task, (0, 1))

    assert (first.status, second.status, first.errors) == (0, 0, []), (first, second)
    assert first.record["job"]["nnodes"] == 2 and "Wrote" not in second.stderr


@pytest.mark.faults(weight=3)
def test_steps_that_stop_as_the_batches_begin_are_taken_to_be_replayed(tmp_path):
    result = check(tmp_path, "replayed")

    assert result.status == 0, result
    assert any("taken for a step" in one for one in result.record["skipped_checks"])


@pytest.mark.faults(weight=3)
def test_batches_without_steps_are_refused_with_advice_that_works(tmp_path):
    refused = check(tmp_path, "never_trains")

    assert refused.status == 2, refused
    location = refused.findings()[0]["remedy"].split("--loader ")[1].split(". ")[0]
    assert check(tmp_path, "never_trains", "--loader", location).status == 0


@pytest.mark.slow
def test_a_script_without_a_loader_gets_its_time_and_memory(tmp_path):
    shutil.copy(SCRIPTS / "cases" / "no_loader.py", tmp_path)

    result = dltune(tmp_path, "profile", "--json", "--", sys.executable, "no_loader.py")

    assert result.status == 0 and "Nothing to tune here" in result.stderr, result
    measured = result.record["measured"]
    assert measured["step_s"] >= 0.01 and measured["peak_host_bytes"] > 100 << 20
    assert "safe" not in result.stderr.lower() and not (tmp_path / "dltune.yaml").exists()


@pytest.mark.parametrize(("helper", "status"), [slow_row("sleeps", 124), slow_row("computes", 0)])
def test_run_watches_a_script_without_a_loader(tmp_path, helper, status):
    """A step that waits for a busy program, such as a compiler, is no hang."""
    (tmp_path / "train.py").write_text(STEP_THAT_WAITS)
    options = ("--on-stall", "stop", "--hang-timeout", 2)

    result = dltune(tmp_path, "run", *options, "--", sys.executable, "train.py", helper)

    assert result.status == status, result
    assert ("blocked in the training step" in result.stderr) == bool(status)


STEP_THAT_WAITS = """
import subprocess, sys, torch

HELPERS = {
    "sleeps": "import time; time.sleep(300)",
    "computes": "import time\\nend = time.time() + 6\\nwhile time.time() < end: pass",
}

def wait(gradient):
    subprocess.run([sys.executable, "-c", HELPERS[sys.argv[1]]])

weight = torch.ones(1, requires_grad=True)
for step in range(10):
    loss = weight * 2
    if step == 8:
        loss.register_hook(wait)
    loss.backward()
"""
