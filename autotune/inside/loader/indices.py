"""Which indices go into which batch."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, repeat
from typing import Any

import numpy as np

from autotune.core.errors import LoopNotHeld
from autotune.wire import requests
from autotune.wire.requests import MirroredEpoch, Order, Thinning, UnreadBatches

_BLOCK = 16_384
_FRUITLESS_DRAWS_PER_SAMPLE = 20
_GOLDEN_SECTION = 0.6180339887
# What the data check needs to tell repeats from chance: from each worker, and from all.
_MIN_MIRRORED_READS, _MIN_MIRRORED_TOTAL = 10, 32
_REMEMBERED_INDICES = 20_000  # few enough that keeping them does not look like a leak


class Thinned(list[Any]):
    """A batch's indices, of which a worker reads the first ``reads``, or those that fit ``max_s``.

    It fills the batch with copies. So queues fill and empty in moments where a batch takes seconds.
    """

    def __init__(
        self, indices: Iterable[Any], reads: int, max_s: float | None = None, min_reads: int = 1
    ) -> None:
        super().__init__(indices)
        self.reads, self.max_s, self.min_reads = min(reads, len(self)), max_s, min_reads


def read_count(indices: list[Any]) -> int:
    return indices.reads if isinstance(indices, Thinned) else len(indices)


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
        self._blocks: dict[tuple[int, int | None, int], list[Any]] = {}
        self._long_epoch: list[Any] = []
        self.may_run_out = False  # a script's own epochs will show whether that is a fault
        self._first_items: list[Any] = []  # of a sampler that is an iterator

    def _items(self, start: int) -> Iterator[Any]:
        length = len(self.sampler) if hasattr(self.sampler, "__len__") else None
        start = start % length if length else start
        if isinstance(self.sampler, Shuffle):
            first_epoch: Iterable[Any] = self.sampler.starting_at(start)
        elif start and length and length <= _REMEMBERED_INDICES:
            # End on the start of the same shuffle: another could repeat an index still in flight.
            whole = list(islice(self.sampler, length))
            first_epoch = whole[start:] + whole[:start]
        else:
            first_epoch = islice(self.sampler, start, None)
        if self.may_run_out and isinstance(self.sampler, Iterator):
            first_epoch = map(self._remembering, first_epoch)
        return chain(first_epoch, self._later_epochs())

    def _remembering(self, item: Any) -> Any:
        if len(self._first_items) < _REMEMBERED_INDICES:
            self._first_items.append(item)
        return item

    def _later_epochs(self) -> Iterator[Any]:
        """A sampler that is its own iterator may start anew in ``__iter__``, or stay used up."""
        while True:
            items = iter(self.sampler)
            if first := list(islice(items, 1)):
                yield from chain(first, items)
            elif self._first_items:
                yield from self._first_items
            else:
                remedy = "Have its __iter__ start anew each time, or never end."
                raise LoopNotHeld("The sampler is empty when it is iterated again.", remedy)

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
    ) -> Iterable[Any]:
        """Return an epoch's batches. ``short_size`` is that of the real epoch's last, or 0."""
        match order:
            case UnreadBatches():
                unread = self._unread(order, batch_size, workers)
                return self._remember(islice(unread, order.batches), order.skip)
            case requests.DistinctSamples():
                distinct, size = _distinct(self._items(0)), self.full_size(batch_size)
                return self._remember(iter(lambda: list(islice(distinct, size)), []), order.skip)
            case requests.ShortEpoch():
                block = self._block(0, order.batches, batch_size)
                tail = [block[0][:short_size]] if short_size else []
                return self._thinned(block + tail, order.thinning)
            case MirroredEpoch():
                return self._mirrored(order, batch_size, workers)
            case requests.TimedBatches():
                block = self._block(order.start, order.batches, batch_size)
                return self._thinned(block, Thinning(max_s=order.max_read_s))
            case requests.RepeatedBatches():
                read = self._long_epoch[self._first_thinned(workers) :][: order.different_batches]
                # Repeat whole rounds, so that each batch goes to the worker that read it before.
                whole_rounds = read[: len(read) - len(read) % workers] or read
                return islice(cycle(whole_rounds), order.batches)
            case requests.OneBatch():
                return repeat(list(order.indices), order.batches)
            case requests.OneByOne():  # twice each, since a step may refuse a batch of one
                return [Thinned([index] * 2, reads=1) for index in order.indices]
        raise TypeError(order)

    def _first_thinned(self, workers: int) -> int:
        is_thinned = len(self._long_epoch) > workers and isinstance(self._long_epoch[-1], Thinned)
        return workers if is_thinned else 0

    def _unread(self, order: UnreadBatches, batch_size: int | None, workers: int) -> Iterator[Any]:
        """Yield a long epoch's batches. Each worker's first is not thinned, for its real peak."""
        reads = order.reads_per_batch
        if not reads or self.whole_batches:
            yield from self.batches(order.start, batch_size)
            return
        items, size = self._items(order.start), self.full_size(batch_size)
        for number in count():
            read = list(islice(items, size if number < workers else reads))
            yield Thinned(islice(cycle(read), size), len(read))

    def _remember(self, planned: Iterable[Any], skip: frozenset[int]) -> Iterator[Any]:
        self._long_epoch, room = [], _REMEMBERED_INDICES
        for batch in planned:
            if room > 0:
                self._long_epoch.append(batch)
                room -= read_count(batch) if isinstance(batch, list) else 1
            yield _without(skip, batch) if skip else batch

    def _block(self, start: int, length: int, batch_size: int | None) -> list[Any]:
        """Return a few batches: the same ones each time, even from a random sampler."""
        key = (start, batch_size, length)
        if key not in self._blocks:
            self._blocks[key] = list(islice(self.batches(start, batch_size), length))
        return self._blocks[key]

    def _mirrored(self, order: MirroredEpoch, batch_size: int | None, workers: int) -> list[Any]:
        rounds = order.mirrored_rounds
        block = self._block(0, rounds + order.batches, batch_size)
        mirrored = [batch for batch in block[:rounds] for _ in range(workers)]
        needed = max(_MIN_MIRRORED_READS, _MIN_MIRRORED_TOTAL / max(2, workers))
        return self._thinned(
            mirrored + block[rounds:], order.thinning, math.ceil(needed / max(1, rounds))
        )

    def _thinned(self, batches: list[Any], thinning: Thinning, min_reads: int = 0) -> list[Any]:
        reads, max_s = thinning.reads, thinning.max_s
        if self.whole_batches or not (reads or max_s):
            return batches
        return [Thinned(batch, reads or len(batch), max_s, min_reads) for batch in batches]


def _distinct(items: Iterable[Any]) -> Iterator[Any]:
    """Yield each item once, until a long run of draws has brought no new one."""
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


class PlannedSampler:
    """Hands torch the planned batches, and remembers those that have not been delivered yet."""

    def __init__(self, own: Any) -> None:
        self.own = own
        self.begin(())

    def begin(self, planned: Iterable[Any]) -> None:
        self._planned, self.stopped = planned, False
        self.pending: dict[int, Any] = {}  # by number in the epoch

    def __len__(self) -> int:
        return len(self.own)  # a subclass's __iter__ may ask

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._planned):
            if self.stopped:
                return
            self.pending[number] = batch
            yield batch

    def take_delivered(self, owed: Collection[int]) -> Any:
        """Return the batch that torch no longer owes. With in_order=False it may be any."""
        return self.pending.pop(next((n for n in self.pending if n not in owed), -1), None)
