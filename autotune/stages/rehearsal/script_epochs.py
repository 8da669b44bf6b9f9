"""The last part of a script's rehearsal: its own epochs, each shortened to a few batches."""

import math
import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from autotune.core import placeholders
from autotune.core.answers import Answer, Setup, TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime, headline
from autotune.core.finding import Cause, Origin, Stall, loader_name, loader_words
from autotune.core.resources import HOST_MEMORY, RESOURCES, SHARED_MEMORY, Owner, Usage
from autotune.core.units import counted, format_size
from autotune.findings import habits, held_back
from autotune.findings.deliveries import Deliveries
from autotune.findings.growth import slope_of
from autotune.findings.ranks import unequal_steps
from autotune.findings.worker_proof import doubts_of, is_unsplit
from autotune.stages.context import Context
from autotune.stages.rehearsal.epochs import Observations, Result, Results, Skipped
from autotune.stages.rehearsal.result import RehearsedScript, ran_out
from autotune.stages.rehearsal.sameness import SamenessCheck
from autotune.stages.rehearsal.script_deliveries import ScriptDeliveries
from autotune.stages.rehearsal.script_growth import ScriptGrowth
from autotune.wire.applying import OtherLoader
from autotune.wire.frames import arose_in_whole_run
from autotune.wire.heartbeat import Phase
from autotune.wire.replies import NonFinite, RankError
from autotune.wire.script_epochs import LoaderUse, RunScript, ScriptReport

# Primes, so that no epoch ends on a round step number. Up to 11, so that `len(loader) // 10` is
# not zero.
_EPOCH_STEPS: tuple[int, ...] = (3, 5, 7, 11)
_RANKS_STEPS, _MIN_EPOCHS = (*_EPOCH_STEPS, 17, 29, 47, 71, 101, 151, 251), 6
_OTHER_BATCHES, _SURVEY_SHARE = 4, 0.15
_WHOLE_EPOCHS_TIME = 1.5  # times that of the shortened ones
_LONGER = 5  # times as many batches, to find out whether an error came from the shortening
_WHAT = "the script's validation, saving and other work between epochs"
_DOUBT = "Shortened epochs may be the cause: longer ones did not get that far in time."
# A short epoch can cause these: a lone class in a metric, an empty range, a schedule of no steps.
_LENGTH_ERRORS = re.compile(
    r"SystemExit|StopIteration|Misconfiguration"
    r"|(Value|Index|Assertion|ZeroDivision|UnboundLocal|Key)Error|RuntimeError.*(size|shape|empty|Stop)"
)


def runs_own_epochs(setup: Setup) -> bool:
    job = setup.job
    is_guarded = job.write_guard or "scratch" in placeholders.used(job.command)
    return bool(setup.workload.script and (is_guarded if job.whole_run is None else job.whole_run))


def _first_plan(context: Context, seen: Observations, max_s: float, full: bool) -> RunScript:
    job, settings = seen.setup.job, seen.settings
    batch_s = min((one.last_step_s for one in seen.reports if one.last_step_s), default=0.0)
    batch_s = batch_s or seen.setup.workload.batch_s or 0.0
    epoch_s, choices = context.pace.script_epoch_s, _EPOCH_STEPS
    if job.ranks > 1:  # use all the time for steps, since one rank may leave out a rare one
        epoch_s, choices = max(epoch_s, max_s / 2 / max(_MIN_EPOCHS, job.epochs)), _RANKS_STEPS
    if (per_step := seen.setup.step_batches(settings.batch_size)) > 1:
        choices = (2, *choices)
    in_time = (n for n in choices if n * batch_s * per_step <= epoch_s)
    batches = per_step * max(in_time, default=choices[0])
    if per_step > 1:  # leave time for whole optimizer steps, and for what follows them
        max_s = max(max_s, min(batches * batch_s, context.budget.left_s / 4))
    plan = RunScript(
        settings, max_s, job.epochs, batches, _OTHER_BATCHES, _SURVEY_SHARE * max_s, full
    )
    if not (uneven := seen.batches_by_rank):
        return plan
    if max(uneven) * batch_s <= max_s / 2:  # the loop may count on the real lengths
        return replace(plan, batches=None)
    return replace(plan, extra_batches=tuple(2 * per_step * (n > min(uneven)) for n in uneven))


