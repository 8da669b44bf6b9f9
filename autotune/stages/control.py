"""The control: before a script is blamed, it runs as far again while dltune only watches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto

from autotune.core import placeholders
from autotune.core.answers import TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime, UsageError
from autotune.core.finding import Cause, Reach
from autotune.core.record import CommandName, Record
from autotune.stages.build_record import build_record
from autotune.stages.context import Context
from autotune.stages.rehearsal.script_epochs import runs_own_epochs
from autotune.wire.replies import RankError
from autotune.wire.script_epochs import RunScript, ScriptReport
from autotune.wire.settings import Settings

_BLAMING = ("hang", "worker-death", "sample-error", "model-error", "script-error")
_MAX_CONTROLS, _BUDGET_SHARE = 2, 0.25  # of what is left
_EARLY_STEPS, _EARLY_MARGIN, _MARGIN = 10, 10, 2
_FIRST_STEPS = _BATCHES_TO_AN_EPOCH_START = 3
_UNCONFIRMED = "Unconfirmed: the script could not be run as far again while dltune only watched."
_OF_THE_SETTINGS = "The script passes that point with its own settings ({})."
_NOT_REPEATED = (
    "The script passed that point when dltune only watched it, so this is either rare, or was "
    "caused by dltune's trial."
)


class Overruled(Exception):
    """The script has passed the point at which a trial failed."""

    def __init__(self, warning: Cause | None) -> None:
        self.warning = warning  # if it may have passed by luck


class _Outcome(Enum):
    FAILED = auto()
    PASSED = auto()
    ENDED = auto()  # by itself, with nothing shortened
    UNKNOWN = auto()


def with_fallback(
    command: CommandName, context: Context, stages: Callable[[Context], Record]
) -> Record:
    """Where a failure is dltune's own, run the stages again on a script that is only watched."""
    job, warning = context.setup.job, None
    try:
        return stages(context)
    except Overruled as overruled:
        warning = overruled.warning
    except UsageError as error:
        if not (error.may_be_ours and job.command) or job.relaunch:
            raise
        context.runner.only_watch()
        try:
            context.runner.start()
        except TrialFailed:  # the refusal was right, and says more
            raise error from None
        except OutOfTime:
            pass
    if not job.relaunch:
        context.runner.only_watch()
        setup = replace(context.setup, job=job.with_options({"relaunch": True}))
        context = replace(context, setup=setup, earlier_warning=warning)
        try:
            return stages(context)
        except Overruled:
            pass
    note = "The script fails under dltune's checks, and not without them. Nothing was verified."
    return build_record(command, "inconclusive", context, [], [note], [], None, None)


def confirmed(context: Context, causes: Sequence[Cause]) -> list[Cause]:
    """Return the causes with what their controls have shown. Raises ``Overruled``."""
    found, controls = [], 0
    for cause in causes:
        if controls < _MAX_CONTROLS and _needs_control(context, cause):
            cause, controls = _controlled(context, cause), controls + 1
        found.append(cause)
    return found


def _is_indexed(context: Context, cause: Cause) -> bool:
    source = cause.other_loader or next(iter(context.setup.workloads), None)
    return bool(source and source.can_replay)


def _needs_control(context: Context, cause: Cause) -> bool:
    if not cause.reach or cause.code not in _BLAMING or cause.longest_batch:
        return False
    if cause.severity != "error" and not cause.is_avoided:
        return False
    settings = cause.other_loader.settings if cause.other_loader else cause.reach.settings
    was_read_alone = cause.needs_workers is False or not (settings and settings.num_workers)
    return not (cause.index is not None and was_read_alone and _is_indexed(context, cause))


def _controlled(context: Context, cause: Cause) -> Cause:
    assert cause.reach
    context.log.doing(f"{cause.code}: running the script as far, and only watching")
    try:
        if not context.setup.workloads:  # it failed before its training loader was known
            context.runner.only_watch()
            context = context.started()
    except (TrialFailed, UsageError):
        return cause
    except OutOfTime:
        return cause.with_remark(_UNCONFIRMED)
    if not _needs_control(context, cause):
        return cause
    own, tried = context.setup.workload.own_settings, cause.reach.settings
    if not own or placeholders.knobs(context.setup.job.command):
        own = tried or own
    if not own:
        return cause.with_remark(_UNCONFIRMED)
    has_others = bool(cause.reach.plan and cause.reach.plan.others)
    are_own = tried in (None, own) and not has_others
    outcome = _Outcome.PASSED  # an avoided failure is told as one of its settings already
    if are_own or not cause.is_avoided:
        outcome = _run(context, cause, own, with_others=False)
    if not are_own and outcome in (_Outcome.PASSED, _Outcome.ENDED):
        cause = cause if cause.is_avoided else cause.with_remark(_OF_THE_SETTINGS.format(own))
        outcome = _run(context, cause, tried or own, with_others=True)
    if outcome is _Outcome.FAILED:
        return cause
    if outcome is _Outcome.UNKNOWN:
        return cause.with_remark(_UNCONFIRMED)
    raise Overruled(_warning_of(cause, outcome, _is_indexed(context, cause)))


