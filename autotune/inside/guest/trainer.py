"""A training process under `run`: what the watcher sees of its progress and its workers."""

import atexit
import multiprocessing.util
import os
import signal
from pathlib import Path
from typing import Any

from torch import distributed

from autotune.inside import batches
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.heartbeat import start_heartbeat
from autotune.inside.hooks.ledger import LedgerRow, Step
from autotune.inside.hooks.other_work import is_distributed
from autotune.inside.hooks.time_ledger import Doing, TimeSpan
from autotune.inside.hooks.workers import HeartbeatPool, WorkerSet, deaths, note
from autotune.wire.heartbeat import NO_INDEX, HeartbeatFile, Phase
from autotune.wire.real_run import TrainerFiles


class RunProgress:
    def __init__(self, files: TrainerFiles) -> None:
        self._counters, self._instructions = files.counters, files.main.instructions
        self._training: LedgerRow | None = None
        self._has_advanced = self._is_setting_up = False

    def _set_epoch(self, epoch: int) -> None:
        self._counters.epoch = self._instructions.epoch = epoch

    def begin_iteration(self, row: LedgerRow, length: int | None, is_late: bool) -> None:
        """``is_late`` says that it looks like a training loader, built after training began."""
        training, counters = self._training, self._counters
        is_successor = training and is_late and row.use.location == training.use.location
        is_likelier = training and row.use.trains and not training.use.trains
        if not training or is_successor or (is_likelier and not counters.has_stepped):
            self._training = row
        if row is self._training:
            self._is_setting_up = not counters.has_stepped
            if self._has_advanced or not counters.epoch:
                self._set_epoch(counters.epoch + 1)
            counters.epoch_batches, counters.batches_in_epoch = length or 0, 0
            self._has_advanced = False

    def add_span(self, span: TimeSpan) -> None:
        counters = self._counters
        counters.is_in_thread = follower.ledger.times.is_in_thread
        if self._is_setting_up:  # what came before the first epoch is no part of one
            if span.doing is not Doing.WAITING:
                return
            self._is_setting_up = False
            for name in ("validation_step_ns", "validation_wait_ns", "other_ns"):
                setattr(counters, name, 0)
        name = "other_ns"
        if span.doing is not Doing.OTHER:
            row = span.accounts[0]
            name = "wait_ns" if span.doing is Doing.WAITING else "step_ns"
            name = name if row.trains or row is self._training else f"validation_{name}"
        setattr(counters, name, getattr(counters, name) + round(1e9 * span.seconds))

    def add_batch(self, row: LedgerRow, batch: Any) -> None:
        if row is not self._training:
            return
        counters = self._counters
        counters.samples += row.use.settings.batch_size or batches.leading_size(batch) or 1
        counters.batches += 1
        counters.batches_in_epoch += 1
        self._has_advanced |= not counters.has_stepped  # a loop with no backward has epochs too

    def add_step(self, step: Step) -> None:
        if step.last is None:
            return
        if not self._counters.has_stepped:  # earlier iterations were for such things as statistics
            self._counters.has_stepped = True
            self._set_epoch(1)
        self._has_advanced = True
        if step.is_proof and not (self._training and self._training.is_in_step):
            self._training = step.last


class WatchedTrainer:
    def __init__(self, folder: Path) -> None:
        self.pid, self.folder = os.getpid(), folder
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if is_distributed():
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self._files = files = TrainerFiles(folder, max(0, rank), self.pid)
        self.counters, self.progress = files.counters, RunProgress(files)
        self.counters.ranks, self.rank = ranks, max(0, rank)
        follower.ledger.shown = files.main.instructions
        follower.ledger.times.on_span = self.progress.add_span
        self.heartbeat = start_heartbeat(files.main, None, is_guest=True)
        self.heartbeat.phase = Phase.BETWEEN
        self._pool = HeartbeatPool(files.main, self._add_heartbeats)
        self._resting: list[WorkerSet] = []
        # Both run before multiprocessing ends the workers. A rank that it started has no atexit.
        atexit.register(self._end)
        multiprocessing.util.Finalize(None, self._end, exitpriority=100)

    def note_collective_timeout(self) -> None:
        """Torch has no public way to read it."""
        group: Any = distributed.group.WORLD if is_distributed() else None
        backends = [group._get_backend(device) for device in group._device_types] if group else []
        timeouts_s = [one.options._timeout.total_seconds() for one in backends]
        self.counters.collective_timeout_s = int(min(timeouts_s, default=0))

    def _add_heartbeats(self) -> HeartbeatFile:
        heartbeats = self._files.channels.channel(self.counters.channels)
        self.counters.channels += 1
        return heartbeats

    def new_set(self, row: LedgerRow, kind: type[WorkerSet] = WorkerSet) -> WorkerSet:
        return self._shown(self._pool.new_set(row, kind), row)

    def borrow(self, row: LedgerRow) -> WorkerSet:
        """Loaders without workers share empty sets, since each needs one only while it reads."""
        try:
            return self._shown(self._resting.pop(), row)
        except IndexError:
            return self.new_set(row)

    def _shown(self, workers: WorkerSet, row: LedgerRow) -> WorkerSet:
        workers.show(row)
        waiter = workers.heartbeats.of(None)
        waiter.pid, waiter.index, waiter.batches = self.pid, NO_INDEX, row.batches
        return workers

    def put_back(self, empty: WorkerSet) -> None:
        self._resting.append(empty)

    def note(self, what: object) -> None:
        note(self._files.main, what)

    def _end(self) -> None:
        if os.getpid() != self.pid:
            return
        for workers in [one for one in deaths.sets if one.pid == self.pid]:
            if workers.instructions.can_recover:
                _wake(workers)
            else:
                workers.note_deaths()
        deaths.are_expected = self.counters.has_ended = True


def _wake(workers: WorkerSet) -> None:
    """As Python exits, it would wait for ever for a worker that is stopped."""
    for process in workers.living.values():
        if process.exitcode is None and hasattr(signal, "SIGCONT"):
            os.kill(process.pid, signal.SIGCONT)
