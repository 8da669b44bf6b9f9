"""What kind of growth a rehearsal has seen, and what it means for the real run."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from autotune.core.finding import Cause, Origin
from autotune.core.resources import DEVICE_MEMORY, HOST_MEMORY, Owner, Reading, Usage
from autotune.core.units import format_size
from autotune.findings.growth import POINTS_FOR_A_TREND, GrowthTable, rise_of
from autotune.findings.projection import LOOP_REMEDY, Growth, Per, Projection, Rise
from autotune.stages.rehearsal.epochs import Observations
from autotune.tune.estimates import ASSUMED_EPOCH_SAMPLES

_WITH_ANY_READ = (Per.READ, Per.READ_UNTIL_FULL)
_WITH_NEW_SAMPLES = (Per.NEW_SAMPLE, Per.NEW_SAMPLE_UNTIL_FULL)
_GAPS = (
    "It fits when full, but may pass the limit of {} with the gaps that dropped entries leave in "
    "the heap."
)


class LoaderGrowth:
    """A script's own epochs may have ``emptied`` fields of Usage, or ``explained`` their growth."""

    def __init__(
        self, seen: Observations, emptied: Collection[str] = (), explained: Collection[str] = ()
    ) -> None:
        self._seen, self._settings = seen, seen.settings
        self._table = table = GrowthTable(seen.readings)
        self._reader = Owner.WORKERS if seen.settings.num_workers else Owner.TRAINER
        rows = table.fresh or table.epoch_ends[-1:]
        growths = [
            replace(growth, per=Per.READ_IN_AN_EPOCH)
            if growth.field in emptied and not growth.bound
            else growth
            for growth in (self._growths(rows[0]) if rows else ())
            if growth.field not in explained
        ]
        reads, report = seen.epoch_samples or seen.memory.whole_epoch_samples or 0, seen.long_epoch
        if reads and report:  # one read is a whole batch where the loader does not collate
            reads = round(reads * min(1, report.reads / report.samples))
        self._epoch_reads = reads * seen.setup.job.ranks_per_node
        self._start = seen.with_sampler(self._before(growths, rows) if growths else seen.peak)
        rises, peak = [self._rise(growth) for growth in growths], self._seen_peak(growths)
        self.projection = Projection(rises, self._start, seen.setup.limits, seen.horizon, peak)

    def _growths(self, first: Reading) -> Iterator[Growth]:
        """Yield those in the readings, with what the readers have said that they hold."""
        growths, log = self._table.growths(), self._seen.memory
        readers = max(1, self._settings.num_workers) * self._seen.setup.job.ranks_per_node
        if not any(one.field == HOST_MEMORY.owners[self._reader] for one in growths):
            growths += filter(None, [log.unnoticed(self._reader, readers, self.has_few_readings)])
        for growth in growths:
            if growth.owner is self._reader and growth.resource is not DEVICE_MEMORY:
                parts = list(log.explain(growth, first.usage, readers))
                yield from parts
                if parts[0].bound and (copying := self._table.copying()):
                    yield copying
            else:
                yield growth

    @property
    def has_few_readings(self) -> bool:
        """Whether the long epoch was stopped before it had read much more than fills the queues."""
        report, reads = self._seen.long_epoch, sorted({row.reads for row in self._table.fresh})
        if not (report and reads) or report.complete:
            return False
        return len(reads) < POINTS_FOR_A_TREND or reads[-1] < 2 * reads[0]

    def _seen_peak(self, growths: Sequence[Growth]) -> Usage:
        """A replay's readings count too, unless it has made a leak larger than an epoch would."""
        leaks = any(one.per in (Per.READ, Per.READ_IN_AN_EPOCH, Per.EPOCH) for one in growths)
        readings = () if leaks else (row.usage for row in self._seen.readings)
        return self._seen.with_sampler(reduce(Usage.highest, readings, self._seen.peak))

    def _before(self, growths: Sequence[Growth], rows: Sequence[Reading]) -> Usage:
        """Return the first usage, less what the rehearsal's own epochs had leaked by then.

        Add what rose later and has levelled off, such as a buffer beside a leak.
        """
        first, last = rows[0], rows[-1]
        fields = {growth.field for growth in growths if growth.resource is HOST_MEMORY}
        rising_bytes = sum(rise_of(first, last, field) for field in fields)
        settled_bytes = max(0, rise_of(first, last, "host_bytes") - rising_bytes)
        usage = replace(first.usage, host_bytes=first.usage.host_bytes + settled_bytes)
        restarts = self._settings.num_workers and not self._settings.persistent_workers
        reads = first.new_reads if restarts else first.reads
        for growth in growths:
            field = growth.field if growth.resource.is_count else growth.resource.usage_field
            times = {Per.READ: reads, Per.EPOCH: first.epoch - 1}.get(growth.per, 0)
            left: Any = max(0, getattr(usage, field) - int(growth.rate * times))
            usage = replace(usage, **{field: left})
        return usage

    def _outlasts_epochs(self, growth: Growth) -> bool:
        return self._settings.persistent_workers or growth.owner is not Owner.WORKERS

    def _is_the_loops(self, growth: Growth) -> bool:
        """Whether it is in a trainer that reads no samples."""
        return bool(self._settings.num_workers) and growth.owner is Owner.TRAINER

    def _rise(self, growth: Growth) -> Rise:
        if growth.per is Per.EPOCH:
            return Rise(growth, times=1)
        samples: float = self._epoch_reads
        outlasts, most = self._outlasts_epochs(growth), self._most(growth)
        if growth.bound and not samples:  # an epoch of unknown length is taken to fill it
            samples = math.ceil(growth.bound.with_gaps_bytes / growth.rate)
        if growth.per in _WITH_ANY_READ:
            return Rise(growth, samples, lasts=math.inf if outlasts else 1, most=most)
        workers = self._settings.num_workers if growth.owner is Owner.WORKERS else 1
        readers = workers if outlasts and self._seen.setup.workload.can_replay else 1
        most = workers * self._start.trainer_bytes if growth.per is Per.COPIED_SAMPLE else most
        return Rise(growth, samples, lasts=1, readers=readers, most=most)

    def _most(self, growth: Growth) -> float:
        is_in_readers = growth.resource is HOST_MEMORY and growth.owner is self._reader
        if is_in_readers and growth.per in _WITH_NEW_SAMPLES and self._has_read_whole_stream:
            peak = self._seen.with_sampler(self._seen.peak)
            return max(0, peak.peak_bytes - self._start.peak_bytes)
        return growth.bound.full_bytes if growth.bound else math.inf

    @property
    def _has_read_whole_stream(self) -> bool:
        has_ended = self._seen.saw_whole_epoch or self._seen.memory.whole_epoch_samples
        return bool(has_ended) and not self._seen.setup.workload.can_replay

    @property
    def _has_run_out(self) -> bool:
        """If so, that finding names the holder."""
        return self._seen.peak.peak_bytes > (self._seen.setup.limits.host_bytes or math.inf)

    def _caches(self) -> Iterator[Rise]:
        """Leave out the loop's, which hold such things as kernels and not samples."""
        for rise in self.projection.rises:
            if rise.growth.per is Per.NEW_SAMPLE and not self._is_the_loops(rise.growth):
                yield rise

    def _is_fatal_alone(self, rise: Rise, most: float) -> bool:
        alone = replace(rise, most=most)
        return replace(self.projection, rises=[alone]).is_fatal(alone)

    def _is_tight(self, rise: Rise) -> bool:
        """Whether a bounded holder would pass the limit with the gaps that it may leave."""
        bound = rise.growth.bound
        if not bound or self._has_read_whole_stream:
            return False
        return self._is_fatal_alone(rise, bound.with_gaps_bytes)

    def _is_open_ended(self, rise: Rise) -> bool:
        """Whether it would pass the limit in an epoch of usual length, where that is not known."""
        growth, rows = rise.growth, self._table.fresh
        if rise.times or growth.owner is not self._reader or not rows:
            return False
        is_clear = rise_of(rows[0], rows[-1], growth.field) >= growth.resource.floors.real_run
        is_near = self.projection.times_to_limit(growth) < ASSUMED_EPOCH_SAMPLES
        return is_near and bool(is_clear or growth.filling)

    def in_doubt(self) -> list[Growth]:
        """Return the growths in host memory whose end only more samples can show."""
        rises = [one for one in self.projection.rises if one.growth.resource is HOST_MEMORY]
        if any(one.growth.per is Per.READ and self._is_fatal_alone(one, one.most) for one in rises):
            return []  # a leak has decided it
        return [rise.growth for rise in rises if self._is_in_doubt(rise)]

    def _is_in_doubt(self, rise: Rise) -> bool:
        if not (bound := rise.growth.bound):
            is_fatal_cache = rise in self._caches() and self.projection.is_fatal(rise)
            return is_fatal_cache or self._is_open_ended(rise)
        if self._is_fatal_alone(rise, rise.most):
            return not (bound.is_sure and self._epoch_reads)
        matters = not self._epoch_reads or self._is_fatal_alone(rise, math.inf)
        return self._is_tight(rise) or (matters and not bound.is_sure)

    def unproven_caches(self) -> Iterator[str]:
        """Say what is still rising, and has passed on a prediction or for want of a length."""
        if self.has_few_readings and not self.projection.rises and not self._has_run_out:
            yield "slow leaks: there was time to read little more than fills the queues"
        for cache in self._caches():
            yield from self._could_be_a_leak(cache)
        for rise in self.projection.rises:
            growth, filling = rise.growth, rise.growth.filling
            if self._is_worth_telling(rise) or self._has_read_whole_stream or self._has_run_out:
                continue
            fills = rise.added_by(self._seen.horizon.epochs) >= rise.most
            if growth.bound and growth.bound.reads_to_full and filling and fills:
                used = format_size(self.projection.used(HOST_MEMORY, self._seen.horizon.epochs))
                yield f"memory once {filling.holder.name} is full: it is predicted to be {used}"
            elif not rise.times and rise in self._caches():
                rate = growth.resource.shown(growth.rate)
                yield (
                    f"where {growth.resource.name} levels off: it still rose by {rate} for each "
                    "sample, in an epoch of unknown length (--steps-per-epoch)"
                )

    def _could_be_a_leak(self, cache: Rise) -> Iterator[str]:
        """A replay cannot tell a cache that fits from a leak on each miss of a bounded one."""
        leak = self._rise(replace(cache.growth, per=Per.READ))
        rises = [leak if one is cache else one for one in self.projection.rises]
        with_leak = replace(self.projection, rises=rises)
        if with_leak.is_fatal(leak) and not self.projection.is_fatal(cache):
            epoch = math.ceil(with_leak.time_to_limit(leak))
            yield (
                "whether what grew with each new sample stops once all are read, as a cache "
                f"does: if not, it reaches the limit in epoch {epoch:,}"
            )

    def causes(self) -> Iterator[tuple[Growth, Cause]]:
        for rise in filter(self._is_worth_telling, self.projection.rises):
            growth, used_bytes = rise.growth, None
            if growth.resource is HOST_MEMORY:
                used_bytes = self.projection.used(HOST_MEMORY, self._seen.horizon.epochs)
            is_in_step = self._is_the_loops(growth) or growth.resource is DEVICE_MEMORY
            advice = LOOP_REMEDY if is_in_step and growth.per is Per.READ else None
            known: dict[str, Any] = {"origin": self._origin(growth), "used_bytes": used_bytes}
            if bound := growth.bound:
                known["used_bytes"] += int(bound.with_gaps_bytes - bound.full_bytes)
                known["is_held_by_readers"] = True
            if bound and not self._is_fatal_alone(rise, rise.most):
                outlook = _GAPS.format(format_size(self.projection.limits.host_bytes or 0))
                yield growth, growth.cause(outlook, severity="warning", **known)
            else:
                yield growth, self.projection.cause(rise, advice=advice, **known)

    def _is_worth_telling(self, rise: Rise) -> bool:
        growth = rise.growth
        if growth.bound:
            is_too_much = self._is_tight(rise) or self._is_fatal_alone(rise, rise.most)
            return is_too_much and not self._has_run_out
        if growth.per is Per.NEW_SAMPLE:
            if rise.times:
                return rise in self._caches() and self.projection.is_fatal(rise)
            return self._is_open_ended(rise) and not (growth.filling and self._has_run_out)
        if self.projection.is_fatal(rise):
            return True
        if growth.per is Per.READ_IN_AN_EPOCH:
            return False
        has_size = self._epoch_reads or growth.per is Per.COPIED_SAMPLE
        return self.projection.is_notable(rise) or not (growth.resource is HOST_MEMORY and has_size)

    def _origin(self, growth: Growth) -> Origin:
        is_per_epoch = growth.per is Per.EPOCH
        if growth.per is Per.READ_IN_AN_EPOCH or (
            growth.owner is Owner.HELPER and not is_per_epoch
        ):
            return Origin.TRAINER
        is_outside_workers = self._settings.num_workers and growth.owner is not Owner.WORKERS
        if growth.resource is DEVICE_MEMORY or is_outside_workers:
            return Origin.WORKERS if is_per_epoch else Origin.TRAINER
        is_leak = is_per_epoch or growth.per is Per.READ
        return Origin.READS if is_leak and self._outlasts_epochs(growth) else Origin.WORKERS
