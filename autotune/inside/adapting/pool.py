"""The workers of a live iterator, once their number may change.

Torch still draws the indices, receives the batches and puts them in order. The pool decides which
worker is asked for each. It takes over only at the first change, and holds no object of the user's.
"""

import random
import signal
import time
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper

from autotune.inside.adapting.known_torch import new_worker
from autotune.inside.guest.asked import asked_of
from autotune.inside.hooks.workers import WorkerSet
from autotune.wire.heartbeat import GONE, MAX_WORKERS, NO_INDEX, Heartbeat, Phase

_LONGEST_START_S = 300.0
_started = count(1)  # in this process


class _Leave:
    """Reading it ends a worker as Ctrl-C does. Torch's own message is for ending all of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.default_int_handler, (signal.SIGINT, None)


@dataclass(frozen=True)
class _Reseeding:
    """A ``worker_init_fn`` that seeds by the id would give a new worker the old one's draws."""

    own_init: Any
    seed: int

    def __call__(self, worker: int) -> None:
        self.own_init(worker)
        random.seed(self.seed)
        np.random.seed(divmod(self.seed, 2**32))
        torch.default_generator.manual_seed(self.seed)


@dataclass(eq=False)
class _Worker:
    id: int
    process: Any
    queue: Any
    is_ready: bool = True  # to be asked
    has_delivered: bool = True  # so it was started soundly
    is_leaving: bool = False  # as soon as it owes nothing
    has_failed: bool = False  # and its batches have gone to others
    owed: int = 0
    since: float = field(default_factory=time.monotonic)  # its start, and then its first task
    last_turn: int = 0


class _Task(NamedTuple):
    worker: _Worker
    batch: int | None  # its number in this epoch; None once it is not wanted from this worker


