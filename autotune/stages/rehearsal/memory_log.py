"""What the readers of a rehearsal have said that they hold, and the bounds that this gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.core.answers import Answer
from autotune.core.resources import HOST_MEMORY, Owner, Usage
from autotune.findings.holders import Trend, censuses_in, trend
from autotune.findings.projection import Growth, GrowthBound, Per
from autotune.wire.memory_notes import MemoryNote

_BEYOND_THE_CACHED = 1.5  # times the reads of the first long epoch, with which a second begins
_BOUNDED = {Per.READ: Per.READ_UNTIL_FULL, Per.NEW_SAMPLE: Per.NEW_SAMPLE_UNTIL_FULL}


@dataclass(frozen=True)
class _LongEpoch:
    trend: Trend | None
    usage: Usage  # at its last reading
    reads: int


@dataclass
class MemoryLog:
    notes: list[MemoryNote] = field(default_factory=list)
    whole_epoch_samples: int | None = None  # of a stream, once a follow-up has met its end
    _fresh: _LongEpoch | None = None  # the one that read most new samples
    _replay: _LongEpoch | None = None

    def add(self, answer: Answer[Any], is_new: bool) -> None:
        """``is_new`` says that the epoch repeated no earlier read."""
        if len(answer.readings) > 1:
            found = trend(censuses_in(answer.memory_notes), earlier=censuses_in(self.notes))
            epoch = _LongEpoch(found, answer.readings[-1].usage, answer.readings[-1].reads)
            if not is_new:
                self._replay = epoch
            elif not self._fresh or (found and _has_read_on(epoch, self._fresh)):
                self._fresh = epoch
        self.notes += answer.memory_notes

    @property
    def explains_replay(self) -> bool:
        found = self._replay and self._replay.trend
        return bool(found and found.is_explained_by_bounds)

    def unnoticed(self, owner: Owner, readers: int, has_few_readings: bool) -> Growth | None:
        """Return a rise that the readings were too few, or too uneven, to show."""
        if not (self._fresh and (found := self._fresh.trend)):
            return None
        rate = sum(one.bytes_per_read for one in found.fillings) if has_few_readings else 0.0
        rate = found.bytes_per_read if found.is_explained_by_bounds else rate
        if rate * found.reads * readers < HOST_MEMORY.floors.faint:
            return None
        return Growth(HOST_MEMORY, owner, rate, Per.NEW_SAMPLE)

    def explain(self, growth: Growth, start: Usage, readers: int) -> Iterator[Growth]:
        """Yield a growth in the readers with its holder. A part that has a bound comes apart."""
        epoch = self._fresh if growth.per is Per.NEW_SAMPLE else self._replay or self._fresh
        if growth.per is Per.COPIED_SAMPLE or not (epoch and (found := epoch.trend)):
            yield growth
        elif growth.resource is not HOST_MEMORY:
            yield replace(growth, filling=found.keeper_of_files)
        elif growth.per not in _BOUNDED or not found.is_explained_by_bounds:
            yield replace(growth, filling=found.culprit)
        else:
            epochs = [epoch] if self._fresh in (None, epoch) else [epoch, self._fresh]
            bounds = [_bound(one, growth.field, start, readers) for one in epochs if one]
            bound = max(filter(None, bounds), key=lambda one: one.full_bytes)
            filling = max(found.bounded, key=lambda one: one.full_bytes)
            yield replace(growth, per=_BOUNDED[growth.per], filling=filling, bound=bound)
            yield from self._unbounded(growth, found)

    def _unbounded(self, growth: Growth, found: Trend) -> Iterator[Growth]:
        """Yield what grows beside a bounded holder. A cache shows only with new samples."""
        fresh = self._fresh and self._fresh.trend
        kinds = {one.holder.name: (one, Per.NEW_SAMPLE) for one in fresh.unbounded} if fresh else {}
        kinds |= {one.holder.name: (one, growth.per) for one in found.unbounded}
        for filling, per in kinds.values():
            yield replace(growth, rate=filling.bytes_per_read, per=per, filling=filling)


def _has_read_on(epoch: _LongEpoch, first: _LongEpoch) -> bool:
    """Until then, a cache that the first epoch filled would look full."""
    return epoch.reads > _BEYOND_THE_CACHED * first.reads


def _bound(epoch: _LongEpoch, usage_field: str, start: Usage, readers: int) -> GrowthBound | None:
    if not (epoch.trend and (fillings := epoch.trend.bounded)):
        return None
    grown_bytes = max(0, getattr(epoch.usage, usage_field) - getattr(start, usage_field))
    room_bytes = readers * sum(one.full_bytes - one.size_bytes for one in fillings)
    full_bytes = grown_bytes + room_bytes
    return GrowthBound(
        full_bytes=full_bytes,
        with_gaps_bytes=full_bytes + readers * epoch.trend.coming_gap_bytes,
        reads_to_full=readers * max(one.reads_to_full for one in fillings),
        is_sure=all(one.is_full or one.holder.is_capacity_sure for one in fillings),
    )
