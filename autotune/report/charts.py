"""A record's pictures, as SVG."""

import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from autotune.core.record import Record, StoredTrial, WorkerChange
from autotune.core.units import GIB, format_duration, format_rate, format_size
from autotune.report import gains, wording
from autotune.report.literal import one_line

_BLUE, _GREEN, _ORANGE, _RED, _GREY = "#2563eb", "#15803d", "#ea8a1a", "#dc2626", "#6b7280"
_PART_COLORS = (_BLUE, "#c2610c", _GREEN, _RED, _GREY)
_LABELLED = 0.035  # of the longest bar
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_FAR_ABOVE = 5  # times the highest point: such a level would flatten the curve
_MAX_LABEL_CHARACTERS = 70
_PERCENT = 0.01
_MAX_NAMED_CHANGES = 12
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "dltune",
}


def _legend_below(axes: Axes, columns: int) -> None:
    axes.figure.legend(loc="outside lower center", ncols=columns)


def _has_failed(trial: StoredTrial) -> bool:
    return trial.outcome not in ("ok", "pruned")


def _throughput(axes: Axes, record: Record, knob: str) -> bool:
    shown = [trial for trial in record.trials if trial.samples_per_s or _has_failed(trial)]
    trials = [trial for trial in shown if knob in trial.dataloader]
    steps = record.step_ceilings if knob == "batch_size" else []
    failed_at = [t.dataloader[knob] for t in trials if _has_failed(t)]
    failed_at += [size for size, rate in steps if rate is None]
    values = sorted({t.dataloader[knob] for t in trials} | {size for size, _ in steps})
    if not values or (knob == "batch_size" and len(values) < 2):
        return False
    repeats: dict[str, list[StoredTrial]] = defaultdict(list)
    for trial in trials:
        if trial.samples_per_s:
            repeats[repr((trial.dataloader, trial.env))].append(trial)
    for number, group in enumerate(repeats.values()):
        rate = statistics.fmean(trial.samples_per_s or 0 for trial in group)
        error = 2 * rate * max(trial.relative_error or 0 for trial in group)
        place = values.index(group[0].dataloader[knob])
        label = None if number else "trial, ±95%"
        axes.errorbar(place, rate, error, fmt="o", color=_BLUE, alpha=0.7, capsize=3, label=label)
    if record.measured.samples_per_s and record.dataloader.get(knob) in values:
        place = values.index(record.dataloader[knob])
        rate = record.measured.samples_per_s
        axes.plot(place, rate, "*", color=_GREEN, ms=16, zorder=5, label="chosen")
    _ceiling(axes, record, [(values.index(size), rate) for size, rate in steps if rate])
    if failed_at:
        places = [values.index(value) for value in failed_at]
        zeros = [0] * len(places)
        axes.plot(places, zeros, "x", color=_RED, ms=9, mew=2, clip_on=False, label="failed")
    axes.set_xticks(range(len(values)), [str(value) for value in values])
    axes.set(xlabel=knob, ylabel="samples/s", xlim=(-0.5, len(values) - 0.5))
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    _legend_below(axes, 4)
    return True


def _ceiling(axes: Axes, record: Record, by_place: list[tuple[int, float]]) -> None:
    if by_place:
        axes.plot(*zip(*by_place, strict=True), ".--", color=_GREY, label="ceiling")
    elif record.measured.ceiling_samples_per_s:
        axes.axhline(record.measured.ceiling_samples_per_s, ls="--", color=_GREY, label="ceiling")


