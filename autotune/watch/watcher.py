"""The watcher's loop: it finds the run's trainers, keeps its timeline, and stores its record."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.core.finding import errors_in
from autotune.core.record import Measured, Record, Status, WatchedRun
from autotune.core.resources import Usage
from autotune.core.run_plan import WatchPlan
from autotune.findings.projection import over_limits
from autotune.monitor.processes import tree_pids
from autotune.monitor.stalls import Timeouts
from autotune.monitor.system import system
from autotune.watch import settings_notes
from autotune.watch.adapting.adapter import Adapter
from autotune.watch.command import WatchedCommand
from autotune.watch.deliveries import RunDeliveries
from autotune.watch.incidents import Incidents
from autotune.watch.log import RunLog, Teller
from autotune.watch.measurements import Measurements
from autotune.watch.trainers import TrainerReader
from autotune.wire.adapting import LeftAlone, Metered, UnknownTorch
from autotune.wire.delivery import Delivery
from autotune.wire.real_run import Applied, TrainerFiles, Undone, Unrecognised

_POLL_S, _READING_S, _TIDYING_S = 0.5, 1.0, 60.0
_SUSPENDED_S = 3.0  # a longer gap between two polls, in which everything may have been frozen
# The record is saved after a share of the run's length so far, within these bounds.
_MIN_SAVING_S, _SAVING_SHARE, _MAX_SAVING_S = 2.0, 0.1, 30.0
_SEARCH_S = 120.0  # for the tuned loader, once some loader is in use
_MAX_TIMEOUT_S = 600.0  # so that one outage does not hide every later hang for hours
_COLLECTIVE_SHARE = 0.4  # of the process group's timeout, which leaves time to replace workers


class Watcher:
    """Reads what the command's trainers write into ``folder``. ``tell`` prints for the user."""

    def __init__(
        self,
        plan: WatchPlan,
        folder: Path,
        command: WatchedCommand,
        tell: Teller,
        save: Callable[[Record], None],
        adapted_path: Path | None = None,
    ) -> None:
        self._plan, self._folder, self._command, self._save = plan, folder, command, save
        self._clock, self._started, self._log = command.clock, command.clock(), RunLog(tell)
        self._timeouts = Timeouts(plan.setup.job.hang_timeout, ceiling_s=_MAX_TIMEOUT_S)
        self._measurements = Measurements(plan.setup, command.pid, self._log)
        self._incidents = Incidents(plan, command, self._log, self._measurements)
        self._deliveries = RunDeliveries(self._log)
        self._adapter = None
        if plan.adapts:
            self._adapter = Adapter(plan, self._measurements, self._log, adapted_path)
        self._trainers: dict[tuple[int, int], TrainerReader] = {}  # by rank and PID
        self._strangers: set[tuple[int, int]] = set()  # that the command did not start itself
        self._announced: deque[Applied] = deque(maxlen=64)
        self._applied: Applied | None = None
        self._others_found: set[int] = set()  # by their place in the file
        self._applied_in: TrainerReader | None = None
        self._has_explained_a_miss = self._has_watched = False
        self._search_ends_at, self._missing_guards = math.inf, system.missing_guards()
        self._next_reading_s = self._next_saving_s = self._next_tidying_s = 0.0

    def run(self) -> list[int]:
        """Watch until the command has ended. Return the PIDs of the workers that were lost."""
        for line in settings_notes.lines_for_env(self._plan):
            self._log.note(line)
        polled_at = self._clock()
        while not self._incidents.must_stop and self._command.is_running(_POLL_S):
            with self._surviving():
                self._poll(was_suspended=self._clock() - polled_at > _SUSPENDED_S)
            polled_at = self._clock()
            with self._surviving():
                self._keep_records(polled_at - self._started)
            if self._adapter:
                self._adapter.look(polled_at - self._started, list(self._trainers.values()))
        self._finish()
        return list(self._incidents.lost_pids)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """One error in the watcher must not leave the rest of the run unwatched."""
        try:
            yield
        except Exception as error:
            kind = type(error).__name__
            self._log.note(f"The watcher had an error ({kind}), and may miss something.", kind)

    def _keep_records(self, time_s: float) -> None:
        if time_s >= self._next_reading_s and self._trainers:
            self._next_reading_s = time_s + _READING_S - _POLL_S / 2
            self._measurements.read(time_s, list(self._trainers.values()))
        if self._log.has_news or time_s >= self._next_saving_s:
            interval_s = max(_MIN_SAVING_S, min(_MAX_SAVING_S, _SAVING_SHARE * time_s))
            self._next_saving_s, self._log.has_news = time_s + interval_s, False
            self._save(self._record(is_running=True))
        if time_s >= self._next_tidying_s:
            self._next_tidying_s = time_s + _TIDYING_S
            self._remove_old_stacks()

    def _finish(self) -> None:
        with self._surviving():
            self._read_trainers()
        if self._incidents.must_stop:
            self._log.note(f"Stopping the run, as --on-stall {self._plan.on_stall} asks.")
            self._save(self._record(is_running=True))
            self._command.stop()
        elif not self._command.status:
            self._say_if_never_applied()
        elif not self._command.is_being_ended():
            self._incidents.run_has_failed()
        if self._adapter:
            with self._surviving():
                self._adapter.finish()
        self._save(self._record(is_running=False))

    def _poll(self, was_suspended: bool) -> None:
        self._read_trainers()
        active = [one for one in self._trainers.values() if not one.counters.has_ended]
        if was_suspended or any(system.is_stopped(one.pid) for one in active):
            for trainer in active:
                trainer.forget_stalls()
            return
        for trainer in active:
            if limit_s := trainer.collective_timeout_s:
                self._timeouts.ceiling_s = min(_MAX_TIMEOUT_S, _COLLECTIVE_SHARE * limit_s)
            for iterator in trainer.iterators():
                self._incidents.look_at(trainer, iterator)
            trainer.look_for_pause()
        self._incidents.look_at_pauses(active)
        if self._clock() > self._search_ends_at and any(one.counters.step_ns for one in active):
            self._say_if_never_applied()

    def _read_trainers(self) -> None:
        """Read their notes. Those that have gone come first, since the others fail after them."""
        self._find_trainers()
        running = {key: one for key, one in self._trainers.items() if system.is_running(one.pid)}
        for trainer in [one for key, one in self._trainers.items() if key not in running]:
            self._read_notes(trainer)
            self._incidents.trainer_has_gone(trainer)
            self._measurements.trainer_has_gone(trainer)
            for path in trainer.files.paths():
                with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                    path.unlink()
        self._trainers = running
        for trainer in running.values():
            self._read_notes(trainer)

    def _find_trainers(self) -> None:
        new = TrainerFiles.listed(self._folder) - self._trainers.keys() - self._strangers
        ours = tree_pids(self._command.pid) if new else []
        for rank, pid in sorted(new):
            if pid not in ours and system.is_running(pid):  # as under srun, or in a container
                self._strangers.add((rank, pid))
                text = "A training process is not watched, since the command did not start it."
                self._log.note(text, "stranger")
                self._has_explained_a_miss = True
                continue
            files, self._has_watched = TrainerFiles(self._folder, rank, pid), True
            self._trainers[rank, pid] = TrainerReader(files, self._timeouts, self._command)
            self._search_ends_at = min(self._search_ends_at, self._clock() + _SEARCH_S)

    def _read_notes(self, trainer: TrainerReader) -> None:
        for note in trainer.new_notes():
            if isinstance(note, Applied):
                self._add_applied(note, trainer)
            elif isinstance(note, Unrecognised):
                self._has_explained_a_miss = True
                self._log.add(settings_notes.unrecognised(note.location), note)
            elif isinstance(note, Delivery):
                self._deliveries.add(note)
            elif isinstance(note, Metered | LeftAlone | UnknownTorch) and self._adapter:
                self._adapter.add_note(trainer, note)
            elif isinstance(note, Undone):
                self._deliveries.add_undone(note)
            else:
                self._incidents.add_note(trainer, note)
        self._incidents.look_for_resumed(trainer)

    def _add_applied(self, note: Applied, trainer: TrainerReader) -> None:
        """Say it once for all ranks. The record keeps to the first process that trains."""
        plan, earlier = self._plan, self._applied_in
        if note not in self._announced:
            self._announced.append(note)
            for line in settings_notes.lines_for(note, plan):
                self._log.note(line)
            for finding in settings_notes.warnings_for(note, plan):
                self._log.add(finding)
        if note.other is not None:
            self._others_found.add(note.other)
            return
        if earlier and earlier is not trainer and earlier.counters.has_stepped:
            return
        self._applied, self._applied_in, ranks = note, trainer, trainer.counters.ranks
        is_comparable = settings_notes.is_as_measured(note, plan, ranks)
        self._measurements.expect(plan.config.measured if is_comparable else Measured(), ranks)

    def _say_if_never_applied(self) -> None:
        is_missing = not (self._applied or self._has_explained_a_miss)
        if not (self._has_watched or self._strangers) and any(self._folder.glob("heartbeats-*")):
            self._log.note("The run was not watched: there is no room in the temporary folder.")
        elif self._plan.wishes.changes_anything and is_missing:
            self._log.add(settings_notes.never_applied(), "never applied")
        elif self._has_watched:
            for place, other in enumerate(self._plan.config.other_loaders):
                if place not in self._others_found:
                    self._log.note(settings_notes.other_not_found(other))

    def _remove_old_stacks(self) -> None:
        """Each worker leaves files, and a run may start new workers for every step."""
        pids = {str(p.pid) for trainer in self._trainers.values() for p in trainer.with_workers()}
        for path in self._folder.glob("*stack-*"):
            with contextlib.suppress(OSError):
                is_old = path.stat().st_mtime < time.time() - _TIDYING_S
                if is_old and path.name.rpartition("-")[2] not in pids:
                    path.unlink()

    def _record(self, is_running: bool) -> Record:
        plan, measurements, findings = (
            self._plan,
            self._measurements,
            [*self._log.findings.values()],
        )
        exit_status = None if is_running else self._command.status
        status: Status = "ok" if is_running or exit_status == 0 else "inconclusive"
        applied = self._applied
        skipped = [*self._missing_guards, *measurements.peak.not_checked(), "device memory"]
        if not self._has_watched:
            skipped = ["everything: neither a torch DataLoader nor a training step has been seen"]
        if plan.setup.job.max_memory and not errors_in(findings):
            peak = Usage(host_bytes=measurements.peak.host_bytes)
            findings = [*findings, *(one.finding() for one in over_limits(peak, plan.setup))]
        return Record(
            command="run",
            status="unsafe" if errors_in(findings) else status,
            dataloader=applied.after.dataloader() if applied else {},
            gradient_accumulation=plan.accumulation,
            env=plan.env,
            job=plan.setup.job,
            measured=measurements.measured(),
            time_shares=measurements.time_shares,
            machine=plan.setup.machine,
            limits=measurements.limits,
            workers=measurements.cpus.workers(None),
            loader_location=applied.location if applied else None,
            baseline=applied.before.dataloader() if applied else {},
            findings=findings,
            skipped_checks=skipped,
            notes=list(self._log.notes.values()),
            duration_s=round(self._clock() - self._started, 1),
            run=WatchedRun(
                is_running=is_running,
                exit_status=exit_status,
                epoch=measurements.epoch,
                samples=measurements.samples,
                tuned_samples_per_s=measurements.tuned_samples_per_s,
                timeline=measurements.timeline.points(),
                worker_changes=list(self._adapter.changes) if self._adapter else None,
            ),
        )
