"""What `profile` concludes from its search: the chosen settings, or why there are none."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from autotune.core import commands, placeholders
from autotune.core.answers import Setup, TrialFailed
from autotune.core.errors import OutOfTime, UsageError
from autotune.core.finding import Cause, errors_in
from autotune.core.record import Change, Limits, Status, TimeShares
from autotune.core.run_plan import is_for_speed_only
from autotune.core.units import GIB, MIB, format_size
from autotune.findings.projection import blaming_sampler
from autotune.stages.build_record import speed_figures, trial_shares
from autotune.stages.context import Context
from autotune.tune import estimates
from autotune.tune.batch_sizes import Bound
from autotune.tune.estimates import Estimate
from autotune.tune.reasons import LIMIT_NAMES, Reasons
from autotune.tune.selection import TIE, beliefs, cheapest_tie
from autotune.tune.space import HEADROOM, Space
from autotune.wire.replies import Workload
from autotune.wire.settings import DEFAULT_PREFETCH, Handle, Settings

if TYPE_CHECKING:  # it imports Optuna, which `check` does without
    from autotune.stages.search.race import Race

_NAMES = [one.name for one in fields(Settings) if one.name != "env"]
_LIMITED_GAIN = 1.1


def record_fields(race: Race, pick: Settings, workload: Workload, bound: Bound) -> dict[str, Any]:
    """Return the fields of the record that explain the chosen settings."""
    measurements, baseline = race.measurements_of(pick), race.baseline(pick)
    estimate, length = _estimate(race, pick), race.epoch_samples(pick)
    ceiling = race.space.model.ceiling_samples_per_s(pick)
    figures = speed_figures(estimate, measurements)
    figures["ceiling_samples_per_s"] = ceiling and round(max(ceiling, estimate.samples_per_s), 1)
    figures["device_utilization"] = measurements[-1].device_utilization
    of_baseline = race.measurements_of(baseline)
    if has_baseline := bool(of_baseline or race.can_run(baseline)):
        speed = speed_figures(_estimate(race, baseline), of_baseline)
        speed |= {} if of_baseline else {"is_predicted": True}
        figures |= {f"baseline_{name}": value for name, value in speed.items()}
    reasons = Reasons(race.space, pick, estimates.pooled(measurements), race.measured, bound)
    return {
        "figures": figures,
        "time_shares": _time_shares(race, pick),
        "baseline_time_shares": _time_shares(race, baseline) if has_baseline else None,
        "baseline": baseline.dataloader(),
        "epoch_samples": length and length * race.space.job.ranks,
        "reasons": reasons.all(),
        "shuffles": workload.shuffles,
        "snippet": list(workload.snippet) or None,
    }


def _time_shares(race: Race, settings: Settings) -> TimeShares | None:
    model, measured = race.space.model, race.measurements_of(settings)
    step_s = model.step_s(settings) / model.batch_samples(settings)
    if measured:
        step_s = statistics.fmean(one.step_s_per_sample for one in measured)
    return trial_shares(_estimate(race, settings).samples_per_s / model.ranks, step_s)


def notes_on(race: Race, pick: Settings, workload: Workload) -> Iterator[str]:
    yield from _price_of_safety(race, pick)
    if not (workload.script and workload.script.has_inner_loader):  # that one gets the workers
        yield from _price_of_proof(race, pick)
    yield from _unproved_changes(race, pick)
    yield from _price_of_order(race, pick)
    if _chose_batch_size(race, workload, pick):
        yield (
            f"The batch size of {pick.batch_size} was chosen for speed, and it affects how the "
            "model converges. Fix it with --batch-size, or keep the optimizer's batch with "
            "--effective-batch-size."
        )
    if not race.epoch_samples(pick):
        yield (
            "The stream has no length, so rates leave out what an epoch's start costs. "
            "Give --steps-per-epoch."
        )
    if any(one.is_replayed for one in race.measurements_of(pick)):
        samples = sum(load.samples for one in race.measured for load in one.loads)
        yield (
            "Reads are so uneven that a trial's own rate is partly luck. The speed is predicted "
            f"from the measured step, by replaying the load times of {samples:,} samples."
        )
    baseline, at_most = race.baseline(pick), _estimate(race, pick).interval[1]
    if race.measurements_of(baseline) and _estimate(race, baseline).interval[0] > at_most:
        reason = "it is not safe" if race.space.is_asked(baseline) else "your options rule it out"
        yield f"The baseline ({baseline}) was measured faster, but {reason}."


def warnings_on(race: Race, pick: Settings) -> Iterator[Cause]:
    is_disturbed = any(one.is_disturbed for one in race.measured)
    noisy = estimates.noisy(estimates.pooled(race.measurements_of(pick)), is_disturbed)
    return filter(None, (noisy, _limited_speed(race, pick)))


def _estimate(race: Race, settings: Settings) -> Estimate:
    """Return their measured rate, or else the surrogate's prediction."""
    if not (measurements := race.measurements_of(settings)):
        belief = beliefs(race.space.model, race.measured, [settings])[settings]
        return Estimate(math.exp(belief.mean), belief.error)
    estimate = estimates.pooled(measurements)
    cpu_load = race.space.model.cpu_load(settings, estimate.samples_per_s)
    return estimates.with_drift(estimate, cpu_load)


