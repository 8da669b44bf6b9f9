"""Starting tests/scripts/long_run.py, alone or under `dltune run`, and reading what it leaves."""

import json
import shutil
import subprocess
import sys

from running import LAB, ROOT, Run, wait_until

TWO_RANKS = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def script(folder, arguments="", launcher=()):
    if not (folder / "long_run.py").exists():
        shutil.copy(ROOT / "tests" / "scripts" / "long_run.py", folder)
        shutil.copy(LAB / "fake_pinning.py", folder)
    return [sys.executable, *launcher, "long_run.py", *arguments.split()]


def start(folder, options="", arguments="", launcher=(), **rest):
    return Run(folder, "run", *options.split(), "--", *script(folder, arguments, launcher), **rest)


def watched(folder, options="", arguments="", launcher=(), **rest):
    result = start(folder, options, arguments, launcher, **rest).finish(grace_s=15)
    assert "The watcher" not in result.stderr or "TMPDIR" in rest.get("env", ()), result.stderr
    return result


def alone(folder, arguments="", launcher=()):
    command = script(folder, arguments, launcher)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def epochs(result):
    lines = (json.loads(line) for line in result.stdout.splitlines() if line.startswith("{"))
    return sorted(lines, key=lambda line: (line["epoch"], line["rank"]))


def fed(result):
    return [line["fed"] for line in epochs(result)]


def record(folder):
    path = folder / "dltune.run.json"
    return json.loads(path.read_text()) if path.exists() else {"findings": [], "run": {"epoch": 0}}


def findings(folder):
    return [(one["code"], one["severity"]) for one in record(folder)["findings"]]


def wait_for_epoch(folder, epoch):
    wait_until(lambda: record(folder)["run"]["epoch"] >= epoch)
