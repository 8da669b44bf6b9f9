"""Replacing a function, so that the job can hardly tell."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_NAMING_TWO = ("rename", "replace", "link", "symlink")
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


class _StandIn:
    """Like a built-in function, it does not become a method in a class, and pickles by name."""

    def __init__(self, module: str, name: str, own: Any, instead: Callable[..., Any]) -> None:
        functools.update_wrapper(self, own, updated=())
        self.__module__, self._name, self._instead = module, name, instead

    def __reduce__(self) -> str:
        return self._name

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            return self._instead(*arguments, **options)
        except OSError as error:
            _name_as_given(error, arguments, self._name in _NAMING_TWO)
            error.__traceback__ = None  # leave our frames out
            raise


def _name_as_given(error: OSError, arguments: tuple[Any, ...], names_two: bool) -> None:
    given = [os.fspath(one) for one in arguments[:2] if isinstance(one, str | bytes | os.PathLike)]
    if error.filename and given:
        error.filename = given[0]
    if error.filename and len(given) == 2 and names_two:
        error.filename2 = given[1]


def replace(module: Any, name: str, instead: Callable[..., Any]) -> None:
    """Do nothing where this system or version has no such function."""
    if (own := getattr(module, name, None)) is None:
        return
    stand_in = _StandIn(module.__name__, name, own, instead)
    setattr(module, name, stand_in)
    for functions in _CAPABILITIES:
        if own in functions:
            functions.add(stand_in)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # in Python 3.10
    if accessor and vars(accessor).get(name) is own:
        setattr(accessor, name, stand_in)
