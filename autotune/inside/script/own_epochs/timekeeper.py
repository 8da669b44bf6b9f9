"""Keeping the time ledger of a script's shortened epochs, batch by batch."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import IterableDataset

from autotune.inside import batches
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow, LoaderState
from autotune.inside.hooks.settings import TorchLoader, current_settings
from autotune.inside.hooks.time_ledger import Doing, TimeSpan, UsualWork, WaitEnd
from autotune.wire.times import LoaderTimes, Role, ScriptTimes, TimedPass

_MAX_BATCHES, _KEPT_PASSES = 4096, 3


@dataclass(eq=False)
class PassLog:
    """One ``iter(loader)``, as an account in the time ledger."""

    loader: LoaderLog
    epoch: int  # 0 before the training
    length: int | None
    limit: int | None
    waits_s: list[float] = field(default_factory=list)
    works_s: list[float] = field(default_factory=list)
    gaps_s: list[float] = field(default_factory=list)
    waited_s: float = 0.0  # since the last batch
    delivered: int = 0
    has_ended: bool = False
    left_at: tuple[float, float] | None = None  # the clock and the CPU time, at the last batch

    @property
    def trains(self) -> bool:
        return self.loader.row.trains

    @property
    def usual_work(self) -> UsualWork:
        return self.loader.row.usual_work

    def timed(self, is_going_on: bool) -> TimedPass:
        """A pass that the script itself has ended or left is as long in the real run."""
        is_unfinished = is_going_on and not self.has_ended and self.delivered != self.limit
        is_cut = is_unfinished or self.delivered == self.limit
        count = max(1, len(self.gaps_s)) if is_unfinished else len(self.waits_s)
        return TimedPass(
            waits_s=tuple(self.waits_s[:count]),
            works_s=tuple(self.works_s[:count]),
            gaps_s=(*self.gaps_s, *self.works_s[len(self.gaps_s) :])[:count],
            closing_s=self.waited_s if self.has_ended else 0.0,
            real_batches=self.length if is_cut else self.delivered,
        )


class LoaderLog:
    """A loader, with the like ones that replace it."""

    def __init__(self, row: LedgerRow, loader: TorchLoader, state: LoaderState) -> None:
        self.row, self.is_inner = row, state.is_inner
        self.known = LoaderTimes(
            row.number,
            state.mark,
            state.site.location,
            "inner" if state.is_inner else "validation",
            state.own,
            current_settings(loader),
            passes=(),
            is_stream=isinstance(loader.dataset, IterableDataset),
        )
        self.first: PassLog | None = None
        self.later: deque[PassLog] = deque(maxlen=_KEPT_PASSES)
        self.passes, self.batches = Counter[int](), Counter[int]()  # by epoch
        self.wait_cpu_s = self.gap_cpu_s = 0.0

    def update(self, **changes: Any) -> None:
        self.known = replace(self.known, **changes)

    def add_pass(self, one: PassLog) -> None:
        self.passes[one.epoch] += 1
        if self.first is None:
            self.first = one
        else:
            self.later.append(one)

    def times(self, epochs_ended: int, has_exited: bool) -> LoaderTimes | None:
        """Return None unless it belongs to the training's epochs."""
        logs = [one for one in (self.first, *self.later) if one and one.waits_s]
        epochs = range(1, max(1, epochs_ended) + 1)
        count, delivered = (sum(by[n] for n in epochs) for by in (self.passes, self.batches))
        if not (logs and (delivered or self.is_inner)):
            return None
        passes = [one.timed(is_going_on=one is logs[-1] and not has_exited) for one in logs]
        if len(passes) > 1 and logs[-1].epoch > epochs_ended and not logs[-1].has_ended:
            passes.pop()  # the time was up
        role: Role = "training" if self.row.trains and not self.is_inner else self.known.role
        total = max(1, self.batches.total())
        return replace(
            self.known,
            role=role,
            passes=tuple(passes),
            passes_per_epoch=count / len(epochs),
            batches_per_epoch=delivered / len(epochs),
            pass_count=self.passes.total(),
            is_mid_epoch=self.row.use.is_mid_epoch,
            is_in_thread=follower.ledger.times.is_in_thread,
            wait_cpu_s=self.wait_cpu_s / total,
            gap_cpu_s=self.gap_cpu_s / total,
        )


