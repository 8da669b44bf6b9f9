"""What the answer gains, where the time goes, and what it changes. All come from one ledger."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.core.record import Change, Record, TimeShares
from autotune.core.units import counted, format_duration, format_rate
from autotune.report.literal import plain
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

PARTS = {
    "step": "step",
    "data": "waits for training data",
    "validation_step": "validation",
    "validation_data": "waits for its data",
    "other": "other",
}
LOADERS = {
    "training": "training loader",
    "validation": "validation loader",
    "inner": "inner loader",
}
_WIDEST_SPREAD = 0.4  # as a log ratio: a wider interval says nothing
_TOO_BUSY = "the host was too busy to say how sure that is"


class Gain(NamedTuple):
    ratio: float
    low: float
    high: float

    @property
    def has_interval(self) -> bool:
        return math.log(self.high / self.ratio) <= _WIDEST_SPREAD


def _relative_spread(interval: tuple[float, float] | None) -> float:
    return math.log(interval[1] / interval[0]) / 2 if interval and min(interval) > 0 else 0.0


def is_unchanged(record: Record) -> bool:
    return record.baseline == record.dataloader and not (record.tuned_env or record.other_loaders)


def _of_training(record: Record) -> Gain | None:
    measured = record.measured
    if not (measured.samples_per_s and measured.baseline_samples_per_s):
        return None
    ratio = measured.samples_per_s / measured.baseline_samples_per_s
    spreads = map(_relative_spread, (measured.interval, measured.baseline_interval))
    factor = math.exp(math.hypot(*spreads))
    return Gain(ratio, ratio / factor, ratio * factor)


def gain(record: Record) -> Gain | None:
    """Return that of the whole job, if the changes have made it faster."""
    measured = record.measured
    if record.command != "profile" or is_unchanged(record):
        return None
    if measured.gain and measured.gain_interval:  # the script's own loop has judged it
        return Gain(measured.gain, *measured.gain_interval) if measured.gain > 1 else None
    found = _of_training(record)
    return found if found and found.low > 1 else None


def how_much_faster(record: Record) -> str | None:
    if not (found := gain(record)):
        return None
    text = f"{found.ratio:.1f} times faster"
    if found.ratio < 1.5:
        text = f"{found.ratio - 1:.0%} faster"
    if record.loader_location and not record.measured.gain:  # its validation was not timed
        text += " training"
    if record.changes is None:
        text += " than torch's defaults"
    return f"A predicted {text}" if record.measured.baseline_is_predicted else text


def speed(record: Record) -> str | None:
    measured = record.measured
    rate, before = measured.samples_per_s, measured.baseline_samples_per_s
    if measured.step_s:
        steps = counted(record.coverage.steps, "step")
        return f"{format_rate(1 / measured.step_s)} steps/s, over the first {steps}"
    if not rate:
        return None
    if record.run:
        text = f"{format_rate(rate)} samples/s in training, which waits for data "
        text += f"{measured.data_wait_share or 0:.0%} of the time"
        tuned = record.run.tuned_samples_per_s
        return f"{text}. When tuned: {format_rate(tuned)}" if tuned else text
    text = f"about {format_rate(rate)} samples/s ({_TOO_BUSY})"
    if (spread := _relative_spread(measured.interval)) <= _WIDEST_SPREAD:
        text = f"{format_rate(rate)} ± {format_rate(rate * spread)} samples/s"
    if record.other_loaders:
        text += " in training"
    if is_unchanged(record):
        had_rivals = any(t.samples_per_s and t.dataloader != record.baseline for t in record.trials)
        outcome = "nothing was clearly faster" if had_rivals else "nothing else was timed"
        return f"{text}. Keep what you have: {outcome}"
    if not (before and (found := _of_training(record))):
        return text
    whose = "the baseline's predicted" if measured.baseline_is_predicted else "the baseline's"
    baseline = f"{whose} {format_rate(before)}"
    if found.low <= 1 <= found.high:
        return f"{text}, within the noise of {baseline}"
    interval = f" ({found.low:.2f} to {found.high:.2f})" if found.has_interval else ""
    return f"{text}, {found.ratio:.2f}{interval} times {baseline}"


def epochs_s(record: Record) -> tuple[float | None, float | None]:
    """Return an epoch's time before and after. Without a script, it is all training."""
    measured, samples = record.measured, record.epoch_samples
    if measured.epoch_s or not samples:
        return measured.baseline_epoch_s, measured.epoch_s
    before, after = measured.baseline_samples_per_s, measured.samples_per_s
    return before and samples / before, after and samples / after


