"""The fields of the record that come from a script's own loop, and its notes on other loaders."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from autotune.core import commands
from autotune.core.answers import Setup
from autotune.core.finding import Cause, loader_words
from autotune.core.record import Change, StoredLoader, StoredMark
from autotune.stages.build_record import epoch_figures
from autotune.stages.search.own_loop import JobSettings, OwnLoop, estimate_s, total_s
from autotune.stages.search.whole_job import Verdict
from autotune.tune import estimates
from autotune.tune.epoch_time import EpochTime, shares
from autotune.tune.other_loaders import OtherSpace, Room, as_wishes
from autotune.wire.settings import DEFAULT_PREFETCH, Handle, Settings

_WORTH_OFFERING = 1.1


def with_own_loop(fields: dict[str, Any], verdict: Verdict, setup: Setup) -> dict[str, Any]:
    fields = fields | _times(verdict, fields["figures"])
    command, handles = setup.job.command or (), setup.workload.handles
    if others := _stored_loaders(verdict, command, handles):
        fields |= {"other_loaders": others, "train_command": None}
    if any(one.role != "validation" for one in others or ()):  # they were found before that change
        fields |= {"hotspots": [], "needs": None}
    return fields


def _times(verdict: Verdict, figures: dict[str, Any]) -> dict[str, Any]:
    """``figures`` are those of the trials, which the script's own loop replaces."""
    loop, before, after = verdict.loop, verdict.before, verdict.after
    if not loop:
        return _of_rehearsal(verdict.rehearsed, figures)
    figures = figures | _figures(loop, after)
    if ceiling := figures.get("ceiling_samples_per_s"):
        figures["ceiling_samples_per_s"] = max(ceiling, figures["samples_per_s"])
    fields = {"time_shares": shares(loop.timed(after)), "baseline_time_shares": None}
    if before:
        figures |= {f"baseline_{name}": value for name, value in _figures(loop, before).items()}
        figures |= {"baseline_is_predicted": None, **_gain(loop, before, after)}
        fields["baseline_time_shares"] = shares(loop.timed(before))
    return fields | {"figures": figures}


def _of_rehearsal(epoch: EpochTime | None, figures: dict[str, Any]) -> dict[str, Any]:
    """The trials' shares have no validation, so they cannot stand beside these."""
    if not epoch:
        return {}
    figures = figures | epoch_figures([epoch])
    return {"time_shares": shares([epoch]), "baseline_time_shares": None, "figures": figures}


def _figures(loop: OwnLoop, settings: JobSettings) -> dict[str, Any]:
    epochs = loop.timed(settings)
    tuned = epochs[0].loaders[0]
    busy_share = min(1.0, tuned.batches * tuned.load_cpu_s / epochs[0].training_s)
    rate = estimates.with_drift(loop.rate(settings), busy_share)
    waiting = estimate_s(epochs, lambda one: one.parts_s()[1] / one.training_s)[0]
    return {
        "samples_per_s": round(rate.samples_per_s, 1),
        "interval": tuple(round(edge, 1) for edge in rate.interval),
        "data_wait_share": round(waiting, 3),
        "epoch_s": epoch_figures(epochs)["epoch_s"],
    }


def _gain(loop: OwnLoop, before: JobSettings, after: JobSettings) -> dict[str, Any]:
    """Another batch size may drop other samples, and a stream's epoch is only assumed."""
    if before == after:
        return {}
    (old_s, old_error_s), (new_s, new_error_s) = (
        estimate_s(loop.timed(one), total_s) for one in (before, after)
    )
    gain = old_s / new_s
    if not loop.timed(after)[0].has_length:
        gain = loop.rate(after).samples_per_s / loop.rate(before).samples_per_s
    spread = math.exp(2 * math.hypot(old_error_s / old_s, new_error_s / new_s))
    return {
        "gain": round(gain, 3),
        "gain_interval": (round(gain / spread, 3), round(gain * spread, 3)),
    }


def _stored_loaders(
    verdict: Verdict, command: Sequence[str], shared: Sequence[Handle]
) -> list[StoredLoader] | None:
    """``shared`` are the tuned loader's handles, which are no way to change another one alone."""
    stored = []
    for mark, settings in verdict.after.others:
        times = verdict.spaces[mark].times
        wishes = as_wishes(times, settings).wishes
        taken = {one.names for one in shared}
        flags = {one.setting: one for one in times.handles if one.names not in taken}
        changes = []
        for name, value in wishes.settings.items():
            was = wishes.tuned_from[name]
            if value != was and (name, value, was) != ("prefetch_factor", DEFAULT_PREFETCH, None):
                line = Handle(name, "code", (name,), place=f"the loader at {times.location}")
                words = commands.text(flags.get(name, line), value, command)
                changes.append(Change(setting=name, before=was, after=value, words=words))
        stored.append(
            StoredLoader(
                role=times.role,
                location=times.location,
                tuned_loader=StoredMark(**asdict(mark)),
                dataloader=wishes.settings,
                tuned_from=wishes.tuned_from,
                changes=changes,
            )
        )
    return stored or None


def warnings_on(verdict: Verdict) -> Iterator[Cause]:
    """The timed epochs are longer than the rehearsed ones, and may meet more."""
    if cause := verdict.failure:
        yield cause.but(severity="warning").with_remark("That was while its loop was being timed.")
    for cause in verdict.unexplained:
        remark = "That was with other settings, and there was no time to try it with your own."
        yield cause.but(severity="warning").with_remark(remark)


def notes_on(verdict: Verdict) -> Iterator[str]:
    for mark, space in verdict.spaces.items():
        yield from _withheld(verdict, space, dict(verdict.after.others).get(mark, space.times.own))


def _withheld(verdict: Verdict, space: OtherSpace, given: Settings) -> Iterator[str]:
    """Offer what a doubt, or the memory limit, has kept from a loader that is still awaited."""
    timed = verdict.loop.once(verdict.after) if verdict.loop else None
    if not (timed and (cost := timed.of(space.times.mark))):
        return
    free = replace(space, doubts=(), max_workers=math.inf)
    wanted = free.best(cost, timed.total_s - cost.wait_s, Room())
    saved_s = min(cost.wait_s, cost.predicted_wait_s(given)) - cost.predicted_wait_s(wanted)
    if (gain := timed.total_s / (timed.total_s - saved_s)) < _WORTH_OFFERING:
        return
    name = loader_words(space.times.role, space.times.location)
    offer = f"Not applied: for {name}, {replace(wanted, batch_size=None)} is predicted to make "
    offer += f"the job {gain:.1f} times as fast, but"
    if doubt := space.doubt_about(wanted):
        advice = "If you know that the data stays the same, set it there."
        yield f"{offer} {doubt.reason}. {doubt.cause.what if doubt.cause else advice}"
    elif space.max_workers < wanted.num_workers or not verdict.room.holds(space.needs(wanted)):
        yield f"{offer} would not fit in memory beside the training loader."


def skipped_checks(verdict: Verdict) -> Iterator[str]:
    if verdict.why_not:
        yield f"the gain in the script's own loop, and its other loaders' speed: {verdict.why_not}"
    for cost in verdict.loop.once(verdict.after).loaders[1:] if verdict.loop else ():
        if not any(one.real_batches for one in cost.times.passes):
            name = loader_words(cost.times.role, cost.times.location)
            yield f"the length of {name}: its time is counted only as far as it was read"