def _price_of_safety(race: Race, pick: Settings) -> Iterator[str]:
    space, own = race.space, race.space.own
    if not own or own == pick or space.is_safe(own):
        return
    codes = [finding.code for settings, finding in race.avoided if settings == own]
    lacking = space.lacks(own)
    why = f"fail with {codes[0]}" if codes else "fail as others did"
    if lacking and not codes:
        why = f"are predicted to run out of {LIMIT_NAMES[lacking]}"
    ratio = _estimate(race, pick).samples_per_s / _estimate(race, own).samples_per_s
    how = "measured" if race.measurements_of(own) else "are predicted to be"
    price = f"{1 - ratio:.0%} slower" if ratio < 1 - TIE else "no slower"
    yield f"Your own settings ({own}) {why}. The safe ones {how} {price}."


def _price_of_proof(race: Race, pick: Settings) -> Iterator[str]:
    """Offer faster settings that were left out because they could change the data."""
    space = race.space
    if not space.doubts:
        return
    free = replace(space, doubts=()).candidates()
    alike = [one for one in free if one.batch_size == pick.batch_size]
    believed = {
        s: one.mean for s, one in beliefs(space.model, race.measured, [*alike, pick]).items()
    }
    wanted = cheapest_tie(believed, 2 * TIE)
    gain = _estimate(race, wanted).samples_per_s / _estimate(race, pick).samples_per_s
    if gain < _LIMITED_GAIN or not (doubt := space.doubt_about(wanted)):
        return
    how = "measured" if race.measurements_of(wanted) else "is predicted to be"
    options = [f"--num-workers {wanted.num_workers}"]
    if doubt.setting == "persistent_workers" and wanted.persistent_workers:
        options.append("--persistent-workers")
    yield (
        f"Not applied: {wanted} {how} {gain:.1f} times as fast, but could change the data, since "
        f"{doubt.reason}. If you know that it does not, pass {' '.join(options)}."
    )


def _unproved_changes(race: Race, pick: Settings) -> Iterator[str]:
    space = race.space
    for doubt in [one for one in race.doubts if not one.allows(pick, space.base)][:1]:
        why = "to avoid a failure" if space.is_asked(space.base) else "as your options ask"
        yield (
            f"{doubt.setting} was changed {why}. That could change the data, since {doubt.reason}."
        )


def _price_of_order(race: Race, pick: Settings) -> Iterator[str]:
    space, rate = race.space, race.space.model.samples_per_s
    if space.base.in_order and not pick.in_order:
        yield "With in_order=False, the order of batches differs from run to run, for any seed."
    is_tried = space.job.any_order and "in_order" not in space.frozen_knobs
    if is_tried or not (pick.in_order and space.model.deviations):
        return
    alike = [pick, *(one for one in space.candidates() if one.batch_size == pick.batch_size)]
    gain = max(rate(replace(one, in_order=False)) for one in alike) / max(map(rate, alike))
    if gain > _LIMITED_GAIN:
        how = "Add --any-order to try it"
        if space.frozen_knobs:
            how = "Set it in the script, since no placeholder passes it"
        yield (
            f"Rare slow samples hold up the queue. in_order=False is predicted to be "
            f"{gain - 1:.0%} faster, and changes the order of batches. {how}."
        )


def _limited_speed(race: Race, pick: Settings) -> Cause | None:
    """Return a warning if a limit that can be raised ruled out much faster settings."""
    space, model = race.space, race.space.model
    alike = [
        settings
        for settings in replace(space, limits=Limits()).candidates()
        if settings.batch_size == pick.batch_size
    ]
    believed = {s: one.mean for s, one in beliefs(model, race.measured, [*alike, pick]).items()}
    wanted = cheapest_tie(believed, 2 * TIE)
    within = max(rate for settings, rate in believed.items() if not space.lacks(settings))
    gain, code = math.exp(believed[wanted] - within), space.lacks(wanted)
    if gain < _LIMITED_GAIN or not code:
        return None
    need = space.needs(wanted)[code] / HEADROOM
    size = f"{math.ceil(need / GIB)}g" if need > GIB else f"{math.ceil(need / MIB)}m"
    remedy = {
        "shared-memory": f"Enlarge /dev/shm, as with docker run --shm-size={size}.",
        "host-memory": f"Allow the run {format_size(math.ceil(need))} of memory.",
        "open-files": f"Raise the limit: ulimit -n {math.ceil(need)}.",
    }[code]
    message = (
        f"Speed is limited by {LIMIT_NAMES[code]}: {wanted} would not fit, "
        f"and is predicted to be {gain:.1f} times as fast."
    )
    return Cause(code, message, remedy, severity="warning")


