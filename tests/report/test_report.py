import io
import os
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rich.console import Console
from running import SAMPLES, in_process

import autotune
from autotune import api
from autotune.core.finding import Finding
from autotune.core.job import Job
from autotune.core.record import Hotspot, Measured, Record, StoredTrial, load_record
from autotune.report.documents import html, markdown
from autotune.report.gains import speed, time_saved
from autotune.report.summary import print_summary
from autotune.report.wording import bottleneck

HOSTILE = "<script>document.title='pwned'</script> [bold red]x[/] \x1b[2J ``` | *a* $x$"


@pytest.fixture
def hostile():
    texts = dict.fromkeys(["message", "remedy", "stack", "location"], HOSTILE)
    update = {"job": Job(target=HOSTILE), "findings": [Finding(code="hang", **texts)]}
    update["hotspots"] = [Hotspot(location=HOSTILE, label=HOSTILE, share=0.9, remedy=HOSTILE)]
    return load_record(SAMPLES / "version-1.json").model_copy(update=update | {"notes": [HOSTILE]})


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("version-1.json", "safe as far as rehearsed"), ("version-1.failed.json", "No safe")],
)
@pytest.mark.parametrize("output", ["report.html", "report.md"])
def test_a_saved_run_becomes_a_report_with_the_verdict_first(tmp_path, name, verdict, output):
    assert in_process(tmp_path, "report", SAMPLES / name, "-o", output).status == 0
    text = (tmp_path / output).read_text()
    assert verdict in re.search(r"<h\d>.*|^#.*", text)[0]
    assert not re.search(r"(src|href)=.(?!data:)", text)


@pytest.mark.parametrize(
    ("content", "says"),
    [("a: b", "not valid JSON"), ('{"version": 9}', "Upgrade"), ("{}", "status")],
)
def test_a_file_that_is_no_record(tmp_path, content, says):
    (tmp_path / "dltune.json").write_text(content)
    result = in_process(tmp_path, "report", "-o", "out.md")
    assert result.status == 2 and says in result.stderr


def test_user_text_stays_text_in_the_terminal(hostile):
    screen = io.StringIO()
    print_summary(Console(file=screen, width=300), hostile, Path("dltune.yaml"), [])
    assert screen.getvalue().count(HOSTILE.replace("\x1b", "\\x1b")) == 8


def test_user_text_stays_text_in_markdown(hostile):
    from markdown_it import MarkdownIt

    page = MarkdownIt("gfm-like", {"linkify": False}).render(markdown(hostile))
    assert page.count("[bold red]x[/] \\x1b[2J ``` | *a* $x$") == 9
    assert "<script>" not in page


def test_the_page_in_a_real_browser(tmp_path, hostile):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    (tmp_path / "report.html").write_text(html(hostile))
    (tmp_path / "frame.html").write_text(
        """<iframe src="report.html" width="400" onload="
            const page = this.contentDocument, root = page.documentElement;
            document.body.innerText = `drawn ${[...page.images].filter(i => i.naturalWidth).length},
            scripts ${page.scripts.length}, overflow ${root.scrollWidth > root.clientWidth},
            shown ${page.body.innerText.split('[bold red]').length - 1}`"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)

    command = [browser, *flags, "--dump-dom", (tmp_path / "frame.html").as_uri()]
    seen = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout

    for words in ("drawn 6,", "scripts 0,", "overflow false", "shown 9"):
        assert words in seen


@pytest.mark.parametrize(("wait_share", "limit"), [(0.01, "the model"), (0.3, "data")])
def test_data_is_the_bottleneck_only_if_it_was_waited_for(wait_share, limit):
    measured = Measured(samples_per_s=70, ceiling_samples_per_s=100, data_wait_share=wait_share)
    assert bottleneck(Record(status="ok", measured=measured)).startswith(limit)


@pytest.mark.parametrize("command", ["profile", "check"])
@pytest.mark.parametrize("cause", ["Node 0 was stopped.", "The budget ended before it did."])
def test_an_inconclusive_run_gives_its_own_cause_and_no_other(command, cause):
    record, screen = Record(command=command, status="inconclusive", notes=[cause]), io.StringIO()
    print_summary(Console(file=screen, width=300), record, Path("dltune.yaml"), [])
    for text in (screen.getvalue(), markdown(record), html(record)):
        assert "Inconclusive" in text and cause in text
        assert ("budget" in text) == ("budget" in cause)


@pytest.mark.parametrize(
    ("workers", "says"), [(2, "nothing else was timed"), (4, "nothing was clearly faster")]
)
def test_keeping_the_users_settings_says_whether_any_other_was_timed(workers, says):
    own, measured = {"num_workers": 2}, Measured(samples_per_s=70)
    trial = StoredTrial(
        stage="search", dataloader={"num_workers": workers}, outcome="ok", samples_per_s=60
    )
    record = Record(status="ok", dataloader=own, baseline=own, measured=measured, trials=[trial])
    assert speed(record).endswith(says)


@pytest.mark.parametrize(("interval", "is_a_gain"), [((95, 105), True), ((10, 1000), False)])
def test_a_gain_whose_interval_includes_one_is_no_saving(interval, is_a_gain):
    measured = Measured(
        samples_per_s=900,
        interval=(850, 950),
        baseline_samples_per_s=100,
        baseline_interval=interval,
    )
    record = Record(
        status="ok", dataloader={"num_workers": 8}, measured=measured, epoch_samples=10**6
    )

    assert bool(time_saved(record)) == is_a_gain
    assert ("9.00 (8.35 to 9.70) times" if is_a_gain else "within the noise") in speed(record)


@pytest.mark.parametrize("source", ["profile", "check", "json", "pickle"])
def test_jupyter_shows_a_record_as_its_summary_wherever_it_came_from(monkeypatch, source):
    saved = SAMPLES / "version-1.json"
    monkeypatch.setattr(api, "run_profile", lambda *arguments: (load_record(saved), True))
    monkeypatch.setattr(api, "run_check", lambda *arguments: load_record(saved))
    record = {
        "profile": lambda: autotune.profile("a:b"),
        "check": autotune.check,
        "json": lambda: autotune.Record.model_validate_json(saved.read_text()),
        "pickle": lambda: pickle.loads(pickle.dumps(autotune.check())),
    }[source]()

    shown = record._repr_mimebundle_()

    assert isinstance(record, autotune.Record) and record.to_json() == load_record(saved).to_json()
    assert all("safe as far as rehearsed" in shown[kind] for kind in ("text/plain", "text/html"))
