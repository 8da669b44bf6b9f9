"""Showing that a dataset's samples do not depend on which worker reads them, or on its past.

New processes read a few samples that the loop has had already, one process at a time. The training
goes on meanwhile. That such a process works at all also shows that the trainer can be forked.
"""

import contextlib
import signal
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from autotune.inside.checks.new_workers import RoleReader
from autotune.inside.hooks.digests import Sort
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import state_of
from autotune.inside.loader.copied_objects import copied_bytes
from autotune.wire.delivery import How, ReadInNewWorkers, WorkerRead, WorkerRole, differ
from autotune.wire.settings import Settings

SAMPLES = 8
_FAR = 10**7  # reads from now
SHARES_RANDOM_NUMBERS = "its reads use the same random numbers as the loop"
_UNREAD = "its samples could not be read in a new process"


@dataclass(frozen=True)
class Sameness:
    why_not: str | None = None  # the workers must stay as they are
    why_only_at_start: str | None = None  # of an epoch, with new workers


def _counts_in_shared_memory(state: State) -> bool:
    """Then even a trial read would leave its trace."""
    shared = {one.name for one in state.parts.values() if one.digest.sort is Sort.SHARED}
    return bool(shared) and bool(state.assigned & {*shared, "value"})


def _labels(read: WorkerRead) -> WorkerRead:
    kept = ({k: v for k, v in one.items() if k in read.label_fields} for one in read.samples)
    return WorkerRead(tuple(kept), {})


def _later(read: WorkerRead) -> WorkerRead:
    """The first sample is drawn with the worker's own seed, and the others with equal ones."""
    return WorkerRead(({}, *read.samples[1:]), {})


def _judge(workers: int, has_init: bool) -> Generator[WorkerRole, WorkerRead, Sameness]:
    """Yield the roles in which to read. No live worker's ``worker_init_fn`` is run again."""
    role = WorkerRole(workers * has_init, workers * has_init + 1)
    first = yield role
    if not workers and first.draws_as_it_opens:
        return Sameness(SHARES_RANDOM_NUMBERS)
    other = yield WorkerRole(role.id + 1, role.num_workers + 2, seed=1)
    if drawn := [one for one in first.changes if one.how is How.DRAWN]:
        if _later(first) == _later(other):
            return Sameness(f"each worker draws the same numbers from `{drawn[0].path}`")
        if _labels(first) != _labels(other) or len(drawn) < len(first.changes):
            return Sameness(f"its samples depend on `{drawn[0].path}` in each worker")
        return Sameness(why_only_at_start=f"a new worker would repeat `{drawn[0].path}`")
    again = first if _later(first) == _later(other) else (yield role)
    if differ(first, again, _later(other)):
        return Sameness("its samples depend on the worker that reads them")
    if not workers and differ(first, again, (yield WorkerRole(num_workers=0))):
        return Sameness("its samples differ with and without workers")
    if first.changes:
        backwards = yield replace(role, backwards=len(first.samples))
        if differ(first, again, backwards):
            return Sameness(
                f"its samples depend on what reading leaves in `{first.changes[0].path}`"
            )
    numbers = [one.path for one in first.changes if one.how is How.NUMBER]
    if numbers := list(dict.fromkeys([*numbers, *(one.path for one in first.code.counters)])):
        late = yield replace(role, advanced=tuple((path, _FAR) for path in numbers))
        if differ(first, again, late):
            return Sameness(f"its samples depend on the count in `{numbers[0]}`")
    return Sameness()


def _read(reader: RoleReader, role: WorkerRole, answer: Connection) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the script's own handler may save
        torch.set_num_threads(1)
        read, copied = reader[role], 0
        if read and not role.num_workers:  # the script has never had to send its samples
            try:
                ForkingPickler.dumps(reader.roots["dataset"][reader.keys[0]])
                copied = copied_bytes(reader.roots["dataset"])
            except Exception:
                read = None
        answer.send((read, copied))


class SampleComparison:
    """Call ``advance`` until there is a ``result``. ``keys`` are indices of the dataset."""

    def __init__(self, keys: Sequence[Any], workers: int, has_init: bool, timeout_s: float) -> None:
        self._keys, self._timeout_s = keys[:SAMPLES], timeout_s
        self._roles = _judge(workers, has_init)
        self._process: Any = None
        self.result: Sameness | None = None
        self.copied_bytes = 0

    def advance(self, context: Any, roots: dict[str, Any], collates: bool) -> None:
        try:
            if role := self._next_role(roots):
                self._start(context, roots, collates, role)
        except StopIteration as end:
            self.result = end.value
        except Exception:
            self.result = Sameness(_UNREAD)

    def _next_role(self, roots: dict[str, Any]) -> WorkerRole | None:
        if self._process is None:
            if _counts_in_shared_memory(state_of(is_thorough=False, **roots)):
                raise StopIteration(Sameness("reading changes what its processes share"))
            return next(self._roles)
        has_answered = self._answer.poll()
        if not has_answered and time.monotonic() < self._deadline:
            return None
        try:
            read, copied = self._answer.recv() if has_answered else (None, 0)
        finally:
            self._process.kill()
            self._answer.close()
        self.copied_bytes = max(self.copied_bytes, copied)
        if not (read and read.samples):
            raise StopIteration(Sameness(_UNREAD))
        return self._roles.send(read)

    def _start(self, context: Any, roots: dict[str, Any], collates: bool, role: WorkerRole) -> None:
        limits = len(self._keys), self._timeout_s, self._timeout_s
        reader = RoleReader(
            roots, collates, self._keys, ReadInNewWorkers(Settings(None), (), *limits)
        )
        self._answer, sender = context.Pipe(duplex=False)
        with sender:
            self._process = context.Process(target=_read, args=(reader, role, sender), daemon=True)
            self._process.start()
        self._deadline = time.monotonic() + self._timeout_s