def _step_time(axes: Axes, record: Record) -> bool:
    measured = record.measured
    runs = [
        ("this run" if record.run else "after", measured.samples_per_s, measured.data_wait_share),
        ("before", measured.baseline_samples_per_s, measured.baseline_data_wait_share),
    ]
    size = record.dataloader.get("batch_size") or 1
    known = [(name, rate, wait) for name, rate, wait in runs if rate and wait is not None]
    if not known or record.time_shares:  # which have a picture of their own
        return False
    names = [f"{name}\n{format_rate(rate)}/s" for name, rate, _ in known]
    totals_ms = [1000 * size * record.job.ranks / rate for _, rate, _ in known]
    waits_ms = [total * wait for total, (_, _, wait) in zip(totals_ms, known, strict=True)]
    steps_ms = [total - wait for total, wait in zip(totals_ms, waits_ms, strict=True)]
    axes.barh(names, steps_ms, 0.5, color=_BLUE, label="the step")
    axes.barh(names, waits_ms, 0.5, left=steps_ms, color=_ORANGE, label="waiting for data")
    axes.set_xlabel(f"milliseconds per {size} samples" if size > 1 else "milliseconds per sample")
    _legend_below(axes, 2)
    return True


def _hotspots(axes: Axes, record: Record) -> bool:
    shown = record.hotspots[::-1]
    if not shown:
        return False
    waiting = [100 * one.share * one.waiting_share for one in shown]
    computing = [100 * one.share * (1 - one.waiting_share) for one in shown]
    axes.barh(range(len(shown)), computing, 0.35, color=_BLUE, label="computing")
    axes.barh(range(len(shown)), waiting, 0.35, left=computing, color=_ORANGE, label="waiting")
    for place, one in enumerate(shown):
        label = one_line(one.label)[:_MAX_LABEL_CHARACTERS]
        axes.text(0.5, place + 0.22, label, fontsize=8, va="bottom", parse_math=False)
    axes.set(xlabel="% of loading time", xlim=(0, 100), yticks=[])
    axes.set_ylim(-0.4, len(shown) - 0.2)
    _legend_below(axes, 2)
    return True


def _memory(axes: Axes, record: Record) -> bool:
    rows = [(name, peak, limit) for name, peak, limit in wording.resources(record) if limit][::-1]
    if not rows:
        return False
    shares = [100 * peak / limit for _, peak, limit in rows]
    colors = [_RED if share > 100 else _BLUE for share in shares]
    bars = axes.barh([name for name, _, _ in rows], shares, 0.5, color=colors)
    labels = [f"{format_size(peak)} of {format_size(limit)}" for _, peak, limit in rows]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(100, ls="--", color=_RED)
    right = max(105, max(shares) + 50)
    axes.set(xlabel="% of the limit", xlim=(0, right), ylim=(-0.7, len(rows) - 0.3))
    return True


