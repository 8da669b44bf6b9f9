"""Whether to measure again what other programs have disturbed, and waiting for them first."""

from collections.abc import Callable

_FUTILE_WAITS, _FUTILE_RETAKES = 1, 4  # in a row, after which the neighbour is taken to stay
_BUDGET_SHARE = 0.3  # of what is left, for one wait and one retake


class Retakes:
    def __init__(self) -> None:
        self._futile_waits = self._futile_retakes = 0

    def is_worth_it(
        self, duration_s: float, left_s: float, wait_s: float, wait: Callable[[float], bool]
    ) -> bool:
        """Wait for a quiet moment, if a measurement of this length is to be made again."""
        spare_s = _BUDGET_SHARE * left_s - duration_s
        if spare_s < 0 or self._futile_retakes >= _FUTILE_RETAKES:
            return False
        if self._futile_waits < _FUTILE_WAITS:
            is_quiet = wait(min(wait_s, spare_s))
            self._futile_waits = 0 if is_quiet else self._futile_waits + 1
        # A neighbour that never pauses gets fewer tries.
        self._futile_retakes += 1 + (self._futile_waits >= _FUTILE_WAITS)
        return True

    def was_quiet(self) -> None:
        self._futile_waits = self._futile_retakes = 0
