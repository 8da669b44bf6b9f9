"""Running the command, and proving that it leaves no process behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from autotune.cli import main
from autotune.monitor.system import system

ROOT = Path(__file__).parents[1]
LAB = ROOT / "tests" / "lab"
SAMPLES = ROOT / "tests" / "samples"
TOKEN = "DLTUNE_TEST_RUN"
SMALL_SHM = [
    *("unshare", "-Urm", "sh", "-c"),
    *('mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"),
]
# In a namespace of its own, with no right to make another: as in many containers.
NO_OVERLAY = [
    *("unshare", "-Ur", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -all "$@"',
    "-",
]
OLD_KERNEL = [sys.executable, str(LAB / "old_kernel.py")]
GUARDS = {"overlay": ["unshare", "-Ur"], "landlock": NO_OVERLAY, "none": OLD_KERNEL}
ON_WINDOWS = sys.platform == "win32"
UNDER_WINE = ON_WINDOWS and "WINEPREFIX" in os.environ
FEW_DESCRIPTORS = ["prlimit", "--nofile=1024"]


def slow_row(*values):
    """A row of a table that runs in `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def faults_row(*values, weight=1):
    """A row of a table that runs in `make faults`, and in one of CI's shares."""
    return pytest.param(*values, marks=pytest.mark.faults(weight=weight))


def require(prefix):
    """Skip where this machine cannot impose the limit."""
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"{prefix[0]} is not allowed here")


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def record(self):
        return json.loads(self.stdout)

    def findings(self, *codes):
        return [f for f in self.record["findings"] if not codes or f["code"] in codes]

    @property
    def errors(self):
        return [finding for finding in self.findings() if finding["severity"] == "error"]

    def __repr__(self):
        return f"exit {self.status}\n{self.stderr}"


class Run:
    """`dltune ARGUMENTS` in a process of its own, or else `python PROGRAM ARGUMENTS`."""

    has_real_pace = True  # conftest.py sets it for each test

    def __init__(self, folder, *arguments, prefix=(), env=None, program=None, verbose=True):
        if prefix:
            require(prefix)
        if program is None:
            if arguments[:1] in [("check",), ("profile",)] and verbose:
                arguments = (arguments[0], "--verbose", *arguments[1:])
            is_shortened = arguments[:1] in [("check",), ("profile",)] and not self.has_real_pace
            program = ("-m", "short_pace" if is_shortened else "autotune")
        self.token = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if k != "GITHUB_STEP_SUMMARY"}
        paths = filter(None, [LAB, ROOT, os.environ.get("PYTHONPATH")])
        ours = {
            TOKEN: self.token,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }
        self.process = subprocess.Popen(
            [*prefix, sys.executable, *program, *map(str, arguments)],
            cwd=folder,
            env=inherited | ours | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def processes(self):
        """Orphans count too, since conftest.py makes them children of this process."""
        ours = []
        for process in system.descendants(os.getpid()):
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(TOKEN) == self.token:
                    ours.append(process)
        return ours

    def wait_for_line(self, text):
        seen = []
        for line in self.process.stderr:
            seen.append(line)
            if text in line:
                return
        pytest.fail(f"never printed {text!r}:\n{''.join(seen)}")

    def finish(self, grace_s=0):
        try:
            stdout, stderr = self.process.communicate(timeout=600)
        except subprocess.TimeoutExpired:
            for process in self.processes():  # A stuck trainer would outlive the tests.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise
        finally:
            self.process.kill()
        wait_until(lambda: not self.processes(), grace_s)
        assert "autotune/cli/" not in stderr, stderr[-1500:]
        return Result(self.process.returncode, stdout, stderr)


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def dltune(folder, *arguments, **options):
    return Run(folder, *arguments, **options).finish()


def in_process(folder, *arguments, env=None):
    """Like `dltune`, without starting Python: for refusals, help, `export` and `report`."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        # Real files, since the command writes to their descriptors.
        stdout = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
        stderr = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(folder)
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        for name, value in ({"XDG_CACHE_HOME": str(folder / "cache")} | (env or {})).items():
            patch.setenv(name, value)
        patch.setattr(sys, "argv", ["dltune", *map(str, arguments)])
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        with pytest.raises(SystemExit) as ended:
            main()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for file in (stdout, stderr):
            file.seek(0)
        return Result(ended.value.code, stdout.read(), stderr.read())


def write_config(folder, target, job=None, **loader):
    """By default: batch size 16, and two forked workers that do not persist."""
    dataloader = {"batch_size": 16, "num_workers": 2} | loader
    if not dataloader["num_workers"]:
        dataloader.pop("multiprocessing_context", None)
    elif not ON_WINDOWS:
        dataloader.setdefault("multiprocessing_context", "fork")
    config = {"dataloader": dataloader, "job": {"target": target, "device": "cpu", **(job or {})}}
    (folder / "dltune.yaml").write_text(yaml.safe_dump(config))


def contents(folder):
    """Return a digest of each file, and None for each folder."""
    return {
        str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) if path.is_file() else None
        for path in folder.rglob("*")
    }


def source_at(location):
    file, _, line = location.rpartition(":")
    return Path(file).read_text().splitlines()[int(line) - 1].strip()