def _chose_batch_size(race: Race, workload: Workload, pick: Settings) -> bool:
    job, own = race.space.job, race.space.own
    if job.effective_batch_size or "batch_size" in race.space.frozen_knobs:
        return False
    if (job.batch_size and job.batch_size.fixed) or (own and own.batch_size == pick.batch_size):
        return False
    return bool(job.batch_size or workload.has_step)


def avoided_findings(race: Race, reported: list[Cause], status: Status) -> Iterator[Cause]:
    """Yield each kind of failure once: as a warning, unless it is why nothing was found."""
    is_the_cause = status == "unsafe" and not errors_in(reported)
    known = {finding.code for finding in reported if finding.severity != "info"}
    for settings, cause in reversed(race.avoided) if is_the_cause else race.avoided:
        if cause.code not in known:
            known.add(cause.code)
            tried = cause.but(tried_settings=settings, is_avoided=status == "ok")
            yield tried.but(severity="error" if is_the_cause else "warning")
    for settings, cause in race.warned_of:
        if cause.code not in known and status == "ok":
            known.add(cause.code)
            yield cause.but(tried_settings=settings, is_avoided=True, severity="warning")


def nothing_fits(space: Space, setup: Setup) -> Cause:
    leanest = space.leanest()
    code = space.lacks(leanest) or "host-memory"
    need = space.needs(leanest)[code]
    shown = f"{need:,} descriptors" if code == "open-files" else format_size(need)
    message = f"Even the leanest settings allowed ({leanest}) would need {shown}, over the limit."
    remedy = "Allow a smaller batch or fewer workers, or raise the limit."
    cause = Cause(code, message, remedy)
    return blaming_sampler(cause, need, setup) if code == "host-memory" else cause


@dataclass(frozen=True)
class OwnWords:
    """The changes as the script's own flags or code. A flag is tried before it is named."""

    changes: list[Change] | None = None  # None where the user has no settings of their own
    command: list[str] | None = None  # if it gives every setting
    skipped_checks: list[str] = field(default_factory=list)


def own_words(context: Context, pick: Settings, has_other_loaders: bool) -> OwnWords:
    job, workload = context.setup.job, context.setup.workload
    own, command = workload.own_settings, job.script_command
    if not own or placeholders.knobs(job.command):
        return OwnWords()
    wanted = dict(_differences(workload, own, pick))
    flags = {name: found for name in wanted if (found := _handle(workload, name, pick, False))}
    rewritten = command
    for name, handle in flags.items():
        rewritten = commands.rewritten(rewritten, handle, wanted[name])
    seen = _settings_under(context, rewritten) if flags else None
    if not seen:
        seen, flags = own, {}
    else:  # a flag may have changed a setting that was to stay
        wanted |= dict(_differences(workload, seen, pick))
    changes = []
    for name, value in wanted.items():
        is_done = getattr(seen, name) == value
        way = flags.get(name) if is_done else _handle(workload, name, pick, True)
        text = commands.text(way, value, command) if way else None
        if is_done and not way:  # `run` passes no flag, so it has to set this too
            text = f"{name}={value!r}, which follows"
        changes.append(Change(setting=name, before=getattr(own, name), after=value, words=text))
    changes += _replaced_variables(pick, os.environ)
    is_complete = bool(command) and all(getattr(seen, name) == wanted[name] for name in wanted)
    skipped = []
    if flags and is_complete and has_other_loaders:
        skipped.append("the script's other loaders under these flags, which may reach them too")
    return OwnWords(changes, rewritten if is_complete else None, skipped)


def _replaced_variables(pick: Settings, environ: Mapping[str, str]) -> Iterator[Change]:
    for name, value in pick.env:
        if is_for_speed_only(name) and (before := environ.get(name, value)) != value:
            yield Change(setting=name, before=before, after=value, words=f"{name}={value}")


def _differences(workload: Workload, own: Settings, pick: Settings) -> Iterator[tuple[str, Any]]:
    """Leave out what torch derives from the number of workers, unless the user has stated it."""
    stated = {one.setting for one in workload.handles if one.is_stated}
    for name in _NAMES:
        before, after = getattr(own, name), getattr(pick, name)
        is_forced = name == "persistent_workers" and workload.forced_persistence is not None
        if name == "prefetch_factor" and (after is None or before is None):
            is_forced = after == DEFAULT_PREFETCH or (after is None and name not in stated)
        if before != after and not (is_forced and (after or name not in stated)):
            yield name, after


def _handle(workload: Workload, name: str, pick: Settings, in_code: bool) -> Handle | None:
    value = getattr(pick, name)
    usable = (
        one
        for one in workload.handles
        if one.setting == name and (one.form == "code") == in_code
        if one.most is None or value <= one.most
    )
    return next(usable, None)


def _settings_under(context: Context, command: list[str]) -> Settings | None:
    job = context.setup.job
    if job.nnodes == 1 and not job.is_started_by_run:  # other nodes have commands of their own
        context.log.doing("trying the script's own flags")
        with contextlib.suppress(TrialFailed, UsageError, OutOfTime):
            return context.runner.settings_under(command)
    return None
