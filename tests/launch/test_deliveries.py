"""The delivery ledger, with real scripts: stale workers, shares, ranks and epoch starts."""

import json
import re
import shutil
import sys

import pytest
from running import ROOT, dltune, faults_row, slow_row, source_at
from test_script_epochs import Row, alarms, prepare

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
STALE, WRONG = ("stale-epoch",), ("wrong-data",)
PERSISTENT = {"persistent_workers": True}


def changing(how, workers, *codes, **rest):
    loader = {"num_workers": int(workers[0]), "persistent_workers": workers.endswith("p")}
    job = {"epochs": 12, "max_memory": "2G"}
    return Row(f"changes_its_data.py {how} {workers}", codes, loader=loader, job=job, **rest)


def ranks(command, *codes, epochs=6, loader=None, **rest):
    job = {"epochs": epochs, "max_memory": "3G", "hang_timeout": "8s"}
    return Row(f"{TORCHRUN} {command}", codes, loader=loader or {"num_workers": 0}, job=job, **rest)


def case(words, *codes, epochs=10, **rest):
    command = "cases/" + re.sub(r"^\w+", r"\g<0>.py", words)
    return Row(command, codes, job={"epochs": epochs, "max_memory": "2G"}, **rest)


TWO, OWN_BATCHES = {"num_workers": 2}, {"batch_size": None}
BUCKETS = {"batch_size": None, "num_workers": 0}
# fmt: off
FAULTS = [
    changing("method", "2p", *STALE, says=("`dataset.mixes`",), line="# closed", known={"epoch": 10}),
    changing("library", "2p", *STALE, says=("`dataset.resize.size`",), line="# resized"),
    changing("collate", "2p", *STALE, says=("`collate_fn.is_on`",), line="# switched"),
    changing("global", "2p", *STALE, says=("`NOISE`",), line="# raised", quick=True),
    changing("grows", "2p", *STALE, says=("`dataset.rows`", "IndexError"), line="# grown"),
    changing("validation", "2", *STALE, says=("validation loader",), line="# held out"),
    changing("mid_epoch", "2", *STALE, severity="warning", says=("next epoch",), line="# stepped"),
    changing("counts", "2", *STALE, severity="warning", says=("`dataset.calls`",), line="# counted"),
    changing("shuffles_first", "2", *WRONG, says=("its random seed",), line="def __iter__"),
    changing("own_generator", "2", *WRONG, severity="warning", says=("`shards`", "its own way")),
    changing("unsplit", "2", *WRONG, severity="warning", says=("does not split itself",)),
    changing("cuts_its_list", "2p", *WRONG, says=("`dataset.shards`",), line="# cut"),
    changing("one_shot", "0", *WRONG, says=("only once",)),
    case("stream_epoch_counter", "repeated-order", severity="warning", says=("`dataset.passes`",), line="# culprit"),
    case("lmdb_readers", "sample-error", epochs=100, says=("persistent_workers",), known={"index": None}),
    case("one_shot_sampler", *WRONG, loader=OWN_BATCHES, says=("only once",)),
    case("weights_by_class", *WRONG, says=("4 weights for 1,280",), line="# culprit"),
    case("restarted_stream", *WRONG, says=("never trained on",), line="# culprit"),
    case("sorted_again", "repeated-order", severity="warning", loader=OWN_BATCHES, says=("sorts it again",)),
    case("idle_seed", *WRONG, says=("random.seed", "torch.manual_seed"), line="# culprit"),
    case("none_samples", "sample-error", epochs=50, loader={"batch_size": 4}, says=("IndexError",), line="# culprit"),
    ranks("cases/split_twice.py", *WRONG, loader=TWO, says=("twice",), line="# culprit"),
    ranks("cases/salted_labels.py", *WRONG, loader=TWO, says=("`sample[0]`", "hash()"), line="# culprit"),
    ranks("cases/ddp_same_batches.py", *WRONG, loader=TWO, says=("DistributedSampler",), line="# culprit"),
    ranks("cases/ddp_skip_batch.py", "hang", epochs=10, loader=TWO | {"batch_size": 2}, says=("skipped", "steps on"), line="# culprit"),
    ranks("two_ranks.py own_seeds", *WRONG, says=("shares overlap",), quick=True),
    ranks("two_ranks.py own_lists", *WRONG, says=("shares overlap",)),
    ranks("two_ranks.py own_splits", *WRONG, says=("Rank 1 trains on", "rank 0 holds out")),
    ranks("two_ranks.py uneven", "hang", says=("ran out of batches first",), known={"rank": 0}),
]
HEALTHY = [
    *(changing(how, "2p") for how in ("unread", "peeks", "idle_library", "shuffles_its_share")),
    *(changing("counts_at_its_end", workers) for workers in ("2p", "0")),
    changing("method", "2"),
    changing("mid_epoch", "0"),
    case("ok_mosaic_shared_flag", epochs=12, loader=PERSISTENT),
    case("lmdb_readers", epochs=60),
    *(case(f"{name} healthy") for name in ("weights_by_class", "restarted_stream", "idle_seed")),
    case("sorted_again healthy", loader=OWN_BATCHES),
    case("none_samples healthy", epochs=50, loader={"batch_size": 32}),
    case("full_bucket healthy", epochs=20, loader=BUCKETS),
    *(ranks(f"cases/{name}.py healthy", loader=TWO) for name in ("split_twice", "salted_labels")),
    *(ranks(f"cases/ok_ddp_{name}.py", epochs=10, loader=TWO) for name in ("agreed_stop", "weighted")),
    *(ranks(f"two_ranks.py {how}") for how in ("sampler", "own_shards", "slices", "joins")),
]
# fmt: on


