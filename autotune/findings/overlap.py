"""Whether the workers of a stream yield the same samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from autotune.wire.delivery import Hashes, HeldList, WorkerRead

MIN_SAMPLES, _MIN_COMMON, _MOSTLY_DISTINCT = 8, 3, 0.9
_MIN_LISTED = 4
_SLACK = 2  # samples: the first of each read has another seed, and is left out
# The reads of all the workers of some loaders, the first of which has one.
Listings = Sequence[Sequence[WorkerRead | None]]


def _columns(samples: Sequence[Hashes]) -> dict[str, list[int | None]]:
    fields = [name for name in (samples[0] if samples else ()) if not name.endswith(".shape")]
    return {name: [one.get(name) for one in samples] for name in fields}


def overlap(left: WorkerRead, right: WorkerRead, share: float = 0.0) -> bool:
    """Whether two workers have yielded the same samples, by any field that tells samples apart.

    Where inputs are equal and their labels differ, they are two samples.
    """
    ours, theirs = _columns(left.samples[1:]), _columns(right.samples[1:])
    # A field with no value in common, such as the worker's id, is no label.
    labels = [n for n in left.label_fields if set(ours.get(n, ())) & set(theirs.get(n, ()))]

    def labelled(read: WorkerRead, name: str) -> set[tuple[int | None, ...]]:
        fields = [name] if name in labels else [name, *labels]
        return {tuple(map(one.get, fields)) for one in read.samples[1:]}

    whole = [{tuple(one.items()) for one in read.samples[1:]} for read in (left, right)]
    if left.samples[1:] and whole[0] == whole[1] and len(whole[0]) > 1:
        return True
    for name, values in ours.items():
        common = len(labelled(left, name) & labelled(right, name))
        tells_apart = len(set(values)) >= max(MIN_SAMPLES, _MOSTLY_DISTINCT * len(values))
        if tells_apart and common >= max(_MIN_COMMON, share * min(len(values), len(right.samples))):
            return True
    return False


def may_be_one_share(left: WorkerRead, right: WorkerRead) -> bool:
    """If augmentation hides all else, the labels of a whole share are still the same."""
    ours, theirs = _columns(left.samples), _columns(right.samples)
    unmatched = {name: Counter(ours[name]) - Counter(theirs.get(name, ())) for name in ours}
    return _agree(left, {name: one.total() <= _SLACK for name, one in unmatched.items()})


def has_same_order(left: WorkerRead, right: WorkerRead) -> bool:
    count = min(len(left.samples), len(right.samples))
    ours, theirs = _columns(left.samples[1:count]), _columns(right.samples[1:count])
    is_same = {name: values == theirs.get(name) for name, values in ours.items()}
    telling = {name: same for name, same in is_same.items() if not same or len(set(ours[name])) > 1}
    return not telling or _agree(left, telling)


def _agree(read: WorkerRead, fields: dict[str, bool]) -> bool:
    """Go by all the labels, which no augmentation changes, or else by any field."""
    labels = [is_same for name, is_same in fields.items() if name in read.label_fields]
    return all(labels) if labels else any(fields.values())


def misshared_list(listings: Listings) -> str | None:
    """Return the name of a list that workers shuffle, each in its own way, and then share out."""
    for name, whole, parts in _held_by_all(listings):
        is_a_range = all(one.is_a_range for one in parts)
        if not is_a_range and (_is_reordered(whole, parts) or _is_badly_divided(whole, parts)):
            return name
    return None


def reordered_ranges(listings: Listings) -> dict[int, str]:
    """Return those that each worker holds whole and in its own order, by their length.

    Such a range may number the shards of all workers, or only the rows of the open shard.
    """
    held = _held_by_all(listings)
    return {
        whole.length: name
        for name, whole, parts in held
        if whole.is_a_range and _is_reordered(whole, parts)
    }


def misshared_reason(name: str) -> str:
    return f"each worker shuffles {name} in its own way"


def _held_by_all(listings: Listings) -> Iterator[tuple[str, HeldList, list[HeldList]]]:
    """Yield each list as a lone worker has it, and as the workers of one loader do."""
    (alone,), *loaders = listings
    for name, whole in alone.lists.items() if alone else ():
        for reads in loaders:
            parts = [one.lists[name] for one in reads if one and name in one.lists]
            if len(parts) == len(reads) and whole.length >= _MIN_LISTED:
                yield name, whole, parts


def _is_reordered(whole: HeldList, parts: Sequence[HeldList]) -> bool:
    """Each may then take every n-th."""
    are_whole = all((one.length, one.lowest) == (whole.length, whole.lowest) for one in parts)
    return are_whole and len({one.first for one in parts}) > 1


def _is_badly_divided(whole: HeldList, parts: Sequence[HeldList]) -> bool:
    is_divided = 0 <= whole.length - sum(one.length for one in parts) < len(parts)
    have_common = any(left.lowest & right.lowest for left, right in combinations(parts, 2))
    return is_divided and have_common and all(_is_within(one, whole) for one in parts)


def _is_within(part: HeldList, whole: HeldList) -> bool:
    is_known = len(whole.lowest) == whole.length
    last = max(whole.lowest)
    return all(one in whole.lowest for one in part.lowest if is_known or one <= last)
