"""Telling the tuned loader from a script's others, as each is built."""

import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum

import torch

from autotune.inside.hooks.ledger import LoaderState, Match
from autotune.inside.hooks.marks import Fit, Places
from autotune.inside.hooks.settings import TorchLoader
from autotune.wire.applying import OtherLoader, Sought
from autotune.wire.frames import is_at


class _Claim(IntEnum):
    """Why a loader may be the tuned one. Until the training begins, a better claim wins."""

    NONE = 0
    GUESSED = 1
    STATED = 2  # up to three more, which tell apart the loaders that the stated line builds
    MARKED = 6
    IDENTICAL = 7
    STATED_INSTEAD = 8  # of the marked line


class Recogniser:
    """Sets each loader's ``match``. ``on_withdrawn`` gets those that lose it before their use."""

    def __init__(
        self, sought: Sought, on_withdrawn: Callable[[TorchLoader, LoaderState], None]
    ) -> None:
        self._sought, self._on_withdrawn = sought, on_withdrawn
        self._places = Places()
        self._first: LoaderState | None = None
        self._claim: int = _Claim.NONE
        self._unused: list[tuple[weakref.ref[TorchLoader], LoaderState]] = []
        self._candidates = 0  # loaders that could be the training loader
        self._is_used = False

    def built(self, loader: TorchLoader, state: LoaderState, may_guess: bool) -> None:
        if not state.copies:
            self._candidates += not state.site.is_for_evaluation()
            claim = self._claim_of(state)
            is_open = not (state.is_late and self._is_used) or claim >= _Claim.MARKED
            if claim > self._claim and is_open and (may_guess or claim > _Claim.GUESSED):
                self._choose(state, claim)
            elif self._first and self._is_built_again(state, self._first):
                state.match = self._first.match
        if state.is_tuned and not self._is_used:
            self._unused.append((weakref.ref(loader), state))

    def iterated(self, state: LoaderState, may_guess: bool) -> None:
        is_open = may_guess and not (self._first or self._sought.mark or self._sought.location)
        is_alone = self._candidates == 1 and not state.site.is_for_evaluation()
        if is_open and is_alone and torch.is_grad_enabled():  # though it does not shuffle
            self._choose(state, _Claim.GUESSED)
        if state.is_tuned:
            self._is_used, self._unused = True, []

    def _choose(self, state: LoaderState, claim: int) -> None:
        for reference, earlier in self._unused:
            earlier.match = Match.NO
            if (loader := reference()) is not None:
                self._on_withdrawn(loader, earlier)
        self._first, self._claim, self._unused, self._is_used = state, claim, [], False
        state.match = Match.SURE if claim > _Claim.GUESSED else Match.GUESSED

    def _claim_of(self, state: LoaderState) -> int:
        site, mark, location = state.site, self._sought.mark, self._sought.location
        if not (mark or location):
            is_likely = site.shuffles and not site.is_for_evaluation()
            return _Claim.GUESSED if is_likely else _Claim.NONE
        return max(self._by_mark(state), self._by_location(state))

    def _by_mark(self, state: LoaderState) -> int:
        site, mark = state.site, self._sought.mark
        if not mark or (fit := site.fit(mark, self._sought.scripts)) is Fit.NONE:
            return _Claim.NONE
        place = self._places.of((fit, site.dataset), state.data)
        if state.mark == mark:
            return _Claim.IDENTICAL
        if place != mark.place:
            return _Claim.NONE
        is_sure = fit is not Fit.DOUBTFUL and site.dataset == mark.dataset
        return _Claim.MARKED if is_sure else _Claim.GUESSED

    def _by_location(self, state: LoaderState) -> int:
        site, mark, location = state.site, self._sought.mark, self._sought.location
        if not (location and is_at(site.location, location)):
            return _Claim.NONE
        is_for_training = not site.is_for_evaluation(in_callers_only=True)
        if mark and is_for_training and site.shuffles and not site.has_line_of(mark):
            return _Claim.STATED_INSTEAD
        return _Claim.STATED + 2 * is_for_training + site.shuffles

    def _is_built_again(self, state: LoaderState, first: LoaderState) -> bool:
        """A script may build it anew for each epoch, but the same line may build others too."""
        site, marked = state.site, first.site
        is_same_call = site.calls == marked.calls
        if not site.is_like(marked) or (not is_same_call and site.is_for_evaluation()):
            return False
        if state.data == first.data:
            return True
        is_as_long = state.data.draws == first.data.draws
        if not self._is_used:
            return is_as_long and not (is_same_call or self._sought.mark)
        has_grown = site.shuffles and state.mark.built_by[:2] == first.mark.built_by[:2]
        return torch.is_grad_enabled() and (is_as_long or has_grown)


class OtherLoaders:
    """Tells the other loaders that have settings. Each must be built exactly as it was."""

    def __init__(self, others: Sequence[OtherLoader]) -> None:
        self._by_mark = {one.mark: place for place, one in enumerate(others)}
        self._by_key: dict[str, int] = {}  # for those that are built anew for each pass

    def place_of(self, state: LoaderState) -> int | None:
        if state.mark in self._by_mark:
            self._by_key[state.key] = self._by_mark[state.mark]
        return self._by_key.get(state.key)
