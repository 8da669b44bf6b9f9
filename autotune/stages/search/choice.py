"""What `profile` concludes from its search: the chosen settings, or why there are none."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.core.answers import Setup
from autotune.core.finding import Cause, errors_in
from autotune.core.record import BatchSizeRow, Limits, Status, TimeShares
from autotune.core.units import GIB, MIB, format_size
from autotune.findings.projection import blaming_sampler
from autotune.stages.build_record import speed_figures, trial_shares
from autotune.tune import estimates
from autotune.tune.batch_sizes import Bound
from autotune.tune.estimates import Estimate
from autotune.tune.reasons import LIMIT_NAMES, Reasons
from autotune.tune.selection import TIE, beliefs, cheapest_tie
from autotune.tune.space import HEADROOM, Space
from autotune.wire.replies import Workload
from autotune.wire.settings import Settings

if TYPE_CHECKING:  # it imports Optuna, which `check` does without
    from autotune.stages.search.race import Race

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


def batch_size_rows(
    rows: Sequence[BatchSizeRow], race: Race | None, pick: Settings | None
) -> list[BatchSizeRow]:
    """A later trial may have ruled out a size, and the chosen one has passed its rehearsal."""
    largest, chosen = race.space.max_batch_size if race else math.inf, pick and pick.batch_size
    ruled_out = {"fits": False, "peak_device_bytes": None, "peak_host_bytes": None}
    settled = []
    for row in rows:
        if row.batch_size == chosen:
            row = row.model_copy(update={"fits": True})
        elif row.fits and row.batch_size > largest:  # by more than its peak here
            row = row.model_copy(update=ruled_out)
        settled.append(row)
    return settled


def notes_on(race: Race, pick: Settings, setup: Setup) -> Iterator[str]:
    workload = setup.workload
    yield from _price_of_safety(race, pick)
    if not (workload.script and workload.script.has_inner_loader):  # that one gets the workers
        yield from _price_of_proof(race, pick)
    yield from _unproved_changes(race, pick)
    yield from _price_of_order(race, pick)
    yield from _on_the_optimizers_batch(race, pick, setup)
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


def warnings_on(race: Race, pick: Settings, in_own_loop: Estimate | None) -> Iterator[Cause]:
    """A script's own loop gives the figures, if it was timed."""
    is_disturbed = any(one.is_disturbed for one in race.measured)
    rate = in_own_loop or estimates.pooled(race.measurements_of(pick))
    noisy = estimates.noisy(rate, is_disturbed)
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


def _on_the_optimizers_batch(race: Race, pick: Settings, setup: Setup) -> Iterator[str]:
    job, own, size = setup.job, setup.own_batch_size, pick.batch_size
    if own and size:
        before, after = own * setup.own_accumulation, size * setup.accumulation(size)
        option = "--effective-batch-size" if job.effective_batch_size else "--batch-size"
        if before != after:
            yield (
                f"This changes the optimizer's batch from {before * job.ranks:,} to "
                f"{after * job.ranks:,} samples, as {option} asks. That affects how the model "
                "converges."
            )
        return
    is_free = not job.batch_size.fixed if job.batch_size else setup.workload.has_step
    is_kept = job.effective_batch_size or "batch_size" in race.space.frozen_knobs
    if size and is_free and not is_kept:
        yield (
            f"The batch size of {size} was chosen for speed, and it affects how the "
            "model converges. Fix it with --batch-size, or keep the optimizer's batch with "
            "--effective-batch-size."
        )


def avoided_findings(
    race: Race, reported: list[Cause], status: Status, pick: Settings | None
) -> Iterator[Cause]:
    """Yield each kind of failure once: as a warning, unless it is why nothing was found."""
    is_the_cause = status == "unsafe" and not errors_in(reported)
    known = {finding.code for finding in reported if finding.severity != "info"}
    for settings, cause in reversed(race.avoided) if is_the_cause else race.avoided:
        is_larger = pick and (settings.batch_size or 0) > (pick.batch_size or 0)
        is_own = race.space.own and settings.batch_size == race.space.own.batch_size
        if is_larger and not is_own and race.space.is_too_large_a_batch(cause, settings):
            continue  # a row of the table of sizes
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
