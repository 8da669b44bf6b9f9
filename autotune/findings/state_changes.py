"""Changes to a dataset that do not reach its workers, or that are lost with them."""

from collections.abc import Sequence
from pathlib import PurePath

from autotune.core.finding import Cause, Origin, loader_name
from autotune.findings.source_lines import line_that_changes
from autotune.wire.delivery import Delivery, How, StateChange

_SHARED_REMEDY = "keep it in shared memory (a multiprocessing.Value, or tensor.share_memory_())"
_MAX_NAMED = 3


def named(changes: Sequence[StateChange]) -> str:
    return ", ".join(f"`{one.path}`" for one in changes[:_MAX_NAMED])


def with_line(change: StateChange, by_reading: bool) -> str:
    location = line_that_changes(change, by_reading)
    return f"`{change.path}`" + (f" ({PurePath(location).name})" if location else "")


def could_matter(changes: Sequence[StateChange]) -> list[StateChange]:
    """Leave out what reading in the trainer does too, and a worker does for itself."""
    counted = [one for one in changes if one.is_set_by_reading and one.how is How.NUMBER]
    return [one for one in changes if one.how is not How.DRAWN and one not in counted]


def stale_workers(changes: Sequence[StateChange], row: Delivery) -> Cause:
    """The loop has changed the dataset between epochs, and the workers persist."""
    what = (
        f"The loop changes {named(changes)}, but the persistent workers of {loader_name(row.use)} "
        "keep their old copy, so the change never takes effect."
    )
    return _of_loop(what, f"Set persistent_workers: false, or {_SHARED_REMEDY}.", changes, row)


def late_workers(
    changes: Sequence[StateChange], row: Delivery, restart: bool, has_one_epoch: bool
) -> Cause:
    """The loop has changed it while the workers were reading."""
    outcome = "takes effect only in the next epoch" if restart else "never takes effect"
    what = (
        f"The loop changes {named(changes)} in the middle of an epoch, but the workers of "
        f"{loader_name(row.use)} each have their own copy, so the change {outcome}."
    )
    cause = _of_loop(what, f"Use no workers, or {_SHARED_REMEDY}.", changes, row)
    if has_one_epoch and not row.loader:  # so restarting the workers would not help
        cause = cause.but(origin=Origin.SENDING)
    return cause.but(severity="warning" if restart else "error")


def _of_loop(what: str, advice: str, changes: Sequence[StateChange], row: Delivery) -> Cause:
    location = line_that_changes(changes[0], by_reading=False) or row.use.iterated_at
    origin = Origin.TRAINER if row.loader else Origin.WORKERS  # we change no other loader
    return Cause("stale-epoch", what, advice, location=location, epoch=row.epoch, origin=origin)


def stale_after_set_epoch(changes: Sequence[StateChange]) -> Cause:
    return Cause(
        "stale-epoch",
        f"set_epoch() changes {named(changes)}, but persistent workers keep their own copy of the "
        "dataset and replay the first epoch.",
        f"Set persistent_workers: false, or {_SHARED_REMEDY}.",
        location=line_that_changes(changes[0], by_reading=False),
        epoch=2,
    )


def lost_counter(counter: StateChange) -> Cause:
    return Cause(
        "stale-epoch",
        f"Reading changes `{counter.path}`, and the samples depend on it. But each worker changes "
        "only its own copy, which is lost when the epoch ends, so every epoch starts over.",
        f"Set it from the training loop before each epoch, or {_SHARED_REMEDY}.",
        severity="warning",
        location=line_that_changes(counter, by_reading=True),
        epoch=2,
    )


def lost_cache(cache: StateChange, speedup: float) -> Cause:
    return Cause(
        "loader-restarts",
        f"Workers fill the cache `{cache.path}`, which makes a second read {speedup:,.0f} times "
        "as fast. But it is lost with them at the end of each epoch.",
        "Set persistent_workers: true if there is memory for a cache in each worker, or fill it "
        "before the workers start.",
        severity="info",
        location=line_that_changes(cache, by_reading=True),
    )


def shrinking_share(change: StateChange, later: StateChange) -> Cause:
    return Cause(
        "wrong-data",
        f"Each epoch cuts a worker's `{change.path}` down again, from {change.before:,.0f} to "
        f"{change.after:,.0f} and then {later.after:,.0f}, so persistent workers lose most of "
        "the data.",
        "Keep the worker's share in a local variable, or set persistent_workers: false.",
        location=line_that_changes(change, by_reading=True),
        epoch=2,
        origin=Origin.READS,
    )


def used_up(location: str | None = None, epoch: int = 2) -> Cause:
    return Cause(
        "wrong-data",
        "An epoch after the first delivers no batch at all: the data can be read only once.",
        "Open the files, or make the generator, anew in each call of __iter__, in the dataset and "
        "in the sampler.",
        location=location,
        epoch=epoch,
        origin=Origin.READS,
    )
