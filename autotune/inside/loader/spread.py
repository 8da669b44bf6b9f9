"""Reading samples from all over a dataset, outside any trial."""

import contextlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler, get_worker_info

from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.loader.fake_worker import pose_as_only_worker, stop_posing
from autotune.inside.loader.indices import Shuffle
from autotune.wire.heartbeat import NO_INDEX, Heartbeat, Phase

_MAX_FAILURES = 16  # in a row


def spread_samples(loader: TorchLoader, heartbeat: Heartbeat) -> Iterator[tuple[Any, Any]]:
    """Yield each index with its sample, or with the error that reading it raised."""
    samples, was_in_worker = _read(loader, heartbeat), get_worker_info()
    first = list(islice(samples, 1))
    try:
        if first and isinstance(first[0][1], Exception) and not was_in_worker:
            with contextlib.suppress(Exception):  # it may rely on being in a worker
                pose_as_only_worker(loader)
            first, samples = [], _read(loader, heartbeat)
        failures = 0
        for index, sample in chain(first, samples):
            yield index, sample
            failures = failures + 1 if isinstance(sample, Exception) else 0
            if failures == _MAX_FAILURES:
                return
    finally:
        if not was_in_worker:
            stop_posing()


def _indices(loader: TorchLoader) -> Iterator[Any]:
    sampler = getattr(loader.batch_sampler, "sampler", loader._index_sampler)
    if type(sampler) in (RandomSampler, SequentialSampler):
        return iter(Shuffle(len(sampler)))
    own = loader._index_sampler
    return iter(own) if loader.batch_sampler is None else chain.from_iterable(own)


def _read(loader: TorchLoader, heartbeat: Heartbeat) -> Iterator[tuple[Any, Any]]:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        heartbeat.phase, heartbeat.index = Phase.READING, NO_INDEX
        try:
            for position, sample in enumerate(dataset):
                heartbeat.progress += 1
                yield position, sample
        except Exception as error:
            yield None, error
        return
    for index in _indices(loader):
        heartbeat.phase = Phase.READING
        heartbeat.index = index if type(index) is int and index >= 0 else NO_INDEX
        try:
            sample = dataset[index]
        except Exception as error:
            sample = error
        heartbeat.progress += 1
        yield index, sample
