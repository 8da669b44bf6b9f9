"""Acting on a module once the script has imported it, without importing it ourselves."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, act))


class _Finder:
    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (one for one in later if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve a whole archive
                    self._act(module)

            spec.loader.exec_module = execute_then_act
        return spec
