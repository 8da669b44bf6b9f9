"""Wrapping the standard library's functions, without importing torch."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have ``wrapper`` called in place of a function, if this system has that function."""
    if not (own := getattr(owner, name, None)):
        return

    @functools.wraps(own)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(own, *arguments, **keywords)

    setattr(owner, name, wrapped)
