"""A real run's readings so far, and when they will reach a limit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise

from autotune.core.finding import Finding
from autotune.core.record import Limits, RunPoint
from autotune.core.resources import HOST_MEMORY, RESOURCES, SHARED_MEMORY, Owner, Resource, Usage
from autotune.core.units import format_duration, format_size
from autotune.findings.growth import steady_slope
from autotune.findings.piles import piles_up
from autotune.findings.projection import Growth, Per, Rise, time_to_fill

MAX_POINTS = 256
_PARTS, _MIN_EPOCHS, _FREED_SHARE = 10, 5, 0.5
_WINDOWS = (1, 2, 4, 8)  # all of the run, its later half, and so on: a leak may begin late
# The share of the remaining room that the rise must have used up. Within one epoch, a cache that
# will level off looks the same as a leak.
_SEEN_SHARE, _SEEN_SHARE_IN_ONE_EPOCH = 0.02, 0.25
_PILE_REMEDY = (
    "Save a checkpoint. Look for a loader or an iterator that is made again and again while the "
    "old ones are kept. `dltune check` names it."
)


@dataclass(frozen=True)
class Moment:
    """Counts since the start of the run, and the peaks since the last moment."""

    time_s: float = 0.0
    epoch: float = 0.0  # from 0; an integer where an epoch's length is unknown
    samples: int = 0
    wait_s: float = 0.0
    usage: Usage = field(default_factory=Usage)

    def after(self, earlier: Moment) -> Moment:
        return replace(self, usage=self.usage.highest(earlier.usage))


class Timeline:
    """Holds a fixed number of moments, however long the run lasts."""

    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._each, self._in_last = 1, 0  # how many added moments a point stands for

    def add(self, moment: Moment) -> None:
        moments = self.moments
        if moments and self._in_last < self._each:
            moments[-1] = moment.after(moments[-1])
            self._in_last += 1
            return
        if len(moments) == MAX_POINTS:
            moments[:] = map(Moment.after, moments[1::2], moments[::2])
            self._each *= 2
        moments.append(moment)
        self._in_last = 1

    def points(self) -> list[RunPoint]:
        found = []
        for before, now in pairwise([Moment(), *self.moments]):
            span_s, usage = max(now.time_s - before.time_s, 1e-3), now.usage
            found.append(
                RunPoint(
                    time_s=round(now.time_s, 1),
                    epoch=round(now.epoch, 3),
                    samples_per_s=round((now.samples - before.samples) / span_s, 1),
                    data_wait_share=round(min(1, max(0, now.wait_s - before.wait_s) / span_s), 3),
                    host_bytes=usage.host_bytes,
                    shm_bytes=usage.shm_bytes,
                    open_files=usage.files,
                )
            )
        return found


@dataclass(frozen=True)
class Forecast:
    resource: str  # its code
    left_s: float
    finding: Finding


def forecasts(
    moments: Sequence[Moment], limits: Limits, planned_epochs: float | None
) -> Iterator[Forecast]:
    for resource in RESOURCES.values():
        if limit := resource.limit(limits):
            found = (_forecast(resource, one, limit, planned_epochs) for one in _windows(moments))
            yield from [*filter(None, found)][:1]


def _windows(moments: Sequence[Moment]) -> Iterator[Sequence[Moment]]:
    """Yield stretches that hold a whole epoch or lie within one, since an epoch's end frees much.

    The first epoch fills caches, so it joins no other.
    """
    for fraction in _WINDOWS if moments else ():
        window = moments[-math.ceil(len(moments) / fraction) :]
        now = int(window[-1].epoch)
        window = [one for one in window if one.epoch >= min(1, now)]
        if now - int(window[0].epoch) < 2:
            window = [one for one in window if int(one.epoch) == now]
        if len(window) >= _PARTS:
            yield window


def _peaks(window: Sequence[Moment], resource: Resource) -> list[tuple[float, float]]:
    """Return the peak of each part. If much is freed on the way, parts must be whole epochs."""
    epochs = [list(rows) for _, rows in groupby(window, lambda one: int(one.epoch))][1:-1]
    units = epochs if len(epochs) >= _MIN_EPOCHS else [[one] for one in window]
    values = [resource.used(one.usage) for one in window]
    falls = (peak - value for peak, value in zip(accumulate(values, max), values, strict=True))
    if units is not epochs and max(falls) > _FREED_SHARE * (max(values) - min(values)):
        return []
    size = max(1, len(units) // _PARTS)
    ends = range(len(units), size - 1, -size)[::-1]
    parts = ([one for unit in units[end - size : end] for one in unit] for end in ends)
    return [(part[-1].time_s, max(resource.used(one.usage) for one in part)) for part in parts]


def _forecast(
    resource: Resource, window: Sequence[Moment], limit: int, planned_epochs: float | None
) -> Forecast | None:
    first, last, peaks = window[0], window[-1], _peaks(window, resource)
    if not peaks:
        return None
    room = max(0, limit - max(peaks[-1][1], resource.used(last.usage)))
    is_one_epoch = int(first.epoch) == int(last.epoch)
    least = room * (_SEEN_SHARE_IN_ONE_EPOCH if is_one_epoch else _SEEN_SHARE)
    if not (per_s := steady_slope(peaks, max(resource.floors.real_run, least))):
        return None
    growth = Growth(resource, _owner(resource, first, last), 60 * per_s, Per.MINUTE)
    left_s = 60 * time_to_fill(room, [Rise(growth, times=1)])
    epochs_per_s = (last.epoch - first.epoch) / (last.time_s - first.time_s)
    epoch = int(last.epoch + left_s * epochs_per_s) + 1
    if epoch > (int(last.epoch) + 1 if is_one_epoch else planned_epochs or math.inf):
        return None
    when = f"in about {format_duration(left_s)}"
    cause = growth.cause(
        growth.reaching(limit, f"in epoch {epoch:,}, {when}" if epochs_per_s else when),
        f"Save a checkpoint. {resource.leak_remedy}",
        severity="warning",
        epoch=epoch if epochs_per_s else None,
    )
    if piles_up([one.usage.workers for one in window]):
        counts = f"from {first.usage.workers} to {last.usage.workers}"
        cause = cause.but(advice=_PILE_REMEDY).with_remark(f"Live workers have risen {counts}.")
    return Forecast(resource.code, left_s, cause.finding())


def _owner(resource: Resource, first: Moment, last: Moment) -> Owner | None:
    def rise(field: str) -> int:
        return int(getattr(last.usage, field) - getattr(first.usage, field))

    rises = {owner: rise(field) for owner, field in resource.owners.items()}
    if resource is HOST_MEMORY:  # in a real run, the workers' share is what the rest leave over
        rises = {owner: rises[owner] for owner in (Owner.TRAINER, Owner.HELPER)}
        rises[Owner.KEPT_BATCHES] = rise(SHARED_MEMORY.usage_field)
        rises[Owner.WORKERS] = rise(resource.usage_field) - sum(rises.values())
    return max(rises, key=rises.__getitem__, default=None)


def last_readings(moments: Sequence[Moment], limit_bytes: int) -> str:
    """Describe memory as it was just before a kill."""
    if not moments:
        return ""
    last, earlier = moments[-1], moments[len(moments) // 2]
    usage = last.usage
    text = (
        f" At the last reading the run held {format_size(usage.host_bytes)} of "
        f"{format_size(limit_bytes)}, with {format_size(usage.trainer_bytes)} in the trainer."
    )
    rise, owner = usage.host_bytes - earlier.usage.host_bytes, _owner(HOST_MEMORY, earlier, last)
    if owner and rise > HOST_MEMORY.floors.real_run:
        span = format_duration(last.time_s - earlier.time_s)
        text += f" Memory in {owner.value} had grown by {format_size(rise)} in {span}."
    return text
