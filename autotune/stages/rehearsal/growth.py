"""The further epochs that tell a leak from a cache, and show where a rise ends."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autotune.core.answers import TrialFailed
from autotune.core.finding import Cause
from autotune.core.record import Limits
from autotune.core.resources import HOST_MEMORY, Owner
from autotune.core.units import GIB
from autotune.findings.growth import GrowthTable
from autotune.findings.projection import Growth, Per
from autotune.findings.views import carried_storages
from autotune.stages.rehearsal.epochs import PAUSES, EpochRunner, Observations
from autotune.stages.rehearsal.loader_growth import LoaderGrowth
from autotune.wire.requests import Order, RepeatedBatches, UnreadBatches

_FRAGMENTED_BATCHES = 16  # for each process that reads
_MAX_LEAKED_BYTES, _MAX_CACHED_BYTES = GIB // 2, 4 * GIB
# Of the room that is left under a limit. Only passing it shows that a stream does not end sooner.
_LEAKED_SHARE, _FILLED_SHARE, _NEARLY_THE_LIMIT, _PAST_THE_LIMIT = 0.25, 0.5, 0.85, 1.2
# Times the reads that fill a holder: to see that it stops, and until its gaps have formed.
_ROUNDS_TO_BE_SURE, _ROUNDS_FOR_GAPS = 1.6, 3.5


def leak_allowed_bytes(limits: Limits, used_bytes: int) -> float:
    """Return how much a leak may add: enough to measure it, and far from the limit."""
    return min(_MAX_LEAKED_BYTES, _LEAKED_SHARE * ((limits.host_bytes or math.inf) - used_bytes))


def replay_reads(epochs: EpochRunner, allowance_s: float) -> None:
    """Give the workers the same samples again: a leak then grows, and a cache does not."""
    seen, context = epochs.seen, epochs.context
    growths = GrowthTable(seen.readings).growths(with_faint=True)
    if not (growths and seen.long_epoch and seen.setup.workload.can_replay):
        return
    context.log.doing("something grows: reading the same samples again")
    order = _replay_order(seen, growths)
    step_share = 0.0 if all(one.owner is Owner.WORKERS for one in growths) else math.inf

    def replay(max_s: float) -> bool:
        request = epochs.long_request(order, min(max_s, context.budget.left_s / 2), step_share)
        return epochs.replay(request).complete

    if _may_be_fragments(seen, is_complete=replay(allowance_s)) and not seen.memory.explains_replay:
        replay(context.pace.heap_settling_s)


def _replay_order(seen: Observations, growths: list[Growth]) -> RepeatedBatches:
    report, settings, limits = seen.long_epoch, seen.settings, seen.setup.limits
    assert report is not None
    workers, size = max(1, settings.num_workers), report.samples / report.batches
    last = GrowthTable(seen.readings).fresh[-1].usage

    def allowed_reads(growth: Growth) -> float:
        resource, room = growth.resource, float(_MAX_LEAKED_BYTES)
        if resource is HOST_MEMORY:  # half, as the replay may run twice
            room = leak_allowed_bytes(limits, last.peak_bytes) / 2
        elif resource.is_count:
            room = _LEAKED_SHARE * ((resource.limit(limits) or 0) - resource.used(last))
        # Treat a leak per epoch as one per sample that was too small to show in the long epoch.
        return room / growth.rate * (workers * size if growth.per is Per.EPOCH else 1)

    reads = min(map(allowed_reads, growths))
    batches = max(min(int(reads / size), report.batches * seen.setup.job.epochs), 2 * PAUSES)
    # Give new workers one batch each to repeat, since they have read nothing before.
    restarts = settings.num_workers and not settings.persistent_workers
    return RepeatedBatches(batches, different_batches=workers if restarts else None)


def _may_be_fragments(seen: Observations, is_complete: bool) -> bool:
    """Whether the replay's leak may be fragmentation of the heap, which levels off.

    Gaps collect between the buffers of the first hundred batches or so, and between the entries
    of a cache that has just filled and begun to drop them.
    """
    table = GrowthTable(seen.readings)
    most_bytes = _FRAGMENTED_BATCHES * seen.largest_batch_bytes * max(1, seen.settings.num_workers)
    leaks = [one for one in table.growths() if one.per is Per.READ and one.resource is HOST_MEMORY]
    is_small = any(table.replayed_rise(leak) < most_bytes for leak in leaks)
    return (is_small and not is_complete) or any(map(table.has_slowed, leaks))


def read_further(epochs: EpochRunner, whole_epoch: Order) -> None:
    """Read more new samples, until memory that is still rising has levelled off or is too much."""
    seen, context, report = epochs.seen, epochs.context, epochs.seen.long_epoch
    if not report or report.complete or not (more_reads := _reads_to_settle(seen)):
        return
    context.log.doing("memory is still rising: reading more samples")
    reads = GrowthTable(seen.readings).fresh[-1].new_reads
    batches = round(report.batches * (1 + more_reads / reads))
    order = whole_epoch if isinstance(whole_epoch, UnreadBatches) else UnreadBatches()
    order = replace(order, batches=min(batches, order.batches or batches))
    max_s = min(context.pace.cache_filling_s, context.budget.left_s / 2)
    try:
        further = epochs.run(epochs.long_request(order, max_s), is_new=True).reply
    except TrialFailed as failed:
        epochs.add_readings(failed.so_far, is_new=True)
        raise
    if further.complete and further.batches < batches:
        seen.memory.whole_epoch_samples = further.samples


def check_views(seen: Observations) -> Iterator[Cause]:
    queued = min(seen.settings.queued_batches, seen.epoch_batches or math.inf)
    batches = int(queued) * seen.setup.job.ranks_per_node
    if cause := carried_storages(seen.memory.notes, seen.setup, batches, seen.peak):
        yield cause


def _reads_to_settle(seen: Observations) -> float:
    """Return how many more reads would show what becomes of the growths that are in doubt."""
    growths, limit_bytes = LoaderGrowth(seen).in_doubt(), seen.setup.limits.host_bytes
    if not (growths and limit_bytes):
        return 0
    last, share = GrowthTable(seen.readings).fresh[-1], _FILLED_SHARE
    if limit_bytes == seen.setup.job.max_memory:  # so the host has more
        share = _NEARLY_THE_LIMIT if seen.epoch_samples else _PAST_THE_LIMIT
    room_bytes = limit_bytes - last.usage.peak_bytes
    reads = min(_MAX_CACHED_BYTES, share * room_bytes) / sum(one.rate for one in growths)
    bounds = [one.bound for one in growths if one.bound]
    to_full = max((one.reads_to_full for one in bounds), default=0)
    if len(bounds) < len(growths) or to_full > reads:
        return reads
    start_bytes = GrowthTable(seen.readings).fresh[0].usage.peak_bytes
    is_tight = start_bytes + sum(one.with_gaps_bytes for one in bounds) > limit_bytes
    rounds = _ROUNDS_FOR_GAPS if is_tight else _ROUNDS_TO_BE_SURE
    return rounds * (last.new_reads + to_full) - last.new_reads