class ScriptEpochs:
    """``sameness`` is what is known of the tuned loader's workers.

    ``proves`` asks whether the settings of the ``others`` keep their data.
    """

    def __init__(
        self,
        context: Context,
        seen: Observations,
        max_s: float,
        starting_s: float,
        full: bool,
        sameness: SamenessCheck | None,
        others: tuple[OtherLoader, ...] = (),
        proves: bool = False,
    ) -> None:
        self._context, self._seen, self._sameness = context, seen, sameness
        plan = _first_plan(context, seen, min(max_s, context.budget.left_s / 4), full)
        marks = tuple(one.mark for one in others if proves)
        self._plan = replace(plan, starting_s=starting_s, others=others, proves=marks)
        if seen.setup.job.relaunch:  # so no loader is read but by the script
            self._plan = replace(self._plan, survey_s=0.0, starting_s=0.0)
        self.workers_grow = False
        self.rehearsed: RehearsedScript | None = None
        self.deliveries: ScriptDeliveries | None = None
        self.peak = Usage()
        self.report: ScriptReport | None = None
        self.failure: Cause | None = None  # that ended the script
        self.growth: ScriptGrowth | None = None

    def run(self) -> Results:
        if not runs_own_epochs(self._seen.setup):
            yield Skipped(f"{_WHAT} (--whole-run)")
            return
        self._context.log.doing("the script's own epochs, shortened")
        try:
            answer = yield from self._run_script()
        except GuardRefused as refused:
            yield Skipped(f"{_WHAT}: it was held back")
            yield held_back.as_warning(refused)
            return
        self.peak = answer.peak
        if not ((report := answer.script) and 0 in report.loaders):
            return
        self.report = report
        ends, floor = [row for row in answer.readings if row.epoch], HOST_MEMORY.floors.script
        self.workers_grow = bool(slope_of(ends, HOST_MEMORY.owners[Owner.WORKERS], "epoch", floor))
        yield from self._of_deliveries(answer, report)
        yield from self._habits(report)
        yield from self._full_queues(answer, report)
        if not answer.symptom:
            epochs = report.epochs_ended if report.is_at_exit else self._seen.setup.job.epochs
            timed = report.times, answer.loads, answer.peak, max(1, epochs)
            self.rehearsed = RehearsedScript(self._plan, *timed)
            yield from map(Skipped, _not_reached(report))
            yield from _of_other_loaders(self._plan, report)
        if not answer.symptom or ran_out(self.failure):
            self.growth = ScriptGrowth(
                self._context, self._seen, replace(self._plan, starting_s=0.0), answer
            )
            yield from self.growth.run()
            if not (self.growth.explained or answer.symptom):
                yield from self._whole_epochs(report.loaders[0])

    def _whole_epochs(self, use: LoaderUse) -> Results:
        """A generator between the loader and the loop ends otherwise when the loader is cut short.

        So run a few epochs as they really are, if they are short enough.
        """
        seen, plan = self._seen, self._plan
        step_s = min((one.last_step_s for one in seen.reports if one.last_step_s), default=0.0)
        if not (use.is_behind_a_generator and use.cut_to and use.batches and step_s):
            return
        assert seen.setup.workload.script
        steps = use.batches / seen.setup.workload.script.batches_per_step
        if _MIN_EPOCHS * steps * step_s > _WHOLE_EPOCHS_TIME * plan.max_s:
            return
        self._context.log.doing("the script's own epochs, whole")
        epochs = min(plan.max_epochs, _MIN_EPOCHS)
        max_s = min(2 * _WHOLE_EPOCHS_TIME * plan.max_s, self._context.budget.left_s / 4)
        plan = replace(plan, batches=None, max_s=max_s, max_epochs=epochs)
        plan = replace(plan, survey_s=0.0, starting_s=0.0)
        try:
            answer = self._context.runner.run(plan)
            answer = replace(answer, script=answer.reply)
        except TrialFailed as failed:
            answer = failed.so_far
            yield self._judged(failed.cause, answer)
        if answer.script and 0 in answer.script.loaders:
            yield from ScriptGrowth(self._context, seen, plan, answer).run()

    def _run_script(self) -> Generator[Result, None, Answer[Any]]:
        """Return the last run. Repeat one that fails in a way that short epochs could cause."""
        earlier: Cause | None = None
        while True:
            try:
                answer: Answer[Any] = self._context.runner.run(self._plan)
                break
            except OutOfTime:
                if earlier:
                    yield earlier.but(severity="warning").with_remark(_DOUBT)
                raise
            except TrialFailed as failed:
                longer = self._longer_plan(failed.cause, failed.so_far)
                if not longer or (earlier and _is_same_error(earlier, failed.cause)):
                    yield self._judged(failed.cause, failed.so_far)
                    return failed.so_far
                self._context.log.doing("it failed: checking whether short epochs are the cause")
                self._plan, earlier = longer, failed.cause
        report = answer.reply
        if earlier and not report.has_ended and report.epochs_ended < (earlier.epoch or 0):
            yield earlier.but(severity="warning").with_remark(_DOUBT)
        return replace(answer, script=report)

    def _longer_plan(self, cause: Cause, answer: Answer[Any]) -> RunScript | None:
        """Return a plan that shortens less, if the shortening could have caused this."""
        plan, report = self._plan, answer.script
        was_cut = not (report and answer.steps) or any(u.cut_to for u in report.loaders.values())
        if not (plan.batches and was_cut and _could_be_of_short_epochs(cause)):
            return None
        if not (answer.steps or plan.keeps_length):  # the script has checked len(loader)
            return replace(plan, keeps_length=True)
        uncut = replace(plan, batches=None, other_batches=None, survey_s=0.0)
        if plan.other_batches is None or "StopIteration" in _error(cause):
            return uncut
        max_s = min(2 * plan.max_s, self._context.budget.left_s / 4)
        return replace(uncut, batches=_LONGER * plan.batches, max_s=max_s)

    def _judged(self, cause: Cause, answer: Answer[Any]) -> Cause | Skipped:
        """Return what a failure in these short epochs means for the real run."""
        if (
            cause.code == "script-error"
            and cause.raised
            and arose_in_whole_run(cause.raised.frames)
        ):
            return Skipped(f"{_WHAT}: dltune could not shorten it. {cause.finding().message}")
        stall = cause.symptom if isinstance(cause.symptom, Stall) else None
        if stall and stall.process.phase is Phase.BETWEEN and stall.state == "spinning":
            return Skipped(f"what follows {cause.location}: the script was still computing there")
        rows = ScriptDeliveries(Deliveries(answer.deliveries), None, self._seen.setup.job.epochs)
        if stale := rows.explaining(cause):
            cause = stale
        elif cause.code == "hang" and (uneven := self._seen.batches_by_rank) and self._plan.batches:
            cause = cause.with_remark(
                f"Its real epoch has {min(uneven):,} batches, and another's more."
            )
        elif (other := answer.other_loader) and other.is_unreached:
            cause = cause.but(severity="warning", epoch=None)
            cause = cause.with_remark("The script had not yet used that loader.")
        elif cause.index is not None and not answer.loader and not cause.restart_epoch:
            # If it read well before, this epoch is the cause. Otherwise it fails in the first.
            was_read = self._seen.saw_whole_epoch and cause.origin is Origin.LOADING
            cause = cause.but(origin=Origin.TRAINER) if was_read else cause.but(epoch=1)
        elif cause.code in RESOURCES and not answer.loader:
            cause = cause.but(epoch=None)  # a real epoch is longer
        self.failure = cause
        return cause

    def _of_deliveries(self, answer: Answer[Any], report: ScriptReport) -> Results:
        rows, sameness = Deliveries(answer.deliveries), self._sameness
        self.deliveries = judged = ScriptDeliveries(rows, report, self._seen.setup.job.epochs)
        if report.is_waited_for:
            self.failure = unequal_steps(answer.step_counts, report.loaders[0].iterated_at)
            yield from filter(None, [self.failure])
        yield from judged.among_ranks(has_failed=bool(self.failure))
        counter = sameness.state.epoch_counter if sameness and sameness.state else None
        is_shuffled = bool(sameness and sameness.data.changes_with_epoch)
        yield from rows.among_epochs(is_shuffled, counter, self._stream_samples)
        if not (self.failure and self.failure.code == "stale-epoch"):
            yield from judged.stale_workers(self._compare)

    @property
    def _stream_samples(self) -> int:
        """How many the stream is known to hold. One that never ends may only go round."""
        seen, state = self._seen, self._sameness and self._sameness.state
        ends = seen.saw_whole_epoch or (state and state.code.is_endless is False)
        return seen.long_epoch.samples if seen.long_epoch and ends else seen.distinct_samples

    def _compare(self) -> Deliveries:
        self._context.log.doing("the loop changes the dataset: checking whether samples change")
        reads_s = self._context.pace.new_workers_s
        plan = replace(self._plan, comparing_s=reads_s, survey_s=0.0, starting_s=0.0)
        try:
            return Deliveries(self._context.runner.run(plan).deliveries)
        except TrialFailed as failed:
            return Deliveries(failed.so_far.deliveries)

    def _habits(self, report: ScriptReport) -> Iterator[Cause]:
        for number, use in report.loaders.items():
            if restarts := habits.loader_restarts(use, report.steps, is_tuned=not number):
                yield restarts

    def _full_queues(self, answer: Answer[Any], report: ScriptReport) -> Iterator[Cause]:
        """Validation in mid-epoch meets full training queues, which a short epoch cannot fill."""
        seen, queued = self._seen, self._seen.settings.queued_batches
        if not seen.settings.num_workers or queued <= (self._plan.batches or math.inf):
            return
        batch_bytes = max((one.largest_batch_bytes for one in seen.reports), default=0)
        queued_bytes = int(queued * batch_bytes * seen.setup.job.ranks_per_node)
        for (number, use), resource in product(
            report.loaders.items(), (HOST_MEMORY, SHARED_MEMORY)
        ):
            peaks = [resource.peak(one.usage) for one in answer.readings if one.loader == number]
            need, limit = max(peaks, default=0) + queued_bytes, resource.limit(seen.setup.limits)
            if number and use.is_mid_epoch and peaks and limit and need > limit:
                what = (
                    f"With full queues, also in {loader_name(use)}, the run is predicted to need "
                    f"{format_size(need)}, of {format_size(limit)}."
                )
                advice = "Give either loader fewer workers or a lower prefetch_factor."
                yield Cause(resource.code, what, advice, location=use.location, epoch=1)


