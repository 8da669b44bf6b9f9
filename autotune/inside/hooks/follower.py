"""The one follower of a script's loaders.

It marks each loader, recognises the tuned one, and keeps the ledger. What then happens to a loader
is up to a policy: that of trials, of a script's own epochs, or of `run`.
"""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar

from torch.utils.data import DataLoader, get_worker_info

from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.ledger import Ledger, LoaderState, Match, Step
from autotune.inside.hooks.marks import Data, Places, draws, rebuilt_from, site_of
from autotune.inside.hooks.other_work import is_a_trainers_helper
from autotune.inside.hooks.patches import install_hooks
from autotune.inside.hooks.recogniser import OtherLoaders, Recogniser
from autotune.inside.hooks.settings import Iterate, TorchLoader, current_settings
from autotune.wire.applying import Sought


class Policy:
    """What is done with a script's loaders. This one leaves them as they are."""

    is_guest: ClassVar[bool] = False  # so no error of the follower's may reach the script
    may_guess: ClassVar[bool] = True  # which loader is the tuned one

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        """Gets each loader that the script or its framework constructs."""

    def withdrawn(self, loader: TorchLoader, state: LoaderState) -> None:
        """Gets a loader that was taken for the tuned one, until a likelier one was built."""

    def length(self, own: Callable[..., int], loader: TorchLoader, state: LoaderState) -> int:
        return own(loader)

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        """Return the iterator, and see that the ledger gets its batches."""
        return own(loader)

    def stepped(self, step: Step) -> None:
        """Gets each outermost backward pass, once it has returned."""


class Follower:
    def __init__(self) -> None:
        self.loaders, self.ledger = ByIdentity[LoaderState](), Ledger()
        self.is_paused = False  # in every thread, while a trial uses the loaders itself
        self._datasets, self._numbers = ByIdentity[int](), count()
        self._places, self._local = Places(), threading.local()
        self.serve(Policy(), None)

    def serve(self, policy: Policy, sought: Sought | None) -> None:
        """Without ``sought``, no loader is taken for the tuned one."""
        self._policy = policy
        self._recogniser = sought and Recogniser(sought, policy.withdrawn)
        self._others = OtherLoaders(sought.others if sought else ())
        self._quietly = contextlib.suppress(*([Exception] if policy.is_guest else []))

    def start(self) -> None:
        """Follow loaders into their copies."""
        DataLoader.__reduce_ex__ = _reduce  # type: ignore[assignment,method-assign]

    def install(self, policy: Policy, sought: Sought | None) -> None:
        self.serve(policy, sought)
        self.start()
        install_hooks(self)

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        """Leave alone whatever a loader asks, in this thread, of other loaders or of itself."""
        before, self._local.looks_away = getattr(self._local, "looks_away", False), True
        try:
            yield
        finally:
            self._local.looks_away = before

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within a read of a dataset, follow any loader as an inner one."""
        before = dict(vars(self._local))
        vars(self._local).update(looks_away=False, is_reading=True)
        try:
            yield
        finally:
            vars(self._local).update({"is_reading": False} | before)

    @property
    def is_reading(self) -> bool:
        return bool(getattr(self._local, "is_reading", False))

    @property
    def _looks_away(self) -> bool:
        return bool(getattr(self._local, "looks_away", False) or get_worker_info())

    @property
    def _may_guess(self) -> bool:
        return self._policy.may_guess and not is_a_trainers_helper()

    def built(self, loader: TorchLoader) -> None:
        if get_worker_info():
            return
        with self._quietly:
            source = self.loaders.get(rebuilt_from(loader))
            self.loaders[loader] = state = source.copied() if source else self._new(loader)
            state.is_late = self.ledger.has_delivered
            if self._recogniser and not (self.is_paused or self._looks_away):
                self._recogniser.built(loader, state, self._may_guess)
            if not source:
                state.other = self._others.place_of(state)
            self._policy.built(loader, state)

    def _new(self, loader: TorchLoader) -> LoaderState:
        site, data = site_of(loader), Data(self._number(loader.dataset), draws(loader))
        mark, settings = site.mark(), current_settings(loader)
        mark = replace(mark, place=self._places.of(mark, data))
        return LoaderState(site, mark, data, built=settings, own=settings)

    def _number(self, dataset: Any) -> int:
        """Unlike its id, this is not given to a later dataset."""
        if (number := self._datasets.get(dataset)) is None:
            try:
                self._datasets[dataset] = number = next(self._numbers)
            except TypeError:  # a list takes no weak reference
                return id(dataset)
        return number

    def _followed(self, loader: TorchLoader) -> LoaderState | None:
        if self.is_paused or self._looks_away:
            return None
        if not self.loaders.get(loader):  # loaded from a file, so it counts as built here
            self.built(loader)
        return self.loaders.get(loader)

    def length(self, own: Callable[..., int], loader: TorchLoader) -> int:
        if not (state := self._followed(loader)):
            return own(loader)
        state.length = self._policy.length(own, loader, state)
        return state.length

    def iterate(self, own: Iterate, loader: TorchLoader) -> Iterator[Any]:
        outer = getattr(self._local, "iterated", None)
        if outer is loader or not (state := self._followed(loader)):  # a subclass calls super()
            return own(loader)
        state.is_inner |= self.is_reading and state.match is not Match.SURE
        with self._quietly:
            if self._recogniser and not state.iterations:
                self._recogniser.iterated(state, self._may_guess)
            self.ledger.begin_iteration(state)
        self._local.iterated = loader
        try:
            return self._policy.iterate(own, loader, state)
        finally:
            self._local.iterated = outer

    def begin_backward(self) -> None:
        if not self._looks_away:
            self.ledger.begin_step()

    def backward(self, tensors: Any) -> None:
        if not self._looks_away:
            with self._quietly:
                self._policy.stepped(self.ledger.add_step(tensors))


follower = Follower()


def _reduce(loader: TorchLoader, protocol: int) -> Any:
    """Follow a loader into a copy or a spawned rank. Any other pickle gets nothing of ours."""
    reduced = super(DataLoader, loader).__reduce_ex__(protocol)
    is_followed = sys._getframe(1).f_globals is vars(copy) or get_spawning_popen() is not None
    state = follower.loaders.get(loader)
    if not (is_followed and state and isinstance(reduced, tuple)):
        return reduced
    return (partial(_arrive, state.copied(), reduced[0]), *reduced[1:])


def _arrive(state: LoaderState, make: Callable[..., Any], *arguments: Any) -> Any:
    loader = make(*arguments)
    follower.loaders[loader] = state
    return loader
