"""A loader of a map-style dataset, whose batches dltune plans index by index."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from autotune.inside.hooks.other_work import is_distributed
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.inside.hooks.tracer import Tracer
from autotune.inside.loader.base import Loader, empty_dataset
from autotune.inside.loader.indices import IndexSource, PlannedSampler, Shuffle, read_count
from autotune.wire import requests
from autotune.wire.heartbeat import Mode
from autotune.wire.settings import Settings

_SAMPLER_BYTES_PER_SAMPLE = 40  # RandomSampler holds an epoch as a list of Python integers


class IndexedLoader(Loader):
    can_replay, splits_itself = True, False

    def __init__(self, *arguments: Any, splits_among_ranks: bool) -> None:
        super().__init__(*arguments)
        sampler = self.template._index_sampler
        self._sampler = PlannedSampler(sampler)
        sampler = sampler.sampler if self.forms_batches else sampler
        is_plain = self.forms_batches and type(sampler) in (RandomSampler, SequentialSampler)
        if splits_among_ranks and is_plain:
            shuffles = not self.is_own or type(sampler) is RandomSampler
            sampler = DistributedSampler(self.dataset, shuffle=shuffles)
            self.is_split_for_ranks = True
        elif not self.is_own:
            sampler = Shuffle(len(self.dataset))
            self.sampler_bytes = len(sampler) * _SAMPLER_BYTES_PER_SAMPLE
        self._indices = IndexSource(sampler, whole_batches=not self.forms_batches)
        drawn_from = length_of(getattr(sampler, "indices", self.dataset)) or 0
        ranks = distributed.get_world_size() if is_distributed() else 1
        leaves_some_out = ranks * ((self._item_count() or drawn_from) + 1) <= drawn_from
        if self.forms_batches and (leaves_some_out or getattr(sampler, "replacement", False)):
            self.population = drawn_from
            self._is_read = np.full(len(self.dataset), False)  # all at once, so that it never grows
        if self._item_count() == 0:
            raise empty_dataset("it has no samples to read")

    def let_sampler_run_out(self) -> None:
        self._indices.may_run_out = True

    def _item_count(self) -> int | None:
        return length_of(self._indices.sampler)

    def copy_with(self, settings: Settings) -> TorchLoader:
        twin = super().copy_with(settings)
        vars(twin)["batch_sampler" if self.collates else "sampler"] = self._sampler
        return twin

    def full_batch_size(self) -> int | None:
        return self.settings.batch_size and self._indices.full_size(self.settings.batch_size)

    def begin_epoch(self, order: requests.Order, mode: Mode) -> None:
        size, readers = self.settings.batch_size, self.settings.num_workers or 1
        _, short_size = self._indices.epoch(size, self.settings.drop_last)
        planned = self._indices.plan(order, size, readers, short_size)
        if isinstance(order, requests.OneBatch | requests.OneByOne) and not self.collates:
            # One index makes a whole batch.
            planned = order.indices if isinstance(order, requests.OneByOne) else order.indices[:1]
        unseeded_reads = 0
        if mode is Mode.FINGERPRINT and isinstance(order, requests.MirroredEpoch):
            planned = list(planned)
            mirrored = planned[: order.mirrored_rounds * readers : readers]
            unseeded_reads = sum(len(batch) if self.collates else 1 for batch in mirrored)
        self._sampler.begin(planned)
        # Two processes may read one index at once only if the user's own sampler would cause that.
        is_drawn = isinstance(
            order, requests.UnreadBatches | requests.DistinctSamples | requests.TimedBatches
        )
        has_rivals = readers > 1 or is_distributed()
        may_collide = is_drawn and self.population
        self._heartbeats.instructions.locks_reads = has_rivals and not may_collide
        # Keep repeats in order, so that each reaches the worker that read it before.
        self._begin(mode, unseeded_reads, needs_order=not is_drawn)

    def begin_timed_epoch(self, start: int, skipped_batches: int, limit: int | None) -> None:
        size = self.settings.batch_size
        start += skipped_batches * ((size or 1) if self.forms_batches else 1)
        full, short_size = self._indices.epoch(size, self.settings.drop_last)
        endless = self._indices.batches(start, size)
        tail = (batch[:short_size] for batch in islice(endless, bool(short_size)))
        self._sampler.begin(islice(chain(islice(endless, full), tail), limit))
        self._heartbeats.instructions.locks_reads = False
        self._begin(Mode.PLAIN)

    def _let_reads_finish(self) -> None:
        self.workers.wait_for_reads()

    def stop_epoch(self) -> None:
        self._sampler.stopped = True

    def rest_if_last_batch(self) -> bool:
        return bool(self.workers.processes) and not self._sampler.pending

    def _samples_in(self, batch: Any) -> int:
        indices = self._sampler.take_delivered(self.workers.owed_batches())
        self.last_key = None if self.collates else indices
        if not (indices and self.collates):
            return super()._samples_in(batch)
        self.last_indices = indices
        if self.population:
            with contextlib.suppress(IndexError):  # a sampler may give keys of its own
                read = np.unique(indices[: read_count(indices)])
                self.distinct_samples += int(np.sum(~self._is_read[read]))
                self._is_read[read] = True
        return len(indices)

    def indices(self) -> Iterator[Any]:
        planned = self._indices.batches(0, 1)
        return chain.from_iterable(planned) if self.collates else planned

    def busy_workers(self) -> int:
        return self.settings.num_workers

    def batch_reader(self, tracer: Tracer) -> Callable[[int], Any]:
        if self.forms_batches:
            indices = self.indices()
            return lambda size: tracer.read(list(islice(indices, size)))
        planned = self._indices.batches(0, None)
        if self.collates:
            return lambda _: tracer.read(next(planned))
        return lambda _: [tracer.read_one(next(planned))]

    def sample_reader(self, tracer: Tracer) -> Callable[[int], Any]:
        return tracer.read_one
