"""What to try next, which settings reach the final, and which of those wins."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autotune.decide.rates import Measurement
from autotune.decide.space import Space
from autotune.decide.surrogate import Belief, beliefs
from autotune.settings import DEFAULT_PREFETCH, Settings

TIE = 0.015  # settings this close in speed count as equal
NEGLIGIBLE_RESTART_SHARE = 0.005
_WORTH_A_TRIAL = 0.035
_OPTIMISM = 1.0  # standard errors
_DOUBT_PER_DOUBLING = 0.02
_REACH = 1.4
_IN_CONTENTION = 0.04
_MAX_FINALISTS = 3
_WORTHWHILE_SAVING = 0.8


def cheapness(settings: Settings) -> tuple[int, ...]:
    """Sort key: fewest workers, then least memory, then the smallest batch."""
    return (
        settings.num_workers,
        bool(settings.multiprocessing_context),
        max(DEFAULT_PREFETCH, settings.prefetch_factor or 0),
        settings.persistent_workers,
        settings.pin_memory,
        settings.batch_size or 0,
    )


def _cheapest_tie(log_rates: Mapping[Settings, float], tie: float = TIE) -> Settings:
    best = max(log_rates.values())
    return min((s for s, rate in log_rates.items() if rate >= best - tie), key=cheapness)


def next_trial(space: Space, measured: Sequence[Measurement]) -> Settings | None:
    """Return the settings most worth measuring, or None when none could change the answer."""
    believed = beliefs(space.model, measured, space.candidates())
    tried = {one.settings for one in measured}
    untried = {s: belief for s, belief in believed.items() if s not in tried}
    known = {s: belief.mean for s, belief in believed.items() if s in tried}
    if not untried:
        return None
    best = max(known.values(), default=-math.inf)
    reach = _most_workers_worth_trying(measured) if known else math.inf
    hopes = {s: _hope(space, s, b, measured) for s, b in untried.items() if s.num_workers <= reach}
    promising = {
        s: (hope + min(hope, untried[s].mean)) / 2
        for s, hope in hopes.items()
        if hope > best + _WORTH_A_TRIAL
    }
    if promising:
        return _cheapest_tie(promising, TIE / 2)
    # Nothing looks faster. Something much cheaper may be as fast.
    leader = _cheapest_tie(known)
    as_fast = [s for s, belief in untried.items() if belief.mean >= best - TIE / 2]
    cheapest = min(as_fast, key=cheapness, default=leader)
    return cheapest if cheapest.num_workers < _WORTHWHILE_SAVING * leader.num_workers else None


def _hope(
    space: Space, settings: Settings, belief: Belief, measured: Sequence[Measurement]
) -> float:
    """Return the most that can be hoped for, as a logarithm."""
    attainable = space.model.attainable_samples_per_s
    bounds = [attainable(settings)]
    alike = [one for one in measured if one.settings.pin_memory == settings.pin_memory]
    for one in alike:
        # More workers can win back only the time that was spent waiting for them.
        if 0 < one.settings.num_workers <= settings.num_workers and one.starved_share < 1:
            unstarved = one.samples_per_s / (1 - one.starved_share)
            doublings = abs(math.log2((settings.batch_size or 1) / (one.settings.batch_size or 1)))
            slack = 1 + one.relative_error + _DOUBT_PER_DOUBLING * doublings
            bounds.append(unstarved * slack * attainable(settings) / attainable(one.settings))
    return min(belief.mean + _OPTIMISM * belief.error, math.log(min(bounds)))


def _most_workers_worth_trying(measured: Sequence[Measurement]) -> float:
    """Trials with many workers are slow, so the count grows only as far as the waiting suggests."""
    reaches = [
        1 + _REACH * one.settings.num_workers / max(0.05, 1 - one.starved_share)
        for one in measured
        if one.settings.num_workers
    ]
    return max(reaches, default=math.inf)


def finalists(space: Space, measured: Sequence[Measurement]) -> list[Settings]:
    """Return the measured settings that could be the answer, likeliest first."""
    eligible = {m.settings: m for m in measured if space.is_safe(m.settings)}
    eligible = {s: m for s, m in eligible.items() if space.is_asked(s)}
    if not eligible:
        return []
    means = {s: b.mean for s, b in beliefs(space.model, measured, list(eligible)).items()}
    best = max(means.values())
    close = sorted((s for s in means if means[s] >= best - _IN_CONTENTION), key=lambda s: -means[s])
    chosen = list(dict.fromkeys([_cheapest_tie(means), *close]))[:_MAX_FINALISTS]
    return list(dict.fromkeys(_without_idle_persistence(space, eligible[s]) for s in chosen))


def _without_idle_persistence(space: Space, measured: Measurement) -> Settings:
    """Workers that restart shed leaks and see set_epoch, so they persist only where that pays."""
    restarting = replace(measured.settings, persistent_workers=False)
    is_free = "persistent_workers" not in space.frozen_knobs and space.is_asked(restarting)
    is_negligible = measured.restart_share < NEGLIGIBLE_RESTART_SHARE
    return (
        restarting if is_free and is_negligible and space.is_safe(restarting) else measured.settings
    )


def winner(rates: Mapping[Settings, float], own: Settings | None) -> Settings:
    """Return the cheapest of the fastest. The user's own settings win a tie."""
    log_rates = {settings: math.log(rate) for settings, rate in rates.items()}
    if own in log_rates and log_rates[own] >= max(log_rates.values()) - 2 * TIE:
        return own
    return _cheapest_tie(log_rates)