def rows(listed):
    def mark(row):
        return pytest.mark.slow if row.quick else pytest.mark.faults(weight=3)

    return [
        pytest.param(one, id=one.command.removeprefix(TORCHRUN).strip(), marks=mark(one))
        for one in listed
    ]


def checked(folder, row):
    prepare(folder, row)
    return dltune(folder, "check", "--json", env=LOOPBACK)


@pytest.mark.faults(weight=3)
def test_what_only_the_scripts_own_epochs_could_clear_is_no_error_if_they_did_not_run(tmp_path):
    result = checked(tmp_path, ranks("two_ranks.py joins", loader=TWO))

    assert [one["code"] for one in result.errors] == ["wrong-data"], result


@pytest.mark.parametrize("row", rows(FAULTS))
def test_a_fault_is_named_with_its_cause(tmp_path, row):
    result = checked(tmp_path, row)

    assert result.status == int(row.severity == "error"), result
    (finding,) = alarms(result)
    assert (finding["code"],) == row.codes, result
    assert all(words in finding["message"] + finding["remedy"] for words in row.says), result
    assert {key: finding.get(key) for key in row.known} == row.known, result
    assert not row.line or row.line in source_at(finding["location"]), result


@pytest.mark.healthy
@pytest.mark.parametrize("row", rows(HEALTHY))
def test_a_look_alike_stays_quiet(tmp_path, row):
    result = checked(tmp_path, row)

    assert (result.status, alarms(result)) == (0, []), result
    assert result.record["coverage"]["script_epochs"] >= 2, result


@pytest.mark.faults(weight=5)
def test_a_fault_that_needs_the_loops_own_end_of_an_epoch_is_found(tmp_path):
    result = checked(tmp_path, case("full_bucket", epochs=20, loader=BUCKETS))

    assert result.status == 1, result
    assert {one["code"] for one in alarms(result)} <= {"growth", "host-memory"}, result


@pytest.mark.faults
@pytest.mark.healthy
def test_a_sampler_that_serves_once_is_enough_for_one_epoch(tmp_path):
    result = checked(tmp_path, case("one_shot_sampler healthy", epochs=1, loader=OWN_BATCHES))

    assert (result.status, alarms(result)) == (0, []), result


@pytest.fixture
def scripts(tmp_path):
    shutil.copytree(ROOT / "tests" / "scripts", tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.faults(weight=5)
def test_profile_lets_workers_keep_a_cache(scripts):
    command = (sys.executable, "cases/slow_cache_lost.py", 100)

    result = dltune(scripts, "profile", "--json", "--num-workers", 2, "--", *command)

    assert result.status == 0 and result.record["dataloader"]["persistent_workers"], result


@pytest.mark.faults(weight=8)
@pytest.mark.parametrize("tuned", ["as it resumes", "from its start"])
def test_a_resumed_stream_keeps_its_workers(scripts, tuned):
    script = (sys.executable, "cases/resume_stream.py")
    resumed = (*script, "--resume_from_checkpoint", "out/checkpoint-40")
    assert dltune(scripts, *script[1:], "--stop_at", 40, program=()).status == 0
    command = resumed if tuned == "as it resumes" else script

    found = dltune(scripts, "profile", "--epochs", 1, "--", *command)
    result = dltune(scripts, "run", "--", *resumed, "--stop_at", 160)

    assert found.status == 0, found
    workers = json.loads((scripts / "dltune.json").read_text())["dataloader"]["num_workers"]
    assert (workers == 0) == (tuned == "as it resumes")
    assert "trained twice: 0 never trained: 0" in result.stdout, result


@pytest.mark.parametrize("shares_a_file", [slow_row(False), faults_row(True, weight=2)])
def test_samples_with_names_for_indices_are_compared_too(tmp_path, shares_a_file):
    target = ("variations:loader_by_name", "--arg", f"shares_a_file={shares_a_file}")

    result = dltune(tmp_path, "profile", *target, "--num-workers", "0..4", "--epochs", 3, "--json")

    assert result.status == 0, result
    assert (result.record["dataloader"]["num_workers"] <= 1) == shares_a_file, result
    assert shares_a_file or result.record["coverage"]["samples_compared"] > 0
