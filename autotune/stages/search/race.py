"""The search's loop: ask the study for settings, run a trial, and tell it the result."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from autotune.core import placeholders
from autotune.core.answers import DEVICE_SHARE, Setup, TrialFailed
from autotune.core.finding import Cause, Origin
from autotune.core.sameness import Doubt
from autotune.stages.bad_samples import retry_without_workers
from autotune.stages.context import Context
from autotune.stages.rehearsal.sameness import known_doubts
from autotune.stages.search.probe import Probe
from autotune.stages.trials import Trials, Window
from autotune.tune import estimates, threads
from autotune.tune.batch_sizes import allowed_sizes
from autotune.tune.cost_model import CostModel
from autotune.tune.estimates import Measurement
from autotune.tune.pooling import BUSY_CPU_SHARE, Pool
from autotune.tune.selection import Standings
from autotune.tune.space import Space
from autotune.tune.study import Study, Trial
from autotune.wire.requests import CountShards
from autotune.wire.settings import Settings

_FIRST_WINDOW, _RERUN_WINDOW = Window(0.7, 2.0), Window(1.2, 3.0)
_BASELINE_WINDOW = Window(0.5, 1.0)
_MAX_BASELINE_S = 4.0  # to measure one that has lost
_MAX_TRIALS, _CHEAP_RERUN = 14, 0.25  # one on workers that were kept counts for less
_PRUNE_SHARE = 0.6  # of the best rate so far
_CONTENDER_SHARE = 0.7  # of the best prediction
_NEGLIGIBLE_RESTART_SHARE = 0.005  # of an epoch
_SHARD_COUNT_S, _MAX_BURST_S = 1.0, 15.0
_SLOW_LOAD_S = 1.0  # for a batch
_NEARBY = 1.2  # times as many workers
_DISAPPOINTING = 0.9  # of the predicted rate


def _with_headroom(space: Space, setup: Setup) -> Space:
    """Where the batch size is chosen for steps on the CPU, keep the room that a GPU would get."""
    is_on_cpu = setup.workload.has_step and setup.workload.device.kind == "cpu"
    if not (is_on_cpu and setup.step_limit_bytes and allowed_sizes(setup)[1:]):
        return space
    narrower = replace(space, step_limit_bytes=DEVICE_SHARE * setup.step_limit_bytes)
    return narrower if narrower.candidates() else space


class Race:
    """Runs the study's trials, and narrows the space of settings by what each one shows."""

    def __init__(self, context: Context, probe: Probe, study: Study) -> None:
        self._context, self._probe, self._study = context, probe, study
        job, own = context.setup.job, context.setup.workload.own_settings
        frozen_knobs = placeholders.frozen_knobs(job.command)
        self.space = Space(
            job=job,
            model=probe.model,
            limits=context.setup.limits,
            base=own or Settings(batch_size=None),
            batch_sizes=probe.batch_sizes,
            # A script with placeholders has no settings of its own: dltune filled them in.
            own=None if frozen_knobs else own,
            any_batch_size=probe.any_batch_size,
            frozen_knobs=frozen_knobs,
            can_spawn=probe.can_pickle,
            forced_persistence=context.setup.workload.forced_persistence,
            no_workers_fails=probe.reads_need_a_worker,
        )
        self.space = _with_headroom(self.space, context.setup)
        self.doubts: list[Doubt] = []  # including those that an option or a failure overrides
        self.add_doubts(known_doubts(context.setup.workload))
        self.trials = Trials(context, probe.model.samples.count, probe.warms_whole)
        self.avoided: list[tuple[Settings, Cause]] = []
        self.warned_of: list[tuple[Settings, Cause]] = []  # settings that were then given up
        self.oversubscription: Cause | None = None
        self._tried_thread_caps = self._keeps_own = False
        self._as_timed: list[Measurement] = []
        self._corrected: list[Measurement] = []  # for the luck of their short windows
        self._scouted_s: dict[int, float] = {}  # a sample's time, by the number of workers
        study.judge_by(self._standings)

    @property
    def measured(self) -> list[Measurement]:
        """The measurements that are comparable now that drop_last or thread caps may be on."""
        base, own = self.space.base, self.space.own
        return [
            replace(one, settings=replace(one.settings, drop_last=base.drop_last))
            for one in self._corrected
            if one.settings.env == base.env or one.settings == own
        ]

    def _standings(self) -> Standings:
        return Standings(self.space, self.measured)

    def _absorb(self, trial: Trial) -> None:
        """Narrow the space by a trial's failure, or correct the cost model by its measurement."""
        settings, measurement = trial.settings, trial.measurement
        if trial.cause:
            self.avoided.append((settings, trial.cause))
            self.space = self.space.after(trial.cause, settings)
        elif measurement:
            model = self.space.model.with_start(settings, measurement.start_s)
            epoch_samples = self.trials.seen_epoch_samples or model.epoch_samples
            space = replace(self.space, model=replace(model, epoch_samples=epoch_samples))
            self.space = space.with_worker_cost(settings, measurement.worker_bytes)
            self._as_timed.append(measurement)
            self._pool_load_times()

    def _pool_load_times(self) -> None:
        """Correct the cost model, and each measurement, by the load times of all trials."""
        quiet = {one.settings for one in self._as_timed if not one.is_disturbed}
        kept = [one for one in self._as_timed if not (one.is_disturbed and one.settings in quiet)]
        pool = Pool(replace(self._probe.model, shards=self.space.model.shards), kept)
        self.space = replace(self.space, model=pool.corrected(self.space.model, self._scouted_s))
        self._corrected = list(map(pool.without_luck, kept))

    def resume(self) -> None:
        """Learn again from the trials of an interrupted search."""
        for trial in self._study.trials():
            earlier = trial.measurement and replace(trial.measurement, duration_s=0.0)
            self._context.log.add_trial(trial.settings, trial.cause, earlier)
            self._absorb(trial)

    def begin(self) -> None:
        """Do what needs reads in the trainer while the probe's process lives, to save a launch."""
        model, runner, own = self.space.model, self._context.runner, self.space.own
        predicted = {s: model.samples_per_s(s) for s in self.space.candidates()}
        without_workers = (settings for settings in predicted if not settings.num_workers)
        alone = max(without_workers, key=model.samples_per_s, default=None)
        if alone and (
            predicted[alone] >= _CONTENDER_SHARE * max(predicted.values())
            or model.one_thread_would_do(alone)  # later, it would need another environment
        ):
            self.run_trial(own if own and not own.num_workers and self.space.allows(own) else alone)
        if self._context.setup.workload.splits_itself:
            with contextlib.suppress(TrialFailed):
                shards = runner.run(CountShards(_SHARD_COUNT_S)).reply
                self.space = replace(self.space, model=replace(self.space.model, shards=shards))
            runner.stop()

    def learn(self, cause: Cause, settings: Settings) -> None:
        """Rule out the settings that would fail alike, or raise ``TrialFailed`` if all would."""
        cause = retry_without_workers(self._context, cause, settings)
        if cause.origin in (Origin.LOADING, Origin.TRAINER):
            raise TrialFailed(cause)
        self._absorb(trial := Trial(settings, cause=cause))
        self._study.tell(trial)

    def add_doubts(self, doubts: Iterable[Doubt]) -> None:
        self.doubts += [one for one in doubts if one not in self.doubts]
        self.space = self.space.with_doubts(self.doubts)

    def adopt_sizes(self, probe: Probe) -> None:
        """Go on with the batch sizes of a probe that has been repeated on longer samples."""
        largest = max(probe.batch_sizes)
        self.space = replace(self.space, batch_sizes=probe.batch_sizes, max_batch_size=largest)

    def run_trial(self, settings: Settings, window: Window = _FIRST_WINDOW) -> Measurement | None:
        rates = [one.samples_per_s for one in self.measured if self.space.is_safe(one.settings)]
        prune_below = _PRUNE_SHARE * max(rates, default=0) if window is _FIRST_WINDOW else 0.0
        from_cold, bursts = self._can_time_from_cold(settings), self._burst_batches(settings)
        try:
            measurement = self.trials.measure(settings, window, prune_below, from_cold, bursts)
        except TrialFailed as failed:
            self.learn(failed.cause, settings)
            return None
        factor = self.space.model.uneven_shards_factor(settings)
        if not measurement.is_whole_epoch:
            measurement = replace(measurement, samples_per_s=measurement.samples_per_s * factor)
        self._absorb(trial := Trial(settings, measurement))
        is_pruned = self._study.tell(trial) or measurement.is_pruned
        self._context.log.add_trial(settings, None, replace(measurement, is_pruned=is_pruned))
        return measurement

    def _burst_batches(self, settings: Settings) -> float:
        """A trial covers whole bursts, unless one takes very long."""
        model = self.space.model
        batches = model.burst_batches(settings)
        samples = batches * max(1, settings.num_workers) * model.batch_samples(settings)
        burst_s = model.ranks * samples / model.samples_per_s(settings)
        return batches if burst_s < _MAX_BURST_S else 0.0

    def _can_time_from_cold(self, settings: Settings) -> bool:
        """Whether a trial need not start its workers beforehand.

        That is so if an epoch is very long, or if every epoch spawns them anyway.
        """
        model = self.space.model
        start_s = model.start_s(settings) + 1.0  # the cost model knows this least well
        epoch_s = model.ranks * model.epoch_samples / model.attainable_samples_per_s(settings)
        is_alike = start_s < _NEGLIGIBLE_RESTART_SHARE * epoch_s
        if not model.forks(settings):
            is_alike = bool(settings.num_workers) and not settings.persistent_workers
        return is_alike and self._context.setup.workload.has_length and not self._probe.warms_whole

    def run(self, expected_left_s: float) -> None:
        """Measure what the study proposes, until nothing could change the answer."""
        for earlier in self.measured:  # of an interrupted search
            self._try_thread_caps(earlier)
        trials_left: float = _MAX_TRIALS
        while trials_left > 0 and (settings := self._study.ask(self.space.base)):
            if self._needs_scouting(settings) and not self._survives_scouting(settings):
                continue
            is_rerun = any(one.settings == settings for one in self.measured)
            is_cheap = is_rerun and self.trials.keeps_workers(settings)
            trials_left -= _CHEAP_RERUN if is_cheap else 1
            self._context.log.begin("confirm" if is_rerun else "search", expected_left_s)
            if measured := self.run_trial(settings, _RERUN_WINDOW if is_rerun else _FIRST_WINDOW):
                self._try_thread_caps(measured)

    def _needs_scouting(self, settings: Settings) -> bool:
        """Whether to time a few reads first: if storage thrashes, a trial would take minutes."""
        model, workers, samples = self.space.model, settings.num_workers, self.space.model.samples
        waits = workers * samples.cpu_s / samples.wall_s < BUSY_CPU_SHARE * model.cpus
        is_slow = workers > 1 and model.load_s(settings, workers) > _SLOW_LOAD_S
        known = {*self._scouted_s, *(one.settings.num_workers for one in self.measured)}
        is_known = any(
            workers <= _NEARBY * count
            and (count <= _NEARBY * workers or model.slowdown(max(1, count)) < _NEARBY)
            for count in known
        )
        workload = self._context.setup.workload
        can_thin = workload.can_replay and workload.forms_batches and model.forks(settings)
        return waits and is_slow and can_thin and not is_known

    def _survives_scouting(self, settings: Settings) -> bool:
        """Time a few reads in all workers at once, and say if they still deserve a trial."""
        promised = self.space.model.samples_per_s(settings)
        try:
            self._scouted_s[settings.num_workers] = self.trials.scout(settings) or 0.0
        except TrialFailed as failed:
            self.learn(failed.cause, settings)
            return False
        self._pool_load_times()
        return self.space.model.samples_per_s(settings) > _DISAPPOINTING * promised

    def give_own_settings_their_run(self) -> None:
        """Measure them if the search ended first: they are never replaced on a guess."""
        if own := self._standings().own_if_due():
            self.run_trial(own)

    def _try_thread_caps(self, free: Measurement) -> None:
        if self._tried_thread_caps:
            return
        model = self.space.model
        is_crowded = threads.step_is_crowded(model, free)
        pools_are_busy = threads.pools_are_busy(free.settings, free.pool_cpu_share)
        if not (is_crowded or pools_are_busy):
            return
        self._tried_thread_caps = True
        capped = threads.with_one_step_thread(free.settings) if is_crowded else free.settings
        if pools_are_busy:
            capped = threads.capped(capped, model.step_uses_many_cores)
        if not (under_cap := self.run_trial(capped, _RERUN_WINDOW)):
            return
        before, after = estimates.pooled([free]), estimates.pooled([under_cap])
        self.oversubscription = threads.oversubscription(before, after, capped)
        if self.oversubscription or (is_crowded and threads.is_no_slower(free, under_cap)):
            self.space = replace(self.space, base=replace(self.space.base, env=capped.env))

    def keep_own(self) -> None:
        """Let the user's own settings win, for as long as nothing rules them out."""
        self._keeps_own = True
        if (own := self.space.own) and not any(one.settings == own for one in self.measured):
            self.run_trial(own, _BASELINE_WINDOW)

    def winner(self) -> Settings | None:
        """Return the winner, without persistence if that saves it no time.

        Trials use persistent workers, as they are never slower. New ones free leaks, though.
        """
        standings, space = self._standings(), self.space
        if self._keeps_own and standings.own in standings.runs:
            return standings.own
        if not (winner := standings.winner) or winner == space.own:
            return winner
        restarting = replace(winner, persistent_workers=False)
        is_free = "persistent_workers" not in space.frozen_knobs and space.allows(restarting)
        is_negligible = standings.runs[winner][-1].restart_share < _NEGLIGIBLE_RESTART_SHARE
        return restarting if is_free and is_negligible and self.epoch_samples(winner) else winner

    def epoch_samples(self, settings: Settings) -> int | None:
        size, setup = self.space.model.batch_samples(settings), self._context.setup
        known = estimates.epoch_samples(setup.job, setup.workload, size)
        return known or self.trials.seen_epoch_samples

    def measurements_of(self, settings: Settings) -> list[Measurement]:
        """Return their measurements, or else those of their persistent twin."""
        twins = (settings, replace(settings, persistent_workers=True))
        own = [one for one in self._corrected if one.settings == settings]
        return own or [one for one in self.measured if one.settings in twins]

    def baseline(self, pick: Settings) -> Settings:
        """Return the user's own settings, or else torch's defaults at the chosen batch size."""
        defaults = Settings(pick.batch_size, drop_last=pick.drop_last)
        frozen = {name: getattr(pick, name) for name in self.space.frozen_knobs}
        return self.space.own or defaults.but(**frozen)

    @property
    def model(self) -> CostModel:
        return self.space.model

    @property
    def stream_samples(self) -> int | None:
        return self.trials.seen_epoch_samples

    def may_keep(self, own: Settings) -> bool:
        """No short epoch can gain from a cache that persistent workers keep."""
        return own == self.space.own and self.space.allows(own) and not self.space.kept_cache

    def can_run(self, settings: Settings) -> bool:
        needs_workers = self._probe.reads_need_a_worker and not settings.num_workers
        return not (settings in self.space.banned or self.space.lacks(settings) or needs_workers)

    def measure_baseline(self, baseline: Settings) -> None:
        """Measure a baseline that has had no trial, unless that would take long."""
        model = self.space.model
        round_samples = max(1, baseline.num_workers) * model.batch_samples(baseline) * model.ranks
        needed_s = model.start_s(baseline) + 4 * round_samples / model.samples_per_s(baseline)
        is_due = self.can_run(baseline) and not self.measurements_of(baseline)
        if is_due and needed_s < _MAX_BASELINE_S:
            self.run_trial(baseline, _BASELINE_WINDOW)
