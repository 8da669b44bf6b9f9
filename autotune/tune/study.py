"""The Optuna study: the sampler that proposes each trial, and the list of those that have run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter

from autotune.core.finding import Cause
from autotune.core.secrets.records import masked_prose
from autotune.tune.estimates import Measurement, pooled
from autotune.tune.selection import TIE, Standings, cheapest_tie, cheapness
from autotune.wire.heartbeat import MAX_WORKERS
from autotune.wire.settings import Settings

_WORTH_A_TRIAL = 0.035  # a possible gain; it doubles over _PATIENCE_S of trials
_PATIENCE_S = 60.0
_SURE_GAIN = 0.025  # is worth a trial if it is expected, and not just possible
_COULD_OVERTAKE = 1.3  # standard errors
_MAX_RUNS = 3
_SURE_AFTER_S, _SURE_ERROR = 1.8, 0.03
_WORTHWHILE_SAVING = 0.8  # of the workers
_STARVED_SHARE, _MIN_FED_SHARE, _FEEDING_MARGIN = 0.05, 0.25, 1.1
_WAITING_SHARE = 0.1  # without workers, where a trial with them takes a new launch

# Zero stands for None. Optuna refuses distributions that change, so these are the widest.
PARAMETERS: dict[str, BaseDistribution] = {
    "batch_size": IntDistribution(0, 10**9),
    "num_workers": IntDistribution(0, MAX_WORKERS),
    "prefetch_factor": IntDistribution(0, 10**9),
    "pin_memory": CategoricalDistribution([False, True]),
    "persistent_workers": CategoricalDistribution([False, True]),
    "in_order": CategoricalDistribution([False, True]),
    "multiprocessing_context": CategoricalDistribution([None, "fork", "spawn", "forkserver"]),
    "env": CategoricalDistribution([False, True]),  # whether the thread caps apply
}
_OPTIONAL_NUMBERS = ("batch_size", "prefetch_factor")


def to_params(settings: Settings) -> dict[str, Any]:
    params = {name: getattr(settings, name) for name in PARAMETERS} | {"env": bool(settings.env)}
    return params | {name: params[name] or 0 for name in _OPTIONAL_NUMBERS}


def from_params(params: dict[str, Any], base: Settings) -> Settings:
    """``base`` gives what is not searched, and the thread caps."""
    numbers = {name: params[name] or None for name in _OPTIONAL_NUMBERS}
    return base.but(**params | numbers | {"env": base.env if params["env"] else ()})


class CostModelSampler(optuna.samplers.BaseSampler):
    """Samples all settings together, from the cost model as the trials have corrected it."""

    def __init__(self, standings: Callable[[], Standings]) -> None:
        self._standings = standings

    def proposal(self) -> Settings | None:
        """Return the settings most worth measuring, or None when none could change the answer."""
        standings = self._standings()
        due = [*_while_workers_live(standings), *_new_settings(standings), *_reruns(standings)]
        # Run num_workers=0 last: workers forked later would inherit its caches and open files.
        return min(due, key=lambda settings: not settings.num_workers, default=None)

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, BaseDistribution]:
        return PARAMETERS

    def sample_relative(self, *_: Any, **__: Any) -> dict[str, Any]:
        proposal = self.proposal()
        return to_params(proposal) if proposal else {}

    def sample_independent(self, *_: Any, **__: Any) -> Any:
        raise ValueError("Optuna asks this only if nothing was proposed, or it was out of range.")


def _worthwhile_gain(standings: Standings) -> float:
    spent_s = sum(one.duration_s for one in standings.measured)
    return _WORTH_A_TRIAL * (1 + min(1.0, spent_s / _PATIENCE_S))


def _while_workers_live(standings: Standings) -> Iterator[Settings]:
    """Yield the last settings again, if that is quicker than spawning for a rerun later."""
    for last in standings.measured[-1:]:
        settings, runs = last.settings, standings.runs.get(last.settings, [])
        is_due = 0 < len(runs) < _MAX_RUNS and not (last.is_pruned or standings.is_out(settings))
        if last.kept_workers and is_due and last.steady_s < last.start_s:
            yield settings


def _new_settings(standings: Standings) -> Iterator[Settings]:
    if own := standings.own_if_due():
        yield own
    if promising := _promising(standings):
        yield cheapest_tie(promising, TIE / 2)
    elif winner := standings.winner:
        yield from _more_workers(standings, winner)
        yield from _much_cheaper(standings, winner)


def _promising(standings: Standings) -> dict[Settings, float]:
    """Return the untried settings that could beat the best, each with an optimistic score."""
    best, worthwhile, promising = standings.best_score, _worthwhile_gain(standings), {}
    for settings in standings.untried:
        at_most = standings.best_case(settings)
        likely = min(at_most, standings.beliefs[settings].mean)
        risk = standings.risk(settings) if at_most > best + _SURE_GAIN else 0.0  # slow to compute
        if at_most - risk > best + worthwhile or likely - risk > best + _SURE_GAIN:
            promising[settings] = (at_most + likely) / 2 - risk
    return promising


def _more_workers(standings: Standings, winner: Settings) -> Iterator[Settings]:
    """Yield more workers, whatever was predicted, while the model waits and CPUs are idle."""
    starved_share = min(one.starved_share for one in standings.runs[winner])
    least_share = _STARVED_SHARE if winner.num_workers else _WAITING_SHARE
    if starved_share < least_share or standings.is_saturated(winner):
        return
    more = [
        settings
        for settings in standings.beliefs
        if settings.num_workers > winner.num_workers
        and (settings.batch_size, settings.pin_memory) == (winner.batch_size, winner.pin_memory)
    ]
    runs = [one for settings in more for one in standings.runs.get(settings, ())]
    # A disturbed trial does not show that more workers are no faster.
    is_answered = len(runs) >= 2 or not all(one.is_disturbed for one in runs)
    if (
        more := [settings for settings in more if settings not in standings.runs]
    ) and not is_answered:
        wanted = _FEEDING_MARGIN * winner.num_workers / max(_MIN_FED_SHARE, 1 - starved_share)
        yield min(more, key=lambda s: (abs(s.num_workers - wanted), -standings.beliefs[s].mean))


def _much_cheaper(standings: Standings, winner: Settings) -> Iterator[Settings]:
    """Yield far fewer workers than the winner has, if they should be as fast."""
    if winner == standings.own:
        return
    most, least_score = _WORTHWHILE_SAVING * winner.num_workers, standings.best_score - TIE / 2
    fewer = sorted((s for s in standings.untried if s.num_workers < most), key=cheapness)
    yield from islice((s for s in fewer if standings.score(s) >= least_score), 1)


def _reruns(standings: Standings) -> list[Settings]:
    """Return the winner and those that could still overtake it, the least measured first."""
    winner, scores = standings.winner, standings.scores
    if not winner or standings.is_always_disturbed:  # more runs would be no surer
        return []
    rivals = [
        settings
        for settings, score in scores.items()
        if settings != winner and not standings.is_out(settings)
        if score - scores[winner] + _COULD_OVERTAKE * standings.noise(settings, winner)
        > _worthwhile_gain(standings)
    ]
    runs = standings.runs[winner]
    is_precise = runs[0].relative_error <= _SURE_ERROR and runs[0].steady_s >= _SURE_AFTER_S
    is_sure = is_precise or (len(runs) > 1 and pooled(runs).relative_error <= 2 * _SURE_ERROR)
    due = [winner, *rivals] if rivals or not is_sure else []
    due = [settings for settings in due if len(standings.runs[settings]) < _MAX_RUNS]
    return sorted(due, key=lambda settings: len(standings.runs[settings]))


@dataclass(frozen=True)
class Trial:
    """Settings that were measured, or that failed."""

    settings: Settings
    measurement: Measurement | None = None
    cause: Cause | None = None


_SETTINGS, _MEASUREMENT = TypeAdapter(Settings), TypeAdapter[Any](Measurement | None)


def _restored(data: dict[str, Any]) -> Trial:
    cause = data["finding"] and Cause.from_data(data["finding"])
    measurement = _MEASUREMENT.validate_python(data["measurement"])
    return Trial(_SETTINGS.validate_python(data["settings"]), measurement, cause)


def _stored(trial: Trial) -> dict[str, Any]:
    return {
        "settings": _SETTINGS.dump_python(trial.settings, mode="json"),
        "measurement": _MEASUREMENT.dump_python(trial.measurement, mode="json"),
        "finding": trial.cause and trial.cause.to_data(masked_prose),
    }


class _Pruner(optuna.pruners.BasePruner):
    """Prunes a trial whose settings are slower than the fastest, beyond the noise."""

    def __init__(self, standings: Callable[[], Standings]) -> None:
        self._standings = standings

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return self._standings().is_out(_restored(trial.user_attrs["trial"]).settings)


class Study:
    def __init__(self, storage: BaseStorage | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.optuna = optuna.create_study(
            storage=storage,
            study_name="dltune-3",  # changes with what is kept, so that older journals are not read
            direction="maximize",
            load_if_exists=True,
        )
        self._asked: optuna.Trial | None = None
        # A trial that a killed search had enqueued would take the place of the next one.
        for _ in self.optuna.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self.optuna.tell(self.optuna.ask(), state=TrialState.FAIL)

    def judge_by(self, standings: Callable[[], Standings]) -> None:
        self._sampler = CostModelSampler(standings)
        self.optuna.sampler, self.optuna.pruner = self._sampler, _Pruner(standings)

    def ask(self, base: Settings) -> Settings | None:
        """Start a trial and return its settings, or return None when the search is over."""
        self._withdraw()
        if not self._sampler.proposal():  # Optuna's `ask` has no way to say so
            return None
        self._asked = self.optuna.ask(PARAMETERS)
        return from_params(self._asked.params, base)

    def _withdraw(self) -> None:
        """End a trial that was asked for, but not run."""
        if self._asked:
            self.optuna.tell(self._asked, state=TrialState.FAIL)
        self._asked = None

    def tell(self, trial: Trial) -> bool:
        """Record a trial, asked for or not, and say if it was pruned. A failure is a constraint."""
        params = to_params(trial.settings)
        if not (self._asked and self._asked.params == params):
            self._withdraw()
            self.optuna.enqueue_trial(params)
        running, self._asked = self._asked or self.optuna.ask(PARAMETERS), None
        running.set_user_attr("trial", _stored(trial))
        if set_constraint := getattr(running, "set_constraint", None):  # from Optuna 5
            set_constraint("fault", float(trial.cause is not None))
        rate = trial.measurement.samples_per_s if trial.measurement else 0.0
        running.report(rate, step=0)
        if is_pruned := bool(trial.measurement) and running.should_prune():
            self.optuna.tell(running, state=TrialState.PRUNED)
        else:
            self.optuna.tell(running, rate)
        return is_pruned

    def trials(self) -> list[Trial]:
        told = (one.user_attrs.get("trial") for one in self.optuna.get_trials(deepcopy=False))
        return [_restored(data) for data in told if data]

    def remember(self, key: str, value: Any) -> None:
        self.optuna.set_user_attr(key, value)

    def recall(self, key: str) -> Any:
        return self.optuna.user_attrs.get(key)
