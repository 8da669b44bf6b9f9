"""Nothing typed is lost, and a file that was cut short is never taken for settings."""

import re
import sys

import pytest
import yaml
from running import SAMPLES

import autotune
from autotune.core.config import typed_env
from autotune.core.job import Job
from autotune.core.record import load_record
from autotune.report.outputs import Outputs, config_text

RECORD = load_record(SAMPLES / "0114c29.script.json")
WRITTEN = config_text(RECORD.model_copy(update={"env": {"NOTE": "données"}}))
RELEASED = {path.name: path.read_text() for path in sorted(SAMPLES.glob("*.yaml"))}
TYPED = (
    "# The NAS falls over with more.\ndataloader: {num_workers: 6}\njob: {command: python a.py}\n"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dltune.yaml"


def opened(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        return autotune.load(path)
    except autotune.UsageError:
        return None


def test_a_file_that_is_cut_at_any_byte_is_refused(path):
    whole = WRITTEN.encode()
    assert [n for n in range(len(whole.rstrip())) if opened(path, whole[:n])] == []
    assert opened(path, whole).dataloader == RECORD.dataloader


@pytest.mark.parametrize("name", RELEASED)
def test_a_cut_file_of_a_release_is_refused_or_has_all_its_settings(path, name):
    text = RELEASED[name]
    whole = opened(path, text)
    for size in range(len(text.rstrip().partition("torch:")[0])):
        if cut := opened(path, text[:size]):
            assert text[size - 1] == "\n"
            assert (cut.dataloader, cut.env) == (whole.dataloader, whole.env)
            assert (cut.job.command, cut.job.args) == (whole.job.command, whole.job.args)


@pytest.mark.parametrize("text", ["", " \n", "# to do\n", "---\n", "version: 1\n", "dataloader:\n"])
def test_an_empty_file_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(autotune.UsageError, match="is empty"):
        autotune.load(path)


@pytest.mark.parametrize(
    "text",
    [
        "dataloader: {batch_size: 12}",
        "dataloader:\n  batch_size: 12",
        "version: 1\ndataloader:\n  batch_size: 12\n",
        "version: 1\ndataloader:\n  batch_size: 12  # the most that fits",
        "version: 1\ndataloader:\n  batch_size: 12\n  num_workers: 2",
    ],
)
def test_a_short_file_that_was_typed_opens(path, text):
    assert opened(path, text).dataloader["batch_size"] == 12


EDITS = {
    "a value": lambda text: re.sub(r"num_workers: \d ", "num_workers: 12 ", text),
    "comments around": lambda text: f"# Mine.\n{text}# Mine too.",
    "a block moved to the end": lambda text: re.sub(
        r"(env:.*\n(?:  .*\n)*)((?s:.*))", r"\2\1", text
    ),
    "figures deleted": lambda text: re.sub(r"(measured|machine):\n(  .*\n)*", "", text),
    "job deleted": lambda text: re.sub(r"job:\n(  .*\n)*", "", text),
    "comment lines deleted": lambda text: re.sub(r"(?m)^#.*\n", "", text),
    "saved by a program": lambda text: yaml.safe_dump(yaml.safe_load(text)),
    "saved on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
    "shortened as advised": lambda text: text[text.index("dataloader:") : text.index("gradient")],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("text", [WRITTEN, *RELEASED.values()], ids=["new", *RELEASED])
def test_a_file_that_was_edited_opens(path, text, edit):
    stored = "\n  persistent_workers: true" in text

    assert opened(path, EDITS[edit](text)).dataloader["persistent_workers"] is stored


def save(path, job=RECORD.job, force=False, source=None):
    with Outputs(path).claimed(force, job, source):
        return Outputs(path).save(RECORD)


def copies(path):
    return {one.name: one.read_text() for one in path.parent.glob("*.kept*")}


@pytest.mark.parametrize("job", [Job(target="data:rows"), Job(command="python a.py --big")])
def test_a_file_typed_for_another_job_stays_where_it_is(path, job):
    path.write_text(TYPED)
    with pytest.raises(autotune.UsageError, match=r"typed by hand for another job.* -o"):
        save(path, job)
    assert [one.read_text() for one in path.parent.iterdir()] == [TYPED]


@pytest.mark.parametrize("how", ["same job", "--config", "--force"])
def test_a_typed_file_that_is_replaced_is_kept(path, how):
    path.write_text(TYPED)
    job = Job(command="python a.py") if how == "same job" else RECORD.job

    record = save(path, job, how == "--force", path if how == "--config" else None)

    assert copies(path) == {"dltune.kept.yaml": TYPED} and "dltune.kept.yaml" in record.notes[-1]
    assert autotune.load(path).dataloader == RECORD.dataloader


def test_a_copy_that_holds_a_secret_is_private_and_that_is_said(path):
    path.write_text(f"{TYPED}env: {{HF_TOKEN: Fake00notreal}}")
    assert "A secret is typed in it" in save(path, source=path).notes[-1]
    assert sys.platform == "win32" or path.with_stem("dltune.kept").stat().st_mode & 0o077 == 0


def test_each_edit_is_kept_once_and_our_own_text_never(path):
    save(path)
    save(path)
    assert copies(path) == {}

    edits = [EDITS[name](path.read_text()) for name in ("a value", "comments around", "a value")]
    for text in edits:
        path.write_text(text)
        save(path)

    assert copies(path) == {"dltune.kept.yaml": edits[0], "dltune.kept-2.yaml": edits[1]}


def test_the_next_search_takes_over_typed_variables_but_not_tuned_ones(path):
    env = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    text = config_text(RECORD.model_copy(update={"env": env, "typed_env": ["MKL_NUM_THREADS"]}))

    assert typed_env(opened(path, text)) == {"MKL_NUM_THREADS": "1"}
    assert typed_env(opened(path, text.replace('"1"', '"2"'))) == dict.fromkeys(env, "2")
