"""The user's DataLoader, opened with one trial's settings after another."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

from autotune.core.errors import UsageError
from autotune.inside import batches
from autotune.inside.hooks.settings import (
    Iterate,
    TorchLoader,
    apply_settings,
    length_of,
    only_groups_indices,
    settings_of,
)
from autotune.inside.hooks.tracer import Tracer
from autotune.inside.hooks.workers import Trace, WorkerStart
from autotune.inside.loader.trial_tracer import trial_tracer
from autotune.inside.loader.workers import Workers
from autotune.wire.heartbeat import HeartbeatFile, Mode, Phase
from autotune.wire.requests import Order
from autotune.wire.settings import Settings

END = object()  # what a read gives past the end of a stream
# A StatefulDataLoader's place in a resumed epoch, which a copy for a trial must forget.
_UNRESUMED = {"next_iter_state": None, "_initial_iter_for_state_dict": False}


def unstarted_copy(loader: TorchLoader) -> TorchLoader:
    """Leave out any iterator that a subclass keeps, which its ``__del__`` may also end."""
    twin = copy.copy(loader)
    kept = [name for name, value in vars(twin).items() if isinstance(value, Iterator)]
    kept = [name for name in kept if name not in ("sampler", "batch_sampler")]
    vars(twin).update(_UNRESUMED | dict.fromkeys(kept), _iterator=None)
    return twin


def copy_with(loader: TorchLoader, settings: Settings) -> TorchLoader:
    """Return an unstarted copy, which keeps whatever else a subclass has."""
    twin = unstarted_copy(loader)
    twin.timeout = 0
    apply_settings(twin, settings, only_groups_indices(loader.batch_sampler))
    return twin


def empty_dataset(how: str) -> UsageError:
    remedy = "Check the path and the other arguments that it was given."
    return UsageError(f"The dataset is empty: {how}.", remedy)


class Loader(ABC):
    """``is_own`` says that the user built ``template``; otherwise it only holds their dataset."""

    can_replay: ClassVar[bool]  # these two are explained in Workload
    splits_itself: ClassVar[bool]
    sampler_bytes = distinct_samples = 0
    population: int | None = None
    is_split_for_ranks = False  # by trials, since the user's sampler does not
    never_ends = False  # the sampler that the user gave it

    def __init__(
        self, template: TorchLoader, heartbeats: HeartbeatFile, is_own: bool, iterate: Iterate
    ) -> None:
        self.template, self.is_own, self._iterate = template, is_own, iterate
        self._heartbeats, self._heartbeat = heartbeats, heartbeats.of(None)
        self.dataset: Any = template.dataset
        self.collate_fn: Callable[[Any], Any] = template.collate_fn
        self.collates = template.batch_sampler is not None
        self.forms_batches = only_groups_indices(template.batch_sampler)
        self.stated_batch_size: int | None = None  # of a script's own batch sampler
        self.bypassed_class: str | None = None  # a subclass whose __iter__ trials do not use
        self.workers = Workers(heartbeats)
        self.settings = Settings(None)
        self.last_wait_s, self._batch_bytes = 0.0, 0
        self.last_indices: list[Any] = []  # of the batch delivered last, where they are known
        self.last_key: Any = None  # that gave it, where the dataset returns whole batches
        self._open: TorchLoader | None = None
        self._iterator: Iterator[Any] = iter(())

    @abstractmethod
    def _item_count(self) -> int | None:
        """Return the length of the sampler, or the length that a stream declares."""

    @abstractmethod
    def begin_epoch(self, order: Order, mode: Mode) -> None:
        """Start an epoch of a rehearsal."""

    @abstractmethod
    def begin_timed_epoch(self, start: int, skipped_batches: int, limit: int | None) -> None:
        """Start an epoch like a real one, cut to ``limit`` batches, at a place in the order."""

    @abstractmethod
    def stop_epoch(self) -> None:
        """End the epoch as soon as that leaves no batch in flight."""

    @abstractmethod
    def rest_if_last_batch(self) -> bool:
        """Whether asking for another batch would end the epoch. If so, the workers are idle."""

    @abstractmethod
    def batch_reader(self, tracer: Tracer) -> Callable[[int], Any]:
        """Return a function that reads the next few samples here, or a batch of the loader's."""

    @abstractmethod
    def sample_reader(self, tracer: Tracer) -> Callable[[int], Any]:
        """Return a function that reads here the sample at an index, or a stream's next one."""

    @abstractmethod
    def indices(self) -> Iterator[Any]:
        """Yield, without end, what to give ``sample_reader`` for one sample after another."""

    @abstractmethod
    def busy_workers(self) -> int:
        """Return how many of the workers have samples to read."""

    def full_batch_size(self) -> int | None:
        return self.settings.batch_size

    @property
    def length(self) -> int | None:
        """Samples in an epoch, where the loader batches them in torch's usual way."""
        items, per_item = self._item_count(), 1 if self.forms_batches else self.stated_batch_size
        return items * per_item if items and per_item else None

    @property
    def own_batches(self) -> int | None:
        """Batches in an epoch, where the loader forms them in its own way."""
        if self.forms_batches or self.stated_batch_size:
            return None
        return self._item_count() or length_of(self.template)  # a subclass may bound its sampler

    def own_settings(self) -> Settings:
        found = settings_of(self.template, self.forms_batches)
        return found.but(batch_size=found.batch_size or self.stated_batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Tell the dataset its epoch, counted from 0 as training loops do."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def copy_with(self, settings: Settings) -> TorchLoader:
        return copy_with(self.template, settings)

    def open(self, settings: Settings, trace: Trace = trial_tracer) -> None:
        """Use these settings from the next epoch on. The same settings keep the same workers."""
        if self._open is not None and settings == self.settings:
            return
        self.close()
        self.settings, self._open = settings, self.copy_with(settings)
        self._sizes_are_readable: bool | None = None
        self._batch_bytes = 0
        self._heartbeats.instructions.starts = 0
        vars(self._open).update(
            worker_init_fn=WorkerStart(self._heartbeats, self.template.worker_init_fn, trace),
            # Catch the workers here: a subclass's __iter__ may hide torch's iterator.
            _get_iterator=partial(self.workers.adopt, self._open._get_iterator),
        )

    def close(self) -> None:
        if self._open is not None:
            self._end_workers()
            self._heartbeats.expect_workers(0)
        self._open = None

    def _end_workers(self) -> None:
        self._heartbeat.phase = Phase.WAITING
        self._heartbeats.instructions.is_closing = True
        try:
            self._let_reads_finish()
            self.workers.shut_down()
        finally:
            self._heartbeats.instructions.is_closing = False
        self._iterator = iter(())
        vars(self._open)["_iterator"] = None

    def _let_reads_finish(self) -> None:  # noqa: B027
        """A stream is not waited for: one read may be filling a large buffer."""

    def set_mode(self, mode: Mode, unseeded_reads: int = 0) -> None:
        instructions = self._heartbeats.instructions
        instructions.mode, instructions.unseeded_reads = mode, unseeded_reads

    def set_notes(self, loads: bool = False, lengths: bool = False, holders: bool = False) -> None:
        """Choose what readers note about each batch, from the next epoch on."""
        instructions = self._heartbeats.instructions
        instructions.notes_loads, instructions.notes_lengths = loads, lengths
        instructions.notes_holders = holders

    def _begin(self, mode: Mode, unseeded_reads: int = 0, needs_order: bool = False) -> None:
        assert self._open is not None
        self._open.in_order = needs_order or self.settings.in_order
        if self.workers.iterator is not None:  # persistent workers keep their iterator
            self.workers.iterator._in_order = self._open.in_order
        self.set_mode(mode, unseeded_reads)
        self._heartbeat.phase, self._heartbeat.batches = Phase.WAITING, 0
        if not (self.settings.persistent_workers and self.workers.processes):
            self._iterator, self.workers.iterator = iter(()), None
            self._heartbeats.instructions.starts += 1
            self._heartbeats.expect_workers(self.settings.num_workers)
        self._reads_before = sum(process.reads for process in self._heartbeats.processes())
        self._iterator = self._iterate(self._open)

    def epoch_reads(self) -> int:
        """Return the reads of this epoch so far, whether or not their batches have arrived."""
        return sum(process.reads for process in self._heartbeats.processes()) - self._reads_before

    def queued_bytes(self) -> int:
        """Return the size of the batches that workers owe, and of the one in the step."""
        if not self.workers.processes:
            return 0
        return (len(self.workers.owed_batches()) + 1) * self._batch_bytes

    def next(self) -> tuple[Any, int] | None:
        """Return a batch and the number of samples in it, or None at the end of the epoch."""
        self._heartbeat.phase = Phase.WAITING
        asked = time.perf_counter()
        batch = next(self._iterator, END)
        self.last_wait_s = time.perf_counter() - asked
        if batch is END:
            return None
        self._heartbeat.progress += 1
        self._heartbeat.batches += 1
        self.last_indices = []
        if self._heartbeat.batches.bit_count() == 1:  # at powers of two
            self._batch_bytes = max(self._batch_bytes, batches.size_bytes(batch))
        return batch, self._samples_in(batch)

    def _samples_in(self, batch: Any) -> int:
        apparent, batch_size = batches.leading_size(batch), self.settings.batch_size
        if self._sizes_are_readable is None:  # a collate may put time first, or pack samples
            # The first batch is short if it is a reader's whole share of a stream.
            workers = self._heartbeats.processes()[1:]
            shares = [one.reads for one in workers if one.phase is Phase.IDLE]
            shares = shares if workers else [self.epoch_reads()]
            expected = {batch_size, *(n for n in shares if 0 < n < (batch_size or 0))}
            self._sizes_are_readable = not batch_size or apparent in expected
        return (apparent if self._sizes_are_readable else batch_size) or 1
