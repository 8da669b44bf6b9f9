"""The policy that lets a script's own loop, validation and saving run, on shortened epochs."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader

from autotune.core.errors import exhausted_resource
from autotune.inside.driver.culprits import LossWatch, long_sample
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
from autotune.inside.hooks.workers import HeartbeatPool, deaths
from autotune.inside.link import Link
from autotune.inside.loader.base import END
from autotune.inside.loader.samplers import keep_generators_open, repeated_batches
from autotune.inside.script.own_epochs.history import LoaderHistory
from autotune.inside.script.own_epochs.iteration import Iteration, has_sampler, samples_in
from autotune.inside.script.own_epochs.ledger_rows import RehearsedDeliveries
from autotune.inside.script.own_epochs.progress import WARMING_STEPS, EpochCounter, ScriptProgress
from autotune.inside.script.own_epochs.restarts import Restarts
from autotune.inside.script.policy import ScriptPolicy, has_training_begun, hasten, stop_uploads
from autotune.wire.applying import Sought
from autotune.wire.frames import describe
from autotune.wire.heartbeat import HeartbeatFile, Phase
from autotune.wire.messages import Launch
from autotune.wire.replies import RankError

_TUNED = 0  # its number in the ledger
_OTHER_RANKS_S = 3.0  # to end as well
_WORTH_SHORTENING = 1.5  # times the batches that it would get


class OwnEpochs(ScriptPolicy):
    may_guess = False

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        assert launch.briefing.facts and launch.briefing.whole_run
        self._facts, self._plan = launch.briefing.facts, launch.briefing.whole_run
        self.sought = Sought(self._facts.mark)
        self._read_datasets: set[int] = set()
        self._histories: dict[int, LoaderHistory] = {}  # by number
        self._restarts = Restarts()
        self._tuned_left: float = 0  # batches, in its current iteration
        self._last_batch: tuple[Any, list[Any]] = (None, [])  # its dataset and indices

    @property
    def _has_stepped(self) -> bool:
        return _TUNED in self._histories and self._progress.steps > 0

    def on_connect(self, link: Link) -> None:
        reports, histories = self.is_first_on_node, self._histories.values()
        self._pool = HeartbeatPool(link.heartbeats, link.heartbeats.add_channel)
        self._losses = LossWatch(link.heartbeats.rank, self._facts.batches_per_step + 1)
        counter = EpochCounter(in_libraries_too=self._facts.never_ends)
        self._progress = ScriptProgress(link, self._plan, histories, reports, counter)
        if not reports:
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
        limit = plan.batches if trains else plan.other_batches
        if not (trains or self._has_stepped):  # it may compute statistics that the training needs
            return None
        if not trains and plan.reads_others_whole and not row.use.is_read_whole:
            return None
        if limit and trains and plan.extra_batches:
            limit += plan.extra_batches[distributed.get_rank() if is_distributed() else 0]
        if plan.stretched:
            number, batches = plan.stretched
            limit = batches if number == row.number or (trains and number == _TUNED) else limit
        return limit if limit and (length is None or length > _WORTH_SHORTENING * limit) else None

    def length(self, own: Callable[..., int], loader: TorchLoader, state: LoaderState) -> int:
        with follower.looking_away():
            self._apply_if_tuned(loader, state)
            length = own(loader)
        return length if self._plan.keeps_length else self._limit(state, length) or length

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        self.connect()
        stop_uploads()
        keep_generators_open(loader)
        with follower.looking_away():
            self._apply_if_tuned(loader, state)
            if state.is_tuned:
                if not has_training_begun(self._facts):
                    return own(loader)
                self._progress.begin_iteration()
                self._stop_if_over()
            running = self._start(own, loader, state)
        self._leave_to_script()
        return running

    def _start(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iteration:
        history, length = self._history(loader, state, self._trains(state)), length_of(loader)
        row, limit = history.row, self._limit(state, length)
        row.update(batches=length, cut_to=limit or row.use.cut_to)
        if not state.is_tuned and (row.use.trains or self._has_stepped):
            self._before_other_loader(history, own, loader, state)
        running = Iteration(self._next, loader, state, self._pool)
        running.limit, running.planned_batches = limit, limit or length or math.inf
        cut = None if state.is_tuned and self._facts.never_ends else limit
        choose = partial(history.choose, loader=loader, limit=cut, replays=self._plan.replays)
        running.start(own, choose)
        history.begin_iteration()
        history.deliveries.begin(running, self._progress.epoch)
        self._restarts.add(own, running)
        return running

    def _leave_to_script(self) -> None:
        self.connect().heartbeat.phase = Phase.BETWEEN if self._has_stepped else Phase.STARTING

    def _history(self, loader: TorchLoader, state: LoaderState, trains: bool) -> LoaderHistory:
        self._read_datasets.add(id(loader.dataset))
        row = follower.ledger.row(state)
        if row.number not in self._histories:
            row.describe(loader, trains)
            deliveries = RehearsedDeliveries(
                row, self.connect(), self.parallel, self._plan.comparing_s
            )
            self._histories[row.number] = LoaderHistory(row, deliveries)
            self._progress.note_report()
        return self._histories[row.number]

    def _before_other_loader(
        self, history: LoaderHistory, own: Iterate, loader: TorchLoader, state: LoaderState
    ) -> None:
        plan, use = self._plan, history.row.use
        history.row.update(is_mid_epoch=use.is_mid_epoch or self._tuned_left > 0 or use.trains)
        # Reading ahead in a stream without workers could use it up.
        can_read_ahead = has_sampler(loader) or loader.num_workers
        if not plan.survey_s or history.is_read_ahead or not can_read_ahead:
            return
        history.is_read_ahead, max_s = True, plan.survey_s
        if plan.reads_others_whole and not use.trains:
            max_s = 0.0  # the script itself will read it whole
        elif plan.reads_others_whole and has_sampler(loader):
            max_s = math.inf
        self._read_ahead(own, loader, state, max_s)

    def _read_ahead(
        self, own: Iterate, loader: TorchLoader, state: LoaderState, max_s: float
    ) -> None:
        began = time.perf_counter()
        running = Iteration(self._next, loader, state, self._pool)
        running.read_ahead(own, max_s, self._progress.pause)
        self._progress.started += time.perf_counter() - began

    def _next(self, running: Iteration) -> Any:
        row = running.row
        if row.is_tuned and (skipped := self.batch_to_skip()) is not END:
            return skipped
        if row.is_tuned and self._has_stepped:
            self._stop_if_over()
        with follower.looking_away():
            item = running.take()
        if row.is_tuned:
            self._tuned_left = running.planned_batches - running.delivered if item else 0
        self._leave_to_script()
        if item is None:
            self._histories[row.number].deliveries.end(running.loader, is_complete=True)
            row.update(is_read_whole=row.use.is_read_whole or not row.use.cut_to)
            self.connect().heartbeats.instructions.loader = _TUNED
            raise StopIteration
        with follower.looking_away():
            self._histories[row.number].add(running, *item)
        if row.is_tuned:
            self.offer_for_skipping(item[0])
        if row.use.trains:
            self._before_step(running, row, *item)
        return item[0]

    def _before_step(
        self, running: Iteration, row: LedgerRow, batch: Any, indices: list[Any]
    ) -> None:
        link, dataset, steps = self.connect(), running.loader.dataset, self._progress.steps
        self._losses.add_batch(batch, samples_in(batch, indices), dataset, indices)
        self._last_batch, self.is_past_backward = (dataset, indices), False
        if row.is_tuned and row.use.delivered == 2:
            running.workers.fill_queues()
            self._progress.pause()  # before anything has grown
        is_warm = steps >= WARMING_STEPS and "torch._inductor.compile_fx" not in sys.modules
        link.heartbeat.phase = Phase.STEPPING if is_warm else Phase.WARMING
        link.heartbeats.instructions.loader = _TUNED

    def stepped(self, step: Step) -> None:
        if _TUNED not in self._histories:
            return
        link, self.is_past_backward = self.connect(), True
        link.heartbeats.instructions.loader = _TUNED
        self._progress.add_step(self._facts.device)
        if self._progress.steps == 1:
            announce_trainer(has_stepped=True)
            if limit := self._histories[_TUNED].row.use.cut_to:
                hasten(limit)
        self._losses.add_loss(step.tensors)
        found = self._losses.verdict()
        # A GradScaler skips a step whose loss overflows, so a finite batch must ruin the weights.
        if found and (found.field is not None or not self._losses.weights_are_finite()):
            self.end(found)
        self._stop_if_over()
        if link.heartbeat.phase != Phase.WARMING:
            link.heartbeat.phase = Phase.BETWEEN

    def _stop_if_over(self) -> None:
        """Stop here, where no file is half written."""
        progress = self._progress
        if not progress.is_over():
            return
        if self._plan.survey_s and not progress.has_run_its_course:
            with follower.looking_away():
                self._read_unreached()
        if self._plan.starting_s and not progress.has_run_its_course:
            with follower.looking_away():
                self._start_remaining_epochs()
        if self.job.nnodes == 1:
            self.end(progress.report())
        progress.reports = False  # go on, since the other nodes may need a step more to finish
        self.connect().send(progress.report())

    def _start_remaining_epochs(self) -> None:
        progress, told = self._progress, self.connect().heartbeats.instructions
        progress.note_report()
        epochs = range(progress.epoch + 1, self._plan.max_epochs + 1)
        for epoch in self._restarts.in_time(epochs, self._plan.starting_s):
            told.epoch = epoch
            self._restarts.start_each(partial(Iteration, self._next, pool=self._pool))
            progress.epoch_starts = epoch

    def _read_unreached(self) -> None:
        """Read each dataset that the script holds a loader for, and has not come to."""
        by_dataset = {
            id(loader.dataset): (loader, state)
            for loader, state in follower.loaders.items()
            if not state.is_tuned and has_sampler(loader)
        }
        max_s = math.inf if self._plan.reads_others_whole else self._plan.survey_s
        for key, (loader, state) in by_dataset.items():
            if key not in self._read_datasets:
                row = self._history(loader, state, trains=False).row
                row.update(batches=length_of(loader), is_unreached=True)
                self._progress.note_report()
                self._read_ahead(DataLoader.__iter__, loader, state, max_s)

    def on_end(self) -> object:
        if not self._progress.reports:  # wait for the rank that does
            self.connect().heartbeat.phase = Phase.IDLE
            self.connect().receive()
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


install = OwnEpochs.install
