"""Which batch sizes to time the step at, and which of them are safe to train with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from autotune.core.answers import DEVICE_SHARE, Setup
from autotune.tune.cost_model import interpolate
from autotune.wire.replies import StepCost

Bound = Literal["memory", "time"] | None
DEFAULT_BATCH_SIZE = 32
_USUAL_SIZES = [2**power for power in range(1, 13)]
_FIRST_SIZE = 8
_MIN_BATCHES_PER_EPOCH = 8
_WORTHWHILE_GAIN = 1.03  # of a doubling
_CHEAP_STEP_S = 0.2
_BISECTED_TO = 1.05
_WORTH_TRYING = 1.02  # times a size that works
_NEARLY_DOUBLE = 1.5
_LONGEST_PROBING_STEP_S = 10.0  # of a batch that is tried only to find the limit
_WORTH_SEEING_FAIL = 1.5  # times the limit


def allowed_sizes(setup: Setup) -> list[int]:
    """Return the sizes that may be tried, rising. Empty if the loader forms its own batches."""
    job, workload, kept = setup.job, setup.workload, setup.step_samples
    if not workload.can_change_batch_size:
        return []
    if kept and (job.effective_batch_size or job.batch_size):
        divisors = [n for n in range(1, kept + 1) if kept % n == 0]
        return [n for n in divisors if job.batch_size is None or job.batch_size.allows(n)]
    if job.batch_size:
        sizes = job.batch_size.among(_USUAL_SIZES)
        return [n for n in sizes if n <= (workload.length or n)] or sizes[:1]
    if setup.own_batch_size:
        return [setup.own_batch_size]
    if not workload.has_step:
        return [DEFAULT_BATCH_SIZE]
    largest = (workload.length or 1 << 30) // _MIN_BATCHES_PER_EPOCH
    return [n for n in _USUAL_SIZES if n <= max(2, largest)]


def _rounded_down(size: float) -> int:
    """Round to within about 3%, onto a multiple that suits tensor cores where that allows."""
    quantum = max(1, (1 << int(size).bit_length()) // 64)
    return int(size) // quantum * quantum


@dataclass
class Ladder:
    """Doubles the batch size, and bisects any memory limit that it meets.

    It stops where that is no faster, unless the user has asked how far their ``own_size`` can go.
    ``limit_bytes`` and ``peaks`` are of the memory that steps use, if that can be read.
    """

    sizes: list[int]
    any_size_between: bool
    limit_bytes: int | None
    can_try: Callable[[int], bool] = lambda size: True  # without harm to the host
    own_size: int | None = None
    steps: dict[int, StepCost] = field(default_factory=dict)
    peaks: dict[int, int] = field(default_factory=dict)
    too_large: set[int] = field(default_factory=set)
    has_unread_limit: bool = False  # a size has run out of another memory than that
    unusable: set[int] = field(default_factory=set)  # the model raised, whatever the memory

    def next_size(self) -> int | None:
        ceiling = min(self.too_large, default=1 << 40)
        untried = [n for n in self.sizes if n not in {*self.steps, *self.unusable} and n < ceiling]
        smaller = [n for n in untried if n < min(self.steps, default=ceiling)]
        if not (self.steps or self.too_large):
            return self._first_size(untried)
        if not self.safe_sizes():
            return max(smaller, default=None) or self._toward_limit(ceiling)
        wants_larger = self._larger_may_be_faster() or self._seeks_limit()
        if larger := wants_larger and self._larger_size(untried, ceiling):
            return larger
        is_smallest_best = max(self.safe_steps(), key=self._rate) == min(self.steps)
        return max(smaller, default=None) if self.own_size and is_smallest_best else None

    def _first_size(self, untried: list[int]) -> int | None:
        if own := self.own_size:
            return max((n for n in untried if n <= own), default=min(untried, default=None))
        return next((n for n in untried if n >= _FIRST_SIZE), max(untried, default=None))

    def _larger_size(self, untried: list[int], ceiling: int) -> int | None:
        if not self.any_size_between:
            return self._among_listed(untried)
        larger = next((n for n in untried if n > max(self.steps)), None)
        if larger and self._should_fit(larger):
            return larger
        return self._toward_limit(min(larger or ceiling, ceiling))

    def _among_listed(self, untried: list[int]) -> int | None:
        floor, over = max(self.safe_steps()), self.without_headroom()
        ceiling = min((n for n in {*self.too_large, *over} if n > floor), default=math.inf)
        if not (between := [n for n in untried if floor < n < ceiling]):
            return None
        if not (fitting := list(filter(self._should_fit, between))):
            is_near = self._predicted_share(between[0]) < _WORTH_SEEING_FAIL
            return between[0] if is_near and self.can_try(between[0]) else None
        if ceiling < math.inf:
            return fitting[len(fitting) // 2]
        return max(n for n in fitting if n == fitting[0] or (self.own_size and n <= 2 * floor))

    def _seeks_limit(self) -> bool:
        """Whether a limit lies among the sizes, and finding it is quick."""
        has_limit = self.too_large or not self._should_fit(self.sizes[-1])
        is_quick = 2 * self.steps[max(self.safe_steps())].step_s < _LONGEST_PROBING_STEP_S
        return bool(self.own_size and has_limit and is_quick)

    def _larger_may_be_faster(self) -> bool:
        """Whether the last doubling gained enough to think that a larger batch would too."""
        largest = max(self.steps)
        # For cheap steps, also look two doublings back, so that one noisy timing does not decide.
        for doublings in (1, 2) if self.steps[largest].step_s < _CHEAP_STEP_S else (1,):
            at_most = largest / _NEARLY_DOUBLE**doublings
            earlier = max((n for n in self.steps if n <= at_most), default=None)
            worthwhile = _WORTHWHILE_GAIN**doublings
            if not earlier or self._rate(largest) > worthwhile * self._rate(earlier):
                return True
        return False

    def _rate(self, size: int) -> float:
        return size / self.steps[size].step_s

    def _predicted_share(self, size: int) -> float:
        points = sorted(self.peaks.items())
        return (
            interpolate(points, size) / self.limit_bytes if self.limit_bytes and points[1:] else 0
        )

    def _should_fit(self, size: int) -> bool:
        return self._predicted_share(size) <= DEVICE_SHARE and self.can_try(size)

    def _toward_limit(self, ceiling: int) -> int | None:
        if not (self.any_size_between and self.steps) or ceiling > self.sizes[-1]:
            return None
        over = self.without_headroom()
        ceiling = min([ceiling, *over])
        floor = max((n for n in self.steps if n < ceiling), default=None)
        if floor is None or ceiling <= _BISECTED_TO * floor:
            return None
        if self._knows_memory() or not self.too_large:
            between = {_rounded_down(n) for n in range(floor, ceiling)}
            size = max(filter(self._should_fit, between), default=floor)
            if ceiling in self.too_large or over:  # the prediction was wrong once, so only bisect
                size = min(size, _rounded_down((floor + ceiling) / 2))
        else:
            size = _rounded_down((floor + ceiling) / 2)
        return size if size > floor * _WORTH_TRYING and size not in self.unusable else None

    def _knows_memory(self) -> bool:
        return bool(self.limit_bytes and self.peaks) and not self.has_unread_limit

    def is_within_headroom(self, size: int) -> bool:
        return self.peaks.get(size, 0) <= DEVICE_SHARE * (self.limit_bytes or math.inf)

    def safe_steps(self) -> list[int]:
        return sorted(filter(self.is_within_headroom, self.steps))

    def without_headroom(self) -> list[int]:
        return sorted({*self.steps} - {*self.safe_steps()})

    def safe_sizes(self) -> list[int]:
        worked = self.safe_steps()
        if not (worked and self.too_large) or self._knows_memory():
            return worked
        if not self.any_size_between:
            return [n for n in worked if n <= DEVICE_SHARE * min(self.too_large)] or worked[:1]
        # Stay 10% under the largest size that worked: the limit may lie just above it.
        limit = max(self.sizes[0], _rounded_down(DEVICE_SHARE * worked[-1]))
        return [*(n for n in worked if n < limit / _BISECTED_TO), limit]

    @property
    def bound(self) -> Bound:
        """What ruled out a larger batch that might have been faster."""
        safe = self.safe_sizes()
        if safe and (self.too_large or self.without_headroom()):
            return "memory"
        if not (safe and self._larger_may_be_faster() and max(safe) < self.sizes[-1]):
            return None
        return "time" if self.next_size() else "memory"
