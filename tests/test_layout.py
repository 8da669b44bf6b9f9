"""Imports run one way, and the supervisor stays free of torch."""

import ast

import pytest
from running import ROOT, dltune

PACKAGE = ROOT / "autotune"
FOLDERS = {"measure", "decide", "report", "trial"}
# Each of these may import only those after it, the folders, and the shared modules.
UPPER = ["__init__", "__main__", "cli", "cli_options", "api", "outputs", "tuning", "checking"]
UPPER += ["stages"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden_for(part):
    if part in UPPER:
        return {*UPPER[: UPPER.index(part)], "trial", "demo"}
    return {*UPPER, *FOLDERS, "demo"} - {part}


def test_imports_run_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            package, inner, *_ = *name.split("."), None
            is_upward = package == "autotune" and inner in forbidden_for(part)
            if is_upward or (package == "torch" and part not in ("trial", "demo")):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_supervisor_imports_without_what_other_systems_lack(tmp_path, platform):
    code = f"""
import os, signal, sys, sysconfig
sysconfig.get_paths()
import jinja2, optuna, psutil, pydantic, pynvml, rich.live, typer, multiprocessing.connection
for name in ("fork", "register_at_fork", "sched_getaffinity", "O_PATH"):
    delattr(os, name)
for name in ("SIGRTMIN", "SIGUSR1", "SIGKILL"):
    delattr(signal, name)
sys.platform = {platform!r}
import autotune.checking, autotune.cli, autotune.tuning
from autotune.measure.limits import read_host
assert read_host(None).cpus and "torch" not in sys.modules
"""
    result = dltune(tmp_path, code, program=["-c"])
    assert result.status == 0, result