def epoch(record: Record) -> str | None:
    before_s, after_s = epochs_s(record)
    if not after_s or record.run:
        return None
    text = format_duration(after_s)
    if before_s and (found := gain(record)):
        text = f"{format_duration(before_s)} -> {text}"
        return text if found.has_interval else f"{text} ({_TOO_BUSY})"
    return f"a predicted {text}" if record.measured.epoch_is_predicted else text


def time_saved(record: Record) -> str | None:
    (before_s, after_s), job = epochs_s(record), record.job
    if not (before_s and after_s and gain(record)):
        return None
    epochs, span = 1.0, "an epoch, which now takes"
    if "epochs" in job.given():
        epochs, span = job.epochs, f"over {counted(job.epochs, 'epoch')}, which now take"
    if job.max_steps:
        batch_samples = (record.dataloader.get("batch_size") or 0) * job.ranks
        samples = job.max_steps * record.gradient_accumulation * batch_samples
        epochs = samples / record.epoch_samples if record.epoch_samples else 0
        span = f"over {counted(job.max_steps, 'step')}, which now take"
    if not epochs:
        return None
    saved, now = format_duration(epochs * (before_s - after_s)), format_duration(epochs * after_s)
    saved = f"a predicted {saved}" if record.measured.baseline_is_predicted else saved
    return f"{saved} {span} {now}"


def time_rows(record: Record) -> list[tuple[str, TimeShares]]:
    """Without a model, all the time is loading, and there is nothing to show."""
    before, after, measured = record.baseline_time_shares, record.time_shares, record.measured
    if not after or not (record.job.command or record.job.model or measured.ceiling_samples_per_s):
        return []
    is_known = not measured.baseline_is_predicted or gain(record)
    if before and is_known and not is_unchanged(record):
        predicted = " (predicted)" if measured.baseline_is_predicted else ""
        return [(f"before{predicted}", before), ("after", after)]
    name = "this run" if record.run else "an epoch"
    return [(f"{name} (predicted)" if measured.epoch_is_predicted else name, after)]


def time_table(record: Record) -> list[tuple[str, ...]]:
    """Return a header and the rows, without the parts that the job does not have."""
    if not (rows := time_rows(record)):
        return []
    parts = [p for p in PARTS if p in ("step", "data") or any(getattr(s, p) for _, s in rows)]
    table = [(name, *(f"{getattr(shares, p):.0%}" for p in parts)) for name, shares in rows]
    return [("", *(PARTS[part] for part in parts)), *table]


def changes(record: Record) -> list[tuple[str, ...]]:
    """Return a row for each: the loader, the change, and the user's own flag or line for it."""
    if record.command != "profile" or record.status != "ok":
        return []
    own = record.changes if record.changes is not None else list(_from_defaults(record))
    own = [*own, *_variables(record, {one.setting for one in own})]
    loaders = [("training", own), *((one.role, one.changes) for one in record.other_loaders or ())]
    rows: list[tuple[str, ...]] = []
    for role, its_changes in loaders:
        places = ["", *map(_words, its_changes)]
        for number, one in enumerate(its_changes):
            words = "" if places[number + 1] == places[number] else places[number + 1]
            rows.append(("" if number else LOADERS[role], _change(one), words))
    return rows


def _from_defaults(record: Record) -> Iterator[Change]:
    """A dataset has no settings of its own, so name those that torch would not give it."""
    defaults = Settings(batch_size=None, prefetch_factor=DEFAULT_PREFETCH)
    for name, value in record.dataloader.items():
        if name == "num_workers" or value not in (None, getattr(defaults, name, None)):
            yield Change(setting=name, after=value)
    if record.gradient_accumulation > 1:
        yield Change(setting="gradient_accumulation", after=record.gradient_accumulation)


def _variables(record: Record, shown: set[str]) -> Iterator[Change]:
    names = [name for name in record.tuned_env if name not in shown]
    if names:
        yield Change(setting=", ".join(names), after=record.env[names[0]])


def _change(one: Change) -> str:
    was = "" if one.before is None else f"{plain(one.before)} -> "
    return f"{one.setting}  {was}{plain(one.after)}"


def _words(one: Change) -> str:
    """The setting and its value stand beside it already."""
    words = (one.words or "").removeprefix(f"{one.setting}={one.after!r}").lstrip(", ")
    return words.removeprefix("in the loader at ").replace(f"{Path.cwd()}{os.sep}", "")
