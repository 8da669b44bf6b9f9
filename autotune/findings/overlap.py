"""Whether two workers of a stream have yielded the same samples."""

from collections import Counter
from collections.abc import Sequence

from autotune.wire.delivery import Hashes, WorkerRead

MIN_SAMPLES, _MIN_COMMON, _MOSTLY_DISTINCT = 8, 3, 0.9
_SLACK = 2  # samples: the first of each read has another seed, and is left out


def _columns(samples: Sequence[Hashes]) -> dict[str, list[int | None]]:
    fields = [name for name in (samples[0] if samples else ()) if not name.endswith(".shape")]
    return {name: [one.get(name) for one in samples] for name in fields}


def overlap(left: WorkerRead, right: WorkerRead, share: float = 0.0) -> bool:
    """Whether two workers have yielded the same samples, by any field that tells samples apart."""
    ours, theirs = _columns(left.samples[1:]), _columns(right.samples[1:])
    whole = [{tuple(one.items()) for one in read.samples[1:]} for read in (left, right)]
    if left.samples[1:] and whole[0] == whole[1] and len(whole[0]) > 1:
        return True
    for name, values in ours.items():
        common = len(set(values) & set(theirs.get(name, ())))
        tells_apart = len(set(values)) >= max(MIN_SAMPLES, _MOSTLY_DISTINCT * len(values))
        if tells_apart and common >= max(_MIN_COMMON, share * min(len(values), len(right.samples))):
            return True
    return False


def may_be_one_share(left: WorkerRead, right: WorkerRead) -> bool:
    """If augmentation hides all else, the labels of a whole share are still the same."""
    ours, theirs = _columns(left.samples), _columns(right.samples)
    unmatched = (Counter(ours[name]) - Counter(theirs.get(name, ())) for name in ours)
    return any(one.total() <= _SLACK for one in unmatched)
