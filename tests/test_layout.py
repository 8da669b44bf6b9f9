"""Imports run one way, and the supervisor stays free of torch."""

import ast
import re
import sys
from collections import defaultdict

import pytest
from running import ROOT, dltune

PACKAGE = ROOT / "autotune"
# Each may import only from later layers, so peers never import each other.
LAYERS = [
    ["__init__", "__main__", "demo", "presets"],
    ["cli"],
    ["api", "watch"],
    ["stages", "launch", "report"],
    ["tune", "findings", "monitor", "frameworks"],
    ["core", "traffic"],
    ["wire"],
]
INSIDE_LAYERS = [
    ["builtin", "script", "coordinator", "adapting"],
    ["serve", "handles"],
    ["checks", "profiling"],
    ["driver"],
    ["loader", "guest", "link"],
    ["hooks"],
    ["files", "network"],
    ["batches", "lengths", "clocks", "patching"],
]
INSIDE_MAY_IMPORT = ["presets", "frameworks", "core", "traffic", "wire"]
# These run in the user's real training, or in every Python below a launch.
LEAN = {
    "guest": ["inside.hooks", "inside.batches", "inside.patching", "wire"],
    "hooks": ["inside.batches", "inside.patching", "wire"],
    "files": ["inside.patching", "traffic", "wire"],
    "network": ["inside.patching", "traffic", "wire"],
    "batches": [],
    "patching": [],
    "lengths": ["inside.batches", "wire"],
}
ONLY_STANDARD_LIBRARY = ("wire", "traffic", "inside.files", "inside.network", "inside.patching")
TRAINING_LIBRARIES = {"torch", "torchvision", "torchdata", "timm", "transformers", "lightning"}
IMPORTING_FUNCTIONS = ("import_module", "__import__", "_imported")


def sources():
    for path in PACKAGE.rglob("*.py"):
        yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), path.read_text()


def imports(module, source):
    """Yield what it imports, also in a function, relatively or through importlib."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = f"autotune.{module}".split(".")[: -node.level] if node.level else []
            package = ".".join(filter(None, [*base, node.module]))
            yield from (f"{package}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTING_FUNCTIONS):
            parts = (part for argument in node.args[:1] for part in ast.walk(argument))
            yield from (part.value for part in parts if isinstance(part, ast.Constant))


def below(part, layers):
    layer = next(n for n, peers in enumerate(layers) if part in peers)
    return [name for peers in layers[layer + 1 :] for name in peers]


def may_import(module):
    part, *deeper = module.split(".")
    if part != "inside":
        return [part, "__version__", *below(part, LAYERS)]
    if deeper[0] == "__init__":
        return []
    lower = [f"inside.{name}" for name in below(deeper[0], INSIDE_LAYERS)]
    return [f"inside.{deeper[0]}", *LEAN.get(deeper[0], lower + INSIDE_MAY_IMPORT)]


def is_within(name, parts):
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def is_allowed(module, name):
    package, _, inner = name.partition(".")
    if package == "autotune":
        # Only the package itself, which is above all else, may compute the name of a module.
        return is_within(inner, may_import(module)) or (module, inner) == ("__init__", "")
    if is_within(module, ONLY_STANDARD_LIBRARY):
        return package in sys.stdlib_module_names
    return package not in TRAINING_LIBRARIES or is_within(module, ("inside", "demo", "presets"))


def wrong_imports(module, source):
    return [name for name in imports(module, source) if not is_allowed(module, name)]


def test_imports_run_one_way():
    wrong = {module: wrong_imports(module, source) for module, source in sources()}

    assert {module: names for module, names in wrong.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("core.record", "import_module('autotune.report.notebook')"),
        ("core.record", "importlib.import_module(f'autotune.{name}')"),
        ("core.record", "from ..report import notebook"),
        ("stages.check", "def f(): __import__('torch')"),
        ("inside.driver.driver", "def f():\n from autotune.inside.profiling import epoch"),
        ("inside.builtin.loop", "from autotune.inside.script import policy"),
        ("inside.guest.trainer", "from autotune.core.units import MIB"),
        ("inside.files.view", "import numpy"),
    ],
)
def test_a_hidden_or_upward_import_is_seen(module, source):
    assert len(wrong_imports(module, source)) == 1


def test_a_real_run_gets_no_library_of_ours(tmp_path):
    code = """
import sys, torch
import sysconfig
sysconfig.get_config_vars()  # imports a module that is named after the platform
before = set(sys.modules)
import autotune.inside.guest.policy, autotune.inside.adapting.policy
files = (name for name in set(sys.modules) - before if hasattr(sys.modules[name], "__file__"))
added = {name.partition(".")[0] for name in files}
print(*added - sys.stdlib_module_names - {"torch", "numpy"})
"""
    assert dltune(tmp_path, code, program=["-c"]).stdout.split() == ["autotune"]


def test_each_class_name_has_one_meaning():
    modules = defaultdict(list)
    for module, source in sources():
        if ".system." not in module:  # the same interfaces, for each system
            for name in re.findall(r"^class ([A-Z]\w+)", source, re.M):
                modules[name].append(module)

    assert {name: found for name, found in modules.items() if len(found) > 1} == {}


def test_what_differs_by_system_is_behind_one_interface():
    parts = [*(PACKAGE / "monitor").rglob("*.py"), *(PACKAGE / "launch").rglob("*.py")]
    asking = {path.parent for path in parts if "sys.platform" in path.read_text()}
    assert asking == {PACKAGE / "monitor" / "system", PACKAGE / "launch" / "system"}


def test_the_supervisor_imports_without_what_macos_lacks(tmp_path):
    code = """
import os, signal, sys, sysconfig
sysconfig.get_paths()
import jinja2, optuna, psutil, pydantic, pynvml, rich.live, typer, multiprocessing.connection
for name in ("fork", "register_at_fork", "sched_getaffinity", "O_PATH"):
    delattr(os, name)
for name in ("SIGRTMIN", "SIGUSR1", "SIGKILL"):
    delattr(signal, name)
sys.platform = "darwin"
import autotune.stages.check, autotune.cli, autotune.stages.profile
from autotune.monitor.limits import read_host
assert read_host(None).cpus and "torch" not in sys.modules
"""
    result = dltune(tmp_path, code, program=["-c"])
    assert result.status == 0, result
