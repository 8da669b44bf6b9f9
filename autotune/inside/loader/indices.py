"""Which indices go into which batch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice
from typing import Any

import numpy as np

from autotune.core.errors import UsageError
from autotune.inside.loader.thinned import Thinned, read_count
from autotune.wire.requests import Order

_BLOCK = 16_384
_FRUITLESS_DRAWS_PER_SAMPLE = 20
_GOLDEN_SECTION = 0.6180339887
# What the data check needs to tell repeats from chance: from each worker, and from all.
_MIN_MIRRORED_READS, _MIN_MIRRORED_TOTAL = 10, 32
_REMEMBERED_INDICES = 20_000  # few enough that keeping them does not look like a leak


class Shuffle:
    """A fixed permutation that can start anywhere, and needs no memory for its length."""

    def __init__(self, length: int) -> None:
        self._length = length
        strides = count(max(1, int(length * _GOLDEN_SECTION)))
        self._stride = next(stride for stride in strides if math.gcd(stride, length) == 1)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return self.starting_at(0)

    def starting_at(self, position: int) -> Iterator[int]:
        for first in range(position - position % _BLOCK, self._length, _BLOCK):
            offsets = np.random.default_rng(first).permutation(min(_BLOCK, self._length - first))
            block = (first * self._stride % self._length + offsets * self._stride) % self._length
            yield from block[max(0, position - first) :].tolist()


@dataclass
class IndexSource:
    """A sampler that starts again when it ends. With ``whole_batches``, each item is a batch."""

    sampler: Any
    whole_batches: bool

    def __post_init__(self) -> None:
        self._replayed: dict[tuple[int, int | None, int], list[Any]] = {}
        self._long_epoch: list[Any] = []

    def _items(self, start: int) -> Iterator[Any]:
        length = len(self.sampler) if hasattr(self.sampler, "__len__") else None
        start = start % length if length else start
        if isinstance(self.sampler, Shuffle):
            first_pass: Iterable[Any] = self.sampler.starting_at(start)
        elif start and length and length <= _REMEMBERED_INDICES:
            # End on the start of the same shuffle: another could repeat an index still in flight.
            whole = list(islice(self.sampler, length))
            first_pass = whole[start:] + whole[:start]
        else:
            first_pass = islice(self.sampler, start, None)
        return chain(first_pass, self._later_passes())

    def _later_passes(self) -> Iterator[Any]:
        while True:
            items = iter(self.sampler)
            if not (first := list(islice(items, 1))):
                remedy = "Have its __iter__ start anew each time, or never end."
                raise UsageError("The sampler gives nothing on a second pass.", remedy)
            yield from chain(first, items)

    def batches(self, start: int, batch_size: int | None) -> Iterator[Any]:
        """Yield full batches without end; ``start`` counts the sampler's items."""
        items = self._items(start)
        if self.whole_batches:
            return items
        size = self.full_size(batch_size)
        return iter(lambda: list(islice(items, size)), None)

    def full_size(self, batch_size: int | None) -> int:
        size = batch_size or 1
        is_bounded = hasattr(self.sampler, "__len__") and not self.whole_batches
        return min(size, len(self.sampler)) if is_bounded else size

    def epoch(self, batch_size: int | None, drop_last: bool) -> tuple[int | None, int]:
        """Return the number of full batches in an epoch, and the size of a short one after."""
        if not hasattr(self.sampler, "__len__"):
            return None, 0
        if self.whole_batches:
            return len(self.sampler), 0
        full, short = divmod(len(self.sampler), self.full_size(batch_size))
        return full, 0 if drop_last else short

    def plan(
        self, order: Order, batch_size: int | None, workers: int, short_size: int
    ) -> Iterator[Any]:
        planned: Iterable[Any]
        if order.one_by_one:  # twice each, since a step may refuse a batch of one
            planned = [Thinned([index] * 2, reads=1) for index in order.exactly]
        elif order.exactly:
            planned = [list(order.exactly)]
        elif order.repeat_to:
            read = self._long_epoch[self._first_thinned(workers) :][: order.batches]
            # Repeat whole rounds, so that each batch goes to the worker that read it before.
            planned = read[: len(read) - len(read) % workers] or read
        elif order.mirrored_rounds or order.short_tail or order.read_s_per_batch:
            planned = self._replay(order, batch_size, workers, short_size)
            if (order.reads_per_batch or order.read_s_per_batch) and not self.whole_batches:
                reads, max_s = order.reads_per_batch, order.read_s_per_batch
                needed = max(_MIN_MIRRORED_READS, _MIN_MIRRORED_TOTAL / max(2, workers))
                least = math.ceil(needed / (order.mirrored_rounds or math.inf))
                planned = [Thinned(one, reads or len(one), max_s, least) for one in planned]
        else:
            planned = self._remember(
                islice(self._unread(order, batch_size, workers), order.batches)
            )
        if order.skip:
            planned = (_without(order.skip, batch) for batch in planned)
        return islice(cycle(planned), order.repeat_to) if order.repeat_to else iter(planned)

    def _first_thinned(self, workers: int) -> int:
        is_thinned = len(self._long_epoch) > workers and isinstance(self._long_epoch[-1], Thinned)
        return workers if is_thinned else 0

    def _unread(self, order: Order, batch_size: int | None, workers: int) -> Iterator[Any]:
        """Yield a long epoch's batches. Thinning spares the first round, for its real peak."""
        reads = order.reads_per_batch
        if order.distinct:
            distinct = _distinct(self._items(0))
            yield from iter(lambda: list(islice(distinct, self.full_size(batch_size))), [])
            return
        if not reads or self.whole_batches:
            yield from self.batches(order.start, batch_size)
            return
        items, size = self._items(order.start), self.full_size(batch_size)
        for number in count():
            read = list(islice(items, size if number < workers else reads))
            yield Thinned(islice(cycle(read), size), len(read))

    def _remember(self, planned: Iterable[Any]) -> Iterator[Any]:
        self._long_epoch, room = [], _REMEMBERED_INDICES
        for batch in planned:
            if room > 0:
                self._long_epoch.append(batch)
                room -= read_count(batch) if isinstance(batch, list) else 1
            yield batch

    def _replay(
        self, order: Order, batch_size: int | None, workers: int, short_size: int
    ) -> list[Any]:
        """Return a short epoch, the same one each time, even from a random sampler."""
        needed = order.mirrored_rounds + (order.batches or 1)
        key = (order.start, batch_size, needed)
        if key not in self._replayed:
            self._replayed[key] = list(islice(self.batches(order.start, batch_size), needed))
        block = self._replayed[key]
        mirrored = [batch for batch in block[: order.mirrored_rounds] for _ in range(workers)]
        tail = [block[0][:short_size]] if order.short_tail and short_size else []
        return mirrored + block[order.mirrored_rounds :] + tail


def _distinct(items: Iterable[Any]) -> Iterator[Any]:
    """Yield each item once, until so many draws in a row have brought no new one."""
    seen, fruitless = set(), 0
    for item in items:
        fruitless += 1
        if item not in seen:
            seen.add(item)
            fruitless = 0
            yield item
        elif fruitless > _FRUITLESS_DRAWS_PER_SAMPLE * len(seen):
            return


def _without(skip: frozenset[int], batch: Any) -> Any:
    """Replace skipped indices by another of the batch, so that it keeps its size."""
    if not isinstance(batch, list):
        return batch
    stand_in = next((index for index in batch if index not in skip), batch[0])
    return [stand_in if index in skip else index for index in batch]
