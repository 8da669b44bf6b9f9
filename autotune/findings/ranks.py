"""Comparing the ranks' rows of the delivery ledger: their batches, their shares and their steps."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from autotune.core.finding import Cause, Origin, loader_name
from autotune.findings.source_lines import line_that_skips
from autotune.wire.delivery import Delivery, Draws, StepCount

_MIN_BATCHES, _MIN_SHARED = 2, 8
_BEYOND_CHANCE = 10  # times as often as a rank draws one sample twice itself
_NOTABLE_SHARE, _NEARLY_ALL = 0.02, 0.9
_MAX_COMPARED_RANKS, _MAX_LISTED_RANKS = 16, 8
_SAMPLER_REMEDY = (
    "Give the loader a DistributedSampler, with the same seed on every rank, and call its "
    "set_epoch(epoch) before each epoch."
)
_SAME_SPLIT_REMEDY = (
    "Split and shuffle with the same seed on every rank, as in random_split(..., "
    "generator=torch.Generator().manual_seed(0)), and add the rank to the seed only afterwards."
)
_SHARES_REMEDY = (
    "Every rank must shuffle the same list with the same seed and epoch before it takes its "
    "share, as a DistributedSampler does if its seed does not depend on the rank."
)
_SKIPPING_REMEDY = (
    "Never skip backward() on one rank alone. Call it on a loss that is multiplied by zero, or "
    "agree by an all_reduce to skip the batch on all ranks."
)
_LENGTH_REMEDY = (
    "Give every rank the same number of batches, stop all ranks when the first runs out, or use "
    "DistributedDataParallel's join()."
)


def informative_fields(row: Delivery) -> set[str]:
    """Return the fields that differ from one batch to the next."""
    batches = row.first_batches
    fields = batches[0] if batches else ()
    return {field for field in fields if len({one.get(field) for one in batches}) > 1}


def have_same_batches(left: Delivery, right: Delivery) -> bool:
    """With indices, one field that agrees confirms them. Without, all must agree."""
    pairs = list(zip(left.first_batches, right.first_batches, strict=False))
    if len(pairs) < _MIN_BATCHES:
        return False
    fields = informative_fields(left)
    agreeing = {field for field in fields if all(a.get(field) == b.get(field) for a, b in pairs)}
    if left.first_samples:
        is_confirmed = bool(agreeing) or not fields
        return left.first_samples == right.first_samples and is_confirmed
    return bool(fields) and agreeing == fields


def _step_together(left: Delivery, right: Delivery) -> bool:
    """Ranks that hold different parts of one model rightly get the same batches."""
    return not left.parallel or right.rank in left.parallel.ranks


def _takes_its_own_part(left: Delivery, right: Delivery) -> bool:
    """Whether each rank loads the whole batch, and gives the model only a slice of it."""
    ours, theirs = left.parallel, right.parallel
    if not (ours and theirs):
        return False
    is_smaller = (ours.first_input_samples or 0) < (left.use.settings.batch_size or 0)
    return is_smaller and ours.first_input != theirs.first_input


def shared_samples(rows: Sequence[Delivery]) -> Cause | None:
    """``rows`` are one iteration of a training loader, on each rank."""
    for left, right in combinations(rows[:_MAX_COMPARED_RANKS], 2):
        if left.repeats_samples or _takes_its_own_part(left, right):
            return None
        if not _step_together(left, right):
            continue
        if cause := _same_batches(left, right) or _overlap(left, right, len(rows)):
            # Without DistributedDataParallel, the ranks may share a model and not the data.
            severity = cause.severity if left.parallel else "warning"
            known = {"location": left.use.location, "rank": right.rank, "epoch": left.epoch}
            return cause.but(severity=severity, origin=Origin.TRAINER, **known)
    return None


def _same_batches(left: Delivery, right: Delivery) -> Cause | None:
    if not have_same_batches(left, right):
        return None
    what = (
        f"Ranks {left.rank} and {right.rank} get the very same batches from "
        f"{loader_name(left.use)}, so the second adds nothing to a step."
    )
    by_rank = "Split the stream in __iter__ by torch.distributed.get_rank(), then by worker."
    return Cause("wrong-data", what, _SAMPLER_REMEDY if left.use.can_replay else by_rank)


def _identities(draws: Draws) -> "array[int]":
    return array("I", draws.identities)


def _common(left: Draws, right: Draws) -> float:
    """Return about how many samples both draw in a whole epoch, or 0 if those seen are too few."""
    ours, theirs = _identities(left), _identities(right)
    if (seen := len(set(ours).intersection(theirs))) < _MIN_SHARED:
        return 0.0
    return seen * left.total / len(ours) * right.total / len(theirs)


def _own_repeats(draws: Draws) -> float:
    drawn = _identities(draws)
    return (len(drawn) - len(set(drawn))) * (draws.total / max(1, len(drawn))) ** 2


def _overlap(left: Delivery, right: Delivery, ranks: int) -> Cause | None:
    ours, theirs = left.draws, right.draws
    if not (ours and theirs) or ours.may_overlap:
        return None
    if ranks * ours.total < _NEARLY_ALL * ours.dataset_samples:  # each draws a few at random
        return None
    common = min(_common(ours, theirs), ours.total, theirs.total)
    padding_or_chance = max(ranks, _BEYOND_CHANCE * _own_repeats(ours))
    if common <= max(padding_or_chance, _NOTABLE_SHARE * ours.total):
        return None
    both = f"Ranks {left.rank} and {right.rank}"
    if common >= _NEARLY_ALL * ours.total and ours.total >= ours.dataset_samples * _NEARLY_ALL:
        what = f"{both} each read the whole dataset, so an epoch holds each sample {ranks} times."
        return Cause("wrong-data", what, _SAMPLER_REMEDY, severity="warning")
    what = (
        f"The ranks' shares overlap: {both.lower()} both train on about {common:,.0f} of their "
        f"{ours.total:,} samples in an epoch, and as many are left out."
    )
    return Cause("wrong-data", what, _SHARES_REMEDY)


def leak_into_validation(
    training: Sequence[Delivery], validation: Sequence[Delivery]
) -> Cause | None:
    """A rank that validates on its own training samples does so on purpose."""
    trained = {row.rank: row.draws for row in training[:_MAX_COMPARED_RANKS] if row.draws}
    held_out = {row.rank: row for row in validation if row.draws and row.rank in trained}
    for rank, other in permutations(trained, 2):
        if not ((row := held_out.get(rank)) and row.draws):
            continue
        leaked = min(_common(trained[other], row.draws), row.draws.total)
        own = _common(trained[rank], row.draws)
        if leaked > max(_BEYOND_CHANCE * own, _NOTABLE_SHARE * row.draws.total):
            what = (
                f"Rank {other} trains on about {leaked:,.0f} of the {row.draws.total:,} samples "
                f"that rank {rank} holds out for validation: each rank has made another split."
            )
            known = {"location": row.use.location, "rank": other, "origin": Origin.TRAINER}
            return Cause("wrong-data", what, _SAME_SPLIT_REMEDY).but(**known)
    return None


def _listed(step_counts: Sequence[StepCount]) -> Iterator[str]:
    in_order = sorted(step_counts, key=lambda one: one.steps)
    for one in in_order if len(in_order) <= _MAX_LISTED_RANKS else (in_order[0], in_order[-1]):
        yield f"rank {one.rank} made {one.steps:,} steps on {one.batches:,} batches"


def unequal_steps(
    step_counts: Sequence[StepCount], loop_location: str | None = None
) -> Cause | None:
    """Return the cause of a wait between ranks, if one has fallen behind in its steps."""
    if len({one.steps for one in step_counts}) < 2:
        return None
    behind = min(step_counts, key=lambda one: one.steps)
    ahead = max(step_counts, key=lambda one: one.steps)
    # A rank that has only run out has taken fewer batches, by as many as its missing steps need.
    lacking_batches = (ahead.steps - behind.steps) * ahead.batches / ahead.steps
    has_skipped = ahead.batches - behind.batches < lacking_batches / 2
    why = "skipped the backward pass of a batch" if has_skipped else "ran out of batches first"
    what = (
        f"Rank {behind.rank} {why}, so another rank waits for it forever: "
        f"{', and '.join(_listed(step_counts))}."
    )
    advice, location = _LENGTH_REMEDY, loop_location
    if has_skipped:
        advice, location = _SKIPPING_REMEDY, line_that_skips(loop_location) or loop_location
    return Cause("hang", what, advice, rank=behind.rank, location=location, origin=Origin.TRAINER)


def unequal_epoch(rows: Sequence[Delivery]) -> Cause | None:
    """``rows`` are one iteration on each rank. The ranks have not yet waited for each other."""
    first = rows[0].parallel
    if not first or first.joins or not all(one.is_complete for one in rows):
        return None
    step_counts = [
        StepCount(one.rank, one.batches, one.synced_steps)
        for one in rows
        if one.rank in first.ranks
    ]
    if not (cause := unequal_steps(step_counts, rows[0].use.iterated_at)):
        return None
    listed = ", and ".join(_listed(step_counts))
    what = (
        f"The ranks step unequally often in an epoch: {listed}. Unless "
        "the loop ends at a count of steps, one rank will wait forever at the end."
    )
    return cause.but(what=what, severity="warning", epoch=rows[0].epoch)
