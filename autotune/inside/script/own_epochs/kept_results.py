"""What an evaluation keeps of each batch's results, such as logits, until its pass ends."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.frameworks import huggingface
from autotune.inside.script.policy import running_trainers
from autotune.wire.frames import running_frames
from autotune.wire.script_epochs import KeptResults

_SURE_BATCHES, _MOST_BATCHES = 12, 24
_FETCHED_AHEAD = 2  # batches, that may have no results yet
_JOINING = {"cat", "concat", "concatenate", "stack", "vstack", "hstack"}
_CONTAINERS = (list, dict, tuple)


class _Array(NamedTuple):
    reference: Callable[[], Any]
    size_bytes: int
    rows: int
    is_on_device: bool


def _objects() -> Iterator[Any]:
    """The collector knows no NumPy array, no container of arrays alone, and no running frame."""
    tracked = gc.get_objects()
    variables = [value for frame in running_frames() for value in frame.f_locals.values()]
    held = gc.get_referents(*(one for one in tracked if type(one) in _CONTAINERS), *variables)
    untracked = (one for one in held if type(one) is dict and not gc.is_tracked(one))
    return chain(tracked, variables, held, gc.get_referents(*untracked))


def _live_arrays() -> dict[int, _Array]:
    """Return them by their address. Batches from workers are counted elsewhere."""
    found: dict[int, _Array] = {}
    for one in _objects():
        if type(one) is np.ndarray and one.ndim:
            is_whole = one.base is None or type(one.base) is not np.ndarray
            if is_whole and one.size and not one.dtype.hasobject:
                array = _Array(weakref.ref(one), one.nbytes, len(one), False)
                found.setdefault(one.ctypes.data, array)
        elif type(one) is torch.Tensor and one.ndim and _is_plain(one):
            storage = one.untyped_storage()
            array = _Array(weakref.ref(one), storage.nbytes(), len(one), not one.is_cpu)
            found[storage.data_ptr()] = array
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if not torch._C._has_storage(tensor):
        return False
    return not (tensor.is_cpu and tensor.untyped_storage().is_shared())


def _bytes(arrays: Iterable[_Array], is_on_device: bool) -> int:
    return sum(one.size_bytes for one in arrays if one.is_on_device == is_on_device)


def _new(later: dict[int, _Array], earlier: dict[int, _Array]) -> list[_Array]:
    """An address may have been freed and used again."""
    kept = {address for address, one in earlier.items() if one.reference() is not None}
    return [one for address, one in later.items() if address not in kept]


class ResultsWatch:
    """Looks at all arrays a few times in one pass, which has ``planned`` batches."""

    def __init__(self, planned: float, batch_samples: int) -> None:
        self._batch_samples = batch_samples
        last = int(min(planned, _MOST_BATCHES))
        self._points = [last // 2, 3 * last // 4, last] if last >= _SURE_BATCHES else [3, last]
        self._seen: list[dict[int, _Array]] = []

    def add_batch(self, delivered: int) -> KeptResults | None:
        """Return the result, once there is one."""
        if delivered not in self._points or self._points[-1] <= self._points[0]:
            return None
        self._seen.append(_live_arrays())
        if delivered != self._points[-1]:
            return None
        rates, is_joined = [self._rise(place) for place in (False, True)], False
        if is_sure := len(self._points) > 2:
            joined = [self._joined(place) for place in (False, True)]
            listed = [self._listed(place) for place in (False, True)]
            rates, is_joined = list(map(max, joined, listed)), any(joined)
        self._seen = []
        names = {name for frame in running_frames() for name in frame.f_code.co_names}
        trainer = next(filter(huggingface.is_trainer, running_trainers()), None)
        return KeptResults(
            host_bytes=round(rates[0]),
            device_bytes=round(rates[1]),
            is_sure=is_sure,
            is_joined=is_joined or bool(trainer or _JOINING & names),
            is_by_trainer=bool(trainer),
            batches_on_device=trainer and trainer.args.eval_accumulation_steps,
        )

    def _rise(self, is_on_device: bool) -> float:
        """Return the bytes for each batch, which may only be those of a longer batch."""
        before, after = (_bytes(one.values(), is_on_device) for one in self._seen[-2:])
        return max(0, after - before) / (self._points[-1] - self._points[-2])

    def _listed(self, is_on_device: bool) -> float:
        """Count arrays that outlive several batches, unless older ones make way for them."""
        first, second, last = self._seen
        lasting = [one for one in _new(second, first) if one.reference() is not None]
        dropped = [one for one in first.values() if one.reference() is None]
        size_bytes = _bytes(lasting, is_on_device)
        is_steady = _bytes(_new(last, second), is_on_device) and self._rise(is_on_device)
        if not is_steady or len(dropped) >= len(_new(last, first)) - len(lasting) / 2:
            return 0.0
        return size_bytes / (self._points[1] - self._points[0])

    def _joined(self, is_on_device: bool) -> float:
        """Count new arrays that have a row for every sample so far."""
        batches, batch_samples = self._points[-1], self._batch_samples
        rows = range((batches - _FETCHED_AHEAD - 1) * batch_samples, batches * batch_samples + 1)
        found = (one for one in _new(self._seen[-1], self._seen[-2]) if one.rows in rows)
        rate = sum(one.size_bytes / one.rows for one in found if one.is_on_device == is_on_device)
        return batch_samples * rate if self._rise(is_on_device) else 0.0
