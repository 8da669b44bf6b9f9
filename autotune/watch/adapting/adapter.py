"""Adapting all the loaders of a run. Memory comes first, and a change is told once it is made."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from autotune.core.errors import UsageError
from autotune.core.finding import Cause
from autotune.core.record import WorkerChange
from autotune.core.run_plan import WatchPlan
from autotune.core.units import counted, format_duration
from autotune.report.outputs import replace_config
from autotune.watch.adapting.controller import Decision, Reason
from autotune.watch.adapting.loaders import AdaptedLoader
from autotune.watch.adapting.relief import Relief
from autotune.watch.adapting.settled import settled_record
from autotune.watch.log import RunLog
from autotune.watch.measurements import Measurements
from autotune.watch.trainers import TrainerReader
from autotune.wire.adapting import (
    DRAWS_IN_STEP,
    LeftAlone,
    Metered,
    MeterFile,
    UnknownTorch,
)

_MAX_CHANGES = 500
_WORTH_TELLING = 1.1
_REMEDIES = {
    True: "Find what the workers keep: `dltune check` tells a leak from a cache.",
    False: "None is needed. To start with this number next time: dltune run dltune.adapted.yaml",
}


def _in_words(decision: Decision) -> str:
    waits = f"for {decision.seen.wait_share:.0%} of the time"
    return {
        Reason.WAITING: f"the loop was waiting for it {waits}",
        Reason.NO_GAIN: "more were no faster",
        Reason.UNNEEDED: "fewer should do",
        Reason.NEEDED: f"with fewer, the loop was waiting {waits}",
    }[decision.reason]


class Adapter:
    """``path`` is for the settings that it settles on. After an error it changes nothing more."""

    def __init__(
        self, plan: WatchPlan, measurements: Measurements, log: RunLog, path: Path | None
    ) -> None:
        self._plan, self._measurements, self._log, self._path = plan, measurements, log, path
        self._loaders: dict[tuple[int, str], AdaptedLoader] = {}  # by number and place
        self._files: dict[TrainerReader, MeterFile] = {}
        self._relief, self._time_s = Relief(measurements), 0.0
        self._written: list[int] = []
        self._has_failed = False
        self.changes: deque[WorkerChange] = deque(maxlen=_MAX_CHANGES)

    def add_note(self, trainer: TrainerReader, note: Metered | LeftAlone | UnknownTorch) -> None:
        if isinstance(note, UnknownTorch):
            text = (
                f"--adapt does not know the DataLoader of torch {note.version}, so it only watches."
            )
            self._log.note(text, UnknownTorch)
            return
        key = note.loader, trainer.loaders[note.loader].location
        if isinstance(note, LeftAlone):
            self._keep(self._loaders[key], note)
            return
        if trainer not in self._files:
            self._files[trainer] = MeterFile(trainer.file.folder, trainer.file.rank, trainer.pid)
        if key not in self._loaders or not self._loaders[key].meters:
            self._loaders[key] = AdaptedLoader(note, trainer, self._plan.setup.host.cpus)
        loader = self._loaders[key]
        loader.meters[trainer] = self._files[trainer].of(note.loader)
        if loader.most("is_told"):  # the other ranks
            loader.ask_for(loader.controller.workers)

    def _keep(self, loader: AdaptedLoader, note: LeftAlone) -> None:
        if not note.until_next_epoch:
            loader.is_kept = True
            workers = loader.least("workers")
            loader.controller.set(workers)
            loader.ask_for(workers)
            loader.why = note.reason
        self._say_why_not(loader, note.reason, note.until_next_epoch)

    def _say_why_not(self, loader: AdaptedLoader, reason: str, is_for_now: bool = False) -> None:
        """Say once what stands in the way, and what `profile` could gain."""
        count = counted(loader.controller.settled_workers, "worker")
        until = " until its next epoch" if is_for_now else ""
        text = f"--adapt leaves {loader.name} at {count}{until}, since {reason}."
        gain = 1 / max(0.01, 1 - loader.latest.wait_share) if loader.latest else 1.0
        if gain >= _WORTH_TELLING and not is_for_now:
            text += (
                f" `dltune profile` could make that part of the run up to {gain:.1f} times as fast "
                "(predicted)."
            )
        self._log.note(text, (LeftAlone, loader.use.location, is_for_now))

    def look(self, time_s: float, trainers: Sequence[TrainerReader]) -> None:
        if self._has_failed:
            return
        try:
            self._look(time_s, trainers)
        except Exception as error:
            self._has_failed = True
            self._log.note(f"--adapt has failed ({error!r}), and the workers stay as they are.")

    def _look(self, time_s: float, trainers: Sequence[TrainerReader]) -> None:
        self._time_s = time_s
        self._files = {one: file for one, file in self._files.items() if one in trainers}
        for loader in self._loaders.values():
            loader.meters = {one: meter for one, meter in loader.meters.items() if one in trainers}
        loaders = [one for one in self._loaders.values() if one.meters]
        has_changed = sum(map(self._confirm, loaders))
        if renewal := self._relief.finished_renewal():
            loader, what = renewal.loader, "has had a worker renewed"
            self._tell(loader, loader.told_workers, what, renewal.why)
        if has_changed or renewal:
            self._measurements.memory.read_exactly_next()
        else:
            self._relief.look(time_s, loaders, trainers)
        for loader in loaders:
            self._speed_up(loader, loaders, len(trainers))
        self._write_settings()

    def _confirm(self, loader: AdaptedLoader) -> bool:
        """Tell a change once every rank has made it."""
        controller, most = loader.controller, loader.least("most_workers")
        if controller.workers > most:
            controller.limit(most)
            loader.ask_for(most)
        before, after = loader.told_workers, controller.workers
        if before == after or not loader.has(after):
            return False
        loader.told_workers = after
        self._tell(loader, before, f"went from {before} to {counted(after, 'worker')}", loader.why)
        return True

    def _tell(self, loader: AdaptedLoader, before: int, what: str, why: str) -> None:
        time_s, after, location = round(self._time_s, 1), loader.told_workers, loader.use.location
        self.changes.append(
            WorkerChange(time_s=time_s, location=location, before=before, after=after)
        )
        message = f"After {format_duration(time_s)}, {loader.name} {what}: {why}."
        cause = Cause("adapted", message, _REMEDIES[before == after], severity="info")
        self._log.add_change(cause.but(epoch=self._measurements.epoch or None).finding())
        loader.start_over()

    def _speed_up(self, loader: AdaptedLoader, loaders: list[AdaptedLoader], ranks: int) -> None:
        controller = loader.controller
        if controller.workers != loader.told_workers or not loader.has(controller.workers):
            return
        if not (window := loader.next_window()) or loader.is_kept:
            return
        controller.cpus = self._plan.setup.host.cpus / ranks
        more, resource = self._relief.more_workers(loader, loaders)
        kept_busy = loader.least("most_workers")
        epoch_batches = loader.most("epoch_batches")
        most = min(controller.workers + more, kept_busy)
        if decision := controller.add(window, most, epoch_batches):
            loader.why = _in_words(decision)
            loader.ask_for(decision.workers)
        elif not controller.is_trying and most <= controller.workers < controller.wanted(
            epoch_batches
        ):
            no_room = f"more would come too near the limit of {resource.name}"
            self._say_why_not(loader, DRAWS_IN_STEP if more else no_room)

    def _write_settings(self) -> None:
        """Write at each change that is kept, since a long run is often ended by a kill."""
        loaders = list(self._loaders.values())
        is_settled = all(one.controller.settled_workers == one.told_workers for one in loaders)
        counts = [one.told_workers - one.facts.workers for one in loaders]
        if is_settled and counts != self._written and (any(counts) or self._written):
            self._write(loaders)
            self._written = counts

    def _write(self, loaders: list[AdaptedLoader]) -> bool:
        if not (self._path and (record := settled_record(self._plan, loaders))):
            return False
        try:
            if note := replace_config(self._path, record):
                self._log.note(note)
        except (UsageError, OSError) as error:
            self._log.note(f"{self._path} is not written: {getattr(error, 'message', error)}", Path)
            return False
        return True

    def finish(self) -> None:
        if self._write(list(self._loaders.values())) and self.changes:
            self._log.note(f"Wrote {self._path}, with the workers that --adapt has settled on.")
