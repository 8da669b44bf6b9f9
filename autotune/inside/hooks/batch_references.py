"""Which of the batches that a loader has delivered are still alive, and what holds them."""

import gc
import inspect
import linecache
import re
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from autotune.inside import batches
from autotune.wire.frames import is_users_file, running_frames
from autotune.wire.script_epochs import Kept

_MAX_TENSORS = 256  # of one batch
_MAX_OBJECTS_SEARCHED = 200_000
_NEVER_HOLDS = (ModuleType, FunctionType, type, str, bytes, int, float)


class _Storage(NamedTuple):
    reference: Any
    batch: int
    size_bytes: int
    is_shared: bool


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_plain else None


class BatchReferences:
    """Holds a weak reference to each delivered storage, so that views and detached copies count."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._delivered = 0

    def add(self, batch: Any) -> None:
        self._delivered += 1
        for storage in map(_storage, batches.tensors(batch)[:_MAX_TENSORS]):
            if storage is not None:
                reference = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
                found = _Storage(reference, self._delivered, storage.nbytes(), storage.is_shared())
                self._storages.setdefault(found.reference.cdata, found)
        if self._delivered.bit_count() == 1 or self._delivered % 64 == 0:
            self.now()

    def now(self) -> Kept:
        self._storages = {
            k: one for k, one in self._storages.items() if not one.reference.expired()
        }
        alive = self._storages.values()
        shared = [one for one in alive if one.is_shared]
        has_files = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"  # type: ignore[no-untyped-call]
        return Kept(
            self._delivered,
            len({one.batch for one in alive}),
            sum(one.size_bytes for one in alive),
            sum(one.size_bytes for one in shared),
            len(shared) * has_files,
        )

    def holder(self) -> tuple[str | None, str | None]:
        """Return the variable that holds the oldest batch, and the line that adds to it."""
        self.now()
        oldest = min((one.batch for one in self._storages.values()), default=0)
        wanted = {key for key, one in self._storages.items() if one.batch == oldest}
        frames = [one for one in running_frames() if is_users_file(one.f_code.co_filename)]
        scopes = [(f.f_locals, f) for f in frames] + [(f.f_globals, f) for f in frames]
        roots = [(*item, f.f_code.co_filename) for scope, f in scopes for item in scope.items()]
        if not (found := _search(roots, wanted)):
            return None, None
        name, file = found
        return name, _line_that_fills(name, [file, *(f.f_code.co_filename for f in frames)])


def _search(roots: Iterable[tuple[str, Any, str]], wanted: set[int]) -> tuple[str, str] | None:
    """Go breadth first. Return the last of the user's names on the way to a wanted storage."""
    queue, seen = deque(roots), set[int]()
    while queue and len(seen) < _MAX_OBJECTS_SEARCHED:
        name, value, file = queue.popleft()
        if id(value) in seen or issubclass(type(value), _NEVER_HOLDS):
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.Tensor):
            if (storage := _storage(value)) is not None and storage._cdata in wanted:
                return name, file
        elif (own_file := _users_file_of(type(value))) and hasattr(value, "__dict__"):
            queue += [(key, item, own_file) for key, item in vars(value).items()]
        else:
            queue += [(name, item, file) for item in gc.get_referents(value)]
    return None


def _users_file_of(kind: type) -> str | None:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return file if file and is_users_file(file) else None


def _line_that_fills(name: str, files: list[str]) -> str | None:
    adding = rf"\b{name}(\[.*\])?(\.(append|extend|add|update)\(| *\+=)|\b{name}\[.*\] *= "
    for pattern in (adding, rf"\b{name} *= "):
        for file in files:
            for number, line in enumerate(linecache.getlines(file), 1):
                if re.search(pattern, line):
                    return f"{file}:{number}"
    return None
