"""Searching and confirming: from the cost model's predictions to one winner."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from autotune.decide import rates, selection, threads
from autotune.decide.costs import FORKED_WORKER_BYTES
from autotune.decide.faults import Fault, Origin
from autotune.decide.rates import Measurement
from autotune.decide.search import Outcome, Search
from autotune.decide.space import Space
from autotune.settings import Settings
from autotune.stages.bench import Bench, Faulted
from autotune.stages.logbook import Logbook
from autotune.stages.trials import Trials, Window

MAX_TRIALS = 15
_SEARCH_WINDOW, _CONFIRM_WINDOW, _BASELINE_WINDOW = (
    Window(0.7, 2.0),
    Window(1.2, 3.0),
    Window(0.5, 1.0),
)
_HOPELESS_SHARE = 0.6
_MAX_TURNS = 3
_PRECISE_ENOUGH = 0.03


class Unsafe(Exception):
    """No settings can avoid this fault."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.finding.message)
        self.fault = fault


class Contest:
    def __init__(
        self, bench: Bench, log: Logbook, search: Search, space: Space, trains_on_many_cores: bool
    ) -> None:
        self._bench, self._log, self._search = bench, log, search
        self._trains_on_many_cores = trains_on_many_cores
        self.space = space
        # What a script's placeholders were first filled with is not the user's choice.
        self.own = None if space.frozen_knobs else bench.workload.own_settings
        self.trials = Trials(bench, log)
        self.avoided: list[tuple[Settings, Fault]] = []
        self.confirmed: dict[Settings, list[Measurement]] = defaultdict(list)
        self._tried_thread_caps = False

    @property
    def measured(self) -> list[Measurement]:
        return self._search.measurements(self.space.base)

    def recall_outcomes(self) -> None:
        """Learn again from the trials of an interrupted search."""
        for outcome in self._search.outcomes():
            code = outcome.fault.finding.code if outcome.fault else "ok"
            self._log.add_trial(outcome.settings, code, outcome.measurement)
            if outcome.fault:
                self._narrow(outcome.fault, outcome.settings)

    def learn(self, fault: Fault, settings: Settings) -> None:
        """Rule out what would repeat the fault, or raise ``Unsafe`` if everything would."""
        fault = self.trials.place_blame(fault, settings)
        if fault.origin in (Origin.LOADING, Origin.TRAINER):
            raise Unsafe(fault)
        self._search.tell(Outcome(settings, fault=fault))
        self._narrow(fault, settings)

    def _narrow(self, fault: Fault, settings: Settings) -> None:
        self.avoided.append((settings, fault))
        self.space = self.space.after(fault, settings)

    def attempt(self, settings: Settings, window: Window = _SEARCH_WINDOW) -> Measurement | None:
        best = max(
            (m.samples_per_s for m in self.measured if self.space.is_safe(m.settings)), default=0
        )
        prune_below = _HOPELESS_SHARE * best if window is _SEARCH_WINDOW else 0.0
        try:
            measurement = self.trials.measure(settings, window, prune_below)
        except Faulted as faulted:
            self.learn(faulted.fault, settings)
            return None
        factor = self.space.model.uneven_shards_factor(settings)
        if not measurement.is_whole_epoch:
            measurement = replace(measurement, samples_per_s=measurement.samples_per_s * factor)
        self._search.tell(Outcome(settings, measurement))
        self._calibrate(settings)
        return measurement

    def _calibrate(self, settings: Settings) -> None:
        """Replace guesses in the cost model by what the trial showed."""
        model = self.space.model
        model = replace(model, epoch_samples=self.trials.stream_samples or model.epoch_samples)
        if settings.num_workers and model.forks(settings):
            workers = settings.num_workers * model.ranks_per_node
            each_bytes = self.trials.last_usage.worker_bytes // workers
            gained_bytes = each_bytes - FORKED_WORKER_BYTES - model.batch_bytes(settings)
            model = replace(model, reader_bytes=max(model.reader_bytes, gained_bytes))
        self.space = replace(self.space, model=model)

    def search(self) -> None:
        for _ in range(MAX_TRIALS):
            settings = self._search.ask(self.space)
            if settings is None:
                return
            if measurement := self.attempt(settings):
                self._try_thread_caps(measurement)

    def _try_thread_caps(self, free: Measurement) -> None:
        if self._tried_thread_caps or not threads.pools_are_busy(
            free.settings, free.pool_cpu_share
        ):
            return
        self._tried_thread_caps = True
        cure = threads.capped(free.settings, self._trains_on_many_cores)
        capped = self.attempt(cure, _CONFIRM_WINDOW)
        finding = capped and threads.oversubscription(
            rates.pooled([free]), rates.pooled([capped]), cure
        )
        if finding:
            self._log.find(finding)
            self.space = replace(self.space, base=replace(self.space.base, env=cure.env))

    def finalists(self) -> list[Settings]:
        found = selection.finalists(self.space, self.measured)
        own = self.own
        tried = {one.settings: one.samples_per_s for one in self.measured}
        if not (found and own in tried and self.space.is_safe(own) and self.space.is_asked(own)):
            return found
        is_close = tried[own] >= 0.9 * max(tried.get(settings, 0) for settings in found)
        return list(dict.fromkeys([*found, own])) if is_close else found

    def confirm(self) -> None:
        """Measure the finalists again, in turns: the best of many noisy trials is flattered."""
        finalists = self.finalists()
        # Reading in the trainer spoils it for workers, so those without any go last.
        with_workers = [settings for settings in finalists if settings.num_workers]
        without = [settings for settings in finalists if not settings.num_workers]
        for group in (with_workers, without):
            for turn in range(_MAX_TURNS):
                for settings in group[:: -1 if turn % 2 else 1]:
                    if self._needs_turn(settings, turn, finalists):
                        self._take_turn(settings, _CONFIRM_WINDOW)

    def _needs_turn(self, settings: Settings, turn: int, finalists: list[Settings]) -> bool:
        own = self.confirmed.get(settings, [])
        if not self.space.is_safe(settings) or len(own) > turn:
            return False
        if not own:
            return True
        estimate = rates.pooled(own)
        rivals = [
            rates.pooled(self.confirmed[s])
            for s in finalists
            if s != settings and self.confirmed.get(s)
        ]
        if not rivals:
            return estimate.relative_error > _PRECISE_ENOUGH and turn < 2
        best = max(rivals, key=lambda rival: rival.samples_per_s)
        gap = abs(math.log(estimate.samples_per_s / best.samples_per_s))
        noise = math.hypot(estimate.relative_error, best.relative_error)
        return gap < 1.5 * noise and noise > 1.5 * selection.TIE

    def _take_turn(self, settings: Settings, window: Window) -> None:
        if measurement := self.attempt(settings, window):
            self.confirmed[settings].append(measurement)

    def winner(self) -> Settings | None:
        """Judge by the confirming turns, or by the search where there was no time for them."""
        safe = {
            s: ms
            for s, ms in self.confirmed.items()
            if self.space.is_safe(s) and self.space.is_asked(s)
        }
        if not safe:
            return next(iter(self.finalists()), None)
        speeds = {settings: rates.pooled(turns).samples_per_s for settings, turns in safe.items()}
        return selection.winner(speeds, self.own)

    def turns_of(self, settings: Settings) -> list[Measurement]:
        """Return the least flattered measurements there are of these settings."""
        everything = [o.measurement for o in self._search.outcomes() if o.measurement]
        twin = replace(settings, persistent_workers=True)
        return (
            self.confirmed.get(settings)
            or [one for one in everything if one.settings == settings]
            or [one for one in self.measured if one.settings in (settings, twin)]
        )

    def measure_baseline(self, baseline: Settings, as_contender: bool = False) -> None:
        failed_before = baseline in self.space.banned or self.space.lacks(baseline)
        cannot_run = self._bench.reads_need_a_worker and not baseline.num_workers
        if not (failed_before or cannot_run or self.turns_of(baseline)):
            self.attempt(baseline, _SEARCH_WINDOW if as_contender else _BASELINE_WINDOW)
