"""The one follower of a script's loaders. Trials, whole runs and `run` are policies on it."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from itertools import count
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import DataLoader

from autotune.inside.hooks.identity import ByIdentity
from autotune.inside.hooks.marks import Data, Places, Site, draws, rebuilt_from, site_of
from autotune.inside.hooks.settings import TorchLoader, current_settings
from autotune.wire.mark import LoaderMark
from autotune.wire.settings import Settings


class Match(Enum):
    """Whether a loader is the tuned one."""

    NO, GUESSED, SURE = range(3)


@dataclass(eq=False)
class Followed:
    """What is known of one loader. A copy of the loader starts with a copy of this."""

    site: Site
    mark: LoaderMark
    data: Data
    built: Settings  # as the script built it
    own: Settings  # with what the script has changed since
    given: Settings | None = None  # by a policy
    match: Match = Match.NO
    copies: int = 0  # between it and the loader that the script built
    is_late: bool = False  # built once the training had begun
    is_used: bool = False
    length: int | None = None  # if the script has asked

    @property
    def key(self) -> str:
        """The same for the like loaders that one line builds, as in each epoch."""
        site = self.site
        return f"{site.location} {site.dataset} {site.sampler} {site.shuffles} {self.data.draws}"

    def copied(self) -> "Followed":
        return replace(self, copies=self.copies + 1, is_used=False, length=None)


class Follower:
    def __init__(self) -> None:
        self.loaders = ByIdentity[Followed]()
        self._datasets, self._numbers = ByIdentity[int](), count()
        self._places = Places()
        self._on_new: Callable[[TorchLoader, Followed], None] = lambda *_: None

    def start(self, on_new: Callable[[TorchLoader, Followed], None] | None = None) -> None:
        """``on_new`` gets each loader that the script or its framework constructs."""
        self._on_new = on_new or self._on_new
        DataLoader.__reduce_ex__ = _reduce  # type: ignore[assignment,method-assign]

    def built(self, loader: TorchLoader) -> Followed:
        source = self.loaders.get(rebuilt_from(loader))
        self.loaders[loader] = state = source.copied() if source else self._new(loader)
        self._on_new(loader, state)
        return state

    def of(self, loader: TorchLoader) -> Followed:
        """One that was loaded from a file counts as built where it is first used."""
        return self.loaders.get(loader) or self.built(loader)

    def _new(self, loader: TorchLoader) -> Followed:
        site, data = site_of(loader), Data(self._number(loader.dataset), draws(loader))
        mark, settings = site.mark(), current_settings(loader)
        mark = replace(mark, place=self._places.of(mark, data))
        return Followed(site, mark, data, built=settings, own=settings)

    def _number(self, dataset: Any) -> int:
        """Unlike its id, this is not given to a later dataset."""
        if (number := self._datasets.get(dataset)) is None:
            try:
                self._datasets[dataset] = number = next(self._numbers)
            except TypeError:  # a list takes no weak reference
                return id(dataset)
        return number


follower = Follower()


def _reduce(loader: TorchLoader, protocol: int) -> Any:
    """Follow a loader into a copy or a spawned rank. Any other pickle gets nothing of ours."""
    reduced = super(DataLoader, loader).__reduce_ex__(protocol)
    is_followed = sys._getframe(1).f_globals is vars(copy) or get_spawning_popen() is not None
    state = follower.loaders.get(loader)
    if not (is_followed and state and isinstance(reduced, tuple)):
        return reduced
    return (partial(_arrive, state.copied(), reduced[0]), *reduced[1:])


def _arrive(state: Followed, make: Callable[..., Any], *arguments: Any) -> Any:
    loader = make(*arguments)
    follower.loaders[loader] = state
    return loader
