"""Whether a loader that is meant to shuffle gives every epoch the same order."""

import dis
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from autotune.inside.hooks.settings import TorchLoader

_SHUFFLING = re.compile(r"shuffle|randperm|permutation|multinomial|choices?$|randint", re.I)
_COMPARED_BATCHES, _MIN_INDICES = 8, 8


def nested_samplers(sampler: Any) -> Iterator[Any]:
    yield sampler
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(sampler, name, None)) is not None and inner is not sampler:
            yield from nested_samplers(inner)


def has_set_epoch(loader: TorchLoader) -> bool:
    return any(hasattr(one, "set_epoch") for one in nested_samplers(loader._index_sampler))


def _shuffles(sampler: Any) -> bool:
    if isinstance(switch := getattr(sampler, "shuffle", None), bool):
        return switch
    code = getattr(getattr(sampler, "__iter__", None), "__code__", None)
    return any(map(_SHUFFLING.search, code.co_names if code else ()))


def repeats_shuffle(loader: TorchLoader, epochs: Sequence[list[Any]]) -> bool:
    """``epochs`` holds each one's first batches. An order that is fixed on purpose is no fault."""
    shortest = min(map(len, epochs), default=0)
    starts = [repr(epoch[:shortest]) for epoch in epochs]
    if len(starts) < 2 or len(set(starts)) > 1:
        return False
    numbers = [int(number) for number in re.findall(r"(?<![a-z\d])\d+", starts[0])]
    is_mixed = len(numbers) >= _MIN_INDICES and numbers != sorted(numbers)
    return is_mixed and any(map(_shuffles, nested_samplers(loader._index_sampler)))


def repeats_despite_set_epoch(loader: TorchLoader) -> bool:
    epochs = []
    for epoch in range(3):
        for one in nested_samplers(loader._index_sampler):
            if hasattr(one, "set_epoch"):
                one.set_epoch(epoch)
        epochs.append(list(islice(loader._index_sampler, _COMPARED_BATCHES)))
    return repeats_shuffle(loader, epochs)


def _stored_attributes(dataset: Any, method: str) -> set[str]:
    code = getattr(getattr(dataset, method, None), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def advances_its_epoch(dataset: Any) -> bool:
    """Whether a stream sets for itself, as it is read, what ``set_epoch`` sets."""
    while_read = _stored_attributes(dataset, "__iter__") | _stored_attributes(dataset, "__next__")
    return bool(while_read & _stored_attributes(dataset, "set_epoch"))
