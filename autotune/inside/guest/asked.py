"""Remembering the indices of the batches that an iterator has asked its workers for."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator

from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.patching import around

_SPARE_INDICES = 64
_asked = ByIdentity[dict[int, Any]]()


def install() -> None:
    around(WorkersIterator, "_next_index", _remember_index)


def asked_of(iterator: Any) -> dict[int, Any]:
    """Return them by the batch's number: all that are owed, and the one delivered last."""
    return _asked.get(iterator) or {}


def _remember_index(own: Callable[[Any], Any], iterator: Any) -> Any:
    indices = own(iterator)
    if (asked := _asked.get(iterator)) is None:
        _asked[iterator] = asked = {}
    if len(asked) > len(iterator._task_info) + _SPARE_INDICES:
        for number in asked.keys() - iterator._task_info.keys() - {iterator._rcvd_idx - 1}:
            del asked[number]
    # A sampler may fill the same list again.
    asked[iterator._send_idx] = indices.copy() if type(indices) is list else indices
    return indices
