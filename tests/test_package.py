"""The package as a newcomer installs it, and the manual's own commands."""

import os
import pty
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from running import ROOT, dltune, faults_row

from autotune.core.finding import Code
from autotune.core.job import Job

README = (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_the_readmes_commands_run_from_a_wheel_outside_the_checkout(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # The dependencies are borrowed as a plain path, which does not bring in the editable install.
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", *tmp_path.glob("*.whl"))
    assert (packages / "autotune" / "py.typed").exists()
    assert str(packages) in run(python, "-c", "import autotune; print(autotune.__file__)")

    commands = re.findall(r"^\$ dltune (.*)$", README, re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        run(python.with_name("dltune"), *shlex.split(command, comments=True))
    assert (tmp_path / "report.html").exists()


def test_shell_completion(tmp_path):
    words = {
        "_DLTUNE_COMPLETE": "complete_bash",
        "COMP_WORDS": "dltune check --max-s",
        "COMP_CWORD": "2",
    }
    assert dltune(tmp_path, env=words).stdout.split() == ["--max-slowdown", "--max-steps"]


@pytest.mark.parametrize("no_color", ["", faults_row("1")])
def test_a_terminal_gets_a_live_view_in_colour_unless_asked_not_to(tmp_path, no_color):
    screen, terminal = pty.openpty()
    env = os.environ | {
        "TERM": "xterm",
        "NO_COLOR": no_color,
        "PYTHONPATH": f"{ROOT}/tests/lab:{ROOT}",
    }
    command = [sys.executable, "-m", "autotune", "profile", "faults:Healthy", "--num-workers", "0"]
    shown = b""
    with subprocess.Popen(
        [*command, "--epochs", "2"], cwd=tmp_path, env=env, stdout=terminal, stderr=terminal
    ):
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as file, pytest.raises(OSError):
            while True:
                shown += file.read(4096)
    assert b"\x1b[2K" in shown and re.search(rb"(?i)safe.* as far as rehearsed", shown)
    assert bool(re.search(rb"\x1b\[(\d;)?3[1-6]m", shown)) == (not no_color)


def test_every_finding_code_and_job_key_is_in_the_manual():
    findings = (ROOT / "docs" / "troubleshooting.md").read_text()
    reference = (ROOT / "docs" / "config.md").read_text()
    assert [code for code in typing.get_args(Code) if f"`{code}`" not in findings] == []
    assert [key for key in Job.model_fields if f"`{key}`" not in reference] == []


@pytest.mark.slow
def test_every_benchmark_finds_what_it_imports():
    """In a process of its own, since some of them set variables."""
    names = ", ".join(path.stem for path in ROOT.glob("benchmarks/*.py"))
    result = dltune(ROOT / "benchmarks", f"import {names}", program=["-c"])
    assert result.status == 0, result
