"""The last stage, and all of `check`: a long training run in short, one check at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autotune.core.answers import TrialFailed
from autotune.core.errors import OutOfTime, UsageError
from autotune.core.finding import Cause, Origin, errors_in
from autotune.core.resources import RESOURCES, Owner, Usage
from autotune.core.sameness import Doubt, Keep
from autotune.stages.bad_samples import require_sound_setup
from autotune.stages.context import Context
from autotune.stages.rehearsal import epochs, growth, reading, result
from autotune.stages.rehearsal.data import StreamCheck
from autotune.stages.rehearsal.epochs import (
    Provisional,
    Result,
    Results,
    Skipped,
    causes_in,
    unconfirmed,
)
from autotune.stages.rehearsal.loader_growth import LoaderGrowth
from autotune.stages.rehearsal.sameness import SamenessCheck
from autotune.stages.rehearsal.samples import LabelCheck, SampleChecks
from autotune.stages.rehearsal.script_epochs import ScriptEpochs, runs_own_epochs
from autotune.tune.lengths import Longest
from autotune.wire.applying import OtherLoader
from autotune.wire.replies import Fingerprint
from autotune.wire.settings import Settings

_BUDGET_SHARE = 0.7  # of what is left, at most
_BUSY_HOST = 4  # times as long, that the same work may then take
# Shares of the allowance.
_SCRIPT_SHARE, _STARTS_SHARE, _MIN_LONG_EPOCH_SHARE, _REPLAY_SHARE = 0.5, 0.25, 0.4, 0.2
_COMPARISON_SHARE, _COMPARISONS = 0.04, 3  # for each read without workers, and how many are usual
_ONLY_WATCHED = Skipped(
    "the workers' data and slow leaks, the longest sample and the last batch: the script was only "
    "watched"
)


def require_own_epochs(context: Context) -> None:
    """Call this before the first rehearsal of a script that is only watched."""
    if not runs_own_epochs(context.setup):
        raise UsageError(
            "This script can be tested only in its own epochs, in which it may save files.",
            "Keep the write guard on and drop --no-whole-run, or pass --whole-run.",
        )
    context.log.tell("The script is only watched, with a new launch for each test. That is slower.")


class Rehearsal:
    """Short epochs, one long epoch, the checks of what they showed, and a script's own epochs."""

    def __init__(
        self,
        context: Context,
        settings: Settings,
        allowance_s: float,
        full: bool = False,
        longest: Longest | None = None,
        others: tuple[OtherLoader, ...] = (),
    ) -> None:
        setup, horizon = epochs.in_epochs(context.setup, settings)
        self._context = context = replace(context, setup=setup)
        self._settings, self._full, self._others = settings, full, others
        self._allowance_s = total_s = min(allowance_s, _BUDGET_SHARE * context.budget.left_s)
        least_s = context.pace.min_script_s
        self._script_s = max(least_s, _SCRIPT_SHARE * total_s)
        if setup.workload.script:
            self._allowance_s = max(total_s - self._script_s, min(total_s, least_s))
        self._seen = epochs.Observations(setup, settings, horizon, shapes_vary=bool(longest))
        self._epochs = epochs.EpochRunner(context, self._seen)
        self._long_epoch = reading.LongEpoch(self._epochs, full)
        self._samples = SampleChecks(context, self._seen, longest)
        self._sameness: SamenessCheck | None = None
        self._script: ScriptEpochs | None = None
        self._of_loader: list[Result] = []
        self._of_script: list[Result] = []
        self._is_cut_short = self._has_followed_growth = False

    def run(self) -> result.RehearsalResult:
        """Raises ``RehearsalCutShort`` if the budget ends first."""
        context, seen = self._context, self._seen
        if seen.setup.job.relaunch:
            self._of_loader.append(_ONLY_WATCHED)
            self._check_script(self._others, proves=True)
            return self._whole_result()
        self._collect(self._check_loader(), self._of_loader)
        earlier = causes_in(self._settled(self._of_loader))
        labels = LabelCheck(context, seen, self._full)
        self._collect(labels.run(earlier, self._samples.longest), self._of_loader)
        is_worth_it = all(map(_may_be_the_scripts, self._errors()))
        if seen.setup.workload.script and is_worth_it and not self._is_cut_short:
            self._check_script(self._others, proves=True)
        return self._whole_result()

    def with_other_loaders(self, others: tuple[OtherLoader, ...]) -> result.RehearsalResult:
        """Repeat the script's own epochs, with settings that have been shown to keep the data."""
        self._check_script(others, proves=False)
        return self._whole_result()

    def _check_script(self, others: tuple[OtherLoader, ...], proves: bool) -> None:
        times, self._of_script = (self._script_s, self._starting_s), []
        self._script = ScriptEpochs(
            self._context, self._seen, *times, self._full, self._sameness, others, proves
        )
        self._collect(self._script.run(), self._of_script)

    def _whole_result(self) -> result.RehearsalResult:
        if self._is_cut_short:
            raise result.RehearsalCutShort(self._result())
        return self._result()

    def _collect(self, results: Results, collected: list[Result]) -> None:
        try:
            for one in results:
                collected.append(one)
        except TrialFailed as failed:
            collected.append(failed.cause)
        except OutOfTime:
            self._is_cut_short = True

    def _errors(self) -> list[Cause]:
        """Leave out provisional ones, so that the other checks go on."""
        return errors_in(causes_in(self._settled(self._of_loader)))

    def _check_loader(self) -> Results:
        context, allowance_s, noted = self._context, self._allowance_s, []
        yield from reading.check_pickling(context, self._settings)
        declared = reading.declared_batches(context.setup, self._settings)
        yield from reading.check_evenness(self._seen, declared)
        try:
            noted = reading.start_epochs(self._epochs, _STARTS_SHARE * allowance_s)
        except TrialFailed as failed:
            if not self._seen.reports:
                require_sound_setup(context, failed.cause)
            if not self._long_epoch.can_skip(failed.cause):
                raise
            yield failed.cause
        comparing_s = _COMPARISONS * _COMPARISON_SHARE * allowance_s if noted else 0.0
        left_s = allowance_s - self._epochs.elapsed_s - comparing_s
        yield from self._run_long_epoch(max(left_s, _MIN_LONG_EPOCH_SHARE * allowance_s))
        if self._errors():
            return
        growth.replay_reads(self._epochs, _REPLAY_SHARE * allowance_s)
        growth.read_further(self._epochs, self._long_epoch.order())
        self._has_followed_growth = True
        yield from reading.check_second_epoch(self._epochs)
        self._start_remaining_epochs()
        yield from growth.check_views(self._seen)
        if noted:
            yield from self._check_sameness(noted)
        if not self._errors():
            yield from self._samples.check_longest()
        yield from self._samples.check_rereading()
        yield from self._samples.check_loss(has_errors=bool(self._errors()))

    def _run_long_epoch(self, allowance_s: float) -> Results:
        """Other programs may leave it too few reads to show a trend. Then begin it again."""
        seen, earlier = self._seen, len(self._seen.readings)
        yield from self._long_epoch.run(allowance_s)
        is_too_short = seen.is_host_busy and LoaderGrowth(seen).has_few_readings
        if is_too_short and not (self._full or self._errors()):
            self._epochs.forget_long_epoch(earlier)
            self._context.runner.restart(self._settings)
            yield from self._long_epoch.run(_BUSY_HOST * allowance_s)

    def _check_sameness(self, noted: list[list[Fingerprint]]) -> Results:
        context, long, settings = self._context, self._long_epoch, self._settings
        read_s = min(_COMPARISON_SHARE * self._allowance_s, context.pace.max_comparison_s)
        start_s = self._epochs.longest_wait_s + max(one.spawn_s for one in self._seen.reports)
        self._sameness = SamenessCheck(context, settings, noted, read_s, start_s)
        whole = None
        if context.setup.workload.splits_itself and settings.num_workers:
            whole = StreamCheck(context, self._seen, long.number, long.fingerprints)
        whole_s = math.inf if self._full else (self._allowance_s - self._epochs.elapsed_s) / 2
        yield from self._sameness.run(whole, whole_s)

    def _start_remaining_epochs(self) -> None:
        """A script of one rank does this in its own epochs, for all its loaders together."""
        seen = self._seen
        is_up_to_the_script = runs_own_epochs(seen.setup) and seen.setup.job.ranks == 1
        is_doomed = errors_in(cause for _, cause in LoaderGrowth(seen).causes())
        if self._settings.restarts_workers and not (is_up_to_the_script or is_doomed):
            reading.start_remaining_epochs(self._epochs, self._starting_s)

    @property
    def _starting_s(self) -> float:
        most_s = _BUDGET_SHARE * self._context.budget.left_s / 2
        usual_s = self._context.pace.epoch_starts_s * (_BUSY_HOST if self._seen.is_host_busy else 1)
        return most_s if self._full else min(most_s, usual_s)

    def _decided(self) -> Results:
        """Yield the results of the loader's checks, less those that the script has overruled."""
        deliveries = self._script.deliveries if self._script else None
        for one in self._of_loader:
            if not isinstance(one, Provisional):
                yield one
            elif self._seen.setup.workload.script and not (self._script or self._is_cut_short):
                yield unconfirmed(one.cause, "Another error ended the rehearsal")
            elif not (deliveries and deliveries.overrules(one, causes_in(self._of_script))):
                yield unconfirmed(one.cause) if self._lacks_script_epochs else one.cause

    def _doubts(self, results: list[Result]) -> list[Doubt]:
        doubts = [one for one in results if isinstance(one, Doubt)]
        deliveries = self._script.deliveries if self._script else None
        if self._seen.setup.workload.script and not (deliveries and deliveries.has_shown_epochs):
            reason = "what the script does to its dataset between epochs was not seen"
            doubts.append(Doubt(Keep.NO_PERSISTENCE, reason))
        if deliveries and deliveries.rebuilds_loader:  # so no worker lasts, whatever the setting
            of_lifetime = [one for one in doubts if one.keep in (Keep.LIFETIME, Keep.NO_RESTARTS)]
            doubts += [replace(one, keep=Keep.READER_KIND) for one in of_lifetime[:1]]
        if self._script and self._script.workers_grow and self._seen.setup.job.relaunch:
            doubts.append(Doubt(Keep.NO_PERSISTENCE, "the workers' memory grows with each epoch"))
        return doubts

    @property
    def _lacks_script_epochs(self) -> bool:
        """Whether the budget ended before a script showed what it frees after each epoch."""
        return self._is_cut_short and bool(self._seen.setup.workload.script)

    def _settled(self, of_loader: list[Result]) -> list[Result]:
        seen, script = self._seen, self._script
        freed = script.growth.freed_each_epoch if script and script.growth else ()
        known = result.Explanations(
            mutation=self._samples.mutation,
            wrong_fields=self._sameness.data.wrong_fields if self._sameness else frozenset(),
            script_failure=script.failure if script else None,
            failed_after_an_epoch=seen.session_steps > (seen.epoch_batches or math.inf),
            freed_each_epoch=None if self._lacks_script_epochs else freed,
        )
        return result.settle(of_loader, self._of_script, known)

    def _growth_results(self, grown: LoaderGrowth) -> Results:
        may_level_off = self._is_cut_short and not self._has_followed_growth
        for one, cause in grown.causes():
            may_be_freed = self._lacks_script_epochs and one.owner is not Owner.WORKERS
            yield unconfirmed(cause) if may_be_freed or may_level_off else cause
        yield from map(Skipped, grown.unproven_caches())

    def _peak(self) -> Usage:
        script, samples = self._script, self._samples
        peak = self._seen.peak.highest(samples.peak).highest(script.peak if script else Usage())
        on_device = [samples.device_bytes, *(one.device_bytes for one in self._seen.reports)]
        if script and script.report:
            on_device.append(script.report.device_bytes)
        return replace(peak, device_bytes=max(filter(None, on_device), default=0))

    def _predicted(self, grown: LoaderGrowth) -> Iterator[str]:
        survived, growth = self._samples.survived, self._script and self._script.growth
        if survived and survived.basis == "tail":
            yield "the longest sample"
        if growth and growth.has_projected_evaluation:
            yield "the evaluation's memory"
        if any(map(grown.projection.is_notable, grown.projection.rises)):
            yield "where rising memory ends"

    def _result(self) -> result.RehearsalResult:
        seen, results = replace(self._seen, peak=self._peak()), self._settled([*self._decided()])
        script, survived = self._script, self._samples.survived
        shown = (script.growth.emptied, script.growth.explained) if script and script.growth else ()
        grown = LoaderGrowth(seen, *shown)
        results += self._growth_results(grown)
        peak = seen.with_sampler(seen.peak) if seen.readings else seen.peak
        results += result.check_memory(seen, peak, survived, bool(errors_in(causes_in(results))))
        compared = self._sameness.data.samples_compared if self._sameness else 0
        state = self._sameness.state if self._sameness else None
        coverage = result.coverage(seen, compared, survived, script.report if script else None)
        if not errors_in(causes_in(results)):
            results += result.unmade_starts(seen, coverage, script.report if script else None)
        coverage = coverage.model_copy(update={"predicted": list(self._predicted(grown)) or None})
        projected = result.host_bytes_by_epoch(grown.projection, seen.setup.job.epochs)
        return result.RehearsalResult(
            findings=causes_in(results),
            skipped_checks=[one.what for one in results if isinstance(one, Skipped)],
            peak=peak,
            coverage=coverage,
            doubts=self._doubts(results),
            lost_cache=state.lost_cache if state else None,
            projected_host_bytes=projected if seen.readings else (),
            pool_cpu_share=seen.long_epoch.pool_cpu_share if seen.long_epoch else 0.0,
            longest=self._samples.longest,
            lengths=seen.lengths,
            script=script.rehearsed if script else None,
            lacks_worst_batch=result.lacks_worst_batch(seen, survived),
            lacks_optimizer_step=result.lacks_optimizer_step(
                seen, script.report if script else None
            ),
        )


def _may_be_the_scripts(cause: Cause) -> bool:
    """Whether a script's own epochs could explain it, and so are still worth running."""
    return (cause.origin is Origin.TRAINER or cause.code in RESOURCES) and cause.index is None
