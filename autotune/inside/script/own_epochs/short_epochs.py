"""The policy that times a script's own loop, validation and saving, on shortened epochs."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch import distributed

from autotune.core.errors import exhausted_resource
from autotune.frameworks.argparse import record_parsers
from autotune.inside.driver.culprits import long_sample
from autotune.inside.handles import other_loader_handles
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow, LoaderState, Step
from autotune.inside.hooks.other_work import announce_trainer, is_distributed
from autotune.inside.hooks.settings import (
    Iterate,
    TorchLoader,
    apply_settings,
    length_of,
    only_groups_indices,
)
from autotune.inside.hooks.time_ledger import Wait
from autotune.inside.hooks.workers import HeartbeatPool, deaths
from autotune.inside.link import Link
from autotune.inside.loader.base import END
from autotune.inside.loader.samplers import keep_generators_open, repeated_batches
from autotune.inside.script.own_epochs.iteration import Iteration, samples_in
from autotune.inside.script.own_epochs.progress import WARMING_STEPS, EpochCounter, ScriptProgress
from autotune.inside.script.own_epochs.proof import worker_proof
from autotune.inside.script.own_epochs.timekeeper import PassLog, Timekeeper
from autotune.inside.script.policy import (
    ScriptIterator,
    ScriptPolicy,
    bring_evaluation_forward,
    has_training_begun,
    hasten,
    own_device,
    stop_uploads,
    validation_interval,
)
from autotune.wire.applying import Sought
from autotune.wire.frames import describe
from autotune.wire.heartbeat import HeartbeatFile, Phase
from autotune.wire.messages import Launch
from autotune.wire.replies import RankError

TUNED = 0  # its number in the ledger
_OTHER_RANKS_S = 3.0  # to end as well
_WORTH_SHORTENING = 1.5  # times the batches that it would get


class ShortEpochs(ScriptPolicy):
    """It looks into nothing, so the loop runs at its real speed. A rehearsal adds its checks."""

    may_guess = False

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        assert launch.briefing.facts and launch.briefing.whole_run
        self._facts, self._plan = launch.briefing.facts, launch.briefing.whole_run
        self.sought = Sought(self._facts.mark, others=self._plan.others)
        self._only_watches = launch.briefing.only_watches
        self._parsers = record_parsers()
        self._rows: dict[int, LedgerRow] = {}  # by number
        self._tuned_left: float = 0  # batches, in its current iteration
        self._last_batch: tuple[Any, list[Any]] = (None, [])  # its dataset and indices

    @property
    def _has_stepped(self) -> bool:
        return TUNED in self._rows and self._progress.steps > 0

    @property
    def _has_trained(self) -> bool:
        """Where loaders take turns, the first step may be on another than the tuned one."""
        is_on_another = any(row.use.trains and row.batches for row in self._rows.values())
        return self._has_stepped or (is_on_another and follower.ledger.has_stepped)

    def on_connect(self, link: Link) -> None:
        self._pool = HeartbeatPool(link.heartbeats, link.heartbeats.add_channel)
        self._keeper = Timekeeper()
        counter = EpochCounter(in_libraries_too=self._facts.never_ends)
        self._progress = ScriptProgress(
            link, self._plan, self._rows.values(), self.is_first_on_node, counter, self._keeper
        )
        if not self.is_first_on_node:
            link.send(None)

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        state.given = None  # a framework's copy may have lost the settings

    def _apply_if_tuned(self, loader: TorchLoader, state: LoaderState) -> None:
        if state.is_tuned and not state.given:
            state.given = settings = self._plan.settings
            apply_settings(loader, settings, only_groups_indices(loader.batch_sampler))
            if (repeated := repeated_batches(loader)) and settings.batch_size:
                vars(repeated).update(batch_size=settings.batch_size, drop_last=settings.drop_last)

    def _trains(self, state: LoaderState) -> bool:
        return state.is_tuned or state.key in self._facts.also_trained_on

    def _limit(self, state: LoaderState, length: int | None) -> int | None:
        """Return how many batches its next iteration gets, if not all."""
        plan, row, trains = self._plan, follower.ledger.row(state), self._trains(state)
        limit = plan.batches if trains else self._other_batches(state)
        if not (trains or self._has_trained):  # it may compute statistics that the training needs
            return None
        if not trains and plan.reads_others_whole and not row.use.is_read_whole:
            return None
        if limit and trains and plan.extra_batches:
            limit += plan.extra_batches[distributed.get_rank() if is_distributed() else 0]
        if plan.stretched:
            number, batches = plan.stretched
            limit = batches if number == row.number or (trains and number == TUNED) else limit
        return limit if limit and (length is None or length > _WORTH_SHORTENING * limit) else None

    def _other_batches(self, state: LoaderState) -> int | None:
        log = self._keeper.logs.get(follower.ledger.row(state).number) if self.link else None
        mark = log.known.mark if log else state.mark
        return dict(self._plan.batches_by_loader).get(mark, self._plan.other_batches)

    def length(self, own: Callable[..., int], loader: TorchLoader, state: LoaderState) -> int:
        with follower.looking_away():
            self._apply_if_tuned(loader, state)
            length = own(loader)
        if self._plan.keeps_length or self._only_watches or follower.is_reading:
            return length
        return self._limit(state, length) or length

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        self.connect()
        stop_uploads()
        keep_generators_open(loader)
        with follower.looking_away():
            self._apply_if_tuned(loader, state)
            self.apply_if_other(loader, state)
            if state.is_inner:
                return self._start_inner(own, loader, state)
            if state.is_tuned:
                if not has_training_begun(self._facts):
                    return own(loader)
                self._progress.begin_iteration()
                self._stop_if_over()
            running = self._start(own, loader, state)
        self._leave_to_script()
        return running

    def _start(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iteration:
        row, length = self._row(loader, state, self._trains(state)), length_of(loader)
        limit = self._limit(state, length)
        row.update(batches=length, cut_to=limit or row.use.cut_to)
        running = Iteration(self._next, loader, state, self._pool)
        running.planned_batches = limit or length or math.inf
        cut = None if state.is_tuned and self._facts.never_ends else limit
        running.timed = self._new_pass(loader, state, length, cut)
        running.timed.loader.update(shortened_to=limit)
        choose = None if self._only_watches else partial(self._choose, running, cut)
        running.limit = cut
        with Wait(follower.ledger.times, running.timed, is_start=True):
            if not state.is_tuned and (row.use.trains or self._has_stepped):
                is_mid_epoch = row.use.is_mid_epoch or self._tuned_left > 0 or row.use.trains
                row.update(is_mid_epoch=is_mid_epoch)
                self._before_other_loader(own, loader, state)
            running.start(own, choose)
            self._on_start(own, running)
        return running

    def _start_inner(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        """It is only timed. Whatever goes wrong in it is a failure of the outer read."""

        def get_next(batches: ScriptIterator) -> Any:
            assert batches.own is not None
            with Wait(follower.ledger.times, timed), follower.looking_away():
                batch = next(batches.own)
            self._keeper.add_batch(timed, batch, 1, self._epoch)
            return batch

        timed = self._new_pass(loader, state, length_of(loader), None)
        batches = ScriptIterator(get_next, loader, state)
        with Wait(follower.ledger.times, timed, is_start=True):
            batches.own = own(loader)
        return batches

    @property
    def _epoch(self) -> int:
        """0 until the training has begun."""
        return max(1, self._progress.epoch) if TUNED in self._rows else 0

    def _new_pass(
        self, loader: TorchLoader, state: LoaderState, length: int | None, limit: int | None
    ) -> PassLog:
        log = self._keeper.log_of(loader, state)
        if state.is_tuned:
            log.update(step_batches=self._facts.step_batches)
        elif not log.first:
            log.update(handles=tuple(other_loader_handles(state, self._parsers)))
        if not log.first and state.mark in self._plan.proves and self._progress.reports:
            method = loader.multiprocessing_context and state.own.multiprocessing_context
            method = method or self._plan.settings.multiprocessing_context
            settings = state.own.but(num_workers=1, multiprocessing_context=method)
            with self._progress.leaving_out():
                log.update(proof=worker_proof(loader, settings, self.connect().heartbeat))
        return self._keeper.new_pass(log, state, self._epoch, length, limit)

    def _leave_to_script(self) -> None:
        self.connect().heartbeat.phase = Phase.BETWEEN if self._has_stepped else Phase.STARTING

    def _row(self, loader: TorchLoader, state: LoaderState, trains: bool) -> LedgerRow:
        row = follower.ledger.row(state)
        if row.number not in self._rows:
            row.describe(loader, trains)
            self._rows[row.number] = row
            self._progress.note_report()
        return row

    def _next(self, running: Iteration) -> Any:
        row = running.row
        if row.is_tuned and (skipped := self.batch_to_skip()) is not END:
            return skipped
        if row.is_tuned and self._has_stepped:
            self._stop_if_over()
        assert running.timed
        with Wait(follower.ledger.times, running.timed):
            batch, indices = self._take(running)
        self._keeper.add_batch(running.timed, batch, samples_in(batch, indices), self._epoch)
        self._on_batch(running, batch, indices)
        if row.is_tuned:
            self.offer_for_skipping(batch)
        if row.use.trains:
            self._before_step(running, indices)
        return batch

    def _take(self, running: Iteration) -> tuple[Any, list[Any]]:
        with follower.looking_away():
            item = running.take()
        if running.row.is_tuned:
            self._tuned_left = running.planned_batches - running.delivered if item else 0
        self._leave_to_script()
        is_at_end = item is None or running.delivered == running.row.use.batches
        if self._plan.until and is_at_end and running.limit is None:  # a control has to show it
            running.row.update(is_read_whole=True)
        if item is None:
            self._on_end_of_pass(running)
            self.connect().heartbeats.instructions.loader = TUNED
            raise StopIteration
        return item

    def _before_step(self, running: Iteration, indices: list[Any]) -> None:
        link, steps = self.connect(), self._progress.steps
        self._last_batch, self.is_past_backward = (running.loader.dataset, indices), False
        is_warm = steps >= WARMING_STEPS and "torch._inductor.compile_fx" not in sys.modules
        link.heartbeat.phase = Phase.STEPPING if is_warm else Phase.WARMING
        link.heartbeats.instructions.loader = TUNED

    def stepped(self, step: Step) -> None:
        if is_distributed():  # a rank may get its batches from another
            self.connect().heartbeat.progress += 1
        if TUNED not in self._rows:
            return
        link, self.is_past_backward = self.connect(), True
        link.heartbeats.instructions.loader = TUNED
        self._progress.add_step(partial(own_device, self._facts))
        if self._progress.steps == 1:
            announce_trainer(has_stepped=True)
            self._keeper.validation_interval = validation_interval()
            is_rehearsal = not self._plan.is_timed or bool(self._plan.until and self._plan.batches)
            if limit := self._rows[TUNED].use.cut_to:
                hasten(limit, saves=is_rehearsal)
            self._keeper.has_added_validation = is_rehearsal and bring_evaluation_forward()
        self._on_step(step)
        self._stop_if_over()
        if link.heartbeat.phase != Phase.WARMING:
            link.heartbeat.phase = Phase.BETWEEN

    def _stop_if_over(self) -> None:
        """Stop here, where no file is half written."""
        progress = self._progress
        if not progress.is_over():
            return
        progress.stop_timing()
        self._before_report()
        if self.job.nnodes == 1:
            self.end(progress.report())
        progress.reports = False  # go on, since the other nodes may need a step more to finish
        self.connect().send(progress.report())

    def _choose(self, running: Iteration, limit: int | None, sampler: Any) -> Iterable[Any]:
        return islice(sampler, limit)

    def _before_other_loader(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> None:
        """Called before a pass over a loader that is not the tuned one, once training has begun."""

    def _on_start(self, own: Iterate, running: Iteration) -> None:
        """Called once a pass has its workers."""

    def _on_batch(self, running: Iteration, batch: Any, indices: list[Any]) -> None:
        """Called before the script gets a batch."""

    def _on_end_of_pass(self, running: Iteration) -> None:
        """Called before the script learns that there is no batch left."""

    def _on_step(self, step: Step) -> None:
        """Called after each backward pass."""

    def _before_report(self) -> None:
        """Called once the script has run for long enough."""

    def on_end(self) -> object:
        if not self._progress.reports:  # wait for the rank that does
            self.connect().heartbeat.phase = Phase.IDLE
            self.connect().receive()
        self._progress.stop_timing(has_exited=True)
        return self._progress.report(has_ended=True, is_waited_for=self._is_waited_for())

    def _is_waited_for(self) -> bool:
        """Whether another rank of this node has begun a step that this one will never make."""
        own = self.connect().heartbeats
        ranks = range(own.rank + 1, own.rank + self.ranks_on_node)
        others = [HeartbeatFile(own.folder, rank) for rank in ranks]
        deadline = time.monotonic() + _OTHER_RANKS_S
        while others and time.monotonic() < deadline:
            time.sleep(0.02)
            others = [one for one in others if one.of(None).phase != Phase.IDLE]
        return any(one.instructions.begun_steps > own.instructions.begun_steps for one in others)

    def on_error(self, error: BaseException) -> object:
        link, raised, long = self.connect(), describe(error), None
        phase = Phase(link.heartbeat.phase)
        self._progress.note_report()
        if phase in (Phase.WARMING, Phase.STEPPING) and exhausted_resource(raised.text):
            long = long_sample(*self._last_batch)
        if phase is Phase.BETWEEN and self._tuned_left and not link.heartbeats.instructions.loader:
            phase = Phase.STEPPING  # it may still be the optimizer's error, which its stack shows
        phase = Phase.BETWEEN if phase is Phase.STARTING else phase
        deaths.note_after(error)
        return RankError(link.heartbeats.rank, raised, phase, long_sample=long)


install = ShortEpochs.install
