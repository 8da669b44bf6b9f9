"""The Optuna study: the only list of a race's trials, kept in a journal if there is one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState
from pydantic import PlainSerializer, TypeAdapter

from autotune.core.finding import Finding
from autotune.core.secrets.records import masked_finding
from autotune.tune.estimates import Measurement
from autotune.tune.selection import Standings
from autotune.wire.heartbeat import MAX_WORKERS
from autotune.wire.settings import Settings

# Zero stands for None. Optuna refuses distributions that change, so these are the widest.
_KNOBS: dict[str, BaseDistribution] = {
    "batch_size": IntDistribution(0, 10**9),
    "num_workers": IntDistribution(0, MAX_WORKERS),
    "prefetch_factor": IntDistribution(0, 10**9),
    "pin_memory": CategoricalDistribution([False, True]),
    "persistent_workers": CategoricalDistribution([False, True]),
    "in_order": CategoricalDistribution([False, True]),
    "multiprocessing_context": CategoricalDistribution([None, "fork", "spawn", "forkserver"]),
}


@dataclass(frozen=True)
class Trial:
    settings: Settings
    measurement: Measurement | None = None
    # With its unstored fields. Older pydantic needs a signature, which `dict` itself lacks.
    finding: Annotated[Finding, PlainSerializer(lambda one: dict(one))] | None = None


_TRIAL = TypeAdapter(Trial)
# Turns a study's trials into standings, in the space that the race has narrowed so far.
Judge = Callable[[list[Trial]], Standings]


def _params(settings: Settings) -> dict[str, Any]:
    params = {name: getattr(settings, name) for name in _KNOBS}
    return params | {name: params[name] or 0 for name in ("batch_size", "prefetch_factor")}


def _trials(study: optuna.Study) -> list[Trial]:
    told = (trial.user_attrs.get("trial") for trial in study.get_trials(deepcopy=False))
    return [_TRIAL.validate_python(trial) for trial in told if trial]


class RaceSampler(optuna.samplers.BaseSampler):
    """Proposes the next entrant or rerun, from the study's trials and the surrogate."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.proposal: Settings | None = None

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        is_enqueued = "fixed_params" in trial.system_attrs
        self.proposal = None if is_enqueued else self._judge(_trials(study)).next_trial()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return _KNOBS if self.proposal else {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return _params(self.proposal) if self.proposal else {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self.sample_relative(study, trial, _KNOBS)[param_name]


class RacePruner(optuna.pruners.BasePruner):
    """Prunes a trial whose settings have dropped out of the race."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        settings = _TRIAL.validate_python(trial.user_attrs["trial"]).settings
        return self._judge(_trials(study)).is_out(settings)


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

    def judge_by(self, judge: Judge) -> None:
        self._sampler = RaceSampler(judge)
        self.optuna.sampler, self.optuna.pruner = self._sampler, RacePruner(judge)

    def ask(self) -> Settings | None:
        """Return the next settings to measure, or None when the race is over."""
        self._withdraw()
        self._asked = self.optuna.ask()
        if not (settings := self._sampler.proposal):
            self._withdraw()
        return settings

    def _withdraw(self) -> None:
        if self._asked:
            self.optuna.tell(self._asked, state=TrialState.FAIL)
        self._asked = None

    def tell(self, trial: Trial) -> bool:
        """Record a trial, asked for or not, and say if it was pruned. A failure is a constraint."""
        if not (self._asked and self._sampler.proposal == trial.settings):
            self._withdraw()
            self.optuna.enqueue_trial(_params(trial.settings))
        running, self._asked = self._asked or self.optuna.ask(), None
        for name, knob in _KNOBS.items():
            if isinstance(knob, IntDistribution):
                running.suggest_int(name, knob.low, knob.high)
            elif isinstance(knob, CategoricalDistribution):
                running.suggest_categorical(name, knob.choices)
        kept = replace(trial, finding=trial.finding and masked_finding(trial.finding))
        running.set_user_attr("trial", _TRIAL.dump_python(kept, mode="json"))
        if set_constraint := getattr(running, "set_constraint", None):  # from Optuna 5
            set_constraint("fault", float(trial.finding is not None))
        rate = trial.measurement.samples_per_s if trial.measurement else 0.0
        running.report(rate, step=0)
        if is_pruned := bool(trial.measurement) and running.should_prune():
            self.optuna.tell(running, state=TrialState.PRUNED)
        else:
            self.optuna.tell(running, rate)
        return is_pruned

    def trials(self) -> list[Trial]:
        return _trials(self.optuna)

    def remember(self, key: str, value: Any) -> None:
        self.optuna.set_user_attr(key, value)

    def recall(self, key: str) -> Any:
        return self.optuna.user_attrs.get(key)
