"""Marking each loader with how it was built, in terms that outlast edits elsewhere."""

import functools
import linecache
import re
import sys
import traceback
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from autotune.inside.hooks.settings import TorchLoader, length_of, only_groups_indices
from autotune.wire.applying import LoaderMark
from autotune.wire.frames import (
    Frame,
    frames_of,
    is_internal,
    is_users_file,
    source_line,
    user_location,
)

_CALLS, _REBUILDING_FRAMES, _MAX_PLACES = 3, 14, 4096
_LOADER_ARGUMENTS = ("dataloader", "data_loader", "loader")
_EVALUATION = re.compile(
    r"(?<![a-z])(val|valid|validat\w+|eval\w*|test|dev|predict)(?![a-z])", re.I
)


def checksum(line: str) -> str:
    """The line itself is not stored, since it may hold a password."""
    return f"{zlib.crc32(''.join(line.split()).encode(errors='replace')):08x}"


@functools.cache
def _checksums(file: str) -> frozenset[str]:
    return frozenset(map(checksum, linecache.getlines(file)))


class Fit(IntEnum):
    """How well the calls that built a loader agree with a mark's."""

    NONE = 0
    DOUBTFUL = 1  # it may be in another script
    EDITED = 2
    EXACT = 3


@dataclass(frozen=True)
class Site:
    """Where and how a loader was built."""

    location: str
    calls: tuple[Frame, ...]  # innermost first; after three of a library's, the user's own
    dataset: str
    sampler: str
    shuffles: bool

    def mark(self) -> LoaderMark:
        calls = (f"{Path(f.file).name}:{f.function}:{checksum(source_line(f))}" for f in self.calls)
        return LoaderMark(self.dataset, tuple(calls), self.shuffles)

    def fit(self, mark: LoaderMark, scripts: Collection[str]) -> Fit:
        """``scripts`` stand in for the files of a mark that names none."""
        if self.shuffles != mark.shuffles or bool(self.calls) != bool(mark.built_by):
            return Fit.NONE
        pairs = list(zip(self.calls, mark.built_by, strict=False))
        fits = [_fit(frame, marked, scripts) for frame, marked in pairs[:_CALLS]]
        if any(not marked.startswith(f"{Path(f.file).name}:") for f, marked in pairs[_CALLS:]):
            fits.append(Fit.DOUBTFUL)
        fit = min(fits, default=Fit.EXACT)
        return Fit.NONE if fit < Fit.EXACT and self.is_for_evaluation() else fit

    def has_line_of(self, mark: LoaderMark) -> bool:
        """Whether the innermost call is the marked one."""
        pairs = zip(self.calls[:1], mark.built_by, strict=False)
        return any(_fit(frame, marked, ()) is Fit.EXACT for frame, marked in pairs)

    def is_like(self, other: "Site") -> bool:
        return replace(self, calls=other.calls) == other

    def is_for_evaluation(self, in_callers_only: bool = False) -> bool:
        """Whether a variable or a function that it comes from is named so."""
        for call in self.calls:
            if in_callers_only and f"{call.file}:{call.line}" == self.location:
                continue
            variable = re.match(r"([\w.]+) *=", source_line(call))
            function = "" if "train" in call.function.lower() else call.function
            if _EVALUATION.search(f"{function} {variable[1] if variable else ''}"):
                return True
        return False


def _fit(frame: Frame, marked: str, scripts: Collection[str]) -> Fit:
    """An edited line stands in the marked one's function, and that one is nowhere in the file."""
    place, _, line = marked.rpartition(":")
    file, _, function = place.rpartition(":")
    if line == checksum(source_line(frame)):
        return Fit.EXACT
    if frame.function != function or line in _checksums(frame.file):
        return Fit.NONE
    name = Path(frame.file).name
    if file:
        return Fit.EDITED if name == file else Fit.NONE
    return Fit.EDITED if name in scripts else Fit.DOUBTFUL


def site_of(loader: TorchLoader) -> Site:
    """Call this while the loader is being built."""
    frames = [one for one in frames_of(sys._getframe(1)) if not _is_subclass_init(one, loader)]
    calls = [one for one in reversed(frames) if not is_internal(one)]
    if not any(is_users_file(one.file) for one in calls[:_CALLS]):  # the same in every script
        calls[_CALLS:] = [one for one in calls if is_users_file(one.file)][:1]
    else:
        del calls[_CALLS:]
    kinds = (type(loader.dataset).__name__, type(loader.sampler).__name__)
    return Site(user_location(frames) or "?", tuple(calls), *kinds, shuffles(loader))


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
                # accelerate's loaders only pose as torch's, and hold the real one.
                return vars(source).get("base_dataloader", source)
    return None


def _wraps(loader: TorchLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__dict__")


def is_safe_to_measure(sampler: Any) -> bool:
    """The ``__len__`` of a user's sampler may draw random numbers, or read the data."""
    if only_groups_indices(sampler):
        return is_safe_to_measure(sampler.sampler)
    return type(sampler).__module__.partition(".")[0] in ("torch", "torchdata", "numpy", "builtins")


def draws(loader: TorchLoader) -> int | None:
    """Return about how many samples a pass gives. A stream is not asked: that may read it."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    return length_of(loader.sampler if is_safe_to_measure(loader.sampler) else loader.dataset)


class Data(NamedTuple):
    """What a loader reads."""

    dataset: int  # a number for the object
    draws: int | None


class Places:
    """Numbers the loaders that have something in common, in the order that they are built."""

    def __init__(self) -> None:
        self._seen: dict[object, dict[Data, int]] = defaultdict(dict)

    def of(self, common: object, data: Data) -> int:
        seen = self._seen[common]
        if len(seen) < _MAX_PLACES:
            seen.setdefault(data, len(seen))
        return seen.get(data, _MAX_PLACES)
