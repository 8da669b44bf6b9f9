"""What the cost model and the trials say about each choice of settings, and which one wins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.tune.cost_model import SATURATED_STORAGE, CostModel
from autotune.tune.estimates import Measurement, Measurements
from autotune.tune.space import Space
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

_SHARED_ERROR = 0.05  # how wrong the cost model may be everywhere alike, as a log ratio
_LOCAL_ERROR = 0.08  # and from place to place, unless measurements show more
_LOCAL_SHARE = 0.7  # of the errors that were measured
_RERUN_ERROR = 0.012
TIE = 0.015  # settings this close in speed count as equal
_OPTIMISM, _BEYOND_NOISE = 1.0, 2.0  # standard errors
_CLEARLY_LOST = math.log(0.75)
_SATURATED = 0.9  # of the CPUs
_SLOW_STORAGE_SHARE = 0.5  # of the time
_MIN_FED_SHARE = 1e-3


@dataclass(frozen=True)
class Belief:
    """Logarithms of samples per second."""

    mean: float
    error: float


def _position(settings: Settings) -> list[float]:
    """Return coordinates in which settings one unit apart say little about each other."""
    return [
        math.log2(1 + settings.num_workers) / 1.5,
        0.0 if settings.num_workers else 2.0,
        math.log2(settings.prefetch_factor or 1) / 5,
        math.log2(settings.batch_size or 1) / 4,
        1.5 if settings.pin_memory else 0.0,
        0.3 if settings.multiprocessing_context else 0.0,
        3.0 if settings.env else 0.0,
        0.5 if settings.persistent_workers else 0.0,
        0.7 if settings.in_order else 0.0,
    ]


def _similarity(left: Sequence[Settings], right: Sequence[Settings]) -> NDArray[np.float64]:
    rows, columns = (np.array([_position(one) for one in side]) for side in (left, right))
    distance = math.sqrt(3) * np.sqrt(((rows[:, None] - columns[None]) ** 2).sum(axis=-1))
    similarity: NDArray[np.float64] = (1 + distance) * np.exp(-distance)  # Matérn 3/2
    return similarity


def beliefs(
    model: CostModel, measured: Measurements, candidates: Sequence[Settings]
) -> dict[Settings, Belief]:
    """Fit a Gaussian process to the cost model's errors.

    Optuna's own samplers cannot start from a prior, and would spend ten trials at random.
    """
    prior = np.log([model.samples_per_s(settings) for settings in candidates])
    if not (measured and candidates):
        return {s: Belief(mean, _LOCAL_ERROR) for s, mean in zip(candidates, prior, strict=True)}
    tried = [one.settings for one in measured]
    errors = np.log([one.samples_per_s / model.samples_per_s(one.settings) for one in measured])
    local = max(_LOCAL_ERROR, float(np.sqrt(np.mean(errors**2))) * _LOCAL_SHARE) ** 2
    noise = np.diag([_RERUN_ERROR**2 + one.relative_error**2 for one in measured])
    shared = max(_SHARED_ERROR, 2 * abs(float(np.mean(errors)))) ** 2
    among = shared + local * _similarity(tried, tried) + noise
    across = shared + local * _similarity(candidates, tried)
    # Use einsum, not @, which would wake a BLAS thread pool that then spins beside the trial.
    weights = np.einsum("ct,tu->cu", across, np.linalg.inv(among))
    means = prior + (weights * errors).sum(axis=1)
    variances = np.maximum(shared + local - (weights * across).sum(axis=1), 0)
    return {
        settings: Belief(float(mean), math.sqrt(variance))
        for settings, mean, variance in zip(candidates, means, variances, strict=True)
    }


def cheapness(settings: Settings) -> tuple[int, ...]:
    """Sort key: in order, then fewest workers, then least memory, then the smallest batch."""
    return (
        not settings.in_order,
        settings.num_workers,
        bool(settings.multiprocessing_context),
        max(DEFAULT_PREFETCH, settings.prefetch_factor or 0),
        settings.persistent_workers,
        settings.pin_memory,
        settings.batch_size or 0,
    )


def cheapest_tie(log_rates: Mapping[Settings, float], tie: float = TIE) -> Settings:
    best = max(log_rates.values())
    return min((s for s, rate in log_rates.items() if rate >= best - tie), key=cheapness)


class Standings:
    """Judges all the settings that are allowed. Scores are logarithms of samples per second."""

    def __init__(self, space: Space, measured: Measurements) -> None:
        self.space, self.measured = space, measured
        self.own = space.own if space.own and space.allows(space.own) else None
        self.runs: dict[Settings, list[Measurement]] = {}
        for one in filter(lambda one: space.allows(one.settings), measured):
            self.runs.setdefault(one.settings, []).append(one)
        self.is_always_disturbed = all(one.is_disturbed for one in measured)
        known = [*space.candidates(), *self.runs, *filter(None, [self.own])]
        self.beliefs = beliefs(space.model, measured, list(dict.fromkeys(known)))
        self.scores = {settings: self.score(settings) for settings in self.runs}
        self.best_score = max(self.scores.values(), default=-math.inf)
        self.untried = [settings for settings in self.beliefs if settings not in self.runs]

    def risk(self, settings: Settings) -> float:
        """Return what settings with no slack are expected to lose: storage is slower at times."""
        model = self.space.model
        slower = model.on_slower_storage.samples_per_s(settings)
        return _SLOW_STORAGE_SHARE * math.log(model.samples_per_s(settings) / slower)

    def score(self, settings: Settings) -> float:
        return self.beliefs[settings].mean - self.risk(settings)

    @cached_property
    def winner(self) -> Settings | None:
        """The cheapest of the fastest, if it beats the user's own settings beyond the noise."""
        if not self.runs:
            return None
        own = self.own
        if not (own and own in self.runs):
            return cheapest_tie(self.scores)
        better = {
            settings: score
            for settings, score in self.scores.items()
            if self.beliefs[settings].mean - self.beliefs[own].mean
            > max(2 * TIE, _BEYOND_NOISE * self.noise(settings, own))
        }
        return cheapest_tie(better) if better else own

    def noise(self, left: Settings, right: Settings) -> float:
        return math.hypot(self.beliefs[left].error, self.beliefs[right].error)

    def is_out(self, settings: Settings) -> bool:
        """Whether measured settings are slower than the fastest, beyond the noise."""
        if settings not in self.runs:
            return False
        fastest = max(self.scores, key=self.scores.__getitem__)
        gap = self.best_score - self.scores[settings]
        return gap > max(TIE, _BEYOND_NOISE * self.noise(fastest, settings))

    def own_if_due(self) -> Settings | None:
        """Return the user's own settings if they have neither run nor clearly lost."""
        if not self.own or self.own in self.runs:
            return None
        best = self.best_score if self.runs else max(one.mean for one in self.beliefs.values())
        return self.own if self.best_case(self.own) > best + _CLEARLY_LOST else None

    def best_case(self, settings: Settings) -> float:
        """Return the highest log rate that is plausible for untried settings."""
        belief, model = self.beliefs[settings], self.space.model
        limits = [self._rate_limit(one, settings) for one in self.measured]
        limit = min([model.attainable_samples_per_s(settings), *limits])
        return min(belief.mean + _OPTIMISM * belief.error, math.log(limit))

    def _rate_limit(self, one: Measurement, settings: Settings) -> float:
        """Return the bound that a trial sets: more workers win back only the time spent waiting."""
        model, tried = self.space.model, one.settings
        is_alike = (tried.pin_memory, tried.env) == (settings.pin_memory, settings.env)
        is_alike &= tried.in_order == settings.in_order
        is_alike &= not one.is_disturbed or self.is_always_disturbed
        if not (is_alike and 0 < tried.num_workers <= settings.num_workers):
            return math.inf
        if self.is_saturated(tried):  # then more workers win back none of it
            gain = model.samples_per_s(settings) / model.samples_per_s(tried)
            return one.samples_per_s * gain * (1 + TIE)
        scale = model.attainable_samples_per_s(settings) / model.attainable_samples_per_s(tried)
        fed_share = max(_MIN_FED_SHARE, 1 - one.starved_share)
        return one.samples_per_s * (1 + one.relative_error) / fed_share * scale

    def is_saturated(self, settings: Settings) -> bool:
        """Whether these workers, when busy, take all of the CPUs or all that storage gives."""
        model, workers = self.space.model, max(1, settings.num_workers)
        cpu_load = workers * model.samples.cpu_s / model.samples.wall_s / model.cpus
        return cpu_load >= _SATURATED or model.slowdown(workers) >= SATURATED_STORAGE
