"""The longest sample that a run will meet, from the lengths of those that were read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from autotune.tune.estimates import ASSUMED_EPOCH_SAMPLES
from autotune.wire.replies import Lengths

# How the longest length is known. Only the first three bound it.
Basis = Literal["all", "column", "collate", "rough column", "cut", "tail", "seen"]

_MIN_AT_CUT = 10  # samples of exactly the greatest length
_MIN_TAIL, _TAIL_SHARE = 8, 0.25
_FITS = ((2000, 0.5), (300, 0.0))  # samples, and the log-likelihood that a heavier tail may lack
_RISK = 0.03  # that the dataset holds a longer sample, if its tail is as fitted
_MAX_STRETCH = 8
_RARE_SUM = 4.0  # standard deviations
_CORRELATED = 0.95  # an axis that follows the main one this closely is ranked by the same column


@dataclass(frozen=True)
class Longest:
    lengths: dict[str, int]  # to cover, for each axis that varies
    seen: dict[str, int]
    indices: tuple[int, ...]  # of samples that have the lengths seen
    axis: str  # the one that varies most
    basis: Basis  # for that axis
    samples_read: int
    column: str | None = None
    spread: float = 0.0  # the deviation of that axis, over the way from its mean to its longest

    @property
    def length(self) -> int:
        return self.lengths[self.axis]

    @property
    def is_bounded(self) -> bool:
        return self.basis in ("all", "column", "collate")

    @property
    def is_predicted(self) -> bool:
        return self.lengths != self.seen

    def copies(self, batch_size: int) -> int:
        """Return how many of the longest, among usual samples, make a rare sum of lengths."""
        return 1 + math.floor(_RARE_SUM * self.spread * math.sqrt(batch_size - 1) + 0.5)

    def as_seen(self) -> "Longest":
        return replace(
            self, lengths=self.seen, basis="seen" if self.basis == "tail" else self.basis
        )

    def covers(self, other: "Longest") -> bool:
        return all(length <= self.lengths.get(axis, 0) for axis, length in other.seen.items())

    def known_by(self) -> str:
        read = f"{self.samples_read:,} read"
        return {
            "all": f"the longest of all {self.samples_read:,}",
            "column": f"the longest, going by {self.column}",
            "collate": "the collate function cuts off any longer one",
            "rough column": f"the longest of those that {self.column} ranks highest",
            "cut": f"where many of the {read} are cut off",
            "tail": f"predicted from the {read}, whose longest has {self.seen[self.axis]:,}",
            "seen": f"the longest of the {read}",
        }[self.basis]


def find_longest(noted: Sequence[Lengths], dataset_samples: int | None) -> Longest | None:
    """Return None if no axis of the samples varies."""
    indices = np.array([-1 if i is None else i for one in noted for i in one.indices], dtype=int)
    # Count a sample once, however often it was read: repeats would look like a cut.
    once = np.union1d(np.unique(indices, return_index=True)[1], np.flatnonzero(indices < 0))
    sizes = {
        axis: np.concatenate([one.by_axis.get(axis, [0] * len(one.indices)) for one in noted])
        for axis in dict.fromkeys(axis for one in noted for axis in one.by_axis)
    }
    varying = {axis: found for axis, found in sizes.items() if np.ptp(found)}
    if not varying:
        return None
    main = max(varying, key=lambda axis: np.ptp(varying[axis]))
    column = next((one.column for one in noted if one.column), None)
    total, lengths, bases = dataset_samples or ASSUMED_EPOCH_SAMPLES, {}, dict[str, Basis]()
    for axis, found in varying.items():
        lengths[axis] = int(found.max())
        if dataset_samples and len(once) >= dataset_samples:
            bases[axis] = "all"
        elif column and np.corrcoef(found, varying[main])[0, 1] > _CORRELATED:
            bases[axis] = "rough column" if any(one.is_rough for one in noted) else "column"
        elif np.sum(found[once] == lengths[axis]) >= _MIN_AT_CUT:
            bases[axis] = "cut"
        else:
            # Fit a short tail too: a long one may take in samples of two kinds.
            predictions = [_tail(found[once], total, *fit) for fit in _FITS]
            bases[axis], lengths[axis] = "tail", max(lengths[axis], *predictions)
    by_axis = [main, *varying]
    longest = dict.fromkeys(int(indices[varying[axis].argmax()]) for axis in by_axis)
    seen = {axis: int(found.max()) for axis, found in varying.items()}
    known = tuple(index for index in longest if index >= 0)
    spread = float(varying[main].std() / (seen[main] - varying[main].mean()))
    return Longest(lengths, seen, known, main, bases[main], len(once), column, spread)


def _tail(sizes: Sequence[int] | np.ndarray, total: int, most: int, doubt: float) -> int:
    """Return a length that none of ``total`` samples is likely to exceed.

    Against rarity (minus the log of the share that is longer), the log of a length rises along a
    straight line for a power law, as the square root for a log-normal, and ever more slowly for
    lighter tails. Fit that power to the gaps between the longest, and take the heaviest that fits.
    """
    logs = np.log(np.maximum(1, np.sort(sizes)[::-1]))
    count = min(len(logs) - 1, most, max(_MIN_TAIL, int(_TAIL_SHARE * len(logs))))
    ranks = np.arange(1, count + 1)
    gaps, rarities = ranks * -np.diff(logs[: count + 1]), np.log((len(logs) + 1) / ranks)
    if not gaps.any():
        return int(max(sizes))
    powers = np.linspace(-2.95, 0, 60)  # of the slope; never exactly -1
    powers = powers[abs(powers + 1) > 1e-6]
    slopes = np.array([np.mean(gaps / rarities**power) for power in powers])
    fits = -count * np.log(slopes) - powers * np.log(rarities).sum()
    chosen = np.flatnonzero(fits >= fits.max() - doubt)[-1]
    rise = powers[chosen] + 1

    def extended(rank: int, rarity: float) -> float:
        gain = (rarity**rise - rarities[rank - 1] ** rise) / rise
        return float(logs[rank - 1] + slopes[chosen] * gain)

    total = max(total, len(logs))
    # Also go on from the longest seen, which may be an outlier that the fit does not reach.
    bound = max(extended(count, math.log(total / _RISK)), extended(1, math.log(3 * total)))
    return math.ceil(math.exp(min(bound, logs[0] + math.log(_MAX_STRETCH))))
