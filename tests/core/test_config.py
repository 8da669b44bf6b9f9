"""Files as people type them, and files that earlier releases wrote."""

import json
import os
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from running import dltune

import autotune
from autotune.cli.options import job_keys
from autotune.core.config import Config
from autotune.core.job import Job
from autotune.core.record import Record
from autotune.core.yaml_text import Document
from autotune.report.outputs import config_text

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
        ("64", "[" * 5000, "nested more than 20|nesting depth"),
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
VALUES = st.recursive(
    SCALARS | TRICKY,
    lambda inner: st.lists(inner) | st.dictionaries(st.integers(0, 9) | TRICKY, inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text() | TRICKY, VALUES, max_size=4), st.text(min_size=1) | TRICKY)
def test_what_is_written_reads_back_the_same(arguments, text):
    job = Job(target=text, args=arguments, budget="1m30s", batch_size="8..64")
    loader = {"batch_size": 8, "num_workers": 0, "prefetch_factor": None}
    record = Record(status="ok", job=job, dataloader=loader, reasons={"batch_size": text})

    config = Config.model_validate(Document.parse(config_text(record), "test").data)

    assert (config.job, config.dataloader) == (job, loader)
    assert Record.model_validate(json.loads(record.to_json())).to_json() == record.to_json()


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
    for epochs in (5, Job().epochs):
        with pytest.raises(autotune.UsageError, match="in epochs too"):
            Job().with_options({"epochs": epochs, "max_steps": 9})


def test_an_option_that_equals_its_default_is_kept_and_stored(load):
    stated = {"command": ["train.py"], "epochs": 100, "nnodes": 1}
    job = Job().with_options(stated).with_options({"allow_write": []})

    assert job.given() == load(config_text(Record(status="ok", job=job))).job.given() == stated
    assert job.non_default() == Job(command="train.py").given() == {"command": ["train.py"]}


def test_a_scripts_file_may_spell_out_the_defaults_of_a_target(load):
    assert load("job: {command: train.py, precision: fp32, optimizer: adamw}").job.command
    with pytest.raises(autotune.UsageError, match="--precision: a script decides this itself"):
        Job(command="train.py").with_options({"precision": "bf16"})
    assert Job(command="train.py").with_options({"compile": False, "args": {}}).command


def test_a_value_with_a_full_stop_does_not_move_the_remedy():
    with pytest.raises(autotune.UsageError) as refused:
        Job().with_options({"budget": "5 min. or so"})
    assert refused.value.message == "--budget: '5 min. or so' is not a duration."
    assert refused.value.remedy == "Write it like 90s, 5m or 1h30m."


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("dataloader:\n  batch_size:\n  num_workers:\n", "dataloader: {}"),
        (
            "job:\n  command: |\n    python a.py \\\n      --lr 1\n",
            "job: {command: python a.py --lr 1}",
        ),
        ("job:\n  command: python a.py \\\n    --lr 1\n", "job: {command: python a.py --lr 1}"),
        ("job: {args: {a: !!str 1.10, b: 12e4567}}", "job: {args: {a: '1.10', b: '12e4567'}}"),
        ("job: {args: {<<: [{x: 1}, {x: 2, y: 2}]}}", "job: {args: {x: 1, y: 2}}"),
        ("tuned_from: {num_workers: '0'}", "tuned_from: {num_workers: 0}"),
        ("dataloader:\n  num_workers:\t2\t# enough\n", "dataloader: {num_workers: 2}"),
    ],
)
def test_a_file_as_typed_means_what_a_clean_one_does(load, typed, clean):
    assert load(typed) == load(clean)


def test_what_looks_alike_keeps_its_meaning(load):
    config = load("dataloader: {batch_size: null}\njob: {command: a b\\ c, epochs: !!int 5}")
    assert (config.dataloader, config.job.command) == ({"batch_size": None}, ["a", "b c"])
    assert load("job: {args: {'<<': {a: 1}, b: '${HOME}'}}").job.args == {
        "<<": {"a": 1},
        "b": "${HOME}",
    }


def test_numbers_stay_keys_of_an_argument(load):
    job = load("job: {args: {weights: {0: 1.0, '1': 2.5}}}").job
    assert job.args == {"weights": {0: 1.0, "1": 2.5}}
    assert load(config_text(Record(status="ok", job=job))).job == job


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("job:\n  command: python train.py --name it's", "Quote words as in a shell"),
        (f"job: {{max_memory: {'9' * 400}G}}", "too long"),
        (f"job: {{max_memory: {'9' * 40}G}}", "more than any machine"),
        (f"job: {{budget: {'1' * 150_000}!}}", "too long"),
        (f"job: {{args: {{a: &a {'1' * 150_000}x, b: [{'*a,' * 19_000}]}}}}", "expands past"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_meant_is_refused_with_a_remedy(load, text, says):
    with pytest.raises(autotune.UsageError, match=says):
        load(text)


@pytest.mark.parametrize(
    "host", ["db", "my_db.example.invalid:5432", "10.0.0.5", "10.0.0.5:65535", "[::1]", "[::1]:80"]
)
def test_a_host_may_be_allowed(load, host):
    assert Job().with_options({"allow_network": [host]}).allow_network == [host]
    assert load(f"job: {{allow_network: '{host}'}}").job.allow_network == [host]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            "https://me:pw@example.invalid:8443/a?b=c",
            "a URL. Give only its host: example.invalid:8443",
        ),
        ("example.invalid/bucket", "Give only its host: example.invalid"),
        ("http://[::1]:80/", r"Give only its host: \[::1\]:80"),
        ("s3://bucket/key", "names a store"),
        ("::1", r"Write \[::1\]"),
        *(
            (text, "is not HOST or HOST:PORT")
            for text in ("", "a,b", "a b", "*.example.invalid", "db:0", "db:65536", "db:http")
        ),
        *((text, "is not HOST or HOST:PORT") for text in (":80", "80", "[db]", "10.0.0.0/8")),
    ],
)
def test_what_is_no_host_is_refused_with_a_remedy(text, says):
    with pytest.raises(autotune.UsageError, match=f"--allow-network: .*{says}"):
        Job().with_options({"allow_network": [text]})


def test_a_pyyaml_without_libyaml_reads_files(tmp_path):
    (tmp_path / "dltune.yaml").write_text("dataloader:\n  num_workers:\t3\t# typed\n\t\n")
    program = "import sys; sys.modules['yaml._yaml'] = None; import autotune; "
    program += "print(autotune.load('dltune.yaml').dataloader)"

    assert dltune(tmp_path, program=("-c", program)).stdout == "{'num_workers': 3}\n"
