"""The variables that make any Python below a launch run our code as it starts."""

import os
from collections.abc import Mapping

from autotune.launch.process_tree import PACKAGE_ROOT
from autotune.wire.messages import DRIVER_VARIABLE, GUARDS_VARIABLE

_HOOK_FOLDER = str(PACKAGE_ROOT / "autotune" / "inside" / "hooks" / "startup")


def _import_path(environ: Mapping[str, str]) -> str:
    folders = environ.get("PYTHONPATH", "")
    if _HOOK_FOLDER in folders.split(os.pathsep):
        return folders
    return os.pathsep.join(filter(None, [_HOOK_FOLDER, folders]))


def hook_variables(module: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Have ``module.install()`` called once torch has been imported."""
    return {DRIVER_VARIABLE: module, "PYTHONPATH": _import_path(environ)}


def guard_variables(module: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Have ``module.install()`` called before any of the user's code runs."""
    modules = dict.fromkeys([*environ.get(GUARDS_VARIABLE, "").split(), module])
    return {GUARDS_VARIABLE: " ".join(modules), "PYTHONPATH": _import_path(environ)}
