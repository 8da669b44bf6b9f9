"""Marking each loader with how it was built, in terms that outlast edits elsewhere."""

import linecache
import sys
import traceback
import zlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.wire.frames import Frame, frames_of, is_internal, source_line, user_location
from autotune.wire.mark import LoaderMark

_CALLS, _REBUILDING_FRAMES, _MAX_PLACES = 3, 12, 64
_LOADER_ARGUMENTS = ("dataloader", "data_loader", "loader")


def checksum(line: str) -> str:
    """The line itself is not stored, since it may hold a password."""
    return f"{zlib.crc32(''.join(line.split()).encode(errors='replace')):08x}"


@dataclass(frozen=True)
class Site:
    """Where and how a loader was built."""

    location: str
    calls: tuple[Frame, ...]  # innermost first
    dataset: str
    shuffles: bool

    def mark(self, place: int = 0) -> LoaderMark:
        calls = tuple(f"{one.function}:{checksum(source_line(one))}" for one in self.calls)
        return LoaderMark(self.dataset, calls, self.shuffles, place)

    def fits(self, mark: LoaderMark) -> bool:
        """Whether each call is the marked one, or stands in its function in place of it."""
        for frame, marked in zip(self.calls, mark.built_by, strict=False):
            function, _, line = marked.rpartition(":")
            if line == checksum(source_line(frame)):
                continue
            has_moved = line in map(checksum, linecache.getlines(frame.file))
            if has_moved or (frame.function, self.shuffles) != (function, mark.shuffles):
                return False
        return self.dataset == mark.dataset


def site_of(loader: TorchLoader) -> Site:
    """Call this while the loader is being built."""
    frames = [one for one in frames_of(sys._getframe(1)) if not _is_subclass_init(one, loader)]
    calls = tuple(one for one in reversed(frames) if not is_internal(one))[:_CALLS]
    kind = type(loader.dataset).__name__
    return Site(user_location(frames) or "?", calls, kind, shuffles(loader))


def _is_subclass_init(frame: Frame, loader: TorchLoader) -> bool:
    initializers = (vars(kind).get("__init__") for kind in type(loader).__mro__)
    files = {getattr(getattr(one, "__code__", None), "co_filename", None) for one in initializers}
    return frame.function == "__init__" and frame.file in files


def shuffles(loader: TorchLoader) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    sampler = loader.sampler if sampler is None else sampler
    if isinstance(loader.dataset, IterableDataset) or isinstance(sampler, SequentialSampler):
        return False
    return getattr(sampler, "shuffle", True) is not False


def rebuilt_from(loader: TorchLoader) -> TorchLoader | None:
    """Return the loader that a framework is now copying, as Lightning and accelerate do."""
    datasets = (loader.dataset, vars(loader.dataset).get("dataset") if _wraps(loader) else None)
    for frame, _ in islice(traceback.walk_stack(sys._getframe(1)), _REBUILDING_FRAMES):
        code = frame.f_code
        if "-packages" not in code.co_filename:
            continue
        for name in set(code.co_varnames[: code.co_argcount]).intersection(_LOADER_ARGUMENTS):
            source = frame.f_locals.get(name)
            is_loader = isinstance(source, DataLoader) and source is not loader
            if is_loader and any(source.dataset is one for one in datasets):  # type: ignore[union-attr]
                return source
    return None


def _wraps(loader: TorchLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__dict__")


def draws(loader: TorchLoader) -> int | None:
    """Return how many samples its sampler gives. A stream is not asked: that may read it."""
    return None if isinstance(loader.dataset, IterableDataset) else length_of(loader.sampler)


class Places:
    """Numbers the loaders that have something in common, in the order that they are built."""

    def __init__(self) -> None:
        self._seen: dict[object, list[tuple[int, int | None]]] = defaultdict(list)

    def of(self, loader: TorchLoader, common: object) -> int:
        seen, key = self._seen[common], (id(loader.dataset), draws(loader))
        if key not in seen and len(seen) < _MAX_PLACES:
            seen.append(key)
        return seen.index(key) if key in seen else _MAX_PLACES
