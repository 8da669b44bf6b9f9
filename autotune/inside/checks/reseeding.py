"""Whether a seed that a read sets governs the random draws that follow it.

Datasets set one seed twice to give an image and its mask the same transform.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.wire.delivery import IdleSeed
from autotune.wire.frames import is_users_file

_SEEDING = {
    "random": (random, "seed"),
    "NumPy": (np.random, "seed"),
    "torch": (torch, "manual_seed"),
}


def generator_states() -> dict[str, object]:
    of_numpy: Any = np.random.get_state()
    return {
        "random": random.getstate(),
        "NumPy": (of_numpy[1].tobytes(), of_numpy[2]),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


class _Stretch(NamedTuple):
    """From one call that seeds to the next."""

    seeded: str
    seed: int
    location: str
    drawn: frozenset[str] = frozenset()


class SeedWatch:
    """``found`` is the first seed that was set twice in a read, and steered nothing."""

    def __init__(self) -> None:
        self.found: IdleSeed | None = None
        self._stretches: list[_Stretch] = []
        self._states: dict[str, object] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self._stretches = []
        with contextlib.ExitStack() as restoring:
            for name, (module, function) in _SEEDING.items():
                own = getattr(module, function)
                restoring.callback(setattr, module, function, own)
                setattr(module, function, partial(self._seed, name, own))
            yield
        self._end_stretch()
        self.found = self.found or _idle_seed(self._stretches)

    def _seed(self, name: str, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._end_stretch()
        result, caller = own(*arguments, **keywords), sys._getframe(1)
        is_number = arguments and isinstance(arguments[0], int | np.integer)
        seed = int(arguments[0]) if is_number else -len(self._stretches) - 1  # like no other
        file = caller.f_code.co_filename
        location = f"{file}:{caller.f_lineno}" if is_users_file(file) else ""
        self._stretches.append(_Stretch(name, seed, location))
        self._states = generator_states()
        return result

    def _end_stretch(self) -> None:
        if self._stretches:
            now = generator_states()
            drawn = frozenset(name for name in now if now[name] != self._states[name])
            self._stretches[-1] = self._stretches[-1]._replace(drawn=drawn)


def _idle_seed(stretches: list[_Stretch]) -> IdleSeed | None:
    seeded = {one.seeded for one in stretches}
    drawing = [one for one in stretches if one.drawn]
    if len(drawing) < 2 or len({(one.seed, one.drawn) for one in drawing}) > 1:
        return None
    last = drawing[-1]
    if not last.location or last.drawn & seeded:
        return None
    return IdleSeed(last.seeded, min(last.drawn), last.location)
