"""Workers that are not forked, and so import everything again."""

import json
import multiprocessing
import sys

import pytest
from running import ON_WINDOWS, ROOT, Run, dltune, write_config

import autotune
from autotune.monitor.neighbours import CpuWatch

pytestmark = pytest.mark.slow
UNGUARDED = [sys.executable, ROOT / "tests" / "scripts" / "cases" / "no_main_guard.py"]
NO_GUARD = ["--no-write-guard"] if ON_WINDOWS else []
UNFORKED = [method for method in multiprocessing.get_all_start_methods() if method != "fork"]
COUNTING = """
import os, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.zeros(4), index % 10

    def __setstate__(self, state):
        open(f"workers/{os.getpid()}", "w").close()
        time.sleep(3)  # longer than a rerun, however quickly torch is imported

    def __getstate__(self):
        return True
"""


@pytest.fixture
def workers(tmp_path):
    """Each worker really leaves a file here."""
    (tmp_path / "workers").mkdir()
    return tmp_path / "workers"


def test_reruns_start_no_workers(tmp_path, workers, monkeypatch, short_pace):
    (tmp_path / "counting.py").write_text(COUNTING)
    monkeypatch.chdir(tmp_path)
    # Or a measurement that another program disturbs would be taken again.
    monkeypatch.setattr(CpuWatch, "is_disturbed", lambda self: False)
    knobs = {"batch_size": 8, "num_workers": 1, "prefetch_factor": 2, "start_method": "spawn"}

    record = autotune.profile("counting:Rows", allow_write=["workers"], **knobs)

    runs = [one for one in record.trials if one.dataloader["num_workers"] and one.samples_per_s]
    assert (record.status, len(runs)) == ("ok", 3), record.trials
    # To measure, to profile, to rehearse, and to see what a new worker changes in the dataset.
    assert len(list(workers.iterdir())) == 4


@pytest.mark.faults
@pytest.mark.parametrize("method", UNFORKED)
def test_profile_says_that_the_main_guard_is_missing(tmp_path, method):
    options = ["--num-workers", 1, "--start-method", method, "--json", *NO_GUARD]

    result = dltune(tmp_path, "profile", *options, "--", *UNGUARDED)

    assert result.status == 1 and "__main__" in result.errors[0]["remedy"], result


@pytest.mark.faults
@pytest.mark.parametrize("method", UNFORKED)
def test_run_says_that_the_main_guard_is_missing(tmp_path, method):
    job = {"loader": "no_main_guard.py:6", "device": None}
    write_config(tmp_path, None, job, num_workers=1, multiprocessing_context=method)

    result = Run(tmp_path, "run", "--", *UNGUARDED).finish(15)

    (finding,) = json.loads((tmp_path / "dltune.run.json").read_text())["findings"]
    assert result.status and "__main__" in finding["remedy"], result


STREAM = """
import time, torch

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(256):
            time.sleep(0.004)
            yield torch.zeros(4), index % 10
"""


@pytest.mark.faults(weight=3)
@pytest.mark.skipif(ON_WINDOWS, reason="it takes minutes under Wine")
@pytest.mark.parametrize(("target", "ranks"), [("Stream", 1), ("Rows", 2)])
def test_kept_workers_give_the_rate_of_new_ones(tmp_path, workers, target, ranks):
    slow_start = COUNTING[COUNTING.index("    def __setstate__") :]
    (tmp_path / "counting.py").write_text(f"{COUNTING}{STREAM}\n{slow_start}")
    options = ["--batch-size", 8, "--num-workers", 1, "--prefetch-factor", 2, "--json"]
    options += ["--start-method", "spawn", "--persistent-workers", "--nproc-per-node", ranks]

    result = dltune(tmp_path, "profile", f"counting:{target}", *options, "--allow-write", workers)

    rates = [one["samples_per_s"] for one in result.record["trials"] if one.get("samples_per_s")]
    assert result.status == 0 and len(rates) >= 2, result
    # Batches that were queued between the runs would beat what the sleeps allow.
    assert max(rates) < 1.1 * ranks / 0.004
    # Each rank measures, profiles and rehearses. One more sees what a new worker changes.
    assert 0 < len(list(workers.iterdir())) <= 3 * ranks + 1


@pytest.mark.faults
@pytest.mark.skipif("forkserver" not in UNFORKED, reason="there is no fork server")
def test_a_death_has_its_signal_although_the_fork_server_collects_it(tmp_path):
    context = {"multiprocessing_context": "forkserver"}
    write_config(tmp_path, "variations:SegfaultAfterLoggedError", **context)

    (finding,) = dltune(tmp_path, "check", "--json").errors

    assert "SIGSEGV" in finding["message"] and finding["index"] == 400


SLOW_TO_END = """
import threading, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index == 0:
            threading.Thread(target=time.sleep, args=[4], daemon=False).start()
        return torch.full((4,), float(index)), index % 10
"""


@pytest.mark.faults
@pytest.mark.healthy
def test_a_worker_that_is_slow_to_end_is_no_hang(tmp_path):
    (tmp_path / "ending.py").write_text(SLOW_TO_END)
    job = {"hang_timeout": "2s", "epochs": 2}
    write_config(tmp_path, "ending:Rows", job, num_workers=1, multiprocessing_context="spawn")

    result = dltune(tmp_path, "check", "--json")

    assert (result.status, result.findings()) == (0, []), result
    assert result.record["coverage"]["samples_compared"]


@pytest.mark.faults
@pytest.mark.skipif("forkserver" not in UNFORKED, reason="there is no fork server")
@pytest.mark.parametrize(("tensors", "remedies"), [(300, ["a few large tensors"]), (100, [])])
def test_more_tensors_than_a_fork_server_takes_are_named(tmp_path, tensors, remedies):
    module = f"import torch\nrows = [(torch.rand(4), 0) for _ in range({tensors})]"
    (tmp_path / "listed.py").write_text(module)
    write_config(tmp_path, "listed:rows", {"epochs": 1}, multiprocessing_context="forkserver")

    errors = dltune(tmp_path, "check", "--json").errors

    assert len(errors) == len(remedies), errors
    assert all(words in one["remedy"] for words, one in zip(remedies, errors, strict=True))
