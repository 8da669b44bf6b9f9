"""The state of a dataset at one moment, and how it has changed since another."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.inside.hooks.digests import Digest, Sort, checksum
from autotune.wire.delivery import How, StateChange
from autotune.wire.frames import is_users_file, running_frames, variables_of

_MAX_CHANGES = 8
_REORDERING = {"shuffle", "randperm", "permutation"}
_RESUMING = re.compile(
    r"resum|consumed|starting_state|skip_(batches|samples|steps|examples)|to_skip"
)
LRU_CACHE = type(functools.cache(len))


class Part(NamedTuple):
    digest: Digest
    parent: str
    name: str
    is_users: bool
    is_in_a_library: bool
    kind: type

    def differs_from(self, other: "Part") -> bool:
        if self.digest.sort is other.digest.sort is Sort.SHARED:
            return self.digest.identity != other.digest.identity
        return self.digest != other.digest


@dataclass
class State:
    """It holds none of the user's objects."""

    parts: dict[str, Part] = field(default_factory=dict)  # by path
    users_names: set[str] = field(default_factory=set)  # that their own code reads
    assigned: set[str] = field(default_factory=set)  # by that code
    files: set[str] = field(default_factory=set)
    object_ids: set[int] = field(default_factory=set)  # of those whose attributes are parts

    @property
    def shuffles(self) -> bool:
        """Whether the user's own code shuffles, and no flag switches that off."""
        off = checksum(False)
        is_off = any("shuffle" in p.name and p.digest.content == off for p in self.parts.values())
        return bool(_REORDERING & self.users_names) and not is_off

    def is_read_by_user(self, part: Part) -> bool:
        return part.is_users or (part.name in self.users_names and not part.is_in_a_library)

    def is_a_setting(self, part: Part) -> bool:
        return self.is_read_by_user(part) and part.name not in self.assigned

    def changes_since(self, before: "State") -> tuple[StateChange, ...]:
        """Return the outermost parts that differ, those that surely matter first."""
        changed: dict[str, How | None] = {}  # None within a part that has changed
        for path, either in (self.parts | before.parts).items():
            old, new = before._part_or_default(path, either), self.parts.get(path)
            if either.parent in changed:
                changed[path] = None
            elif not (old and new) or new.differs_from(old):
                changed[path] = _how(old, new)
        found = [self._change(path, how, before) for path, how in changed.items() if how]
        return tuple(sorted(found, key=lambda one: not one.is_surely_a_setting)[:_MAX_CHANGES])

    def _part_or_default(self, path: str, like: Part) -> Part | None:
        """An attribute that an object does not have yet may have a value in its class."""
        if path in self.parts or not like.parent or like.parent not in self.parts:
            return self.parts.get(path)
        paths = (f"{kind.__name__}.{like.name}" for kind in self.parts[like.parent].kind.__mro__)
        return next(filter(None, map(self.parts.get, paths)), None)

    def _change(self, path: str, how: How, before: "State") -> StateChange:
        part = (new := self.parts.get(path)) or before.parts[path]
        old = before._part_or_default(path, part)
        is_read = self.is_read_by_user(part) or before.is_read_by_user(part)
        size_before, size_after = (one.digest.size if one else 0 for one in (old, new))
        callers = [one for one in running_frames() if is_users_file(one.f_code.co_filename)]
        files = dict.fromkeys([*(one.f_code.co_filename for one in callers), *sorted(self.files)])
        variables = (
            name
            for frame in callers
            for name, value in variables_of(frame).items()
            if id(value) in self.object_ids
        )
        is_set = part.name in self.assigned or part.kind is LRU_CACHE
        sizes = size_before, size_after
        return StateChange(path, how, is_read, is_set, *sizes, tuple(files), tuple(variables))

    def counters(self) -> tuple[StateChange, ...]:
        """Return the numbers that reading may change, even if only at the end of a stream."""
        numbers = (path for path, one in self.parts.items() if one.digest.sort is Sort.NUMBER)
        assigned = [path for path in numbers if self.parts[path].name in self.assigned]
        return tuple(self._change(path, How.NUMBER, self) for path in assigned[:_MAX_CHANGES])

    def saved_position(self) -> str | None:
        """Return a part by which a stream goes on from a checkpoint."""
        for path, part in self.parts.items():
            is_set = part.digest.size > 0 and part.digest.sort in (Sort.NUMBER, Sort.COLLECTION)
            if is_set and _RESUMING.search(part.name):
                return path
        return None

    @property
    def holds_iterator(self) -> bool:
        return any(hasattr(one.kind, "__next__") for one in self._held())

    @property
    def holds_open_file(self) -> bool:
        return any(hasattr(one.kind, "close") for one in self._held())

    @property
    def holds_what_forks_share(self) -> bool:
        """Whether it has an open file, a connection, an iterator or a random generator."""
        has_generator = any(one.digest.sort is Sort.GENERATOR for one in self.parts.values())
        return has_generator or self.holds_open_file or self.holds_iterator

    def _held(self) -> Iterator[Part]:
        return (one for path, one in self.parts.items() if path != "dataset")


def _how(old: Part | None, new: Part | None) -> How:
    before, after = (one.digest.sort if one else Sort.NOTHING for one in (old, new))
    if after is Sort.GENERATOR:
        return How.DRAWN
    if before is Sort.NOTHING or (before is after is Sort.OPAQUE and old and _is_a_handle(old)):
        return How.OPENED
    if before is after is Sort.NUMBER:
        return How.NUMBER
    if not (old and new and before is after is Sort.COLLECTION):
        return How.VALUE
    if new.digest.size == old.digest.size:
        return How.EDITED
    return How.GROWN if new.digest.size > old.digest.size else How.SHRUNK


def _is_a_handle(part: Part) -> bool:
    return hasattr(part.kind, "close") and not hasattr(part.kind, "gi_frame")
