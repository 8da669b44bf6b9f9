"""Python imports this at start-up in the user's processes, since its folder is on PYTHONPATH.

It installs the guards at once. It installs the policy only once the script has imported torch, so
that the variables which the script sets before that import still take effect.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120  (pathlib is slow to import)
_OUR_FOLDER = os.path.normpath(_HERE + "/../../../..")
_IS_ELSEWHERE = importlib.util.find_spec("autotune") is None
# These names are those of wire/messages.py, which is too slow to import in every process.
_GUARDS, _POLICY = os.environ.get("DLTUNE_GUARDS", "").split(), os.environ.get("DLTUNE_DRIVER", "")


def _imported(module: str, has_dependencies: bool = False) -> Any:
    """A process of another environment borrows our folder, and keeps it only if it has to."""
    if _IS_ELSEWHERE:
        sys.path.append(_OUR_FOLDER)
    found = importlib.import_module(module)
    if _IS_ELSEWHERE and not has_dependencies:
        sys.path.remove(_OUR_FOLDER)
    return found


def _install_policy(torch: Any) -> None:
    try:
        _imported(_POLICY, has_dependencies=True).install()
    except Exception as error:
        if "DLTUNE_RUN" not in os.environ:  # a real run goes on without us
            raise
        print(f"dltune: cannot apply or watch here: {error!r}", file=sys.stderr)


def _give_way_to_hidden_sitecustomize() -> None:
    """Run the module that this one hides, and let `import sitecustomize` give that one."""
    elsewhere = [folder for folder in sys.path if folder != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _takes_guards() -> bool:
    """A script may start a tool that has an older Python. Our own launchers only start the job."""
    if sys.version_info < (3, 10):  # noqa: UP036
        return False
    return not " ".join(sys.orig_argv[1:3]).startswith("-m autotune.launch.")


if _takes_guards():
    if _POLICY and hasattr(os, "sched_getaffinity"):  # after taskset, and before any import
        os.environ.setdefault("DLTUNE_CPUS", str(len(os.sched_getaffinity(0))))
    for _guard in _GUARDS:
        _imported(_guard).install()
if _POLICY and sys.version_info >= (3, 7):
    _imported("autotune.inside.patching").when_imported("torch", _install_policy)
_give_way_to_hidden_sitecustomize()
