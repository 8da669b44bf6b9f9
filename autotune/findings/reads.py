"""What the reads in new workers show, whatever the settings."""

import math
from collections.abc import Sequence

from autotune.core.finding import Cause, Origin
from autotune.wire.delivery import Delivery, EmptyBatch, IdleSeed, WorkerRead

_CALLS = {"random": "random.seed", "NumPy": "np.random.seed", "torch": "torch.manual_seed"}
_LIKELY, _POSSIBLE = 0.5, 0.05
_MIN_DIFFERING = 2  # samples


def idle_seed(seed: IdleSeed) -> Cause:
    return Cause(
        "wrong-data",
        f"A read calls {_CALLS[seed.seeded]} twice with one seed, as if to transform two things "
        f"alike. But the draws come from {seed.drawn}'s generator, so the two are not alike.",
        f"Call {_CALLS[seed.drawn]} too, or pass both through one call of the transform.",
        location=seed.location,
        origin=Origin.TRAINER,
    )


def empty_batch(
    empty: EmptyBatch, samples: int, size: int, drops: bool, epochs: int
) -> Cause | None:
    """An epoch has this many shuffled ``samples``, and ``drops`` its short last batch or not."""
    whole, rest = divmod(samples, size)
    in_an_epoch = whole * empty.share**size + (empty.share**rest if rest and not drops else 0.0)
    if (chance := 1 - math.exp(-epochs * in_an_epoch)) < _POSSIBLE:
        return None
    return Cause(
        "sample-error",
        f"The collate function raises {empty.error} if every sample of a batch is None. About "
        f"{empty.share:.0%} of those read are, so the chance that the run meets such a batch is "
        f"predicted to be {min(chance, 0.99):.0%}.",
        "Let it return None for such a batch, and skip that in the loop. Or leave those samples "
        "out of the dataset.",
        severity="error" if chance >= _LIKELY else "warning",
        location=empty.location,
        origin=Origin.TRAINER,
    )


def _varying_columns(read: WorkerRead, count: int) -> dict[str, list[int | None]]:
    rows = read.samples[:count]
    columns = {name: [one.get(name) for one in rows] for name in (rows[0] if rows else ())}
    return {name: values for name, values in columns.items() if len(set(values)) > 1}


def labels_by_rank(rows: Sequence[Delivery]) -> Cause | None:
    """``rows`` are one iteration on each rank. An index must mean the same sample on all."""
    left, right = rows[0].common_read, rows[1].common_read
    if not (left and right) or left.code.has_own_generator:
        return None
    count = min(len(left.samples), len(right.samples))
    ours, theirs = _varying_columns(left, count), _varying_columns(right, count)
    differing = {
        name: sum(one != other for one, other in zip(ours[name], theirs[name], strict=True))
        for name in sorted(ours.keys() & theirs.keys())
    }
    labels = [name for name in differing if name in left.label_fields]
    field = next((name for name in labels if differing[name] >= _MIN_DIFFERING), None)
    if field is None or all(differing.values()):  # each rank may have data of its own
        return None
    return Cause(
        "wrong-data",
        f"The same sample has another `sample{field}` on rank {rows[1].rank} than on rank "
        f"{rows[0].rank}, in {differing[field]} of {count} that were compared.",
        "Python's hash() of a text, and the order of a set, differ in each process. Number the "
        "names from a sorted list, or use zlib.crc32.",
        location=left.code.location or rows[0].use.location,
        rank=rows[1].rank,
        origin=Origin.TRAINER,
    )
