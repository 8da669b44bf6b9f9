"""Python imports this at start-up in the user's processes, since its folder is on PYTHONPATH.

It installs the guards at once. It installs the driver only once the script has imported torch, so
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


def _install(module: str, has_dependencies: bool) -> None:
    """A process of another environment borrows our folder, and keeps it only if it has to."""
    if _IS_ELSEWHERE:
        sys.path.append(_OUR_FOLDER)
    importlib.import_module(module).install()
    if _IS_ELSEWHERE and not has_dependencies:
        sys.path.remove(_OUR_FOLDER)


class _AfterTorch:
    def __init__(self, driver: str) -> None:
        self._driver = driver

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_install(module: Any) -> None:
                execute(module)
                try:
                    _install(self._driver, has_dependencies=True)
                except Exception as error:
                    if "DLTUNE_RUN" not in os.environ:  # a real run goes on without us
                        raise
                    print(f"dltune: cannot apply or watch here: {error!r}", file=sys.stderr)

            spec.loader.exec_module = execute_then_install
        return spec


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


# These names are those of wire/messages.py, which is too slow to import in every process.
if _takes_guards():
    for _guard in os.environ.get("DLTUNE_GUARDS", "").split():
        _install(_guard, has_dependencies=False)
if _driver := os.environ.get("DLTUNE_DRIVER"):
    sys.meta_path.insert(0, _AfterTorch(_driver))
_give_way_to_hidden_sitecustomize()
