"""Keeping what we know of the user's objects beside them, where no pickle or copy finds it."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ByIdentity(Generic[Value]):
    """A weak mapping that never calls ``==`` or ``hash``. A value must not hold its key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def __setitem__(self, key: Any, value: Value) -> None:
        entries, number = self._entries, id(key)
        entries[number] = (weakref.ref(key, lambda _: entries.pop(number, None)), value)

    def get(self, key: Any) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def pop(self, key: Any) -> Value | None:
        entry = self._entries.pop(id(key), None)
        return entry[1] if entry else None

    def items(self) -> Iterator[tuple[Any, Value]]:
        for reference, value in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, value
