"""The default summary, and what the report and the exports make of a whole job."""

import io
import re
from pathlib import Path

import pytest
import timed_script
import yaml
from fake_runner import tune
from rich.console import Console
from running import in_process
from timed_script import BATCH, Loader, Script
from world import World

from autotune.core.finding import Cause
from autotune.report import documents, gains, wording
from autotune.report.outputs import config_text
from autotune.report.summary import print_summary
from autotune.wire.settings import Settings

WRITTEN = [Path("dltune.yaml"), Path("dltune.json")]


@pytest.fixture(scope="module")
def whole_job():
    training = Loader(own=Settings(BATCH).but(num_workers=1))
    record, _ = timed_script.tune(Script(training, Loader(batches=64, work_s=0.012)))
    job = record.job.model_copy(update={"command": ["python", "train.py"], "target": None})
    job = job.model_copy(update={"model": None})
    return record.model_copy(update={"job": job})


def summary(record, verbose=False, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_summary(console, record, WRITTEN[0], WRITTEN, verbose)
    return console.file.getvalue()


def test_it_gives_the_gain_the_changes_the_time_and_the_command(whole_job):
    lines = summary(whole_job, width=100).splitlines()

    patterns = [
        r"\d\.\d times faster, and safe as far as rehearsed \(",
        r"training loader +num_workers +1 -> \d",
        r"validation loader +num_workers +0 -> \d+ +train.py:2",
        r"step +waits for training data +validation +waits for its data",
        r"before( +\d+%){4}",
        r"after( +\d+%){4}",
        r"Epoch +\d+ s -> [\d.]+ s",
        r"dltune run -- python train.py",
    ]
    places = [next(n for n, line in enumerate(lines) if re.search(p, line)) for p in patterns]
    assert places == sorted(places) and places[0] == 0


@pytest.mark.parametrize("width", [80, 120])
def test_a_healthy_job_gets_at_most_24_lines_and_verbose_has_the_rest(whole_job, width):
    skipped = [f"the check number {number}, for a reason" for number in range(6)]
    for record in (whole_job, tune(World()), tune(World(cpu_s=0.05))):
        record = record.model_copy(update={"skipped_checks": skipped})

        short = summary(record, width=width)
        assert len(short.splitlines()) < 24 and "Not checked" in short
        long = summary(record, verbose=True, width=200)
        assert all(text in long for text in (*skipped, *record.reasons.values()))


def test_notes_and_problems_are_never_left_out(whole_job):
    notes = [f"Note number {number}." for number in range(20)]
    finding = Cause("growth", "It grows.", "Stop it.", severity="warning").finding()

    text = summary(whole_job.model_copy(update={"notes": notes, "findings": [finding]}))

    assert all(one in text for one in (*notes, "It grows.", "Stop it.", "dltune run"))


def test_no_interval_is_wider_than_its_figure(whole_job):
    wide = {"samples_per_s": 66.4, "interval": (20.0, 220.0), "gain_interval": (0.5, 20.0)}
    record = whole_job.model_copy(update={"measured": whole_job.measured.model_copy(update=wide)})

    assert "±" in gains.speed(whole_job) and "busy" not in gains.epoch(whole_job)
    assert "±" not in gains.speed(record)
    assert "too busy" in gains.speed(record) and "too busy" in gains.epoch(record)


@pytest.mark.parametrize(("waiting", "limit"), [(0.2, "the CPUs"), (0.8, "data")])
def test_the_bottleneck_is_where_most_time_is_lost(whole_job, waiting, limit):
    slow = {"samples_per_s": 15, "ceiling_samples_per_s": 100, "data_wait_share": waiting}
    record = whole_job.model_copy(update={"measured": whole_job.measured.model_copy(update=slow)})

    assert wording.bottleneck(record).startswith(limit)


def test_the_report_opens_with_the_change_and_a_picture_of_the_time(whole_job):
    page = documents.html(whole_job)

    assert page.index("validation loader") < page.index("Where the time goes") < page.index("<h2>")
    assert "| before |" in documents.markdown(whole_job)


@pytest.fixture
def folder(tmp_path, whole_job):
    (tmp_path / "dltune.yaml").write_text(config_text(whole_job))
    return tmp_path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["python"], "validation_dataloader_kwargs = {\n    'num_workers': 10,"),
        (["env"], "export DLTUNE_VALIDATION_NUM_WORKERS=10\n"),
        (["mmengine"], "val_dataloader.num_workers=10"),
        (["args", "--map", "validation.num_workers=--val-workers"], "--val-workers 10"),
    ],
)
def test_export_carries_another_loader_where_the_format_can(folder, options, expected):
    result = in_process(folder, "export", "--format", *options)

    assert expected in result.stdout and "validation.num_workers" not in result.stderr


def test_export_says_where_it_cannot(folder):
    result = in_process(folder, "export", "--format", "hf")

    assert "no place for validation.num_workers=10" in result.stderr


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"dataloader": {"batch_size": 8}}, "other_loaders.0.dataloader.batch_size"),
        ({"dataloader": {"persistent_workers": True}}, "num_workers"),
        ({"role": "valid"}, "other_loaders.0.role"),
    ],
)
def test_an_entry_that_cannot_be_applied_is_refused(folder, change, problem):
    config = yaml.safe_load((folder / "dltune.yaml").read_text())
    config["other_loaders"][0] |= change
    (folder / "dltune.yaml").write_text(yaml.safe_dump(config))

    result = in_process(folder, "export", "--format", "python")

    assert result.status == 2 and problem in result.stderr
