"""Doing for one loader what the watcher asks, as far as its batches are shown to stay the same."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.inside.adapting.resizable import Aim, ResizableWorkers, roots_of_iterator
from autotune.inside.adapting.same_samples import SAMPLES, Sameness, SampleComparison
from autotune.inside.adapting.sampler_watch import SamplerWatch
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.workers import worker_sets
from autotune.wire.adapting import MAX_ADAPTED_WORKERS, LeftAlone, LoaderMeter

_MIN_PATIENCE_S, _PATIENCE_FACTOR = 5.0, 3  # times the longest that a batch has taken
_MIN_CHECK_S, _MIN_SPAWNED_CHECK_S = 10.0, 120.0
_LOOKED_AT_WORKERS = 8


class Steering:
    """With ``why_not`` it changes nothing. It holds no iterator and no dataset."""

    def __init__(
        self,
        loader: TorchLoader,
        row: LedgerRow,
        meter: LoaderMeter,
        note: Callable[[LeftAlone], None],
        why_not: str | None = None,
    ) -> None:
        self._row, self.meter, self._note, self._why_not = row, meter, note, why_not
        self._workers = meter.workers = loader.num_workers
        self._most_workers = meter.most_workers = max(loader.num_workers, MAX_ADAPTED_WORKERS)
        self._sampler = None if why_not else SamplerWatch(loader._index_sampler)
        self._told: set[LeftAlone] = set()
        self._check: SampleComparison | None = None
        self._keys: list[Any] = []  # of the epoch's first samples
        self._keyed_batches = 0

    def fits(self, loader: TorchLoader) -> bool:
        """A loader that the same line builds later may be of another kind."""
        if loader.num_workers != self._workers:
            self.meter.workers = loader.num_workers
            self._why_not = "its num_workers has been changed since the start"
            self.keep_if_told()
        return bool(loader.num_workers == self._workers)

    def begin_epoch(self, batches: int | None) -> None:
        self.meter.epoch_batches = batches or 0
        self._keys, self._keyed_batches = [], 0
        self.keep_if_told()
        if self._sampler:
            self._sampler.begin_epoch()

    def started(self, loader: TorchLoader, iterator: Any) -> None:
        """Gets each new iterator."""

    def draw(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        if not self._sampler:
            return own(iterator)
        indices = self._sampler.draw(partial(own, iterator), iterator._index_sampler)
        if len(self._keys) < SAMPLES and not self._check:
            is_a_list = iterator._auto_collation and hasattr(indices, "__len__")
            self._keys += list(indices) if is_a_list else [indices]
            self._keyed_batches += 1
        return indices

    def next(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        if self._sampler:
            self._sampler.add_batch()
        if self.meter.is_told or self.meter.may_soon_be_told:
            try:
                self._before_batch(iterator)
            except Exception as error:
                with contextlib.suppress(Exception):
                    self.keep(f"dltune has had an error ({type(error).__name__})")
        return own(iterator)

    def _before_batch(self, iterator: Any) -> None:
        self.keep_if_told()

    def keep_if_told(self) -> None:
        if self.meter.is_told and self._why_not:
            self.keep(self._why_not)

    def keep(self, reason: str, until_next_epoch: bool = False) -> None:
        if not until_next_epoch:
            self._why_not = self._why_not or reason
        if (note := LeftAlone(self._row.number, reason, until_next_epoch)) not in self._told:
            self._told.add(note)
            self._note(note)

    @property
    def patience_s(self) -> float:
        longest_ns = max(one.longest_load_ns for one in self.meter.by_worker[:_LOOKED_AT_WORKERS])
        return max(_MIN_PATIENCE_S, _PATIENCE_FACTOR * float(longest_ns) / 1e9)

    def _sameness(self, iterator: Any, context: Any) -> Sameness | None:
        """Return None until the check has ended."""
        if self._check and self._check.result:
            return self._check.result
        roots = roots_of_iterator(iterator)
        if not self._check and self._keys and iterator._num_yielded >= self._keyed_batches:
            is_forked = context.get_start_method() == "fork"
            least_s = _MIN_CHECK_S if is_forked else _MIN_SPAWNED_CHECK_S
            timeout_s = max(least_s, SAMPLES * (self.patience_s - _MIN_PATIENCE_S))
            has_init = roots["worker_init_fn"] is not None
            self._check = SampleComparison(self._keys, self._workers, has_init, timeout_s)
        if not self._check:
            return None
        self._check.advance(context, roots, iterator._auto_collation)
        self.meter.copied_bytes = self._check.copied_bytes
        return self._check.result


class WorkersSteering(Steering):
    """For a loader that has workers, and asks them for batches by their indices."""

    def started(self, loader: TorchLoader, iterator: Any) -> None:
        if isinstance(workers := worker_sets.get(iterator), ResizableWorkers):
            workers.note_start(iterator)

    def _before_batch(self, iterator: Any) -> None:
        meter, workers = self.meter, worker_sets.get(iterator)
        if not (isinstance(workers, ResizableWorkers) and self._sampler):
            return
        sameness = self._sameness(iterator, workers.context)
        if sameness and sameness.why_not and meter.is_told:
            self.keep(sameness.why_not)
        elif sameness and meter.is_told:
            target = self._target(iterator, workers, self._sampler)
            if reason := sameness.why_only_at_start:
                target = self._only_at_start(iterator, workers, target, reason)
            if workers.pool or target.pid_to_renew or target.workers != self._workers:
                workers.aim_at(iterator, target)
            self._report(iterator, workers, target)

    def _target(self, iterator: Any, workers: ResizableWorkers, sampler: SamplerWatch) -> Aim:
        meter, most = self.meter, self._most_workers
        if not sampler.may_draw_further:
            most = self._workers * iterator._prefetch_factor
        if sampler.is_decided:
            meter.most_workers = most
        pid = 0 if meter.pid_to_renew == meter.renewed_pid else meter.pid_to_renew
        if self._why_not:
            most, pid = workers.size(iterator), 0
        wanted = max(1, min(meter.wanted_workers, most))
        return Aim(wanted, pid, self.patience_s, sampler.may_draw_further)

    def _only_at_start(
        self, iterator: Any, workers: ResizableWorkers, target: Aim, reason: str
    ) -> Aim:
        if not iterator._num_yielded and workers.iterations == 1:
            return target._replace(pid_to_renew=0)
        most = workers.target.workers if workers.pool else self._workers
        if target.pid_to_renew or target.workers > most:
            is_for_good = bool(target.pid_to_renew or iterator._persistent_workers)
            self.keep(reason, until_next_epoch=not is_for_good)
        return target._replace(workers=min(target.workers, most), pid_to_renew=0)

    def _report(self, iterator: Any, workers: ResizableWorkers, target: Aim) -> None:
        meter, pool, size = self.meter, workers.pool, workers.size(iterator)
        is_there = size == target.workers and not (pool and pool.is_changing)
        if is_there and size == min(meter.wanted_workers, meter.most_workers):
            meter.workers = size
        if is_there and pool and target.pid_to_renew and not pool.has(target.pid_to_renew):
            meter.renewed_pid = target.pid_to_renew
        if self._why_not or (pool and pool.failure):
            meter.workers = size
            self.keep(self._why_not or (pool and pool.failure) or "")
        elif workers.stale_path:
            reason = f"the loop has changed `{workers.stale_path}` after they started"
            self.keep(reason, until_next_epoch=not iterator._persistent_workers)
