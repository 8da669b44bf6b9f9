"""Finding a script's training loader: the one whose batches are followed by backward()."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from autotune.inside.hooks.settings import TorchLoader
from autotune.wire.frames import Frame, frames_of, user_location

_STEPS_WATCHED = 3
_MAX_FETCHED_AHEAD = 1  # beyond this, a pass that ends before any step was not for training


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True)
class Identity:
    """Tells a loader from the script's others, the same way in every launch."""

    location: str
    key: str
    ordinal: int


class Discovery:
    def __init__(self) -> None:
        self._locations: dict[int, str] = {}  # by id of the dataset
        self._datasets_by_key: dict[str, list[int]] = {}
        self._pending: Counter[Identity] = Counter()  # batches since the last backward()
        self._ended: set[Identity] = set()
        self._steps: list[Counter[Identity]] = []
        self.device = "cpu"
        self.passes: Counter[Identity] = Counter()
        self.earlier_passes: dict[Identity, int] = {}  # up to the last that ended untrained on

    def built(self, loader: TorchLoader) -> None:
        frames = frames_of(sys._getframe(1))
        location = user_location([f for f in frames if not _is_subclass_init(f, loader)])
        vars(loader)["_dltune_location"] = location or "?"
        # Keep a dataset's first location: later ones are a framework rebuilding the loader.
        self._locations.setdefault(id(loader.dataset), location or "?")

    def key(self, loader: TorchLoader) -> str:
        built_at = vars(loader).get("_dltune_location", "?")
        kinds = f"{type(loader.dataset).__name__} {type(loader.sampler).__name__}"
        return f"{built_at} {kinds} {length_of(loader.dataset)}"

    def identity(self, loader: TorchLoader) -> Identity:
        key = self.key(loader)
        datasets = self._datasets_by_key.setdefault(key, [])
        if id(loader.dataset) not in datasets:
            datasets.append(id(loader.dataset))
        location = self._locations.get(id(loader.dataset), "?")
        return Identity(location, key, datasets.index(id(loader.dataset)))

    def delivered(self, loader: Identity) -> None:
        # Forget other loaders that ended with no backward(): they were validation.
        for finished in self._ended - {loader}:
            del self._pending[finished]
        self._ended.clear()
        self._pending[loader] += 1

    def ended(self, loader: Identity) -> None:
        self._ended.add(loader)
        if not self._steps and self._pending[loader] > _MAX_FETCHED_AHEAD:
            self.earlier_passes[loader] = self.passes[loader]

    def backward(self, tensors: Any) -> None:
        for one in self._pending if not self._steps else ():
            if self.earlier_passes.get(one) == self.passes[one]:  # it was only fetched ahead
                self.earlier_passes[one] -= 1
        if self._pending and len(self._steps) < _STEPS_WATCHED:
            self._steps.append(self._pending)
        self._pending = Counter()
        first = tensors if isinstance(tensors, torch.Tensor) else next(iter(tensors), None)
        self.device = getattr(first, "device", torch.device("cpu")).type

    def training_loaders(self, has_ended: bool = False) -> dict[Identity, int]:
        """Return each loader that is trained on, with its batches per step. Empty until known."""
        if len(self._steps) < _STEPS_WATCHED and not has_ended:
            return {}
        later = self._steps[1:] or self._steps  # a sanity check may run before the first step
        return {one: max(step[one] for step in later) for step in later for one in step}


def _is_subclass_init(frame: Frame, loader: TorchLoader) -> bool:
    initializers = (vars(kind).get("__init__") for kind in type(loader).__mro__)
    files = {getattr(getattr(one, "__code__", None), "co_filename", None) for one in initializers}
    return frame.function == "__init__" and frame.file in files
