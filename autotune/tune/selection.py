"""The race: who enters, who runs again, who is out, and who wins."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice

from autotune.tune.cost_model import SATURATED_STORAGE
from autotune.tune.estimates import Measurement, Measurements, pooled
from autotune.tune.space import Space
from autotune.tune.surrogate import beliefs
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

TIE = 0.015  # settings this close in speed count as equal
_WORTH_A_TRIAL = 0.035  # doubles over _PATIENCE_S of trials
_PATIENCE_S = 60.0
_SURE_GAIN = 0.025  # is worth a trial if it is expected, and not just possible
_OPTIMISM, _COULD_OVERTAKE, _BEYOND_NOISE = 1.0, 1.3, 2.0  # standard errors
_CLEARLY_LOST = math.log(0.75)
_MAX_RUNS = 3
_SURE_AFTER_S, _SURE_ERROR = 1.8, 0.03
_WORTHWHILE_SAVING = 0.8  # of the workers
_STARVED, _FEEDING_MARGIN = 0.05, 1.1
_SATURATED = 0.9  # of the CPUs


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
    """What the trials so far say about all the settings that are allowed."""

    def __init__(self, space: Space, measured: Measurements) -> None:
        self._space, self._measured = space, measured
        self._own = space.own if space.own and space.allows(space.own) else None
        self.runs: dict[Settings, list[Measurement]] = {}
        for one in filter(lambda one: space.allows(one.settings), measured):
            self.runs.setdefault(one.settings, []).append(one)
        self._is_crowded = all(one.is_disturbed for one in measured)
        spent_s = sum(one.duration_s for one in measured)
        self._worth = _WORTH_A_TRIAL * (1 + min(1.0, spent_s / _PATIENCE_S))
        known = [*space.candidates(), *self.runs, *filter(None, [self._own])]
        self._beliefs = beliefs(space.model, measured, list(dict.fromkeys(known)))
        self._means = {settings: self._score(settings) for settings in self.runs}
        self._untried = [settings for settings in self._beliefs if settings not in self.runs]

    def _risk(self, settings: Settings) -> float:
        """Return what settings with no slack are expected to lose: storage is slower at times."""
        model = self._space.model
        slower = model.on_slower_storage.samples_per_s(settings)
        return math.log(model.samples_per_s(settings) / slower) / 2

    def _score(self, settings: Settings) -> float:
        return self._beliefs[settings].mean - self._risk(settings)

    @cached_property
    def winner(self) -> Settings | None:
        """The cheapest of the fastest, if it beats the user's own settings beyond the noise."""
        if not self.runs:
            return None
        own, means = self._own, self._means
        if not (own and own in means):
            return cheapest_tie(means)
        better = {
            settings: mean
            for settings, mean in means.items()
            if self._beliefs[settings].mean - self._beliefs[own].mean
            > max(2 * TIE, _BEYOND_NOISE * self._noise(settings, own))
        }
        return cheapest_tie(better) if better else own

    def _noise(self, left: Settings, right: Settings) -> float:
        return math.hypot(self._beliefs[left].error, self._beliefs[right].error)

    def is_out(self, settings: Settings) -> bool:
        """Whether measured settings are slower than the fastest, beyond the noise."""
        fastest = max(self._means, key=self._means.__getitem__, default=settings)
        if settings not in self._means:
            return False
        gap = self._means[fastest] - self._means[settings]
        return gap > max(TIE, _BEYOND_NOISE * self._noise(fastest, settings))

    def next_trial(self) -> Settings | None:
        """Return the settings most worth measuring, or None when none could change the answer."""
        due = [*self._while_workers_live(), *self._entrants(), *self._reruns()]
        # Run num_workers=0 last: workers forked later would inherit its caches and open files.
        return min(due, key=lambda settings: not settings.num_workers, default=None)

    def own_if_due(self) -> Settings | None:
        """Return the user's own settings if they have neither run nor clearly lost."""
        if not self._own or self._own in self.runs:
            return None
        means = self._means.values() or [belief.mean for belief in self._beliefs.values()]
        return self._own if self._hope(self._own) > max(means) + _CLEARLY_LOST else None

    def _while_workers_live(self) -> Iterator[Settings]:
        """Yield the last settings again, if that is quicker than spawning for a rerun later."""
        for last in self._measured[-1:]:
            settings, runs = last.settings, self.runs.get(last.settings, [])
            is_due = 0 < len(runs) < _MAX_RUNS and not (last.is_pruned or self.is_out(settings))
            if last.kept_workers and is_due and last.steady_s < last.start_s:
                yield settings

    def _entrants(self) -> Iterator[Settings]:
        best = max(self._means.values(), default=-math.inf)
        hopes = {settings: self._hope(settings) for settings in self._untried}
        yield from filter(None, [self.own_if_due()])
        promising = {}
        for settings, hope in hopes.items():
            likely = min(hope, self._beliefs[settings].mean)
            risk = self._risk(settings) if hope > best + _SURE_GAIN else 0.0
            if hope - risk > best + self._worth or likely - risk > best + _SURE_GAIN:
                promising[settings] = (hope + likely) / 2 - risk
        if promising:
            yield cheapest_tie(promising, TIE / 2)
        elif self.winner:
            yield from self._relief(self.winner)
            yield from self._much_cheaper(self.winner, best)

    def _hope(self, settings: Settings) -> float:
        """Return the highest log rate that is plausible for untried settings."""
        belief, model = self._beliefs[settings], self._space.model
        limits = [self._unstarved(one, settings) for one in self._measured]
        limit = min([model.attainable_samples_per_s(settings), *limits])
        return min(belief.mean + _OPTIMISM * belief.error, math.log(limit))

    def _unstarved(self, one: Measurement, settings: Settings) -> float:
        """Return a bound on the rate: more workers win back only the time spent waiting."""
        model, tried = self._space.model, one.settings
        is_alike = (tried.pin_memory, tried.env) == (settings.pin_memory, settings.env)
        is_alike &= tried.in_order == settings.in_order
        is_alike &= not one.is_disturbed or self._is_crowded
        if not (is_alike and 0 < tried.num_workers <= settings.num_workers):
            return math.inf
        if self._is_saturated(tried):  # and none of it, once the CPUs or the storage are
            gain = model.samples_per_s(settings) / model.samples_per_s(tried)
            return one.samples_per_s * gain * (1 + TIE)
        scale = model.attainable_samples_per_s(settings) / model.attainable_samples_per_s(tried)
        fed_share = max(1e-3, 1 - one.starved_share)
        return one.samples_per_s * (1 + one.relative_error) / fed_share * scale

    def _is_saturated(self, settings: Settings) -> bool:
        """Whether these workers, when busy, take all of the CPUs or all that storage gives."""
        model, workers = self._space.model, settings.num_workers
        cpu_load = workers * model.samples.cpu_s / model.samples.wall_s / model.cpus
        return cpu_load >= _SATURATED or model.slowdown(workers) >= SATURATED_STORAGE

    def _relief(self, winner: Settings) -> Iterator[Settings]:
        """Yield more workers, whatever was predicted, while the model starves and CPUs idle."""
        starved_share = min(one.starved_share for one in self.runs[winner])
        if not winner.num_workers or starved_share < _STARVED or self._is_saturated(winner):
            return
        more = [
            settings
            for settings in self._beliefs
            if settings.num_workers > winner.num_workers
            and (settings.batch_size, settings.pin_memory) == (winner.batch_size, winner.pin_memory)
        ]
        if more and not any(settings in self.runs for settings in more):
            wanted = _FEEDING_MARGIN * winner.num_workers / max(0.25, 1 - starved_share)
            yield min(more, key=lambda s: (abs(s.num_workers - wanted), -self._beliefs[s].mean))

    def _much_cheaper(self, winner: Settings, best: float) -> Iterator[Settings]:
        most = _WORTHWHILE_SAVING * winner.num_workers * (winner != self._own)
        fewer = sorted((s for s in self._untried if s.num_workers < most), key=cheapness)
        yield from islice((s for s in fewer if self._score(s) >= best - TIE / 2), 1)

    def _reruns(self) -> list[Settings]:
        """Return the winner and those that could still overtake it, the least measured first."""
        if not (winner := self.winner) or self._is_crowded:  # more runs would be no surer
            return []
        rivals = [
            settings
            for settings, mean in self._means.items()
            if settings != winner and not self.is_out(settings)
            if mean - self._means[winner] + _COULD_OVERTAKE * self._noise(settings, winner)
            > self._worth
        ]
        runs = self.runs[winner]
        is_precise = runs[0].relative_error <= _SURE_ERROR and runs[0].steady_s >= _SURE_AFTER_S
        is_sure = is_precise or (len(runs) > 1 and pooled(runs).relative_error <= 2 * _SURE_ERROR)
        due = [winner, *rivals] if rivals or not is_sure else []
        due = [settings for settings in due if len(self.runs[settings]) < _MAX_RUNS]
        return sorted(due, key=lambda settings: len(self.runs[settings]))
