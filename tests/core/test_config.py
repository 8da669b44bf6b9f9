"""Files as people type them, and files that earlier releases wrote."""

import json
import os
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from running import SAMPLES

import autotune
from autotune.cli.options import job_keys
from autotune.core.config import Config
from autotune.core.job import Job
from autotune.core.record import Record, load_record
from autotune.core.yaml_text import Document
from autotune.report.config_text import config_text

CLEAN = """\
dataloader:
  batch_size: 64
  num_workers: 0
  pin_memory: true
  prefetch_factor: null
env: {OMP_NUM_THREADS: "1"}
job:
  target: mes données/data.py:Photos
  args: {Root-Dir: données, id: 007}
  max_memory: 8GiB
  precision: bf16
"""


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8"):
        path = tmp_path / "réglages d'été.yaml"
        path.write_bytes(text.encode(encoding))
        return autotune.load(path)

    return load_text


def test_a_clean_file(load):
    config = load(CLEAN)
    assert config.dataloader == yaml.safe_load(CLEAN)["dataloader"]
    assert config.job.args == {"Root-Dir": "données", "id": "007"}
    assert config.job.max_memory == 8 << 30


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings(load, encoding):
    assert load(CLEAN, encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("  batch_size: ", "\xa0\xa0batch_size:\xa0"),
        ("\n", "  # a comment\n"),
        ("64", '"64"'),
        ("64", "64.0"),
        ("true", "yes"),
        ("true", "True"),
        ("true", "'true'"),
        ("null", "None"),
        ("null", "~"),
        ("null", ""),
        ('"1"', "1"),
        ("8GiB", "8G"),
        ("8GiB", "8 GB"),
        ("bf16", "BF16"),
        ("batch_size", "Batch-Size"),
        ("dataloader", "DataLoader"),
        ("max_memory", "max memory"),
        ("  batch_size: 64", "  <<: {batch_size: 64}"),
    ],
)
def test_spellings(load, old, new):
    assert load(CLEAN.replace(old, new)) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("num_workers", "num_wokers", "line 3: dataloader.num_wokers.*Did you mean 'num_workers'"),
        ("num_workers", "Batch-size", "line 3: 'batch_size' is given twice, first on line 2"),
        (
            "pin_memory",
            "persistent_workers",
            "line 4: dataloader.persistent_workers.*needs workers",
        ),
        ("null", "2", "line 5: dataloader.prefetch_factor.*needs workers"),
        ("64", "0", "line 2: dataloader.batch_size"),
        ("64", "yes", "line 2: dataloader.batch_size"),
        ("8GiB", "8", "line 10: job.max_memory.*Give a unit"),
        ("bf16", "int4", "line 11: job.precision.*'fp32'"),
        ("64", "!!python/object/apply:os.getpid []", "line 2: the tag"),
        ("  num_workers", "\tnum_workers", "line 3: not valid YAML"),
        ("OMP_NUM_THREADS", "A;B", "line 6: env.A;B"),
        ("env", "version: 2\nenv", "format version 2.*Upgrade"),
        (CLEAN, "- a list", "top level.*not a block"),
        ("64", "[" * 5000, "nested more than 20"),
        ("64", "&a [*a]", "expands past"),
        ("64", "64 #" + "x" * 300_000, "larger than 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_is_refused_with_key_and_line(load, old, new, says):
    with pytest.raises(autotune.UsageError, match=says):
        load(CLEAN.replace(old, new))


def test_an_alias_bomb_is_refused(load):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(autotune.UsageError, match="expands past"):
        load("\n".join(["k0: &k0 x", *levels]))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text()
TRICKY = st.sampled_from(["no", "None", "1e3", "007", "1:30", "~", "", "2024-01-02", "<<", "="])
VALUES = st.recursive(SCALARS | TRICKY, st.lists, max_leaves=5)


@given(st.dictionaries(st.text() | TRICKY, VALUES, max_size=4), st.text(min_size=1) | TRICKY)
def test_what_is_written_reads_back_the_same(arguments, text):
    job = Job(target=text, args=arguments, budget="1m30s", batch_size="8..64")
    loader = {"batch_size": 8, "num_workers": 0, "prefetch_factor": None}
    record = Record(status="ok", job=job, dataloader=loader, reasons={"batch_size": text})

    config = Config.model_validate(Document.parse(config_text(record), "test").data)

    assert (config.job, config.dataloader) == (job, loader)
    assert Record.model_validate(json.loads(record.to_json())) == record


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["version-1.yaml", "version-1.json", "version-1.failed.json"])
def test_stored_files_of_every_version_open_whole(name):
    path = SAMPLES / name
    opened = autotune.load(path) if path.suffix == ".yaml" else load_record(path)
    stored = (
        json.loads(path.read_text()) if path.suffix == ".json" else yaml.safe_load(path.read_text())
    )
    assert contains(opened.model_dump(mode="json"), stored)


def test_arguments_on_the_command_line_are_typed():
    pairs = ["n=3", "lr=1e-3", "on=true", "x=null", "l=[1, a]", "s=no", "id=007", "q='3'", "p=a=b"]
    assert job_keys({"arg": pairs})["args"] == {
        "n": 3,
        "lr": 0.001,
        "on": True,
        "x": None,
        "l": [1, "a"],
        "s": "no",
        "id": "007",
        "q": "3",
        "p": "a=b",
    }


def test_options_override_a_file_and_arguments_merge():
    job = Job(target="a:b", args={"x": 1, "y": 2}, epochs=5, compile=True)
    merged = job.with_options({"args": {"y": 3}, "epochs": None, "compile": False})
    assert (merged.args, merged.epochs, merged.compile) == ({"x": 1, "y": 3}, 5, False)


def test_apply_env_warns_only_when_too_late(monkeypatch, recwarn):
    config = Config(env={"OMP_NUM_THREADS": "7"})
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setitem(sys.modules, "cv2", sys)
    with pytest.warns(RuntimeWarning, match="OMP_NUM_THREADS may have no effect"):
        config.apply_env()
    assert os.environ["OMP_NUM_THREADS"] == "7"
    config.apply_env()
    assert not recwarn


def test_a_no_break_space_parts_the_words_of_a_command_unless_it_is_quoted():
    job = Job(command="python\xa0train.py --name 'a\xa0b' #1")

    assert job.command == ["python", "train.py", "--name", "a\xa0b", "#1"]


def test_epochs_and_max_steps_replace_each_other_as_options_and_conflict_in_a_file():
    assert Job(epochs=5).with_options({"max_steps": 9}).given() == {"max_steps": 9}
    assert Job(max_steps=9).with_options({"epochs": 5}).given() == {"epochs": 5}
    with pytest.raises(autotune.UsageError, match="in epochs too"):
        Job().with_options({"epochs": 5, "max_steps": 9})
