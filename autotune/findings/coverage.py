"""Rows of the delivery ledger which show that a run never reaches part of its data."""

from array import array
from collections.abc import Sequence

from autotune.core.finding import Cause, Origin, loader_name
from autotune.wire.delivery import Delivery

_SATURATED = 20  # times that each sample has been drawn, so no others are likely to come
_FEW_SHARE = 0.1  # of the dataset
_MUCH_MORE = 1.5  # times the samples that an epoch takes
_A_SHARE = 0.6  # of its dataset, at most, that a rank draws if its sampler splits it


def undrawn_samples(row: Delivery) -> Cause | None:
    """A sampler that keeps to a subset, and draws each of those once, is meant to."""
    if not (draws := row.draws):
        return None
    name, samples = loader_name(row.use), draws.dataset_samples
    if draws.weights and draws.weights < samples:
        what = (
            f"The sampler of {name} has {draws.weights:,} weights for {samples:,} samples, so "
            f"it never draws any but the first {draws.weights:,}."
        )
        advice = "Give it one weight for each sample, as in class_weights[labels]."
        return _of_loader(what, advice, row)
    drawn = array("I", draws.identities)
    distinct = len(set(drawn))
    if drawn and len(drawn) >= _SATURATED * distinct and distinct < _FEW_SHARE * samples:
        what = (
            f"In {len(drawn):,} draws, the sampler of {name} gave only {distinct:,} of its "
            f"{samples:,} samples."
        )
        return _of_loader(what, "Check its weights or its indices.", row).but(severity="warning")
    return None


def split_twice(rows: Sequence[Delivery]) -> Cause | None:
    """``rows`` are one iteration on each rank. Ranks of one node have the same paths."""
    ours, theirs = rows[0].draws, rows[1].draws
    if not (ours and theirs and ours.named_rows and ours.named_rows.isdisjoint(theirs.named_rows)):
        return None
    if not (rows[0].splits_by_rank and theirs.named_rows):
        return None
    if ours.total > _A_SHARE * ours.dataset_samples:
        return None
    what = (
        f"The data is split among the ranks twice: each rank's dataset holds other samples, and "
        f"its sampler then takes only {ours.total:,} of those {ours.dataset_samples:,} in an epoch."
    )
    advice = (
        "Give every rank the whole dataset, or shuffle its own part with no DistributedSampler."
    )
    return _of_loader(what, advice, rows[0])


def restarts_early(rows: Sequence[Delivery], stream_samples: int) -> Cause | None:
    """``rows`` are iterations that all begin alike. A stream holds at least ``stream_samples``."""
    left = [row for row in rows[:-1] if not row.is_complete]  # the last was ended by the rehearsal
    if len(left) < 2 or len(left) < len(rows) - 1:
        return None
    use, batches = left[-1].use, max(row.batches for row in left)
    available = stream_samples / (use.settings.batch_size or 1)
    if use.can_replay:
        available = use.cut_to or use.batches or 0
    if batches < 2 or available < _MUCH_MORE * batches:
        return None
    what = (
        f"Each epoch starts {loader_name(use)} again and leaves it after {batches:,} batches, "
        "which are the same each time. The rest of the data is never trained on."
    )
    advice = "Keep one iterator for the whole run, or shuffle differently in each epoch."
    return _of_loader(what, advice, left[-1]).but(location=use.iterated_at, epoch=2)


def _of_loader(what: str, advice: str, row: Delivery) -> Cause:
    return Cause("wrong-data", what, advice, location=row.use.location, origin=Origin.TRAINER)
