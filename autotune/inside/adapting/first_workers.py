"""Giving workers to a loader that has none, and reading in the trainer again at any trouble.

The script keeps its own iterator, and the workers go on from its sampler. So nothing is drawn
otherwise than it would have been.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from autotune.inside import batches
from autotune.inside.adapting.resizable import roots_of_iterator
from autotune.inside.adapting.same_samples import SHARES_RANDOM_NUMBERS
from autotune.inside.adapting.sampler_watch import changed_generators
from autotune.inside.adapting.steering import Steering
from autotune.inside.checks.reseeding import generator_states
from autotune.inside.guest.asked import asked_of
from autotune.inside.guest.copies import DatasetCopy
from autotune.inside.guest.recovery import ReplaceableWorkers
from autotune.inside.hooks.deliveries import COMPARED_BATCHES
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.patches import new_iterator
from autotune.inside.hooks.settings import TorchLoader, default_start_method
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import state_of
from autotune.inside.hooks.workers import Trace, WorkerSet
from autotune.wire.adapting import DRAWS_IN_STEP, MAX_ADAPTED_WORKERS
from autotune.wire.settings import DEFAULT_PREFETCH

_BATCHES_OF_AN_EPOCH = 16  # fewer were only a look at the data
_UNSEEN = "it has not yet been watched for a whole epoch"


class AddedWorkers(ReplaceableWorkers):
    def _replace_workers(self, iterator: Any) -> None:
        self._discard_workers(iterator)
        raise RuntimeError("a worker was lost")


class _Remaining:
    """A sampler that goes on where another stands. It keeps its errors for their turn."""

    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw = draw
        self.error: Exception | None = None

    def __iter__(self) -> "_Remaining":
        return self

    def __next__(self) -> Any:
        if self.error is None:
            try:
                return self._draw()
            except Exception as error:
                self.error = error
        raise StopIteration

    def raise_error(self) -> Iterator[Any]:
        if self.error and not isinstance(self.error, StopIteration):
            raise self.error
        yield from ()


class _ThroughWorkers:
    """Takes the place of ``_next_data`` in an iterator without workers, and does not hold it."""

    def __init__(self, steering: "FirstWorkersSteering", iterator: Any, count: int) -> None:
        self._steering, self._fetcher, self.count = steering, iterator._dataset_fetcher, count
        self._finish: Callable[[Any], Any] = (
            pin_memory if iterator._pin_memory else lambda batch: batch
        )
        self._indices = _Remaining(steering.drawing(iterator))
        self._owed: Iterator[Any] | None = None  # once the trainer reads again
        with follower.looking_away():
            self._loader = loader = self._twin(iterator)
            self._copy = DatasetCopy(loader, are_ours=True)
            start = partial(new_iterator, loader)
            self._inner = steering.new_set().start(loader, start, steering.trace, is_guest=True)

    def _twin(self, iterator: Any) -> TorchLoader:
        sampling: dict[str, Any] = {"batch_size": None, "sampler": self._indices}
        twin = DataLoader(
            iterator._dataset,
            collate_fn=iterator._collate_fn,
            pin_memory=iterator._pin_memory,
            generator=torch.Generator().manual_seed(iterator._base_seed),
            **({"batch_sampler": self._indices} if iterator._auto_collation else sampling),
        )
        # As arguments, these would get torch's warning about more workers than cores.
        vars(twin).update(num_workers=self.count, prefetch_factor=DEFAULT_PREFETCH)
        vars(twin).update(timeout=self._steering.patience_s, check_worker_number_rationality=bool)
        return twin

    def __call__(self) -> Any:
        if self._owed is None:
            inner, number = self._inner, self._inner._rcvd_idx
            if self._copy.is_due() and (changes := self._copy.changes(self._loader)):
                self._steering.keep(f"the loop changes `{changes[0].path}`")
            elif self._steering.may_go_on(self.count):
                try:
                    return inner._next_data()
                except StopIteration:
                    pass
                except Exception as error:
                    self._steering.keep(f"a worker has failed ({type(error).__name__})")
            self._take_back(number)
        assert self._owed
        return self._finish(self._fetcher.fetch(next(self._owed)))

    def _take_back(self, first_owed: int) -> None:
        asked = asked_of(self._inner)
        owed = [asked[number] for number in range(first_owed, self._inner._send_idx)]
        self._owed = chain(owed, self._indices, self._indices.raise_error())
        self._inner._shutdown_workers()


class FirstWorkersSteering(Steering):
    """It watches a whole epoch first, and then adds workers early in each later one."""

    _at_start: State | None = None  # of the epoch that is watched
    _has_seen_epoch, _watched_batches = False, 0

    def start_with(self, new_set: Callable[[], WorkerSet], trace: Trace) -> None:
        self.new_set, self.trace = new_set, trace

    def started(self, loader: TorchLoader, iterator: Any) -> None:
        if self._why_not or self._has_seen_epoch:
            return
        if self._watched_batches >= _BATCHES_OF_AN_EPOCH:  # which the loop has left early
            self._end_epoch(iterator)
            return
        self._watched_batches = 0
        self._at_start = state = state_of(**roots_of_iterator(iterator))
        if loader.worker_init_fn is not None:
            self._why_not = "its worker_init_fn has never run"
        elif state.holds_what_forks_share:
            self._why_not = "workers would share its open file, iterator or random generator"
        elif (method := default_start_method()) != "fork":
            self._why_not = f"workers started by {method} would import the script again"

    def next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        if self._why_not or self._has_seen_epoch:
            return super().next(own, iterator)
        before = generator_states() if iterator._num_yielded else {}  # a sampler draws at the first
        try:
            batch = super().next(own, iterator)
        except StopIteration:
            self._end_epoch(iterator)
            raise
        self._watched_batches += 1
        if changed_generators(before, generator_states()):
            self._why_not = SHARES_RANDOM_NUMBERS
        elif batches.is_on_device(batch):
            self._why_not = "its batches are made on the GPU"
        elif iterator._num_yielded == self.meter.epoch_batches:
            self._end_epoch(iterator)
        return batch

    def _end_epoch(self, iterator: Any) -> None:
        with contextlib.suppress(Exception):
            assert self._at_start
            if changes := state_of(**roots_of_iterator(iterator)).changes_since(self._at_start):
                self._why_not = f"`{changes[0].path}` changes in the course of an epoch"
            self._has_seen_epoch = True

    def keep(self, reason: str, until_next_epoch: bool = False) -> None:
        self.meter.workers = 0
        super().keep(reason, until_next_epoch)

    def drawing(self, iterator: Any) -> Callable[[], Any]:
        assert self._sampler
        return partial(self._sampler.draw, iterator._sampler_iter.__next__, iterator._index_sampler)

    def may_go_on(self, count: int) -> bool:
        """If fewer workers are wanted, those start in the next epoch."""
        assert self._sampler
        if not self._sampler.may_draw_further:
            self.keep(DRAWS_IN_STEP)
        if self._why_not or self.meter.wanted_workers < count:
            self.meter.workers = 0
            return False
        return True

    def _before_batch(self, iterator: Any) -> None:
        meter = self.meter
        if self._why_not or not meter.wanted_workers:
            meter.workers = 0
            self.keep_if_told()
        elif not self._has_seen_epoch:
            self.keep(_UNSEEN, until_next_epoch=True)
        elif "_next_data" not in vars(iterator) and self._may_add(iterator):
            count = min(meter.wanted_workers, MAX_ADAPTED_WORKERS)
            iterator._next_data, meter.workers = _ThroughWorkers(self, iterator, count), count

    def _may_add(self, iterator: Any) -> bool:
        """The first batches of training are compared by what the trainer itself has read."""
        assert self._sampler
        sameness = self._sameness(iterator, torch.multiprocessing)
        if sameness and (reason := sameness.why_not or sameness.why_only_at_start):
            self.keep(reason)
        is_due = iterator._num_yielded >= (COMPARED_BATCHES if self._row.trains else 1)
        return bool(sameness and is_due and self._sampler.is_decided) and self.may_go_on(0)
