"""What a user's sampler does: whether it repeats its order, and whether it ever ends."""

from collections.abc import Iterator, Sequence
from inspect import isgenerator
from itertools import chain, cycle, islice
from typing import Any

from torch.utils.data import IterableDataset

from autotune.inside.hooks.identities import indices_in, is_meant_to_shuffle, nested_samplers
from autotune.inside.hooks.settings import TorchLoader, length_of, only_groups_indices
from autotune.inside.loader.base import unstarted_copy
from autotune.wire.delivery import is_one_mixed_order

_COMPARED_BATCHES = 8
_MAX_COUNTED = 3_000_000
_SLACK = 2  # times its length, since a sampler may only estimate that


def repeats_despite_set_epoch(loader: TorchLoader) -> bool:
    """Whether it is meant to shuffle, and begins each epoch with the same samples."""
    epochs = []
    for epoch in range(3):
        for one in nested_samplers(loader._index_sampler):
            if hasattr(one, "set_epoch"):
                one.set_epoch(epoch)
        epochs.append(tuple(indices_in(islice(loader._index_sampler, _COMPARED_BATCHES))))
    return is_meant_to_shuffle(loader) and is_one_mixed_order(epochs)


def keep_generators_open(loader: TorchLoader) -> None:
    """Trials drop iterators, and ``yield from`` then closes a generator that the sampler owns."""
    for sampler in nested_samplers(loader._index_sampler):
        for name, value in list(getattr(sampler, "__dict__", {}).items()):
            if isgenerator(value):
                vars(sampler)[name] = chain(value)  # which has no close()


def repeated_batches(loader: TorchLoader) -> Any:
    """Return the plain batch sampler that the loader's own, of no length, repeats."""
    inner = getattr(loader.batch_sampler, "sampler", None)
    return inner if only_groups_indices(inner) and length_of(loader.batch_sampler) is None else None


def never_ends(loader: TorchLoader) -> bool:
    """Whether its sampler goes on well beyond its length. This draws from it."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler = loader._index_sampler
    sampler = sampler.sampler if only_groups_indices(sampler) else sampler
    if isinstance(sampler, Iterator):  # drawing would use it up
        return isinstance(sampler, cycle)
    if type(sampler).__module__.startswith("torch.") or isinstance(sampler, Sequence):
        return False
    keep_generators_open(loader)
    length = length_of(sampler) or length_of(getattr(sampler, "sampler", None))
    length = length or length_of(loader.dataset) or _MAX_COUNTED
    if length >= _MAX_COUNTED:  # too long to count, so go by whether it keeps its place
        return any(isinstance(one, chain) for one in getattr(sampler, "__dict__", {}).values())
    return any(True for _ in islice(sampler, _SLACK * length, None))


def with_one_round(loader: TorchLoader) -> TorchLoader:
    """Return the loader with the batches of one epoch, if it repeats them for ever."""
    if (batches := repeated_batches(loader)) is None or not never_ends(loader):
        return loader
    twin = unstarted_copy(loader)
    vars(twin)["batch_sampler"] = batches
    return twin
