"""Whether workers deliver the same data as a run without them. Augmentation is no difference."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from autotune.wire.replies import Fingerprint

Prints = Sequence[Fingerprint]
_MIN_SAMPLES = 8
# Below this share of differing reads, two workers could agree on every sample by chance.
_CLEARLY_RANDOM_SHARE = 0.35
_MIN_MIRRORED = 16
_MOSTLY_DISTINCT = 0.9
_DUPLICATED_SHARE = 0.2


def _by_index(prints: Prints, seeded: bool | None = None) -> dict[int | None, Fingerprint]:
    return {one.index: one for one in prints if seeded in (None, one.seeded)}


def _pairs(left: Prints, right: Prints, seeded: bool) -> list[tuple[Fingerprint, Fingerprint]]:
    others = _by_index(right, seeded)
    return [(a, others[a.index]) for a in left if a.seeded == seeded and a.index in others]


def _key(one: Fingerprint, fields: Iterable[str]) -> tuple[int | None, ...]:
    return tuple(one.fields.get(field) for field in sorted(fields))


def reproduced_fields(first: Prints, second: Prints, seeded: bool = True) -> set[str]:
    """Return the fields on which two reads always agree, and which differ between samples."""
    pairs = _pairs(first, second, seeded)
    return {
        field
        for field in {field for one, _ in pairs for field in one.fields}
        if all(one.fields.get(field) == other.fields.get(field) for one, other in pairs)
        and len({one.fields.get(field) for one, _ in pairs}) > 1
    }


def mismatches(delivered: Prints, reference: Prints, fields: Collection[str]) -> list[Fingerprint]:
    pairs = _pairs(delivered, reference, seeded=True)
    return [one for one, other in pairs if _key(one, fields) != _key(other, fields)]


def compared_count(delivered: Prints, reference: Prints, seeded_only: bool) -> int:
    kinds = [True] if seeded_only else [True, False]
    return len({one.index for kind in kinds for one, _ in _pairs(delivered, reference, kind)})


def _streams(prints: Prints, seeded: bool) -> dict[tuple[int, int | None], list[Fingerprint]]:
    """Group reads by the process that made them, each in its order."""
    streams = defaultdict(list)
    for one in sorted(prints, key=lambda one: one.position):
        if one.seeded == seeded:
            streams[one.rank, one.worker].append(one)
    return streams


def _agree(pairs: Iterable[tuple[Prints, Prints]], fields: Collection[str], at_least: int) -> bool:
    """Whether pairs of streams agree at every position that both have. Thinning leaves gaps."""
    reads = [
        (one, others[one.position])
        for left, others in ((left, {b.position: b for b in right}) for left, right in pairs)
        for one in left
        if one.position in others
    ]
    same = all(a.index == b.index and _key(a, fields) == _key(b, fields) for a, b in reads)
    return same and len(reads) >= at_least


def random_fields(first: Prints, second: Prints) -> set[str]:
    """Return the fields that often differ between two unseeded reads of the same samples."""
    pairs = _pairs(first, second, seeded=False)
    return {
        field
        for field in {field for one, _ in pairs for field in one.fields}
        if sum(one.fields.get(field) != other.fields.get(field) for one, other in pairs)
        >= max(_MIN_SAMPLES, _CLEARLY_RANDOM_SHARE * len(pairs))
    }


def varying_fields(prints: Prints) -> set[str]:
    fields = {field for one in prints for field in one.fields}
    return {field for field in fields if len({one.fields.get(field) for one in prints}) > 1}


def constant_in_each_worker(delivered: Prints, fields: Collection[str]) -> set[str]:
    """A worker's share may have one label, which then repeats however it is shuffled."""
    streams = [one for one in _streams(delivered, seeded=False).values() if one[1:]]
    varying = set[str]().union(*map(varying_fields, streams))
    return set(fields) - varying if streams else set()


def hints_at_randomness(first: Prints, second: Prints) -> bool:
    """Whether unseeded reads differ, but are too few for ``random_fields`` to tell."""
    pairs = _pairs(first, second, seeded=False)
    return len(pairs) < _MIN_SAMPLES and any(one.fields != other.fields for one, other in pairs)


def repeated_across_workers(delivered: Prints, fields: Collection[str]) -> list[str]:
    streams = [s for (rank, _), s in _streams(delivered, seeded=False).items() if rank == 0]
    pairs = [(streams[0], other) for other in streams[1:]]
    return sorted(field for field in fields if _agree(pairs, [field], _MIN_MIRRORED))


