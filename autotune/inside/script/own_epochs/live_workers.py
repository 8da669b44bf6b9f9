"""Counting the workers that outlive a script's epoch, and finding what keeps them alive."""

import gc
from collections import defaultdict, deque
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

from autotune.inside.hooks.workers import deaths, note, worker_sets
from autotune.inside.loader.object_sizes import PLAIN_DATA, attributes, is_a
from autotune.wire.frames import Frame, is_internal, is_users_file, running_frames, variables_of
from autotune.wire.heartbeat import HeartbeatFile
from autotune.wire.memory_notes import LiveWorkers

_RISES = 2  # before it looks for the holder
_MAX_OBJECTS = 200_000
_NEVER_HOLDS = (*PLAIN_DATA, ModuleType, FunctionType, type)


class WorkerCount:
    def __init__(self, heartbeats: HeartbeatFile) -> None:
        self._heartbeats = heartbeats
        self._counts: dict[int, list[int]] = defaultdict(list)  # by loader
        self._holders: dict[int, str | None] = {}

    def end_epoch(self, epoch: int) -> None:
        now = dict.fromkeys(self._counts, 0)
        for workers in list(deaths.sets):
            if workers.row and workers.living:
                now[workers.row.number] = now.get(workers.row.number, 0) + len(workers.living)
        for loader, count in now.items():
            self._counts[loader].append(count)
            rises = sum(after > before for before, after in pairwise(self._counts[loader]))
            if rises >= _RISES and count and loader not in self._holders:
                self._holders[loader] = _holder_of(_older_iterators(loader))
            note(self._heartbeats, LiveWorkers(loader, epoch, count, self._holders.get(loader)))


def _older_iterators(loader: int) -> set[int]:
    """Return the ids of the loader's live iterators, but for the newest, which may be in use."""
    ids = [id(one) for one, its in worker_sets.items() if its.row and its.row.number == loader]
    return set(ids[:-1])


def _holder_of(wanted: set[int]) -> str | None:
    """Go breadth first from the script's variables, to the one that leads to most of these."""
    frames = [f for f in running_frames() if not is_internal(Frame(f.f_code.co_filename, 0, ""))]
    scopes = [*map(variables_of, frames)]
    scopes += [frame.f_globals for frame in frames if is_users_file(frame.f_code.co_filename)]
    # Each entry has the path to it, and that path up to the last container of several entries.
    waiting = deque((value, name, "") for scope in scopes for name, value in scope.items())
    seen, found = set[int](), list[str]()
    while waiting and len(seen) < _MAX_OBJECTS and len(found) < len(wanted):
        value, path, collection = waiting.popleft()
        if id(value) in seen or is_a(value, _NEVER_HOLDS):
            continue
        seen.add(id(value))
        if id(value) in wanted:
            found.append(collection or path)
        else:
            waiting.extend(_parts(value, path, collection))
    return max(found, key=found.count, default=None)


def _parts(value: Any, path: str, collection: str) -> list[tuple[Any, str, str]]:
    if is_a(value, (list, dict, set, deque)):
        return [(entry, f"{path}[...]", path) for entry in gc.get_referents(value)]
    if named := attributes(value):
        return [(part, f"{path}.{name}", collection) for name, part in named.items()]
    return [(part, path, collection) for part in gc.get_referents(value)]
