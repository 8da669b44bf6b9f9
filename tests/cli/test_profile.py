"""`dltune profile`, from end to end."""

import re
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from running import LAB, ROOT, SAMPLES, Run, dltune, faults_row, in_process, slow_row, wait_until

import autotune
from autotune.core.job import Job
from autotune.inside.builtin.models import load_model
from autotune.inside.builtin.targets import load_target
from autotune.inside.driver.device import open_device

USER_MODULE = """
import os, subprocess, sys, time
import torch
from faults import Healthy

print("a print on import")

class Chatty(Healthy):
    def __getitem__(self, index):
        print("reading", index)
        return super().__getitem__(index)

class NeedsRoot(Healthy):
    def __init__(self, root, side=8): ...

class Empty(Healthy):
    size = 0

class EmptyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(())

class Broken:
    def __init__(self):
        open("[bold]absent\\x1b[31m.txt")

class Counted(Healthy):
    def __init__(self):
        with open("constructions", "a") as file:
            file.write("x")

    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)

class Stuck(Healthy):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            subprocess.Popen(["setsid", "-f", "sleep", "600"])
            open("stuck", "w").close()
            time.sleep(600)
        return super().__getitem__(index)

class SlowToBuild(Healthy):
    def __init__(self):
        time.sleep(600)

def too_narrow():
    return torch.nn.Linear(5, 10)

number = 3
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(USER_MODULE)
    return tmp_path


@pytest.mark.faults(weight=4)
def test_a_users_image_folder_with_resnet50(tmp_path):
    for number in range(48):
        path = tmp_path / "my photos" / str(number % 3) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((48, 48, 3), number, np.uint8)).save(path)
    (tmp_path / "mymodule.py").write_text(
        "from torchvision import datasets, transforms\n"
        "class MyDataset(datasets.ImageFolder):\n"
        "    def __init__(self):\n"
        "        super().__init__('my photos', transforms.ToTensor())\n"
    )

    result = dltune(
        tmp_path, "profile", "mymodule:MyDataset", "--model", "resnet50", "--budget", "2m"
    )

    assert result.status == 0, result
    for words in (
        "Bottleneck",
        "ceiling",
        "Memory",
        "converges",
        "no accelerator",
        "autotune.load",
    ):
        assert words in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    use = (
        "import sys, autotune; config = autotune.load('dltune.yaml')\n"
        "assert 'torch' not in sys.modules and 'mymodule' not in sys.modules\n"
        "import torch, mymodule\n"
        "loader = torch.utils.data.DataLoader(mymodule.MyDataset(), **config.dataloader)\n"
        "assert sum(len(labels) for _, labels in loader) == 48"
    )
    assert dltune(tmp_path, use, program=["-c"]).status == 0
    assert {path.name for path in tmp_path.glob("*dltune*")} == {"dltune.yaml", "dltune.json"}


@pytest.mark.faults(weight=2)
@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_example_jobs(tmp_path, path):
    """The search over their knobs is tested on the fake Runner."""
    result = dltune(
        tmp_path, "profile", "--config", path, "--num-workers", 0, "--epochs", 2, "--json"
    )

    assert result.status == 0, result
    config, asked = autotune.load(tmp_path / "dltune.yaml"), autotune.load(path).job
    assert config.dataloader == result.record["dataloader"]
    found = {"device": config.job.device, "assumed": config.job.assumed}
    assert config.job == asked.with_options(found | {"num_workers": 0, "epochs": 2})
    batch_size = config.dataloader["batch_size"]
    assert asked.batch_size.allows(batch_size)
    assert batch_size * config.gradient_accumulation == (asked.effective_batch_size or batch_size)


def test_fixed_knobs_are_obeyed_and_prints_stay_out_of_json(folder):
    knobs = ("--batch-size", 8, "--num-workers", 1, "--prefetch-factor", 3, "--persistent-workers")
    one_core = ["taskset", "-c", str(min(psutil.Process().cpu_affinity()))]

    result = dltune(folder, "profile", "mine.py:Chatty", *knobs, "--json", prefix=one_core)

    assert result.record["dataloader"] == {
        "batch_size": 8,
        "num_workers": 1,
        "prefetch_factor": 3,
        "persistent_workers": True,
        "pin_memory": False,
    }
    assert result.record["machine"]["usable_cpus"] == 1


def test_the_python_api_builds_the_dataset_at_most_four_times(folder, monkeypatch, short_pace):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(LAB)
    (folder / "constructions").touch()

    tuned = autotune.profile(
        "mine:Counted",
        model="variations:linear",
        batch_size=16,
        epochs=5,
        budget="2m",
        allow_write=["constructions"],
    )

    assert (tuned.status, tuned.exit_code) == ("ok", 0)
    assert tuned.dataloader["num_workers"] > 0
    assert len((folder / "constructions").read_text()) <= 4
    assert autotune.check("dltune.yaml", epochs=3).coverage.epoch_starts == 3
    with pytest.raises(autotune.UsageError, match="Did you mean 'epochs'"):
        autotune.profile("mine:Counted", epoch=3)


def assert_refused(folder, command, arguments, says):
    (folder / "dltune.yaml").write_bytes(earlier := (SAMPLES / "version-1.yaml").read_bytes())

    result = command(folder, "profile", *arguments, "--json")

    assert result.status == 2, result
    assert says in result.stderr
    assert "autotune/" not in result.stderr and "\x1b" not in result.stderr
    assert (result.record["status"], result.record["trials"]) == ("error", [])
    assert [path.name for path in folder.glob("*dltune*")] == ["dltune.yaml"]
    assert (folder / "dltune.yaml").read_bytes() == earlier


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["mine:Chatty", "-o", "absent/out.yaml"], "Cannot write absent/out.yaml"),
        (["mine:Chatty", "--batch-size", "64..16"], "Write 16..64"),
        (["mine:Chatty", "--num-workers", "0", "--persistent-workers"], "needs workers"),
        (["mine:Chatty", "--bach-size", "3"], "--batch-size"),
        ([], "no target"),
    ],
)
def test_a_bad_option_gets_one_message_and_changes_nothing(folder, arguments, says):
    assert_refused(folder, in_process, arguments, says)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["mine:Broken"], 'open("[bold]absent'),
        faults_row(["mien:Chatty"], "Did you mean 'mine'?"),
        faults_row(["mine:Empty"], "is empty"),
        faults_row(["mine:EmptyStream"], "is empty"),
        faults_row(["mine:Chatty", "--model", "resnet5"], "Did you mean 'resnet50'?"),
        faults_row(["mine:Chatty", "--model", "mine:too_narrow"], "model cannot take this batch"),
        faults_row(["mine:Chatty", "--device", "cuda:99"], "'cuda:99' is not available"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_job_that_cannot_run_gets_one_message_and_changes_nothing(folder, arguments, says):
    assert_refused(folder, dltune, arguments, says)


@pytest.fixture
def importable(folder, monkeypatch):
    """Lets this process import the folder's modules, as a trial does."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("job", "says"),
    [
        ({"target": "mien:Chatty"}, "Did you mean 'mine'?"),
        ({"target": "mine:Chaty"}, "Did you mean 'Chatty'?"),
        ({"target": "mine:NeedsRoot"}, "--arg root=VALUE"),
        ({"target": "mine:number"}, "not a dataset"),
    ],
)
def test_a_target_that_cannot_be_built_is_refused_with_its_remedy(importable, job, says):
    with pytest.raises(autotune.UsageError, match=re.escape(says)):
        load_target(Job(**job))


