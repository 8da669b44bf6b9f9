"""`check`: the rehearsal alone, on the file's settings, and whether they pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autotune.core import placeholders
from autotune.core.answers import TrialFailed
from autotune.core.config import Config, stated_settings
from autotune.core.errors import OutOfTime, UsageError
from autotune.core.finding import Cause, errors_in
from autotune.core.record import Measured, Record, Status
from autotune.core.run_plan import others_of, settings_under_run
from autotune.core.units import format_rate
from autotune.findings.habits import settings_differ
from autotune.findings.machines import machine_changed
from autotune.stages import control, without_loader
from autotune.stages.bad_samples import retry_without_workers, with_files
from autotune.stages.build_record import build_record, epoch_figures, trial_shares
from autotune.stages.context import Context
from autotune.stages.optimizer_batch import with_flags_for
from autotune.stages.rehearsal.rehearse import Rehearsal, require_own_epochs
from autotune.stages.rehearsal.result import NO_OPTIMIZER_STEP, RehearsalCutShort, RehearsalResult
from autotune.stages.search.own_loop import JobSettings, loop_after, rough_model
from autotune.stages.trials import Trials, Window
from autotune.tune import estimates, threads
from autotune.tune.epoch_time import RealRun, scaled, shares
from autotune.tune.estimates import Estimate, Measurement
from autotune.tune.loader_cost import RankHost
from autotune.wire.settings import Settings

_MAX_MEASUREMENTS = 3
_Measure = Callable[[Settings], Measurement]


@dataclass(frozen=True)
class Gate:
    """The options of `check` that say how much to rehearse, and what fails."""

    full: bool = False
    strict: bool = False
    max_slowdown: float | None = None
    uses_whole_budget: bool = False


def check_settings(context: Context, config: Config, gate: Gate) -> Record:
    return control.with_fallback("check", context, lambda one: _Check(one, config, gate).run())


class _Check:
    """Holds each stage's result, so that there is a record however far the run gets."""

    def __init__(self, context: Context, config: Config, gate: Gate) -> None:
        self._context, self._config, self._gate = context, config, gate
        self._settings: Settings | None = None
        self._rehearsal: RehearsalResult | None = None
        self._measurements: list[Measurement] = []
        self._findings: list[Cause | None] = []
        self._skipped: list[str] = []

    def run(self) -> Record:
        status: Status = "ok"
        notes = []
        try:
            self._run_stages()
            if self._rehearsal and self._rehearsal.lacks_optimizer_step:
                status = "inconclusive"
                notes += [] if errors_in(self._rehearsal.findings) else [NO_OPTIMIZER_STEP]
        except TrialFailed as failed:
            self._findings.append(failed.cause)
        except OutOfTime:
            status = "inconclusive"
            notes.append("The budget ended before the check did. Give a larger --budget.")
        results = (self._skipped, self._settings, self._rehearsal, self._measurements)
        findings = control.confirmed(self._context, [one for one in self._findings if one])
        findings = with_files(self._context, findings)
        record = build_record(
            "check", status, self._context, findings, notes, *results, **self._times()
        )
        failing = ("error", "warning") if self._gate.strict else ("error",)
        if any(finding.severity in failing for finding in record.findings):
            return record.model_copy(update={"status": "unsafe"})
        return record

    def _times(self) -> dict[str, Any]:
        """Return the fields of the record that say where the time goes."""
        setup, script = self._context.setup, self._rehearsal and self._rehearsal.script
        if script:
            host = RankHost(setup.host.cpus / setup.job.ranks_per_node, lambda settings: 0.0)
            real_run = RealRun(host, script.epochs, setup.job.steps_per_epoch)
            if epoch := scaled(script.times, script.loads, real_run, is_timed=False):
                return {"time_shares": shares([epoch]), "figures": epoch_figures([epoch])}
        if not self._measurements:
            return {}
        rate = estimates.pooled(self._measurements).samples_per_s / setup.job.ranks
        return {"time_shares": trial_shares(rate, self._measurements[-1].step_s_per_sample)}

    def _run_stages(self) -> None:
        self._context.log.begin("rehearse")
        self._context = context = self._context.started()
        if context.setup.workload.steps_alone:
            raise without_loader.refusal()
        if only_watches := context.setup.job.relaunch:
            require_own_epochs(context)
        self._settings = settings = self._settings_to_check()
        if size := settings.batch_size:
            self._context = context = with_flags_for(context, [size])
        self._findings.append(machine_changed(self._config.machine, context.setup.machine))
        self._findings.append(self._difference_from_script(settings))
        context.runner.restart(settings)
        result = self._rehearse(settings)
        errors = errors_in(result.findings)
        context.log.add_trial(settings, next(iter(errors), None))
        if only_watches:
            self._check_speed_of_loop(settings, result)
        elif not errors:
            self._check_speed(settings, threads.pools_are_busy(settings, result.pool_cpu_share))
        elif len(errors) == 1 and errors[0].code != "hang":  # a hang would cost another timeout
            retried = retry_without_workers(context, errors[0], settings)
            self._findings = [retried if one is errors[0] else one for one in self._findings]

    def _difference_from_script(self, settings: Settings) -> Cause | None:
        workload, job = self._context.setup.workload, self._context.setup.job
        own, script = workload.own_settings, workload.script
        if not (own and script):
            return None
        if job.is_started_by_run:
            own = settings_under_run(self._config, own, script)
        setup = self._context.setup
        accumulations = setup.own_accumulation, setup.accumulation(settings.batch_size)
        if placeholders.knobs(job.command):
            accumulations = (1, 1)
        stated = stated_settings(self._config)
        return settings_differ(own, settings, stated, script.location, accumulations)

    def _rehearse(self, settings: Settings) -> RehearsalResult:
        context, gate, pace = self._context, self._gate, self._context.pace
        on_cpu = context.setup.workload.device.kind == "cpu"
        allowance_s = pace.check_on_cpu_s if on_cpu else pace.check_on_accelerator_s
        if gate.uses_whole_budget:
            allowance_s = context.budget.left_s
        expected_s = min(allowance_s, context.budget.left_s)
        context.log.begin("rehearse", None if gate.full else expected_s)
        others = others_of(self._config)
        try:
            return self._keep(
                Rehearsal(context, settings, allowance_s, gate.full, others=others).run()
            )
        except RehearsalCutShort as cut:
            self._keep(cut.result)
            raise

    def _keep(self, result: RehearsalResult) -> RehearsalResult:
        self._rehearsal = result
        self._findings += result.findings
        self._skipped += result.skipped_checks
        return result

    def _settings_to_check(self) -> Settings:
        """Return the file's settings, completed by the loader's own or else torch's defaults."""
        workload, job = self._context.setup.workload, self._context.setup.job
        stated = stated_settings(self._config)
        if not workload.can_change_batch_size and stated.get("batch_size"):
            raise UsageError(
                "This loader forms its own batches (batch_sampler or batch_size=None).",
                "Remove dataloader.batch_size from the file.",
            )
        if job.start_method:
            stated.setdefault("multiprocessing_context", job.start_method)
        own = workload.own_settings or Settings(batch_size=1)
        settings = own.but(**stated).with_env(self._config.env)
        if workload.forced_persistence is not None:
            settings = settings.but(persistent_workers=workload.forced_persistence)
        if settings.pin_memory and not workload.device.can_pin:
            self._skipped.append("pinned memory: there is no accelerator to pin it for")
            return replace(settings, pin_memory=False)
        return settings

    def _check_speed(self, settings: Settings, pools_are_busy: bool) -> None:
        allowed = self._gate.max_slowdown
        if allowed is None and not pools_are_busy:
            return
        self._context.log.begin("measure")
        trials, pace = Trials(self._context), self._context.pace

        def measure(settings: Settings) -> Measurement:
            one = trials.measure(settings, Window(pace.min_speed_s, pace.max_speed_s))
            self._context.log.add_trial(settings, None, one)
            return one

        self._measurements.append(measure(settings))
        if allowed is not None:
            self._check_slowdown(measure, settings, allowed)
        if pools_are_busy:
            self._check_threads(measure, settings)

    def _check_speed_of_loop(self, settings: Settings, result: RehearsalResult) -> None:
        context, allowed = self._context, self._gate.max_slowdown
        if allowed is None or errors_in(result.findings):
            return
        if not (loop := loop_after(context, result, rough_model(context.setup, result.peak))):
            self._skipped.append("the speed: the script's loop could not be timed")
            return
        context.log.begin("measure")

        def measure(settings: Settings) -> Measurement:
            epoch = loop.measure(JobSettings(settings))
            return Measurement(settings, loop.samples_per_s(epoch), epoch.relative_error)

        self._measurements.append(measure(settings))
        self._check_slowdown(measure, settings, allowed)

    def _check_slowdown(self, measure: _Measure, settings: Settings, allowed: float) -> None:
        """Report a slowdown only if every measurement shows it: one slow one proves little."""
        measured, recorded = self._measurements, _recorded(self._config.measured)
        while estimates.is_slower(estimates.pooled(measured[-1:]), recorded, allowed):
            if len(measured) == _MAX_MEASUREMENTS:
                self._findings.append(_slowdown(estimates.pooled(measured), recorded, allowed))
                break
            measured.append(measure(settings))
        is_disturbed = any(one.is_disturbed for one in measured)
        self._findings.append(estimates.noisy(estimates.pooled(measured), is_disturbed))

    def _check_threads(self, measure: _Measure, settings: Settings) -> None:
        """Find out whether the workers are faster with their thread pools capped."""
        workload, measured = self._context.setup.workload, self._measurements
        capped = threads.capped(settings, workload.has_step and workload.device.kind == "cpu")
        if capped == settings:
            return
        under_cap = [measure(capped)]
        while True:
            rates = estimates.pooled(measured), estimates.pooled(under_cap)
            if len(under_cap) == _MAX_MEASUREMENTS or not threads.is_undecided(*rates):
                break
            measured.append(measure(settings))
            under_cap.append(measure(capped))
        self._findings.append(threads.oversubscription(*rates, capped))


def _recorded(measured: Measured) -> Estimate:
    assert measured.samples_per_s
    low, high = measured.interval or (0.0, 0.0)
    error = math.log(high / low) / 4 if 0 < low <= high else estimates.MIN_RELATIVE_ERROR
    return Estimate(measured.samples_per_s, error)


def _slowdown(now: Estimate, recorded: Estimate, allowed: float) -> Cause:
    lost = 1 - now.samples_per_s / recorded.samples_per_s
    return Cause(
        "slowdown",
        f"{format_rate(now.samples_per_s)} samples/s is {lost:.0%} slower than the "
        f"recorded {format_rate(recorded.samples_per_s)}, and {allowed:.0%} is allowed.",
        "Find what changed in the data, code or machine, or run `dltune profile` again.",
    )