def _error(cause: Cause) -> str:
    """Return the type and the text of the exception, if there was one."""
    return headline(cause.raised.text) if cause.raised else ""


def _could_be_of_short_epochs(cause: Cause) -> bool:
    symptom = cause.symptom
    if isinstance(symptom, NonFinite):
        return symptom.field is None  # no sample held the NaN
    if not isinstance(symptom, RankError) or cause.code not in ("script-error", "model-error"):
        return False
    return symptom.phase is Phase.STARTING or bool(_LENGTH_ERRORS.search(_error(cause)))


def _is_same_error(first: Cause, second: Cause) -> bool:
    """Whether it has failed alike at two lengths, so that the length is not the cause."""
    is_at_one_line = first.location is not None and first.location == second.location
    return is_at_one_line and _error(first) == _error(second)


def _of_other_loaders(plan: RunScript, report: ScriptReport) -> Results:
    seen = {one.mark: one for one in (report.times.loaders if report.times else ())}
    for mark in plan.proves:
        if not (times := seen.get(mark)):
            yield Skipped(f"the settings of another loader, of {mark.dataset}: it was not reached")
            continue
        name, workers = loader_words(times.role, times.location), times.settings.num_workers
        advice = "Take it out of other_loaders, or run `dltune profile` again."
        doubts = [
            one for one in doubts_of(times.proof) if not one.allows(times.settings, times.own)
        ]
        if workers > max(1, times.own.num_workers) and is_unsplit(times.proof):
            what = (
                f"The stream of {name} does not split itself, so the file's {workers} workers "
                f"would deliver every sample {workers} times."
            )
            yield Cause("wrong-data", what, advice, location=times.location)
        elif doubts:
            setting, reason = doubts[0].setting, doubts[0].reason
            what = f"The file's {setting} could change the data of {name}: {reason}."
            yield Cause("wrong-data", what, advice, severity="warning", location=times.location)


def _not_reached(report: ScriptReport) -> Iterator[str]:
    if not report.has_ended:
        why = " (the disk was nearly full)" if report.lacked_disk else ""
        reach = f"{counted(report.epochs_ended, 'epoch')} or {counted(report.steps, 'step')}"
        yield f"anything that the script does only after {reach}{why}"
    for number, use in report.loaders.items():
        if use.is_unreached:
            yield f"the script's use of {loader_name(use)}: it was read, but not reached"
        elif number and not use.is_read_whole:
            read = counted(use.samples_read, "sample")
            yield f"all but {read} of {loader_name(use)} (check --full)"