def test_an_unknown_model_or_device_is_refused():
    with pytest.raises(autotune.UsageError, match="Did you mean 'resnet50'"):
        load_model(Job(target="mine:Chatty", model="resnet5"))
    with pytest.raises(autotune.UsageError, match="'cuda:99' is not available"):
        open_device("cuda:99")


def test_without_torchvision_the_remedy_keeps_the_users_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(autotune.UsageError, match=r'pip install torchvision "torch==2\.'):
        load_model(Job(target="mine:Chatty", model="resnet50"))


@pytest.mark.faults
def test_without_torchvision_the_command_gets_as_far_as_that_remedy(folder):
    (folder / "torchvision.py").write_text("raise ModuleNotFoundError(name='torchvision')")
    arguments = ["mine:Chatty", "--model", "resnet50"]
    assert_refused(folder, dltune, arguments, 'pip install torchvision "torch==2.')


@pytest.mark.parametrize("number", [signal.SIGINT, slow_row(signal.SIGTERM), signal.SIGKILL])
def test_no_process_survives_a_signal(folder, number):
    scratch = folder / "tmp"
    scratch.mkdir()
    run = Run(folder, "profile", "mine:Stuck", "--num-workers", 2, env={"TMPDIR": str(scratch)})
    wait_until(lambda: any(process.name() == "sleep" for process in run.processes()))

    run.process.send_signal(number)

    result = run.finish(grace_s=20 if number == signal.SIGKILL else 0)
    assert result.status == (-number if number == signal.SIGKILL else 128 + number)
    assert not (folder / "dltune.yaml").exists()
    assert not list(scratch.glob("dltune-*"))


def test_a_budget_that_ends_first_is_inconclusive(folder):
    result = dltune(folder, "profile", "mine:SlowToBuild", "--budget", "5s", "--json")
    assert (result.status, result.record["status"]) == (3, "inconclusive")
    assert not (folder / "dltune.yaml").exists()


@pytest.mark.slow
def test_resume_keeps_the_trials_of_an_interrupted_search(folder):
    command = ("profile", "mine:Counted", "--num-workers", "2,4", "--epochs", 3)
    run = Run(folder, *command)
    run.wait_for_line("rehearse")
    run.process.kill()
    run.finish(grace_s=20)

    assert dltune(folder, "profile", "mine:Mistyped").status == 2
    other = dltune(folder, *command, "--epochs", 5, "--resume")
    resumed = dltune(folder, *command, "--resume", "--json")

    assert other.status == 2 and "had another epochs" in other.stderr
    assert resumed.status == 0, resumed
    first = resumed.record["trials"][0]
    assert first["duration_s"] == 0 and first["samples_per_s"] > 0
    assert not list(folder.glob(".*journal*"))


def test_help_imports_neither_torch_nor_optuna():
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "optuna", "numpy"}