class Timekeeper:
    def __init__(self) -> None:
        self.logs: dict[int, LoaderLog] = {}  # by number
        self.validation_interval: int | None = None
        self.has_added_validation = False  # which the real epochs do not have
        self._now_s = self._cpu_s = 0.0  # without our own checks
        self._epoch = 0  # of the latest pass over the tuned loader
        self._other_s: dict[int, float] = {}  # by epoch
        follower.ledger.times.on_span = self._add

    def log_of(self, loader: TorchLoader, state: LoaderState) -> LoaderLog:
        row = follower.ledger.row(state)
        if row.number not in self.logs:
            self.logs[row.number] = LoaderLog(row, loader, state)
        return self.logs[row.number]

    def new_pass(
        self, log: LoaderLog, state: LoaderState, epoch: int, length: int | None, limit: int | None
    ) -> PassLog:
        if log.first and log.first.epoch:  # a look before the training may have had its own
            log.update(is_rebuilt=state.iterations == 1)
        log.add_pass(made := PassLog(log, epoch, length, limit))
        return made

    def add_batch(self, one: PassLog, batch: Any, samples: int, epoch: int) -> None:
        one.delivered += 1
        one.loader.batches[epoch] += 1
        if one.delivered == 1:
            one.loader.update(batch_bytes=batches.size_bytes(batch), batch_samples=samples)

    def _add(self, span: TimeSpan) -> None:
        if span.doing is Doing.OURS:
            return
        if span.doing is Doing.OTHER:
            self._other_s[self._epoch] = self._other_s.get(self._epoch, 0.0) + span.seconds
        elif span.doing is Doing.WORKING:
            works_s = span.accounts[0].works_s
            works_s[-1:] = [sum(works_s[-1:]) + span.seconds]
        else:
            for one in span.accounts:
                self._add_wait(one, span)
        self._now_s, self._cpu_s = self._now_s + span.seconds, self._cpu_s + span.cpu_s
        if span.outcome:
            self._end_wait(span.accounts[-1], span.outcome)

    def _add_wait(self, one: PassLog, span: TimeSpan) -> None:
        if one.left_at:
            one.loader.gap_cpu_s += self._cpu_s - one.left_at[1]
            if len(one.gaps_s) < _MAX_BATCHES:
                one.gaps_s.append(self._now_s - one.left_at[0])
        one.left_at = None
        one.waited_s += span.seconds
        one.loader.wait_cpu_s += span.cpu_s

    def _end_wait(self, one: PassLog, outcome: WaitEnd) -> None:
        if not one.loader.row.number:
            self._epoch = max(self._epoch, one.epoch)
        one.has_ended |= outcome is WaitEnd.END
        if outcome is not WaitEnd.BATCH:
            return
        if len(one.waits_s) < _MAX_BATCHES:
            one.waits_s.append(one.waited_s)
            one.works_s.append(0.0)
        else:
            one.works_s[-1] = 0.0
        one.waited_s, one.left_at = 0.0, (self._now_s, self._cpu_s)

    def times(self, epochs_ended: int, has_exited: bool) -> ScriptTimes:
        follower.ledger.times.settle()
        loaders = (log.times(epochs_ended, has_exited) for _, log in sorted(self.logs.items()))
        # A script's exit closes no epoch, and the first may set things up.
        closed = range(1, epochs_ended + (not has_exited))
        usual = closed[1:] or closed
        other_s = sum(self._other_s.get(n, 0.0) for n in usual) / max(1, len(usual))
        timed = [one for one in loaders if one]
        if self.has_added_validation:
            timed, other_s = [one for one in timed if one.role != "validation"], 0.0
        return ScriptTimes(tuple(timed), other_s, self.validation_interval)
