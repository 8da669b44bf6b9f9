"""Finding a script's training loader: the one whose batches are followed by backward()."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from autotune.inside.hooks.marks import Places, rebuilt_from, site_of
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.wire.mark import LoaderMark

_STEPS_WATCHED = 3
_MAX_FETCHED_AHEAD = 1  # beyond this, a pass that ends before any step was not for training


@dataclass(frozen=True)
class Identity:
    """Tells a loader from the script's others, the same way in every launch."""

    location: str
    key: str
    ordinal: int
    mark: LoaderMark | None = field(default=None, compare=False)


class Discovery:
    def __init__(self) -> None:
        self._locations: dict[int, str] = {}  # by id of the dataset
        self._datasets_by_key: dict[str, list[int]] = {}
        self._pending: Counter[Identity] = Counter()  # batches since the last backward()
        self._ended: set[Identity] = set()
        self._steps: list[Counter[Identity]] = []
        self._places = Places()
        self.device = "cpu"
        self.passes: Counter[Identity] = Counter()
        self.earlier_passes: dict[Identity, int] = {}  # up to the last that ended untrained on

    def built(self, loader: TorchLoader) -> None:
        site = site_of(loader)
        mark = getattr(rebuilt_from(loader), "_dltune_mark", None)
        mark = mark or site.mark(self._places.of(loader, site.mark()))
        vars(loader).update(_dltune_location=site.location, _dltune_mark=mark)
        # Keep a dataset's first location: later ones are a framework rebuilding the loader.
        self._locations.setdefault(id(loader.dataset), site.location)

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
        mark = vars(loader).get("_dltune_mark")
        return Identity(location, key, datasets.index(id(loader.dataset)), mark)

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
