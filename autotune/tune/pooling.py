"""Pooling the load times of all trials.

Whether a short window meets the rare slow reads is luck. Together the trials meet enough of them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from autotune.tune import queues
from autotune.tune.cost_model import SATURATED_STORAGE, CostModel
from autotune.tune.estimates import MIN_RELATIVE_ERROR, Measurement, Measurements

_MIN_LOADS, _MAX_DEVIATIONS = 16, 512
BUSY_CPU_SHARE = 0.7  # above this, load times say how the cores were shared, not what data costs
_SAME_LEVEL_ERRORS, _SAME_LEVEL_SHARE = 2.5, 0.05
_REPLAY_ERROR = 0.015  # for what the replay leaves out
_HEAD_START_LUCK = 0.3
_DISTURBED_ERROR = 0.1
_SLOW_PROBE = 0.9  # trials' steps over the probe's, below which the probe's are corrected
_MOSTLY = 0.5


@dataclass(frozen=True)
class _Level:
    """The mean time of one trial's samples, or of several trials'."""

    samples: int
    mean_s: float


def _level(one: Measurement) -> _Level:
    samples = sum(load.samples for load in one.loads)
    return _Level(samples, sum(load.wall_s for load in one.loads) / samples)


class Pool:
    """``probed`` is the cost model as the probe left it."""

    def __init__(self, probed: CostModel, measured: Measurements) -> None:
        self._probed, self._measured = probed, measured
        self._usable = usable = list(filter(self._is_usable, measured))
        found = [
            (load.wall_s / load.samples / mean_s - 1) * math.sqrt(load.samples)
            for one, mean_s in ((one, _level(one).mean_s) for one in usable)
            for load in one.loads
        ]
        kept = np.sort(found)[:: -(1 + len(found) // _MAX_DEVIATIONS)]
        self._deviations = tuple(kept.tolist()) if len(found) >= _MIN_LOADS else ()
        self._spread = float(np.std(found)) if self._deviations else probed.samples.spread
        self._levels = [_Level(probed.samples.count, probed.samples.wall_s), *map(_level, usable)]

    def _is_usable(self, one: Measurement) -> bool:
        model = self._probed
        cpu_share = one.samples_per_s / model.ranks * model.samples.cpu_s / model.cpus
        is_quiet = cpu_share < BUSY_CPU_SHARE and not one.is_disturbed
        return len(one.loads) > 1 and is_quiet and one.settings.num_workers > 0

    def _error(self, level: _Level) -> float:
        return self._spread / math.sqrt(level.samples)

    def _pooled_with(self, level: _Level) -> _Level:
        """Pool the levels that differ from this one only by chance. More workers may be slower."""

        def is_alike(other: _Level) -> bool:
            chance = _SAME_LEVEL_ERRORS * math.hypot(self._error(level), self._error(other))
            return abs(math.log(other.mean_s / level.mean_s)) <= max(chance, _SAME_LEVEL_SHARE)

        alike = list(filter(is_alike, self._levels))
        samples = sum(one.samples for one in alike)
        return _Level(samples, sum(one.samples * one.mean_s for one in alike) / samples)

    def corrected(self, model: CostModel, scouted_s: Mapping[int, float]) -> CostModel:
        """Return the model with the trials' load times, and their steps' if those were faster.

        ``scouted_s`` gives a sample's time by the number of workers, where no trial has run.
        """
        fastest = min(self._levels, key=lambda one: math.log(one.mean_s) + 2 * self._error(one))
        wall_s, probed = self._pooled_with(fastest).mean_s, self._probed
        samples = replace(probed.samples, wall_s=wall_s, cpu_s=min(wall_s, probed.samples.cpu_s))
        ratios = [
            one.trainer_s / step_s
            for one in self._measured
            if (step_s := probed.step_s(one.settings)) and one.trainer_s
            if one.settings.num_workers and one.starved_share < _MOSTLY
        ]
        ratio = min(ratios, default=1.0)
        scale = ratio if ratio < _SLOW_PROBE else 1.0
        steps = tuple(
            replace(step, step_s=scale * step.step_s, cpu_s=scale * step.cpu_s)
            for step in probed.steps
        )
        slowdowns = {n: s / wall_s for n, s in scouted_s.items() if s > SATURATED_STORAGE * wall_s}
        slowdowns |= {
            one.settings.num_workers: max(1.0, self._pooled_with(_level(one)).mean_s / wall_s)
            for one in self._usable
        }
        model = replace(model, slowdowns=tuple(sorted(slowdowns.items())))
        return replace(model, samples=samples, steps=steps, deviations=self._deviations)

    def without_luck(self, one: Measurement) -> Measurement:
        """Move a rate toward a replay of its own step and the pooled loads, if that is surer."""
        if one.is_disturbed:
            return replace(one, relative_error=max(one.relative_error, _DISTURBED_ERROR))
        settings, model = one.settings, replace(self._probed, deviations=self._deviations)
        is_window = one.steady_batches and not one.is_whole_epoch and settings.in_order
        is_window = is_window and not model.burst_batches(settings)  # which come by no chance
        if not (is_window and self._deviations and self._is_usable(one)):
            return one
        size, workers = model.batch_samples(settings), settings.num_workers
        workers = min(workers, model.shards or workers)
        level = self._pooled_with(_level(one))
        load_s, doubt = size * level.mean_s, self._error(level)
        period_s, if_slower_s = (
            model.replayed_period_s(settings, workers, load_s * scale, one.trainer_s)
            for scale in (1, 1 + doubt)
        )
        replay_error = math.hypot(_REPLAY_ERROR, if_slower_s / period_s - 1)
        queue = (workers, settings.prefetch_factor or 1, one.trainer_s / load_s)
        luck = queues.luck(self._deviations, size, *queue, one.steady_batches // workers)
        if one.had_head_start:
            luck = max(luck, _HEAD_START_LUCK)
        gap = math.log(one.period_s / period_s)
        if abs(gap) > 3 * math.hypot(luck, replay_error):  # the replay has missed a cost
            return one
        weight = luck**2 / (luck**2 + replay_error**2)
        error = math.hypot(weight * replay_error, (1 - weight) * max(luck, one.relative_error))
        period_s = one.period_s / math.exp(weight * gap)
        return replace(
            one,
            samples_per_s=one.samples_per_s * math.exp(weight * gap),
            relative_error=max(MIN_RELATIVE_ERROR, error),
            steady_s=period_s * one.steady_batches,
            is_replayed=weight > _MOSTLY,
            starved_share=max(0.0, 1 - one.trainer_s / period_s),
        )