def repeated_across_epochs(first: Prints, second: Prints, fields: Collection[str]) -> list[str]:
    before, after = _streams(first, seeded=False), _streams(second, seeded=False)
    pairs = [(before[process], after[process]) for process in before.keys() & after.keys()]
    return sorted(f for f in fields if _agree(pairs, [f], _MIN_MIRRORED))


def changed_fields(before: Prints, after: Prints, fields: Collection[str]) -> set[str]:
    pairs = _pairs(before, after, seeded=True)
    return {f for f in fields if any(a.fields.get(f) != b.fields.get(f) for a, b in pairs)}


def _distinct_share(prints: Prints, fields: Collection[str]) -> float:
    return len({_key(one, fields) for one in prints}) / len(prints) if prints else 0.0


def duplicating_readers(
    delivered: Prints, reference: Prints, again: Prints
) -> tuple[tuple[int, int | None], tuple[int, int | None]] | None:
    """Return two processes, as rank and worker, that yield the same samples of a stream."""
    plain = [one for one in reference if not one.seeded]
    stable = reproduced_fields(reference, again, seeded=False)
    whole = {field for one in reference for field in one.fields}
    # Compare fields that augmentation leaves alone, or else seeded reads: others always differ.
    if _distinct_share(plain, stable) >= _MOSTLY_DISTINCT:
        fields, seeded = stable, False
    elif stable:
        fields, seeded = whole, True
    else:
        fields, seeded = whole, False
    own = [one for one in reference if one.seeded == seeded]
    if len(own) < _MIN_SAMPLES or _distinct_share(own, fields) < _MOSTLY_DISTINCT:
        return None
    streams = _streams(delivered, seeded)
    keys = {name: {_key(one, fields) for one in stream} for name, stream in streams.items()}
    for left, right in combinations(sorted(keys, key=str), 2):
        shared = len(keys[left] & keys[right])
        if seeded:  # also match the reference, since seeded noise is alike in any two workers
            is_real = left[0] != right[0] or _agree([(streams[left], own)], fields, _MIN_SAMPLES)
            is_copy = is_real and _agree([(streams[left], streams[right])], fields, _MIN_SAMPLES)
        else:
            is_copy = shared >= max(_MIN_SAMPLES, _DUPLICATED_SHARE * len(keys[left]))
        if is_copy:
            return left, right
    return None


def _values(prints: Prints, field: str) -> list[int | None]:
    return [one.fields.get(field) for one in prints if one.rank == 0]


def workers_overlap(delivered: Prints) -> bool:
    """Whether a field that tells one worker's samples apart recurs in another worker's."""
    streams = [s for (rank, _), s in _streams(delivered, seeded=False).items() if rank == 0]
    for field in {field for stream in streams for field in stream[0].fields}:
        each = [set(_values(stream, field)) for stream in streams]
        apart = sum(map(len, each))
        is_identity = apart >= _MOSTLY_DISTINCT * sum(map(len, streams))
        if is_identity and apart - len(set().union(*each)) >= _MIN_SAMPLES:
            return True
    return False


def lost_to_repeats(delivered: Prints, references: Sequence[Prints]) -> int:
    """Return how many samples of a whole epoch of a stream were replaced by copies of others.

    ``references`` are epochs without workers. A field counts only if each holds the same set of
    distinct values, so that augmentation and drawing with replacement are not blamed.
    """
    lost = 0
    for field in {field for one in references[0] for field in one.fields}:
        values, expected = _values(delivered, field), _values(references[0], field)
        seen, wanted = set(values), set(expected)
        is_identity = len(wanted) >= _MOSTLY_DISTINCT * len(expected) and all(
            set(_values(other, field)) == wanted for other in references[1:]
        )
        if is_identity and len(values) == len(expected) and seen <= wanted:
            lost = max(lost, len(wanted - seen))
    return lost if lost >= _MIN_SAMPLES else 0


def population(epochs: Sequence[Prints]) -> int | None:
    """Return how many samples a stream draws from with replacement, once few draws are new."""
    reads = [one for prints in epochs for one in prints if one.rank == 0]
    fields = {field for one in reads for field in one.fields}
    counts = [len(set(_values(reads, field))) for field in fields]
    # Leave out augmented fields, which never repeat, and labels, which always do.
    plausible = [count for count in counts if len(epochs[-1]) / 2 <= count <= len(reads) / 2]
    return max(plausible, default=None)


def draws_anew(first: Prints, second: Prints) -> bool:
    """Whether two epochs of a stream are not the same samples, each once."""
    fields = {field for one in first for field in one.fields}
    each = [(set(_values(first, field)), set(_values(second, field))) for field in fields]
    return not any(a == b and len(a) >= _MOSTLY_DISTINCT * len(first) for a, b in each)
