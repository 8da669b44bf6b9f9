"""The policy of a rehearsal: a script's own shortened epochs, with a look into every batch."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from autotune.inside.driver.culprits import LossWatch
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow, LoaderState, Step
from autotune.inside.hooks.settings import Iterate, TorchLoader, length_of
from autotune.inside.link import Link
from autotune.inside.script.own_epochs.history import LoaderHistory
from autotune.inside.script.own_epochs.iteration import Iteration, has_sampler, samples_in
from autotune.inside.script.own_epochs.kept_results import ResultsWatch
from autotune.inside.script.own_epochs.ledger_rows import RehearsedDeliveries
from autotune.inside.script.own_epochs.live_workers import WorkerCount
from autotune.inside.script.own_epochs.restarts import Restarts
from autotune.inside.script.own_epochs.short_epochs import ShortEpochs
from autotune.wire.messages import Launch


class OwnEpochs(ShortEpochs):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._read_datasets: set[int] = set()
        self._histories: dict[int, LoaderHistory] = {}  # by number
        self._results: dict[int, ResultsWatch] = {}
        self._restarts = Restarts()

    def on_connect(self, link: Link) -> None:
        super().on_connect(link)
        self._losses = LossWatch(link.heartbeats.rank, self._facts.batches_per_step + 1)
        self._live_workers = WorkerCount(link.heartbeats)
        self._progress.before_reading = self._end_epoch

    def _end_epoch(self, number: int) -> None:
        for history in self._histories.values():
            history.end_epoch()
        self._live_workers.end_epoch(number)

    def _row(self, loader: TorchLoader, state: LoaderState, trains: bool) -> LedgerRow:
        self._read_datasets.add(id(loader.dataset))
        row = super()._row(loader, state, trains)
        if row.number not in self._histories:
            deliveries = RehearsedDeliveries(
                row, self.connect(), self.parallel, self._plan.comparing_s
            )
            self._histories[row.number] = LoaderHistory(row, deliveries)
        return row

    def _choose(self, running: Iteration, limit: int | None, sampler: Any) -> Iterable[Any]:
        history = self._histories[running.row.number]
        with follower.ledger.times.leaving_out():
            return history.choose(sampler, running.loader, limit, self._plan.replays)

    def _before_other_loader(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> None:
        plan, history = self._plan, self._histories[follower.ledger.row(state).number]
        use = history.row.use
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
        with self._progress.leaving_out():
            running = Iteration(self._next, loader, state, self._pool)
            running.read_ahead(own, max_s, self._progress.pause)

    def _on_start(self, own: Iterate, running: Iteration) -> None:
        history = self._histories[running.row.number]
        with follower.ledger.times.leaving_out():
            history.begin_iteration()
            history.deliveries.begin(running, self._progress.epoch)
            self._restarts.add(own, running)

    def _on_batch(self, running: Iteration, batch: Any, indices: list[Any]) -> None:
        row = running.row
        with follower.ledger.times.leaving_out(), follower.looking_away():
            self._histories[row.number].add(running, batch, indices)
            if row.use.trains:
                dataset = running.loader.dataset
                self._losses.add_batch(batch, samples_in(batch, indices), dataset, indices)
            elif self._has_stepped and not row.use.kept_results:
                self._watch_results(running, samples_in(batch, indices))
            if row.is_tuned and row.use.delivered == 2:
                running.workers.fill_queues()
                self._progress.pause()  # before anything has grown

    def _watch_results(self, running: Iteration, samples: int) -> None:
        row = running.row
        if running.delivered == 1:
            self._results[row.number] = ResultsWatch(running.planned_batches, samples)
        watch = self._results.get(row.number)
        if watch and self._progress.reports and (kept := watch.add_batch(running.delivered)):
            row.update(kept_results=kept)
            self._progress.note_report()

    def _on_end_of_pass(self, running: Iteration) -> None:
        row = running.row
        with follower.ledger.times.leaving_out():
            self._histories[row.number].deliveries.end(running.loader, is_complete=True)
        row.update(is_read_whole=row.use.is_read_whole or not row.use.cut_to)

    def _on_step(self, step: Step) -> None:
        self._losses.add_loss(step.tensors)
        found = self._losses.verdict()
        # A GradScaler skips a step whose loss overflows, so a finite batch must ruin the weights.
        if found and (found.field is not None or not self._losses.weights_are_finite()):
            self.end(found)

    def _before_report(self) -> None:
        if self._progress.has_run_its_course:
            return
        with follower.looking_away():
            if self._plan.survey_s:
                self._read_unreached()
            if self._plan.starting_s:
                self._start_remaining_epochs()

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
            if not (state.is_tuned or state.is_inner) and has_sampler(loader)
        }
        max_s = math.inf if self._plan.reads_others_whole else self._plan.survey_s
        for key, (loader, state) in by_dataset.items():
            if key not in self._read_datasets:
                row = self._row(loader, state, trains=False)
                row.update(batches=length_of(loader), is_unreached=True)
                self._progress.note_report()
                self._read_ahead(DataLoader.__iter__, loader, state, max_s)


install = OwnEpochs.install
