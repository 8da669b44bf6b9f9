"""What a rehearsal adds to a loader's rows of the delivery ledger: state, draws and steps."""

import contextlib
import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from autotune.inside.checks.new_workers import first_keys, read_in_new_workers
from autotune.inside.hooks import identities
from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.hooks.deliveries import DeliveryLog
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.other_work import is_distributed
from autotune.inside.hooks.settings import TorchLoader, length_of
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import roots_of, state_of
from autotune.inside.hooks.workers import note
from autotune.inside.link import Link
from autotune.inside.script.data_parallel import ParallelWatch
from autotune.inside.script.own_epochs.iteration import Iteration, has_sampler
from autotune.wire.delivery import Draws, ReadInNewWorkers, WorkerRole

_MAX_COMPARISONS, _COMPARED_READS, _TIMEOUT_S = 12, 32, 60.0
_DRAWN_ITERATIONS, _COMMON_READ_S = 2, 0.2


class RehearsedDeliveries:
    """With ``comparing_s``, new workers read the same samples whenever the state has changed."""

    def __init__(
        self, row: LedgerRow, link: Link, parallel: ParallelWatch, comparing_s: float
    ) -> None:
        self._row, self._link, self._parallel = row, link, parallel
        self._comparing_s = 0.0 if link.heartbeats.rank else comparing_s
        self._log = DeliveryLog(row, link.heartbeats.rank, partial(note, link.heartbeats))
        self._of_workers = ByIdentity[State]()  # by the iterator that has them
        self._at_begin = self._at_last_batch = self._compared = State()
        self._steps_before = self._comparisons = self._draws = 0
        self._keys: list[Any] = []
        self._pending_draws: Draws | None = None
        self._is_open = False

    def drawing(self, loader: TorchLoader, sampler: Any) -> Any:
        """Return the sampler's batches, once an epoch of them has been noted."""
        wanted = _DRAWN_ITERATIONS if is_distributed() else int(self._row.use.trains)
        if self._draws >= wanted or not has_sampler(loader):
            return sampler
        self._draws += 1
        rest, taken = iter(sampler), list[Any]()

        def keeping() -> Iterator[Any]:
            for key in rest:
                taken.append(key)
                yield key

        with contextlib.suppress(LookupError):  # a sampler may give keys of its own
            draws = identities.draws_of(loader, keeping(), identities.identifier(loader.dataset))
            self._pending_draws = draws
        return _Resumed(chain(taken, rest), len(sampler))

    def begin(self, running: Iteration, epoch: int) -> None:
        """Call this once its workers have started, and so have their copies."""
        loader, iterator = running.loader, running.workers.iterator
        self.end(loader, is_complete=False)
        now = state_of(**roots_of(loader))
        old = self._of_workers.get(iterator)
        self._log.begin(loader, epoch, len(running.workers.processes), has_old_workers=bool(old))
        self._is_open, self._steps_before = True, self._parallel.synced_steps
        if iterator is not None and not old:
            self._of_workers[iterator] = now
        if (before := old or self._at_last_batch).parts:
            self._log.add_changes(now.changes_since(before), is_in_mid_epoch=False)
        self._at_begin = self._at_last_batch = now
        self._compare(loader, now)
        first = self._log.latest
        if first.iteration == 1 and first.splits_by_rank and loader.num_workers:
            self._read_as_other_ranks_do(loader)

    def _read_as_other_ranks_do(self, loader: TorchLoader) -> None:
        if not (length := length_of(loader.dataset)):
            return
        keys = random.Random(0).sample(range(length), min(length, _COMPARED_READS))
        request = ReadInNewWorkers(
            self._row.use.settings, (WorkerRole(),), _COMPARED_READS, _COMMON_READ_S, _TIMEOUT_S
        )
        (read,) = read_in_new_workers(loader, keys, request, self._link.heartbeat)
        self._log.update(common_read=read)

    def add(self, running: Iteration, batch: Any, key: Any) -> None:
        self._log.add_batch(batch, running.loader.dataset, key)
        if self._pending_draws:
            self._log.update(draws=self._pending_draws)
            self._log.note()
            self._log.update(draws=None)
            self._pending_draws = None
        # A stream's last batch is not known, and an endless sampler has none: look ever less.
        has_end = running.delivered <= running.planned_batches < math.inf
        is_due = not has_end and running.delivered.bit_count() == 1
        if running.delivered > 1 and (is_due or running.delivered == running.planned_batches):
            self._at_last_batch = now = state_of(**roots_of(running.loader))
            if running.workers.processes:
                self._log.add_changes(now.changes_since(self._at_begin), is_in_mid_epoch=True)
                self._compare(running.loader, now)

    def end(self, loader: TorchLoader, is_complete: bool) -> None:
        if self._is_open:
            steps = self._parallel.synced_steps - self._steps_before
            self._log.update(synced_steps=steps, parallel=self._parallel.seen)
            self._log.end(loader.dataset, is_complete)
        self._is_open = False

    def _compare(self, loader: TorchLoader, now: State) -> None:
        is_first = not self._compared.parts
        if not (self._comparing_s and loader.num_workers) or self._comparisons > _MAX_COMPARISONS:
            return
        if not (is_first or now.changes_since(self._compared)):
            return
        self._compared, self._comparisons = now, self._comparisons + 1
        if is_first and self._row.use.can_replay:
            self._keys = first_keys(loader, _COMPARED_READS)
        roles = (WorkerRole(),) * (2 if is_first else 1)  # twice, to learn which fields repeat
        request = ReadInNewWorkers(
            self._row.use.settings, roles, _COMPARED_READS, self._comparing_s, _TIMEOUT_S
        )
        reads = read_in_new_workers(loader, self._keys, request, self._link.heartbeat)
        self._log.update(new_reads=(*self._log.latest.new_reads, *reads))
        self._log.note(even_if_late=True)


class _Resumed:
    """An iteration of a sampler that has been begun, with the sampler's length."""

    def __init__(self, keys: Iterator[Any], length: int) -> None:
        self._keys, self._length = keys, length

    def __iter__(self) -> Iterator[Any]:
        return self._keys

    def __len__(self) -> int:
        return self._length