class WorkerPool:
    """``context`` starts processes. A task's ticket is negative, unless torch has given it out."""

    def __init__(self, iterator: Any, shown: WorkerSet, context: Any) -> None:
        self._shown, self._context = shown.heartbeats, context
        self._living = shown.living
        pairs = zip(iterator._workers, iterator._index_queues, strict=True)
        self._workers = [_Worker(number, *pair) for number, pair in enumerate(pairs)]
        self._ending: list[_Worker] = []  # a spawned one needs its queue to the end
        self._used_ids = {one.id for one in self._workers}
        self._tasks: dict[int, _Task] = {}
        self._turns = count(1)
        self._has_drawn_all = False
        self.failure: str | None = None  # of a new worker
        self.may_draw_further = False  # ahead than the script's own settings do

    def take_over_tasks(self, iterator: Any) -> None:
        for batch, (number, *received) in iterator._task_info.items():
            if not received:
                self._tasks[batch] = _Task(self._workers[number], batch)
                self._workers[number].owed += 1

    @property
    def _staying(self) -> list[_Worker]:
        return [one for one in self._workers if not one.is_leaving]

    @property
    def size(self) -> int:
        return sum(one.has_delivered for one in self._staying)

    @property
    def is_changing(self) -> bool:
        return any(one.is_leaving or not one.has_delivered for one in self._workers)

    def has(self, pid: int) -> bool:
        return any(one.process.pid == pid for one in self._workers)

    def lacks(self, wanted: int) -> bool:
        """One that is leaving still counts, so that its memory is freed before the next starts."""
        return sum(not one.has_failed for one in self._workers) < wanted

    def owners(self) -> dict[int, int]:
        """Return the id of the worker that owes each batch."""
        return {one.batch: one.worker.id for one in self._tasks.values() if one.batch is not None}

    def draw(self, iterator: Any) -> None:
        """Stand in for torch's own, which draws once for each batch that it delivers."""
        if len(iterator._task_info) < self._depth(iterator):
            self._draw_one(iterator)
            self.fill(iterator)

    def fill(self, iterator: Any) -> None:
        while len(iterator._task_info) < self._depth(iterator) and not self._has_drawn_all:
            self._draw_one(iterator)

    def _depth(self, iterator: Any) -> int:
        ready = sum(one.is_ready for one in self._staying)
        workers = ready if self.may_draw_further else iterator._num_workers
        return int(iterator._prefetch_factor * workers)

    def _draw_one(self, iterator: Any) -> None:
        try:
            indices = iterator._next_index()
        except StopIteration:
            self._has_drawn_all = True
            return
        batch = iterator._send_idx
        iterator._task_info[batch] = (0,)  # torch wants some worker's number
        iterator._send_idx += 1
        iterator._tasks_outstanding += 1
        self.ask(batch, indices)

    def ask(self, batch: int, indices: Any, only_sound: bool = False) -> None:
        able = (one for one in self._staying if (one.has_delivered if only_sound else one.is_ready))
        worker = min(able, key=lambda one: (one.owed, one.last_turn))
        if not (worker.has_delivered or worker.owed):
            worker.since = time.monotonic()
        worker.last_turn = turn = next(self._turns)
        worker.owed += 1
        self._tasks[-turn] = _Task(worker, batch)
        worker.queue.put((-turn, indices))

    def accept(self, iterator: Any, ticket: int, data: Any) -> int | None:
        """Return the number of the batch that has arrived, or None if it is not wanted."""
        if ticket not in self._tasks:  # replaced workers answer late to the start of an epoch
            return None
        worker = self._tasks[ticket].worker
        if isinstance(data, ExceptionWrapper) and not (worker.has_delivered or worker.has_failed):
            error = getattr(data.exc_type, "__name__", "an error")
            self._give_up(iterator, worker, f"a new worker has raised {error}")
        worker.owed -= 1
        worker.has_delivered = not worker.has_failed
        return self._tasks.pop(ticket).batch

    def begin_epoch(self, iterator: Any) -> None:
        """What persistent workers still owe of the last epoch is dropped as it arrives."""
        self._tasks = {ticket: _Task(one.worker, None) for ticket, one in self._tasks.items()}
        self._has_drawn_all = False
        self._show(iterator)
        for _ in range(self._depth(iterator)):
            self._draw_one(iterator)

    def _give_up(self, iterator: Any, worker: _Worker, reason: str) -> None:
        """Killing it could leave the queue of batches locked, so it is only no longer asked."""
        self.failure, worker.is_leaving, worker.has_failed = reason, True, True
        self._hide(worker)
        for ticket, task in list(self._tasks.items()):
            if task.worker is worker and task.batch is not None:
                self._tasks[ticket] = _Task(worker, None)
                self.ask(task.batch, asked_of(iterator)[task.batch], only_sound=True)

    def look_after(self, iterator: Any, patience_s: float) -> None:
        """``patience_s`` is how long a new worker may take for its first batch."""
        now = time.monotonic()
        for worker in [one for one in self._staying if not one.has_delivered]:
            worker.is_ready |= self._shown.of(worker.id).phase == Phase.IDLE
            is_late = worker.owed and now - worker.since > patience_s
            if is_late or (not worker.is_ready and now - worker.since > _LONGEST_START_S):
                self._give_up(iterator, worker, "a new worker has delivered nothing")
        for worker in [one for one in self._workers if one.is_leaving and not one.owed]:
            self._workers.remove(worker)
            self._ending.append(worker)
            self._hide(worker)
            self._show(iterator)
            worker.queue.put(_Leave())
        for worker in [one for one in self._ending if one.process.exitcode is not None]:
            self._ending.remove(worker)
            worker.queue.close()

    def retire_beyond(self, wanted: int) -> None:
        by_worth = sorted(self._staying, key=lambda one: (not one.has_delivered, one.id))
        for worker in by_worth[wanted:]:
            worker.is_leaving = True

    def retire(self, pid: int) -> None:
        """It goes only once another is there that is known to be sound."""
        for worker in self._staying:
            if worker.process.pid == pid and self.size > 1:
                worker.is_leaving = True

    def add(self, iterator: Any, wanted: int) -> None:
        taken = {one.id for one in self._workers}
        number = next(one for one in count() if one not in taken)
        base_seed, init = (
            iterator._base_seed + MAX_WORKERS * next(_started),
            iterator._worker_init_fn,
        )
        if number in self._used_ids and init.own_init:
            init = _Reseeding(init, base_seed + number)
        self._used_ids.add(number)
        queue = self._context.Queue()
        queue.cancel_join_thread()
        process = new_worker(
            self._context,
            iterator,
            index_queue=queue,
            base_seed=base_seed,
            init_fn=init,
            worker_id=number,
            num_workers=max(wanted, number + 1),
        )
        self._shown.put(number, Heartbeat(phase=Phase.STARTING, index=NO_INDEX))
        try:
            process.start()
        except BaseException:
            self._shown.put(number, Heartbeat(pid=GONE))
            raise
        self._shown.of(number).pid, self._living[number] = process.pid, process
        self._workers.append(_Worker(number, process, queue, is_ready=False, has_delivered=False))
        self._show(iterator)

    def _hide(self, worker: _Worker) -> None:
        if self._living.pop(worker.id, None):
            self._shown.put(worker.id, Heartbeat(pid=GONE))

    def _show(self, iterator: Any) -> None:
        """Keep torch's own lists true, since it looks there for deaths and ends what they hold."""
        iterator._workers = [one.process for one in self._workers]
        iterator._index_queues = [one.queue for one in self._workers]
        places = max(len(self._workers), iterator._num_workers)
        iterator._workers_status, iterator._workers_num_tasks = [True] * places, [0] * places

    def end_unused(self, iterator: Any) -> None:
        """Before all workers end: torch would wait 5 s for each that is starting or stuck."""
        unused = [one for one in self._workers if one.has_failed or not one.is_ready]
        self._workers = [one for one in self._workers if one not in unused]
        self._show(iterator)
        for worker in unused:
            self._hide(worker)
            worker.process.kill()
        for worker in (*unused, *self._ending):
            worker.process.join(1.0)
            worker.process.kill()
        self._ending = []
