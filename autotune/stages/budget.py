"""The time budget of a command."""

import contextlib
from collections.abc import Callable, Iterator

from autotune.core.clock import AwakeClock
from autotune.core.errors import OutOfTime

DEFAULT_BUDGET_S = 600.0
_WIND_DOWN_S = 2.0  # to start Python, end the trial and write the files


class Budget:
    """The stages' only source of time. Unless it is stated, starting and compiling are free."""

    def __init__(
        self,
        budget_s: float | None,
        default_s: float = DEFAULT_BUDGET_S,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._clock = clock or AwakeClock()
        self._started = self._last_tick = self._clock()
        self._is_stated = budget_s is not None
        self._limit_s = budget_s - min(_WIND_DOWN_S, budget_s / 4) if budget_s else default_s
        self._reserve_s = self._free_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._started

    @property
    def left_s(self) -> float:
        return self._limit_s - self._reserve_s - self.charged_s

    @property
    def charged_s(self) -> float:
        """The time so far that counts against the budget."""
        return self.elapsed_s - self._free_s

    def tick(self, is_starting: bool) -> None:
        """Raise ``OutOfTime`` if the budget has ended. The Runner calls this while it waits."""
        now = self._clock()
        if is_starting and not self._is_stated:
            self._free_s += now - self._last_tick
        self._last_tick = now
        if self.left_s <= 0:
            raise OutOfTime

    @contextlib.contextmanager
    def reserving(self, reserve_s: float) -> Iterator[None]:
        """Leave the block early, if need be, so that ``reserve_s`` remain for what follows."""
        self._reserve_s += reserve_s
        try:
            yield
        except OutOfTime:
            pass
        finally:
            self._reserve_s -= reserve_s