def _warning_of(cause: Cause, outcome: _Outcome, is_indexed: bool) -> Cause | None:
    """What does not suit a trial fails at once or by an exception. A race may be lost later."""
    assert cause.reach
    # Later than its first steps, a model's error may be that of a rare sample.
    early_steps = _FIRST_STEPS if cause.code == "model-error" else _EARLY_STEPS
    is_early = cause.reach.steps <= early_steps and cause.reach.epoch <= 1
    is_outside_the_data = isinstance(cause.symptom, RankError) and cause.code != "model-error"
    is_ours = is_early or is_outside_the_data
    is_ours |= outcome is _Outcome.ENDED and bool(cause.raised)
    is_ours &= not (is_indexed and cause.index is not None)  # drop_last may have left it out
    if is_ours and not cause.is_deadlock:
        return None
    return cause.but(severity="warning", is_avoided=False, remarks=(_NOT_REPEATED,))


def _run(context: Context, cause: Cause, settings: Settings, with_others: bool) -> _Outcome:
    if not runs_own_epochs(context.setup):  # nothing would keep it from saving
        return _Outcome.UNKNOWN
    max_s = min(context.pace.control_s, _BUDGET_SHARE * context.budget.left_s)
    plan = _plan(context, cause, RunScript(settings, max_s, 1, None, None, is_timed=True))
    if with_others and cause.reach and cause.reach.plan:
        plan = replace(plan, others=cause.reach.plan.others)
    try:
        report = context.runner.run(plan).reply
    except TrialFailed as failed:
        return _Outcome.FAILED if failed.cause.code in _BLAMING else _Outcome.UNKNOWN
    except (OutOfTime, GuardRefused):
        return _Outcome.UNKNOWN
    return _judged(context, cause, plan, report) if report else _Outcome.UNKNOWN


def _may_depend_on_samples(cause: Cause, reach: Reach) -> bool:
    is_late_in_a_step = cause.code == "model-error" and reach.steps > _EARLY_STEPS
    return (cause.index is not None and not cause.restart_epoch) or is_late_in_a_step


def _plan(context: Context, cause: Cause, whole: RunScript) -> RunScript:
    """A sample is met only in whole epochs. Shortened ones will do for an epoch's start or end."""
    assert cause.reach
    reach, is_indexed = cause.reach, _is_indexed(context, cause)
    needs_samples = _may_depend_on_samples(cause, reach)
    if reach.plan and (cause.other_loader or not needs_samples):
        others = None if needs_samples else reach.plan.other_batches
        plan = replace(whole, batches=reach.plan.batches, other_batches=others)
        plan = replace(plan, extra_batches=reach.plan.extra_batches)
        return replace(plan, until=(reach.steps + 1, max(1, reach.epoch)))
    if cause.restart_epoch:
        batches = _BATCHES_TO_AN_EPOCH_START * context.setup.step_batches(whole.settings.batch_size)
        return replace(whole, batches=batches, other_batches=1, until=(1, cause.restart_epoch))
    steps = (reach.steps + 1) * (_EARLY_MARGIN if reach.steps <= _EARLY_STEPS else _MARGIN)
    epochs = reach.epoch if reach.epoch > 1 else 0
    if needs_samples and is_indexed:
        return replace(whole, until=(1, max(1, epochs) if reach.plan else 1))
    if cause.index is not None:  # a place in one worker's share of a stream
        readers, size = max(1, whole.settings.num_workers), whole.settings.batch_size or 1
        steps = max(steps, _MARGIN * readers * math.ceil((cause.index + 1) / size))
    return replace(whole, until=(steps, epochs))


def _judged(context: Context, cause: Cause, plan: RunScript, report: ScriptReport) -> _Outcome:
    """Having come as far proves nothing if the loader was not used, or leaves out samples."""
    assert cause.reach
    other = cause.other_loader
    uses = [
        use
        for number, use in report.loaders.items()
        if (number and use.location == other.location if other else not number)
    ]
    if not report.has_ended or (other and not uses):
        return _Outcome.UNKNOWN
    is_of_a_sample = cause.index is not None and not cause.restart_epoch
    can_be_read_whole = _is_indexed(context, cause) or other
    if is_of_a_sample and can_be_read_whole and not (uses and all(u.is_read_whole for u in uses)):
        return _Outcome.UNKNOWN
    if report.is_at_exit and not any(use.cut_to for use in report.loaders.values()):
        return _Outcome.ENDED
    if context.setup.workload.population and _may_depend_on_samples(cause, cause.reach):
        return _Outcome.UNKNOWN
    is_short_of_it = report.is_at_exit and plan.until and report.steps < cause.reach.steps
    return _Outcome.UNKNOWN if is_short_of_it else _Outcome.PASSED