def _projection(axes: Axes, record: Record) -> bool:
    if len(record.projected_host_bytes) < 2:
        return False
    epochs, sizes = zip(*record.projected_host_bytes, strict=True)
    axes.plot(epochs, [size / GIB for size in sizes], color=_BLUE, label="projected")
    if record.limits.host_bytes:
        axes.axhline(record.limits.host_bytes / GIB, ls="--", color=_RED, label="limit")
    axes.set(xlabel="epoch", ylabel="host memory, GiB", ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend_below(axes, 2)
    return True


def _mark_changes(axes: Axes, changes: list[WorkerChange], unit_s: float) -> None:
    resized = [one for one in changes if one.before != one.after]
    renewed = [one for one in changes if one.before == one.after]
    by_height = axes.get_xaxis_transform()
    for label, color, group in (("workers changed", _GREEN, resized), ("renewed", _GREY, renewed)):
        if times := [one.time_s / unit_s for one in group]:
            axes.vlines(times, 0, 1, color, ":", label=label, transform=by_height, lw=1)
    for one in resized[-_MAX_NAMED_CHANGES:]:
        place = one.time_s / unit_s, 1.02
        axes.text(*place, str(one.after), color=_GREEN, ha="center", transform=by_height)


def _over_the_run(
    axes: Axes,
    record: Record,
    field: str,
    label: str,
    scale: float = 1,
    limit: float | None = None,
    tuned: float | None = None,
) -> bool:
    points = record.run.timeline if record.run else []
    values = [getattr(point, field) / scale for point in points]
    if not any(values):
        return False
    unit, unit_s = next(
        one for one in _TIME_UNITS if points[-1].time_s >= 3 * one[1] or one[1] == 1
    )
    times = [point.time_s / unit_s for point in points]
    axes.plot(times, values, color=_BLUE, marker="." if len(points) < 20 else "")
    changes = (record.run and record.run.worker_changes) or []
    _mark_changes(axes, changes, unit_s)
    level, name, color = (limit, "limit", _RED) if limit else (tuned, "when tuned", _GREY)
    if level and level / scale < _FAR_ABOVE * max(values):
        axes.axhline(level / scale, ls="--", color=color, label=name)
    if labels := axes.get_legend_handles_labels()[1]:
        _legend_below(axes, len(labels))
    span = f"{unit}, to epoch {int(points[-1].epoch) + 1:,}"
    axes.set(xlabel=span, ylabel=label, xlim=(0, None), ylim=(0, 1.05 * axes.get_ylim()[1]))
    return True


_CHARTS: dict[str, Callable[[Axes, Record], bool]] = {
    "Throughput against workers": lambda axes, record: _throughput(axes, record, "num_workers"),
    "Throughput against batch size": lambda axes, record: _throughput(axes, record, "batch_size"),
    "Where a step's time goes": _step_time,
    "Where loading time goes": _hotspots,
    "Peak memory against its limits": _memory,
    "Memory over the planned run": _projection,
    "Rate over the run": lambda axes, record: _over_the_run(
        axes,
        record,
        "samples_per_s",
        "samples/s",
        tuned=record.run.tuned_samples_per_s if record.run else None,
    ),
    "Waiting for data over the run": lambda axes, record: _over_the_run(
        axes, record, "data_wait_share", "% of the time", _PERCENT
    ),
    "Memory over the run": lambda axes, record: _over_the_run(
        axes, record, "host_bytes", "host memory, GiB", GIB, record.limits.host_bytes
    ),
    "Open files over the run": lambda axes, record: _over_the_run(
        axes, record, "open_files", "in one process", limit=record.limits.open_files
    ),
}


def _time(axes: Axes, record: Record) -> bool:
    """Each bar is as long as its epoch, so the work stays as it is and the waits shrink."""
    rows, gain = gains.time_rows(record)[::-1], gains.gain(record)
    if not rows:
        return False
    lengths = [1 / gain.ratio if gain and rows[1:] else 1.0, 1.0][: len(rows)]
    names, ends = [name for name, _ in rows], [0.0] * len(rows)
    for (part, label), color in zip(gains.PARTS.items(), _PART_COLORS, strict=True):
        shares = [getattr(one, part) for _, one in rows]
        widths = [share * length for share, length in zip(shares, lengths, strict=True)]
        if any(widths):
            bars = axes.barh(names, widths, 0.62, left=ends, color=color, label=label)
            labels = (
                f"{s:.0%}" if w > _LABELLED else "" for s, w in zip(shares, widths, strict=True)
            )
            axes.bar_label(bars, list(labels), label_type="center", color="white")
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    for place, epoch_s in enumerate(gains.epochs_s(record)[::-1][: len(rows)]):
        axes.text(
            ends[place] + 0.01, place, format_duration(epoch_s) if epoch_s else "", va="center"
        )
    axes.set(xlim=(0, 1.08), xticks=[])
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    _legend_below(axes, len(gains.PARTS))
    return True


def _drawn(draw: Callable[[Axes, Record], bool], record: Record, size: tuple[float, float]) -> str:
    """Return the SVG, or nothing if the record has nothing to show."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure, svg = Figure(figsize=size, layout="constrained"), io.StringIO()
        if draw(figure.add_subplot(), record):
            figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def time_chart(record: Record) -> str:
    return _drawn(_time, record, (9.0, 0.6 + 0.6 * len(gains.time_rows(record))))


def charts(record: Record) -> Iterator[tuple[str, str]]:
    """Yield the title and SVG of each chart for which the record has anything to show."""
    for title, draw in _CHARTS.items():
        if svg := _drawn(draw, record, (5.2, 3.1)):
            yield title, svg
