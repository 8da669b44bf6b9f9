"""Whether a sampler gives the same indices if they are drawn further ahead of the loop."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from autotune.inside.checks.reseeding import generator_states
from autotune.inside.guest.copies import next_look_at
from autotune.inside.hooks.identities import nested_samplers
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import state_of

_LEAST_BATCHES = 4  # between two looks at its state, before it is trusted
_DRAWS_AFTER_THE_END = 2  # of an inner sampler, which may then count its epoch


def _is_torchs_own(sampler: Any) -> bool:
    """Those settle their order at the first draw, unless they go back to the user's generator."""
    is_torchs = type(sampler).__module__.startswith("torch.utils.data.")
    draws_late = getattr(sampler, "generator", None) and getattr(sampler, "replacement", False)
    return type(sampler) in (list, tuple, range) or (is_torchs and not draws_late)


def changed_generators(before: dict[str, object], after: dict[str, object]) -> set[str]:
    return {name for name in before if before[name] != after[name]}


class SamplerWatch:
    """Looks for state that changes in mid-epoch, and for a generator that the loop uses too."""

    def __init__(self, sampler: Any) -> None:
        self._is_known = all(map(_is_torchs_own, nested_samplers(sampler)))
        self._has_looked = self._has_changed = self._has_ended = False
        self._drawn_first, self._drawn_later, self._drawn_by_loop = (set[str]() for _ in range(3))
        self._batches, self._is_first, self._due_at = 0, True, 0.0
        self._draws_since_change: int | None = None
        self._state, self._generators = State(), dict[str, object]()

    @property
    def is_decided(self) -> bool:
        return self._is_known or self._has_looked or self._has_changed

    @property
    def may_draw_further(self) -> bool:
        # Until an epoch has ended, it may come back to a generator that it has used once.
        drawn = self._drawn_later | (set() if self._has_ended else self._drawn_first)
        return self.is_decided and not (self._has_changed or drawn & self._drawn_by_loop)

    def begin_epoch(self) -> None:
        self._batches, self._is_first, self._draws_since_change = 0, True, None

    def add_batch(self) -> None:
        self._batches += 1

    def draw(self, own: Callable[[], Any], sampler: Any) -> Any:
        if self._is_known or self._has_changed:
            return own()
        before = generator_states()
        if not self._is_first:
            self._drawn_by_loop |= changed_generators(self._generators, before)
        try:
            indices = own()
        except StopIteration:
            self._has_changed |= not self._has_looked  # its epochs are too short to tell
            self._has_ended = self._has_looked = True
            raise
        finally:
            self._generators = generator_states()
            drawn = self._drawn_first if self._is_first else self._drawn_later
            drawn |= changed_generators(before, self._generators)
        with contextlib.suppress(Exception):
            self._look(sampler)
        return indices

    def _look(self, sampler: Any) -> None:
        began = time.perf_counter()
        if self._is_first:
            self._is_first, self._state = False, state_of(sampler=sampler)
        elif self._draws_since_change is not None:
            self._draws_since_change += 1
            self._has_changed = self._draws_since_change > _DRAWS_AFTER_THE_END
        elif self._batches >= _LEAST_BATCHES and began >= self._due_at:
            if state_of(sampler=sampler).changes_since(self._state):
                self._draws_since_change = 0
            else:
                self._has_looked = True
            self._due_at = next_look_at(began)
