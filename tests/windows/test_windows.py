"""What only Windows shows. `make windows-check` runs these under Wine."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from real_runs import alone, fed, findings, record, watched
from running import ON_WINDOWS, ROOT, Run, dltune, source_at, wait_until, write_config

from autotune.core.units import MIB
from autotune.monitor.system import system

pytestmark = pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows' Python")
LIGHT = ("workloads:Light", "workloads:fast_device")
ROWS = """
class Rows:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 41:
            raise OSError("写真")
        return index
"""
NOTING = """
import contextlib, os, pathlib, sys
from autotune.wire.appending import append
for _ in range(2000):
    with contextlib.suppress(OSError):  # leaves an errno behind
        os.open("missing", os.O_RDONLY)
    append(pathlib.Path("notes"), sys.argv[1].encode() * 50 + b" ")
"""


def complaints(result):
    return [
        one for one in result.findings() if one["severity"] != "info" and one["code"] != "noisy"
    ]


def test_the_main_job_has_no_false_finding_and_leaves_only_its_answer(tmp_path):
    result = dltune(
        tmp_path, "profile", LIGHT[0], "--model", LIGHT[1], "--batch-size", 32, "--json"
    )

    assert (result.status, complaints(result)) == (0, []), result
    assert result.record["measured"]["peak_host_bytes"] > 400 * MIB
    assert {path.name for path in tmp_path.iterdir()} == {"dltune.json", "dltune.yaml"}
    assert dltune(tmp_path, "check").status == 0


def test_a_drive_letter_and_a_legacy_code_page(tmp_path):
    (folder := tmp_path / "données 数据").mkdir()
    (folder / "rows.py").write_text(ROWS, "utf-8")
    write_config(folder, f"{folder}\\rows.py:Rows", num_workers=0)

    result = dltune(folder, "check", "--json", env={"PYTHONIOENCODING": "cp1252"})

    (finding,) = result.errors
    assert finding["code"] == "sample-error" and "写真" in finding["message"], result
    assert Path(finding["location"].rpartition(":")[0]) == folder / "rows.py"


def test_every_descendant_ends_when_dltune_is_killed(tmp_path):
    write_config(tmp_path, "variations:SleepsForever", {"hang_timeout": "10m"})
    (temporary := tmp_path / "temporary").mkdir()
    run = Run(tmp_path, "check", env={"TMPDIR": str(temporary)})
    wait_until(lambda: len(list(temporary.rglob("stack-*"))) >= 3, 300)  # a trainer, two workers
    before = run.processes()
    (supervisor,) = [one for one in before if one.ppid() == run.process.pid]

    supervisor.kill()

    run.finish(grace_s=60)
    assert len(before) >= 6 and not [one for one in before if system.is_running(one.pid)]


def test_a_script_needs_the_write_guard_waived_and_is_then_tuned(tmp_path):
    command = ["--", sys.executable, ROOT / "tests" / "scripts" / "plain.py"]
    options = ["--num-workers", "0..1", "--epochs", 3, "--json"]

    refused = dltune(tmp_path, "profile", *options, *command)
    result = dltune(tmp_path, "profile", *options, "--no-write-guard", *command)

    assert refused.status == 2 and "--no-write-guard" in refused.stderr, refused
    assert (result.status, result.errors) == (0, []), result


@pytest.mark.parametrize(
    ("arguments", "code", "has_line"),
    [
        ("sleep --persistent", "hang", True),
        ("sleep --workers 0", "hang", True),
        ("hard-exit --persistent", "worker-death", False),
    ],
)
def test_a_real_run_is_explained_and_stopped(tmp_path, arguments, code, has_line):
    result = watched(tmp_path, "--on-stall stop --hang-timeout 5s", arguments)

    assert result.status == 124 and findings(tmp_path) == [(code, "error")], result
    (finding,) = record(tmp_path)["findings"]
    assert (finding["epoch"], finding["index"]) == (12, 41)
    assert not has_line or "culprit" in source_at(finding["location"])


def test_a_real_run_is_recovered(tmp_path):
    options = "--persistent --at 2 --epochs 4"
    expected = fed(alone(tmp_path, options))

    result = watched(tmp_path, "--on-stall recover --hang-timeout 5s", f"sleep --once {options}")

    assert result.status == 0 and fed(result) == expected, result
    assert findings(tmp_path) == [("hang", "warning"), ("recovered", "warning")], result


def test_a_healthy_real_run_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()

    result = watched(tmp_path, "", "--epochs 2", env={"TEMP": str(temporary)})

    assert (result.status, findings(tmp_path)) == (0, []), result
    assert record(tmp_path)["measured"]["peak_host_bytes"] > 400 * MIB
    assert not list(temporary.glob("dltune*"))


def test_notes_that_processes_add_at_once_all_arrive_whole(tmp_path):
    runs = [Run(tmp_path, NOTING, letter, program=["-c"]) for letter in "abc"]

    assert [run.finish(15).status for run in runs] == [0, 0, 0]
    lines = Counter((tmp_path / "notes").read_bytes().split())
    assert lines == {letter.encode() * 50: 2000 for letter in "abc"}
