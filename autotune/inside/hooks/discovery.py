"""Finding a script's training loader: the one whose batches are followed by backward()."""

from collections import Counter
from typing import Any

import torch

from autotune.inside.hooks.follower import Followed
from autotune.wire.mark import LoaderMark

_STEPS_WATCHED = 3
_MAX_FETCHED_AHEAD = 1  # beyond this, a pass that ends before any step was not for training


class Discovery:
    def __init__(self) -> None:
        self._pending: Counter[LoaderMark] = Counter()  # batches since the last backward()
        self._ended: set[LoaderMark] = set()
        self._steps: list[Counter[LoaderMark]] = []
        self.device = "cpu"
        self.latest: dict[LoaderMark, Followed] = {}  # to be iterated
        self.passes: Counter[LoaderMark] = Counter()
        self.earlier_passes: dict[LoaderMark, int] = {}  # up to the last that was not trained on

    def began(self, state: Followed) -> None:
        mark, before = state.mark, self.latest.get(state.mark)
        if not self._steps and before and before.copies != state.copies:
            self.earlier_passes[mark] = self.passes[mark]  # a look, before a framework copied it
        self.latest[mark] = state
        self.passes[mark] += 1

    def delivered(self, loader: LoaderMark) -> None:
        # Forget other loaders that ended with no backward(): they were validation.
        for finished in self._ended - {loader}:
            del self._pending[finished]
        self._ended.clear()
        self._pending[loader] += 1

    def ended(self, loader: LoaderMark) -> None:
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

    def training_loaders(self, has_ended: bool = False) -> dict[LoaderMark, int]:
        """Return each loader that is trained on, with its batches per step. Empty until known."""
        if len(self._steps) < _STEPS_WATCHED and not has_ended:
            return {}
        later = self._steps[1:] or self._steps  # a sanity check may run before the first step
        return {one: max(step[one] for step in later) for step in later for one in step}
