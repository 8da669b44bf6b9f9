"""What a script does with its loaders: their iterations, their batches, and its steps."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from autotune.inside.hooks.marks import Data, Site
from autotune.inside.hooks.settings import TorchLoader, current_settings
from autotune.inside.hooks.time_ledger import TimeLedger, UsualWork
from autotune.wire.applying import LoaderMark
from autotune.wire.heartbeat import Instructions
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

_MAX_ROWS = 1024  # beyond which loaders of every length share one


class Match(Enum):
    """Whether a loader is the tuned one."""

    NO, GUESSED, SURE = range(3)


@dataclass(eq=False)
class LoaderState:
    """What is known of one DataLoader object. A copy of the loader starts with a copy of this."""

    site: Site
    mark: LoaderMark
    data: Data
    built: Settings  # as the script built it
    own: Settings  # with what the script has changed since
    given: Settings | None = None  # by a policy
    match: Match = Match.NO
    other: int | None = None  # its place among the other loaders that have been given settings
    is_inner: bool = False  # a dataset iterates it
    copies: int = 0  # between it and the loader that the script built
    is_late: bool = False  # built once the training had begun
    is_skipped: bool = False  # the script throws away the first batches of its latest iteration
    iterations: int = 0  # calls of iter(loader)
    length: int | None = None  # if the script has asked

    @property
    def is_tuned(self) -> bool:
        return self.match is not Match.NO

    @property
    def key(self) -> str:
        """The same for the like loaders that one line builds, as in each epoch."""
        site = self.site
        kind = (site.dataset, site.sampler, site.shuffles, site.is_for_evaluation())
        return f"{site.location} {kind} {self.data.draws}"

    def copied(self) -> LoaderState:
        return replace(self, copies=self.copies + 1, iterations=0, length=None)


@dataclass(eq=False)
class LedgerRow:
    """A loader, with its copies and the like ones that replace it in later epochs."""

    number: int  # 0 for the tuned one
    is_tuned: bool
    use: LoaderUse
    worker_starts: int = 0
    batches: int = 0
    is_in_step: bool = False  # it has delivered between two backward passes
    is_trained_on: bool = False  # it has been the last to deliver before two in a row
    usual_work: UsualWork = field(default_factory=UsualWork)

    @property
    def trains(self) -> bool:
        return self.is_tuned or self.use.trains or self.is_trained_on

    def describe(self, loader: TorchLoader, trains: bool) -> None:
        """Call this once the loader has the settings that it will run with."""
        can_replay = not isinstance(loader.dataset, IterableDataset)
        self.update(settings=current_settings(loader), trains=trains, can_replay=can_replay)

    def update(self, **changes: Any) -> None:
        self.use = replace(self.use, **changes)


class Step(NamedTuple):
    """A backward pass, and what was delivered since the one before."""

    tensors: Any
    batches: Counter[LoaderMark]
    last: LedgerRow | None  # to deliver
    is_proof: bool  # that ``last`` is trained on, which was not known


class Ledger:
    def __init__(self) -> None:
        self._rows: dict[object, LedgerRow] = {}
        self.iterations: Counter[LoaderMark] = Counter()
        self.waiting: Counter[LoaderMark] = Counter()  # batches since the last backward pass
        self.has_delivered = self.has_stepped = False
        self._ended: set[LoaderMark] = set()
        self._last: LedgerRow | None = None
        self._stepped_on: LedgerRow | None = None
        self._is_in_step = False
        # Where the counts show from outside, even while this process hangs.
        self.shown = Instructions()
        self.times = TimeLedger()

    def row(self, state: LoaderState) -> LedgerRow:
        location, is_tuned = state.site.location, state.is_tuned
        key: object = (location, is_tuned) if is_tuned else state.key
        if key not in self._rows and len(self._rows) >= _MAX_ROWS:
            key = (location, is_tuned)
        if key not in self._rows:
            numbers = {row.number for row in self._rows.values()}
            number = 0 if is_tuned and 0 not in numbers else len(numbers | {0})
            self._rows[key] = LedgerRow(number, is_tuned, LoaderUse(location, state.own, False))
        return self._rows[key]

    def begin_iteration(self, state: LoaderState) -> None:
        state.iterations += 1
        self.iterations[state.mark] += 1

    def add_batch(self, mark: LoaderMark, row: LedgerRow) -> None:
        if self._ended:  # with no backward pass, so the others were validation
            for finished in self._ended - {mark}:
                del self.waiting[finished]
            self._ended = set()
        self.waiting[mark] += 1
        row.batches += 1
        self.shown.fed_batches += row.trains
        self._last, self.has_delivered, row.is_in_step = row, True, self.has_stepped

    def end_iteration(self, mark: LoaderMark) -> None:
        self._ended.add(mark)

    def begin_step(self) -> None:
        """A step may begin twice: with its forward pass, and with its backward pass."""
        self.shown.begun_steps += not self._is_in_step
        self._is_in_step = True

    def add_step(self, tensors: Any) -> Step:
        self._is_in_step = False
        self.times.add_step(tensors[0] if isinstance(tensors, list | tuple) else tensors)
        batches, last = self.waiting, self._last
        self.waiting, self._last = Counter(), None
        if last is None:
            return Step(tensors, batches, None, is_proof=False)
        is_proof = last is self._stepped_on and not last.is_trained_on
        last.is_trained_on |= is_proof
        self._stepped_on, self.has_stepped = last, True
        return Step(tensors, batches, last, is_proof)
