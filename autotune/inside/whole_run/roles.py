"""Telling which of a script's loaders is which, also when it builds them anew in each epoch."""

import sys
import weakref

import torch

from autotune.inside.hooks.discovery import Discovery, Identity
from autotune.inside.hooks.marks import shuffles
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.wire.frames import frames_of, is_users_file
from autotune.wire.replies import ScriptFacts


class Roles:
    def __init__(self, facts: ScriptFacts) -> None:
        self._facts, self._discovery = facts, Discovery()
        self._tuned: tuple[object, int | None] | None = None  # how it was built, and its length
        self._built: list[weakref.ref[TorchLoader]] = []
        self._iterated_datasets: set[int] = set()

    def built(self, loader: TorchLoader) -> None:
        self._discovery.built(loader)
        lines = [
            (one.file, one.line) for one in frames_of(sys._getframe()) if is_users_file(one.file)
        ]
        # Its innermost lines only: a reload comes from another place than the first build.
        vars(loader)["_dltune_lines"] = lines[-2:]
        vars(loader)["_dltune_is_rebuilt"] = self._tuned is not None
        self._built = [*(one for one in self._built if one() is not None), weakref.ref(loader)]

    def identity(self, loader: TorchLoader) -> Identity:
        return self._discovery.identity(loader)

    def is_tuned(self, loader: TorchLoader) -> bool:
        identity, facts = self.identity(loader), self._facts
        kinds = (type(loader.dataset), type(loader.sampler), loader.drop_last, shuffles(loader))
        build, length = (vars(loader).get("_dltune_lines"), kinds), length_of(loader.dataset)
        if (identity.key, identity.ordinal) == (facts.loader_key, facts.ordinal):
            self._tuned = self._tuned or (build, length)
            return True
        if not (self._tuned and vars(loader).get("_dltune_is_rebuilt") and torch.is_grad_enabled()):
            return False
        is_alike = length == self._tuned[1] or shuffles(loader)
        return build == self._tuned[0] and is_alike and length is not None

    def is_also_trained_on(self, loader: TorchLoader) -> bool:
        return self.identity(loader).key in self._facts.also_trained_on

    def iterated(self, loader: TorchLoader) -> None:
        self._iterated_datasets.add(id(loader.dataset))

    def unreached(self) -> list[TorchLoader]:
        """Return a loader for each dataset that the script holds one for, and has not read."""
        alive = [loader for one in self._built if (loader := one()) is not None]
        by_dataset = {id(loader.dataset): loader for loader in alive}
        return [one for key, one in by_dataset.items() if key not in self._iterated_datasets]
