"""Finding the sample to blame for a step that ran out of memory, or that gave a NaN."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.inside import batches, lengths
from autotune.wire.replies import LongSample, NonFinite

_MAX_S = 8.0
_MUCH_LONGER = 2  # times the length of any other
_MIN_WHOLE_FIELD = 8  # values: a lone NaN may well be a missing label


def whole_numbers(indices: Iterable[Any]) -> tuple[int, ...]:
    numbers = (
        int(one) for one in indices if hasattr(one, "__index__") and not hasattr(one, "__len__")
    )
    return tuple(dict.fromkeys(numbers))


def _read(dataset: Any, indices: Iterable[int]) -> Iterator[tuple[int, Any]]:
    deadline = time.perf_counter() + _MAX_S
    for index in indices:
        if time.perf_counter() > deadline:
            return
        with contextlib.suppress(Exception):  # it may need a worker
            yield index, dataset[index]


def long_sample(dataset: Any, indices: Iterable[Any]) -> LongSample | None:
    read = _read(dataset, whole_numbers(indices))
    measured = {index: lengths.of_sample(sample) for index, sample in read}
    found = []
    for axis in {axis for one in measured.values() for axis in one} if len(measured) > 1 else ():
        *_, second, (length, index) = sorted((n.get(axis, 0), i) for i, n in measured.items())
        if length >= _MUCH_LONGER * max(1, second[0]):
            found.append(LongSample(index, length, second[0]))
    return max(found, key=lambda one: one.length, default=None)


def _non_finite_sample(dataset: Any, indices: Iterable[int], field: str) -> int | None:
    """Prefer a sample whose own field has the batch's name: NaN may be usual in another."""
    spoilt = {index: batches.non_finite(sample) for index, sample in _read(dataset, indices)}
    spoilt = {index: fields for index, fields in spoilt.items() if fields}
    return max(
        spoilt, key=lambda i: spoilt[i][field].mean() if field in spoilt[i] else 0, default=None
    )


class _Spot(NamedTuple):
    """The non-finite values in one field of a batch."""

    field: str
    fills_a_sample: bool
    row: int | None

    @property
    def kind(self) -> tuple[str, bool]:
        return self.field, self.fills_a_sample


def _spots(batch: Any, samples: int) -> list[_Spot]:
    found = []
    for field, mask in batches.non_finite(batch).items():
        has_rows = mask.shape[:1] == (samples,)
        shares = mask.reshape(samples if has_rows else 1, -1).mean(axis=1)
        is_filled = shares.max() == 1 and mask.size >= _MIN_WHOLE_FIELD * len(shares)
        found.append(_Spot(field, bool(is_filled), int(np.argmax(shares)) if has_rows else None))
    return found


class NotFinite(Exception):
    def __init__(self, found: NonFinite) -> None:
        super().__init__(found)
        self.found = found


class LossWatch:
    """Tells a NaN that ruins the training from one that the loss leaves out.

    ``lag`` is how many batches may be fetched before the step that uses the first of them.
    """

    def __init__(self, rank: int, lag: int) -> None:
        self._rank = rank
        self._recent: deque[tuple[list[_Spot], Any, list[Any]]] = deque(maxlen=lag)
        self._losses: deque[torch.Tensor] = deque(maxlen=lag)
        self._harmless: set[tuple[str, bool]] = set()
        self._optimizer: torch.optim.Optimizer | None = None
        self._was_finite = self.is_spoilt = False
        register_optimizer_step_post_hook(lambda own, *_: setattr(self, "_optimizer", own))

    def is_unproven(self, batch: Any, samples: int) -> bool:
        """Whether it holds non-finite values of a kind that no step has yet survived."""
        return any(spot.kind not in self._harmless for spot in _spots(batch, samples))

    def add_batch(self, batch: Any, samples: int, dataset: Any, indices: list[Any]) -> None:
        if len(self._recent) == self._recent.maxlen:
            self._harmless |= {spot.kind for spot in self._recent[0][0]}
        self._recent.append((_spots(batch, samples), dataset, indices))

    def add_loss(self, tensors: Any) -> None:
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._losses.append(tensors.detach().clone())  # a CUDA graph takes its outputs back

    def weights_are_finite(self) -> bool:
        groups = self._optimizer.param_groups if self._optimizer else []
        weights = (one.detach() for group in groups for one in group["params"])
        return all(bool(one.isfinite().all()) for one in weights if type(one) is torch.Tensor)

    def verdict(self) -> NonFinite | None:
        """Judge the steps since the last call. This waits for the device."""
        losses, self._losses = self._losses, deque(maxlen=self._losses.maxlen)
        if self.is_spoilt or not losses:
            return None
        if not all(bool(loss.isfinite()) for loss in losses):
            return self.blame("loss")
        self._was_finite = True
        return self.blame("weights") if self._suspects() and not self.weights_are_finite() else None

    def _suspects(self) -> list[tuple[_Spot, Any, list[Any]]]:
        found = [(spot, *rest) for spots, *rest in reversed(self._recent) for spot in spots]
        return [
            (spot, data, indices)
            for spot, data, indices in found
            if spot.kind not in self._harmless
        ]

    def blame(self, spoilt: str | None) -> NonFinite:
        suspects = self._suspects()
        if not suspects:
            batch = whole_numbers(i for _, _, indices in self._recent for i in indices)
            return NonFinite(self._rank, spoilt, batch, is_first_step=not self._was_finite)
        spot, dataset, indices = max(suspects, key=lambda one: one[0].fills_a_sample)
        batch = whole_numbers(indices)
        # A collate may reorder its samples, so go by the row only if a second read shows nothing.
        index = _non_finite_sample(dataset, batch, spot.field) if spoilt else None
        if index is None and spot.row is not None:
            index = next(iter(whole_numbers(indices[spot.row :][:1])), None)
        return NonFinite(self._rank, spoilt, batch, index, spot.field)

    def first_field_is_void(self, batch: Any) -> bool:
        """Whether the inputs of a sample in the last batch hold no finite value at all."""
        first = next(batches.leaves(batch))[0]
        return any(spot.kind == (first, True) for spot in self._recent[-1][0])
