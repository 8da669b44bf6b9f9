"""`dltune check` as a gate, and the four reports that this project comes from."""

import pytest
import yaml
from running import dltune, faults_row, in_process, slow_row, source_at, write_config

REPORTED = """
import os, sys, threading, time
import numpy as np
import torch
from faults import Healthy, HeavyWorkerState

class LoggerLockInEpoch17(Healthy):
    def __init__(self):
        self.lock, self.epoch = threading.Lock(), 0
        os.register_at_fork(before=self.log_if_due, after_in_parent=self.finish_logging)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def log_if_due(self):
        if self.epoch == 16:
            self.lock.acquire()

    def finish_logging(self):
        if self.lock.locked():
            self.lock.release()

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)

class ThreadsPileUp(Healthy):
    "Each read leaves a thread behind, with its buffer."

    def __getitem__(self, index):
        if index % 4 == 0:
            buffer = np.ones(1 << 20, np.uint8)
            threading.Thread(target=lambda: (time.sleep(3600), buffer), daemon=True).start()
        return super().__getitem__(index)

class WaitsForAKey(Healthy):
    def __getitem__(self, index):
        if index == 300:
            sys.stdin.readline()
        return super().__getitem__(index)

class Jittery(Healthy):
    size, reads = 100_000, 0

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(1 if self.reads % 200 == 0 else 0.001)
        return super().__getitem__(index % 512)

class EveryTenthIsBad(Healthy):
    size = 200_000

    def __getitem__(self, index):
        if index % 10 == 7:
            raise OSError(f"row {index} is truncated")
        return torch.tensor([index])

class LastShardIsMissing(torch.utils.data.IterableDataset):
    def __len__(self):
        return 1000 * 1000

    def __iter__(self):
        for shard in range(999):
            for row in range(1000):
                time.sleep(0.002)
                yield torch.tensor([shard, row])
        raise FileNotFoundError("shard-999.tar")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "reported.py").write_text(REPORTED)
    return tmp_path


def add_to_config(folder, **blocks):
    with (folder / "dltune.yaml").open("a") as file:
        file.write(yaml.safe_dump(blocks))


@pytest.mark.slow
def test_report_of_a_hang_in_epoch_17_with_the_gpu_idle(folder):
    write_config(folder, "reported:LoggerLockInEpoch17")

    result = dltune(folder, "check", "--json", "--budget", "3m")

    (finding,) = result.errors
    assert (result.status, finding["code"], finding["epoch"]) == (1, "hang", 17)
    assert source_at(finding["location"]) == "with self.lock:"
    assert "spawn" in finding["remedy"]


@pytest.mark.faults
def test_report_of_a_hang_in_epoch_12_with_a_huge_load_average(folder):
    """The machine thrashes once memory is gone. Here that is 12 epochs of 128 MiB away."""
    write_config(folder, "reported:ThreadsPileUp", {"max_memory": "2GiB"}, persistent_workers=True)

    result = dltune(folder, "check", "--json")

    (finding,) = result.errors
    assert (result.status, finding["code"]) == (1, "growth")
    assert 9 <= finding["epoch"] <= 15
    assert result.record["measured"]["peak_host_bytes"] < 1.5 * 2**30


def test_report_of_a_stall_until_a_key_is_pressed(folder):
    write_config(folder, "reported:WaitsForAKey", num_workers=0)

    (finding,) = dltune(folder, "check", "--json").errors

    assert (finding["code"], finding["index"]) == ("hang", 300)
    assert "waiting for input" in finding["message"]
    assert source_at(finding["location"]) == "sys.stdin.readline()"


@pytest.mark.faults(weight=3)
def test_report_of_a_beginner_whose_workers_die_and_who_then_runs_out_of_memory(folder):
    job = {"model": "workloads:StandIn", "model_args": {"capacity": 100}, "max_memory": "1300MiB"}
    job["epochs"] = 4
    write_config(folder, "faults:HeavyWorkerState", job, batch_size=128, num_workers=4)

    with_workers = dltune(folder, "check", "--json", "--batch-size", 64)
    without = dltune(folder, "check", "--json", "--num-workers", 0)
    tuned = dltune(folder, "profile", "--config", "dltune.yaml", "--json")

    assert [finding["code"] for finding in with_workers.errors] == ["host-memory"]
    assert [finding["code"] for finding in without.errors] == ["device-memory"]
    assert tuned.status == 0, tuned
    assert dltune(folder, "check").status == 0


@pytest.mark.faults(weight=2)
@pytest.mark.parametrize("model", ["KeepsALittle", "KeepsALittleAndStalls"])
def test_a_faint_leak_in_the_step_is_made_plain_by_a_replay(tmp_path, model):
    job = {"model": f"variations:{model}", "max_memory": "2GiB", "epochs": 1000}
    write_config(tmp_path, "rich_targets:SlowToRead", job, persistent_workers=True)

    # Keep the step's buffers off the heap, where their fragments would add to the leak by chance.
    env = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "16384"}

    result = dltune(tmp_path, "check", "--json", env=env)

    (finding,) = result.errors
    assert finding["code"] == "growth" and "in the trainer" in finding["message"]
    room_mib = 2048 - result.record["measured"]["peak_host_bytes"] / 2**20
    assert finding["epoch"] == pytest.approx(room_mib / 3, rel=0.2)  # it leaks 3 MiB in each


@pytest.mark.slow
def test_full_lists_every_bad_sample(tmp_path):
    write_config(tmp_path, "variations:ManyBadSamples")

    result = dltune(tmp_path, "check", "--full", "--json")

    found = {finding["index"]: finding["code"] for finding in result.errors}
    assert found == {**dict.fromkeys([3, 100, 200, 511], "sample-error"), 300: "worker-death"}
    assert result.record["coverage"]["share"] == 1


@pytest.mark.faults(weight=2)
@pytest.mark.healthy
def test_a_large_dataset_is_covered_in_part_and_says_so(tmp_path):
    write_config(tmp_path, "variations:Huge", {"args": {"size": 10_000_000}})

    result = dltune(tmp_path, "check", "--json")

    covered = result.record["coverage"]
    assert result.status == 0, result
    assert covered["share"] == pytest.approx(covered["samples_read"] / 10_000_000, abs=1e-6)
    assert 0 < covered["share"] < 0.1 and covered["epoch_starts"] >= 3
    assert "of 10,000,000" in result.stderr


@pytest.mark.faults(weight=6)
def test_the_record_of_20_000_bad_samples_names_them_all_and_opens(folder):
    write_config(folder, "reported:EveryTenthIsBad", batch_size=256, num_workers=0)

    result = dltune(folder, "check", "--full", "--json")

    assert {finding["index"] for finding in result.errors} == set(range(7, 200_000, 10))
    (folder / "record.json").write_text(result.stdout)
    assert in_process(folder, "report", "record.json", "-o", "report.html").status == 0


@pytest.mark.faults(weight=2)
def test_the_verdict_on_a_stream_gives_the_tiny_share_that_was_read(folder):
    write_config(folder, "reported:LastShardIsMissing", num_workers=0)

    result = dltune(folder, "check", "--json", verbose=False)

    share = result.record["coverage"]["share"]
    assert 0 < share < 0.05
    assert f"Check passed. Rehearsed {100 * share:.2g}% of the samples" in result.stderr


@pytest.mark.parametrize(("recorded", "codes"), [slow_row(1e7, ["slowdown"]), faults_row(1.0, [])])
def test_max_slowdown(tmp_path, recorded, codes):
    write_config(tmp_path, "faults:Healthy", {"epochs": 3}, num_workers=0)
    add_to_config(tmp_path, measured={"samples_per_s": recorded})

    result = dltune(tmp_path, "check", "--json", "--max-slowdown", "20%")

    assert [finding["code"] for finding in result.errors] == codes
    assert result.status == len(codes)


@pytest.mark.faults
def test_unstable_timing_is_called_noisy(folder):
    write_config(folder, "reported:Jittery", {"epochs": 1, "steps_per_epoch": 1000}, num_workers=0)
    add_to_config(folder, measured={"samples_per_s": 1.0})

    result = dltune(folder, "check", "--json", "--max-slowdown", "20%")

    assert (result.status, len(result.findings("noisy"))) == (0, 1), result


@pytest.mark.slow
def test_another_machine_warns_fails_under_strict_and_reaches_the_step_summary(tmp_path):
    write_config(tmp_path, "faults:Healthy", {"epochs": 3})
    add_to_config(tmp_path, machine={"device": "<b>H100</b>", "usable_cpus": 4096})
    summary = tmp_path / "summary.md"
    summary.write_text("an earlier step\n")

    lenient = dltune(tmp_path, "check", "--json")
    strict = dltune(tmp_path, "check", "--strict", env={"GITHUB_STEP_SUMMARY": str(summary)})

    assert (lenient.status, strict.status) == (0, 1)
    assert "usable CPUs from 4096" in lenient.findings("machine-changed")[0]["message"]
    text = summary.read_text()
    assert text.startswith("an earlier step\n\n## ❌ dltune check: Check failed")
    assert "&lt;b&gt;H100" in text


@pytest.mark.parametrize(
    ("text", "arguments", "says"),
    [
        (None, [], "Cannot read dltune.yaml"),
        ("job: {target: a:b}", [], "no dataloader block"),
        ("dataloader: {batch_size: 1}", [], "no target"),
        ("{job: {target: a:b}, dataloader: {batch_size: 1}}", ["--max-slowdown", "5%"], "lacks"),
        (
            "{job: {target: a:b}, dataloader: {batch_size: 1}}",
            ["--batch-size", "1..4"],
            "one value",
        ),
    ],
)
def test_a_file_that_cannot_be_checked(tmp_path, text, arguments, says):
    if text:
        (tmp_path / "dltune.yaml").write_text(text)
    result = in_process(tmp_path, "check", *arguments)
    assert result.status == 2
    assert says in result.stderr
