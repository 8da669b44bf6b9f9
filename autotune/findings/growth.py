"""Telling a leak from warm-up and from a cache."""

import statistics
from collections.abc import Sequence
from itertools import groupby, pairwise

from autotune.core.resources import HOST_MEMORY, Owner, Reading, Usage, held_resources
from autotune.findings.projection import Growth, Per

_SEGMENTS, _MIN_SEGMENTS = 4, 3
POINTS_FOR_A_TREND = _MIN_SEGMENTS + 2  # the first is warm-up
_STEADY_SHARE = 0.3  # of the usual slope, that every segment must have
_SLOWED_SHARE, _MIN_TAIL_SHARE = 0.6, 0.1
_ALLOCATED_SHARE = 0.3  # of a rise in workers: with less newly allocated, pages were only copied
_KEPT_UP_SHARE = 0.7  # of the rise that a leak for each read would give


def steady_slope(points: Sequence[tuple[float, float]], floor: float, dips: int = 0) -> float:
    """Return the slope if the points keep rising to the end, and otherwise 0.

    ``dips`` is how many segments may fall, as when the heap gives something else back.
    """
    distinct = list(dict(points).items())
    if len(distinct) >= POINTS_FOR_A_TREND:
        distinct = distinct[max(1, len(distinct) // 5) :]  # warm-up
    segments = min(_SEGMENTS, len(distinct) - 1)
    if segments < _MIN_SEGMENTS:
        return 0.0
    edges = [distinct[n * (len(distinct) - 1) // segments] for n in range(segments + 1)]
    slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in pairwise(edges)]
    for _ in range(dips):
        slopes.remove(min(slopes))
    slope = statistics.median(slopes)
    # Require a rise in every segment, to rule out a single jump and a cache that levels off.
    is_steady = min(slopes) > _STEADY_SHARE * slope and slopes[-1] > _SLOWED_SHARE * slope
    return slope if is_steady and slope * (edges[-1][0] - edges[0][0]) >= floor else 0.0


class GrowthTable:
    """Classifies a series of readings by what each resource grows with.

    With repeated reads or with epochs, it is a leak. With new reads alone, a cache or a copy.
    """

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._helper = readings[-1].helper if readings else ""
        epochs = [list(rows) for _, rows in groupby(readings, lambda row: row.epoch)]
        steps = pairwise([Reading(Usage()), *(epoch[-1] for epoch in epochs)])
        is_new = {end.epoch: end.new_reads > before.new_reads for before, end in steps}
        new_epochs = [epoch for epoch in epochs if is_new[epoch[0].epoch]]
        self.fresh, self._further, *_ = *new_epochs, list[Reading](), list[Reading]()
        runs = [list(run) for new, run in groupby(epochs, lambda e: is_new[e[0].epoch]) if not new]
        self._repeats = runs[-1][-1] if runs else []
        # Compare the ends of the longest run of epochs that read nothing new.
        self.epoch_ends = [epoch[-1] for epoch in max(runs, key=len, default=[])]

    def growths(self, with_faint: bool = False) -> list[Growth]:
        """``with_faint`` adds rises that are too small to report, and that a replay may confirm."""
        growths = []
        for resource, owner, field in held_resources(but_not=Owner.OTHER_WORKERS):
            floor, in_workers = resource.floors.rehearsal, owner is Owner.WORKERS
            if with_faint:  # the sum over workers drifts more than one process
                floor = min(floor, resource.floors.faint * (2 if in_workers else 1))
            found = self._classify(field, floor)
            if with_faint and not (found or in_workers):
                found = self._rise_with_steps(field, floor)
            if found:
                growths.append(Growth(resource, owner, *found, self._helper))
        return growths

    def copying(self) -> Growth | None:
        """Return the copy-on-read in workers, which a larger rise of their heap may hide."""
        heaps = ((row.reads, row.usage) for row in self.fresh)
        points = [(reads, one.worker_bytes - one.worker_mapped_bytes) for reads, one in heaps]
        rate = steady_slope(points, HOST_MEMORY.floors.real_run)
        return Growth(HOST_MEMORY, Owner.WORKERS, rate, Per.COPIED_SAMPLE) if rate else None

    def replayed_rise(self, leak: Growth) -> int:
        return rise_of(self._repeats[0], self._repeats[-1], leak.field) if self._repeats else 0

    def has_slowed(self, leak: Growth) -> bool:
        """Whether repeats add much less than new samples did."""
        at_first = slope_of(self.fresh, leak.field, "reads", leak.resource.floors.rehearsal)
        return leak.rate < _SLOWED_SHARE * at_first

    def _rise_with_steps(self, field: str, floor: int) -> tuple[float, Per] | None:
        """Only some batches get a step, so a leak in the step rises unevenly with the reads."""
        if not (per_step := slope_of(self.fresh, field, "steps", floor, dips=1)):
            return None
        first, last = self.fresh[0], self.fresh[-1]
        steps_per_read = (last.steps - first.steps) / max(1, last.reads - first.reads)
        return per_step * steps_per_read, Per.NEW_SAMPLE

    def _classify(self, field: str, floor: int) -> tuple[float, Per] | None:
        per_new_read = slope_of(self.fresh, field, "reads", floor)
        per_epoch = slope_of(self.epoch_ends, field, "epoch", floor)
        # Call it a leak if repeats grow it too, whether in one epoch or from epoch to epoch.
        if per_read := slope_of(self._repeats, field, "reads", floor) or (
            per_epoch and per_new_read
        ):
            return per_read, Per.READ
        if per_epoch:
            return self._classify_by_epochs(field, per_epoch, floor)
        if not per_new_read or self._levels_off(field, per_new_read):
            return None
        first, last = self.fresh[0], self.fresh[-1]
        mapped_per_read = rise_of(first, last, "worker_mapped_bytes") / (last.reads - first.reads)
        is_workers_heap = field == HOST_MEMORY.owners[Owner.WORKERS]
        is_copy = is_workers_heap and mapped_per_read < _ALLOCATED_SHARE * per_new_read
        return per_new_read, Per.COPIED_SAMPLE if is_copy else Per.NEW_SAMPLE

    def _classify_by_epochs(
        self, field: str, per_epoch: float, floor: int
    ) -> tuple[float, Per] | None:
        """Classify growth from epoch to epoch, where no steady rise shows within one."""
        first, last, fresh = self.epoch_ends[0], self.epoch_ends[-1], self.fresh
        per_read = per_epoch * (last.epoch - first.epoch) / max(1, last.reads - first.reads)
        # Judge by the total rise if the queues held so much of the epoch that it has no slope.
        if 0 < len({row.reads for row in fresh}) < POINTS_FOR_A_TREND:
            expected = per_read * fresh[-1].new_reads
            if rise_of(last, fresh[-1], field) > _KEPT_UP_SHARE * expected:
                return per_read, Per.READ
        if len(fresh) > 2 and rise_of(fresh[0], fresh[-1], field) > floor:
            return None  # a buffer that was still filling, and then levelled off
        return per_epoch, Per.EPOCH

    def _levels_off(self, field: str, per_new_read: float) -> bool:
        """Whether a further epoch ends flat. Its start is flat anyway, as it is cached by now."""
        rows = list({row.reads: row for row in self._further}.values())
        if len(rows) < POINTS_FOR_A_TREND:
            return False
        first, late, last = rows[0], rows[-2], rows[-1]
        if last.reads - late.reads < _MIN_TAIL_SHARE * (last.reads - first.reads):
            late = rows[-3]
        is_unread = late.reads - first.reads >= self.fresh[-1].new_reads
        expected = per_new_read * (last.reads - late.reads)
        return is_unread and rise_of(late, last, field) < _SLOWED_SHARE * expected


def slope_of(rows: Sequence[Reading], field: str, against: str, floor: int, dips: int = 0) -> float:
    points = [(getattr(row, against), getattr(row.usage, field)) for row in rows]
    return steady_slope(points, floor, dips)


def rise_of(before: Reading, after: Reading, field: str) -> int:
    return int(getattr(after.usage, field) - getattr(before.usage, field))
