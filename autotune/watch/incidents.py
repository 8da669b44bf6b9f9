"""Stalls, deaths and bad samples in a real run: explaining each, and what --on-stall then does."""

import signal
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from autotune.core.answers import Answer
from autotune.core.finding import Cause, Death, Stall
from autotune.core.run_plan import WatchPlan
from autotune.core.units import counted, format_duration
from autotune.findings import stalls
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import diagnose, failed_fork_server
from autotune.monitor.monitor import KILLED
from autotune.monitor.stalls import is_bystander
from autotune.monitor.system import system
from autotune.watch.command import WatchedCommand
from autotune.watch.log import RunLog
from autotune.watch.measurements import Measurements
from autotune.watch.trainers import IteratorReader, TrainerReader
from autotune.wire.delivery import step_count_of
from autotune.wire.heartbeat import Phase
from autotune.wire.real_run import GaveUp, Replaced, WorkerDied
from autotune.wire.replies import BadSample

_RESTART_ADVICE = "Start the run again from a checkpoint."
_TRAINER_STUCK, _OUTSIDE_LOADER = "the trainer itself is stuck", "no loader is to blame"
_NEARLY_TIMED_OUT = 0.8  # of the process group's timeout
_Reported = tuple[Hashable, Cause]  # a stall or a death, with its key in the log


class Incidents:
    def __init__(
        self, plan: WatchPlan, command: WatchedCommand, log: RunLog, measurements: Measurements
    ) -> None:
        self._setup, self._on_stall, self._command = plan.setup, plan.on_stall, command
        self._replaces = plan.on_stall == "recover" or (plan.adapts and plan.on_stall == "report")
        self._replaced_at: dict[tuple[int, int], tuple[int, int]] = {}  # by trainer and loader
        self._log, self._last_memory = log, measurements.last_memory
        self.lost_pids: deque[int] = deque(maxlen=4096)  # of workers, all explained
        self.must_stop = self._has_lost_a_trainer = False
        self._latest: dict[int, _Reported] = {}  # by the trainer's PID
        self._hangs = WeakKeyDictionary[IteratorReader, _Reported]()  # that may still end
        self._exit_calls: dict[object, BadSample] = {}  # of workers whose death is still to come

    def _when(
        self, trainer: TrainerReader, loader: int | None = None, epoch: int | None = None
    ) -> Circumstances:
        ranks = {"nproc_per_node": trainer.counters.ranks, "nnodes": 1}
        setup = replace(self._setup, job=self._setup.job.model_copy(update=ranks))
        use = None if loader is None else trainer.loaders.get(loader)
        epoch = trainer.counters.epoch if epoch is None else epoch
        return Circumstances(setup, use.settings if use else None, epoch or None, use)

    def _explain(
        self, symptom: Stall | Death | BadSample, when: Circumstances, output: str = ""
    ) -> Cause:
        if isinstance(symptom, BadSample):
            symptom = replace(symptom, is_restarting=False)
        elif not _may_be_the_restart(symptom):
            symptom = replace(symptom, process=replace(symptom.process, is_restarting=False))
        readings = ""
        if isinstance(symptom, Death) and symptom.status in (KILLED, None):
            readings, is_near_limit = self._last_memory()
            symptom = replace(symptom, is_near_memory_limit=bool(symptom.status and is_near_limit))
        cause = diagnose(Answer([], symptom=symptom, output=output), when)
        return cause.with_remark(readings) if readings else cause

    def _report(
        self, trainer: TrainerReader, cause: Cause, why_not: str | None, key: Hashable = None
    ) -> _Reported:
        """Tell a stall or a death. ``why_not`` says why new workers would not help."""
        if self._on_stall == "recover" and why_not:
            cause, self.must_stop = _unrecoverable(cause, why_not), True
        elif self._replaces and not why_not:
            cause = cause.but(severity="warning")
        self.must_stop |= self._on_stall == "stop"
        self._latest[trainer.pid] = self._log.add(cause.finding(), key), cause
        return self._latest[trainer.pid]

    def _warn(self, cause: Cause, key: Hashable = None) -> None:
        self._log.add(cause.but(severity="warning").finding(), key)

    def add_note(self, trainer: TrainerReader, note: object) -> None:
        if isinstance(note, BadSample):
            self._add_bad_sample(trainer, note)
        elif isinstance(note, WorkerDied):
            death = trainer.death(note.process, note.status)
            self._add_death(trainer, death, note.can_recover, note.epoch)
        elif isinstance(note, Replaced):
            self._exit_calls.clear()
            self._warn(_recovered(note, trainer.file.rank, self._when(trainer, epoch=note.epoch)))
        elif isinstance(note, GaveUp):
            unseen = object(), Cause("worker-death", "A worker died.", _RESTART_ADVICE)
            key, cause = self._latest.get(trainer.pid, unseen)
            self._log.revise(key, _unrecoverable(cause, note.reason).finding(), tells=True)
            self.must_stop |= self._on_stall != "report"

    def _add_bad_sample(self, trainer: TrainerReader, note: BadSample) -> None:
        """It is a warning until the run fails, since a script may handle the error."""
        if note.raised.exit_status is not None and note.worker is not None:
            self._exit_calls[note.rank, note.loader, note.worker] = note
            return
        cause = self._explain(note, self._when(trainer, note.loader))
        self._warn(cause, (BadSample, cause.code, note.loader, note.index, cause.location))

    def run_has_failed(self) -> None:
        for key, finding in self._log.findings.items():
            if isinstance(key, tuple) and key[0] in (BadSample, Stall):
                self._log.findings[key] = finding.but(severity="error")

    def _add_death(
        self, trainer: TrainerReader, death: Death, can_recover: bool, epoch: int | None = None
    ) -> None:
        process = death.process
        exit_call = self._exit_calls.pop((process.rank, process.loader, process.worker), None)
        if process.pid in self.lost_pids:
            return
        self.lost_pids.append(process.pid)
        # A launcher ends the other ranks, workers and all, once one has failed.
        is_by_launcher = death.status == -signal.SIGTERM and self._has_lost_a_trainer
        if is_by_launcher or self._command.is_being_ended():
            return
        errors = trainer.files.start_errors() if process.phase is Phase.STARTING else ""
        when = self._when(trainer, process.loader, epoch)
        why_not = None if can_recover else _why_not_replaceable(trainer, process.loader)
        self._report(trainer, self._explain(exit_call or death, when, errors), why_not)

    def look_at(self, trainer: TrainerReader, iterator: IteratorReader) -> None:
        """Report a new stall of this iterator, or a death that its trainer has not noted."""
        instructions = iterator.file.instructions
        use = trainer.loaders.get(instructions.loader)
        is_filling = bool(use and not use.can_replay and not iterator.file.of(None).batches)
        stall = iterator.new_stall(is_warming_up=is_filling and not self._setup.job.hang_timeout)
        death = None if instructions.can_recover else iterator.vanished_worker()
        # Without its status, wait for the trainer's note, unless the trainer is stuck too.
        if death and (death.status is not None or stall) and not trainer.counters.has_ended:
            self._add_death(trainer, death, can_recover=False)
        if stall:
            self._add_stall(trainer, iterator, stall)
        limit_s = trainer.collective_timeout_s
        if limit_s and (wait := iterator.wait_beyond(_NEARLY_TIMED_OUT * limit_s)):
            remark = f"A rank that waits for this one gives up after {format_duration(limit_s)}."
            cause = self._explain(wait, self._when(trainer, instructions.loader))
            self._warn(cause.with_remark(remark), (Stall, trainer.pid))

    def _add_stall(self, trainer: TrainerReader, iterator: IteratorReader, stall: Stall) -> None:
        instructions, process = iterator.file.instructions, stall.process
        when = self._when(trainer, instructions.loader)
        self._hangs.pop(iterator, None)
        if instructions.is_closing and instructions.can_recover and process.worker is not None:
            self._command.end_worker(process.pid)  # no batch is wanted from it
            iterator.forget_stall()
        elif stall.state == "blocked on its output":  # new workers would block too
            self._warn(self._explain(stall, when), _pause_key(trainer))
        elif process.pid not in self.lost_pids:
            why_not = _why_not_recoverable(stall, trainer, iterator)
            if self._replaces and self._on_stall == "report" and not why_not:
                why_not = self._why_not_again(trainer, iterator)
                instructions.must_replace = not why_not
            cause = self._explain(stall, when, iterator.send_error)
            reported = self._report(trainer, cause, why_not)
            if self._replaces and not why_not:
                victim = iterator.worker_pids()[0] if process.worker is None else process.pid
                self.lost_pids.append(victim)
                self._command.end_worker(victim)  # the trainer then replaces them all
                iterator.forget_stall()
            elif cause.code == "hang" and not self.must_stop:
                self._hangs[iterator] = reported
        elif self._on_stall == "recover":
            what = "The workers were ended, but the trainer has not replaced them."
            self._report(trainer, Cause("hang", what, _RESTART_ADVICE), _TRAINER_STUCK)

    def _why_not_again(self, trainer: TrainerReader, iterator: IteratorReader) -> str | None:
        """A run that may not be ended gets new workers once for a batch, which may only be slow."""
        loader = trainer.pid, iterator.file.instructions.loader
        position = trainer.counters.epoch, iterator.file.of(None).batches
        if self._replaced_at.get(loader) == position:
            return "new workers have stalled at the same batch"
        self._replaced_at[loader] = position
        return None

    def look_for_resumed(self, trainer: TrainerReader) -> None:
        """Turn a hang that has ended by itself into a warning."""
        for iterator in trainer.iterators():
            stalled_s = iterator.resumed_after_s()
            if stalled_s is not None and iterator in self._hangs:
                key, cause = self._hangs.pop(iterator)
                remark = f"It went on by itself after {format_duration(stalled_s)}."
                self._log.revise(key, cause.but(severity="warning").with_remark(remark).finding())
                self._log.note(f"The hang in epoch {cause.epoch or 1} is over. {remark}")

    def look_at_pauses(self, trainers: Sequence[TrainerReader]) -> None:
        """Outside a loader, only a deadlock, a blocked step or ranks that all wait is a hang."""
        pauses = [one.pause for one in trainers if one.pause]
        if not pauses or any(map(stalls.is_saving, pauses)):
            return
        first = trainers[0]
        is_every_rank = 1 < len(pauses) == len(trainers) == first.counters.ranks
        if is_every_rank and all(map(is_bystander, pauses)):
            loop = first.loaders[0].iterated_at if 0 in first.loaders else None
            step_counts = [step_count_of(one.file) for one in trainers]
            cause = stalls.ranks_wait(pauses, step_counts, loop, self._when(first))
            self._report(first, cause, _OUTSIDE_LOADER, _pause_key(first))
            return
        is_one_away = any(not (is_bystander(one) or stalls.is_in_the_step(one)) for one in pauses)
        for trainer in trainers:
            if trainer.pause and _pause_key(trainer) not in self._log.findings:
                self._look_at_pause(trainer, trainer.pause, is_one_away)

    def _look_at_pause(self, trainer: TrainerReader, pause: Stall, is_one_away: bool) -> None:
        """``is_one_away``: some rank does work of its own, for which the others' steps wait."""
        if pause.state == "waiting for input":
            return
        waits_for_a_rank = trainer.counters.ranks > 1 and (is_bystander(pause) or is_one_away)
        is_in_step = stalls.is_in_the_step(pause) and not waits_for_a_rank
        if is_in_step:
            pause = replace(pause, process=replace(pause.process, phase=Phase.STEPPING))
        cause, key = self._explain(pause, self._when(trainer)), _pause_key(trainer)
        if pause.state == "blocked on its output":  # a key press ends it, so never stop the run
            self._warn(cause, key)
        elif pause.state == "deadlocked" or (is_in_step and pause.state == "blocked"):
            self._report(trainer, cause, _OUTSIDE_LOADER, key)
        elif trainer.is_overdue and pause.frames and trainer.counters.batches:
            self._warn(cause.with_remark("No loader is to blame, and it may only be slow."), key)

    def trainer_has_gone(self, trainer: TrainerReader) -> None:
        """Explain it if it was killed or crashed. An exception explains itself."""
        is_first, status = not self._has_lost_a_trainer, system.zombie_status(trainer.pid)
        if trainer.pid == self._command.pid:
            self._command.is_running(1.0)  # its status may still be on its way
            status = self._command.status
        self._has_lost_a_trainer |= not trainer.counters.has_ended or trainer.counters.ranks > 1
        self._blame_its_workers(trainer)
        self._latest.pop(trainer.pid, None)
        if trainer.counters.has_ended or self.must_stop or self._command.is_being_ended():
            return
        if status is None and trainer.has_recent_oom_kill():
            status = KILLED
        death = trainer.own_death(status)
        is_mid_read = death.process.loading and is_first
        if death.is_violent or is_mid_read or (death.frames and status is None):
            loader = None if death.process.phase is Phase.BETWEEN else death.process.loader
            self._log.add(self._explain(death, self._when(trainer, loader)).finding())

    def _blame_its_workers(self, trainer: TrainerReader) -> None:
        """A worker that exits, or cannot start, can end the trainer before that notes a death."""
        rank = trainer.file.rank
        if note := next((one for one in self._exit_calls.values() if one.rank == rank), None):
            self._exit_calls.clear()
            cause = self._explain(note, self._when(trainer, note.loader))
            self._report(trainer, cause, "the trainer has ended")
        if unstarted := failed_fork_server(trainer.files.start_errors(), rank, self._when(trainer)):
            self._log.add(unstarted.finding(), "fork server")


def _pause_key(trainer: TrainerReader) -> Hashable:
    """Return a key that stays the same until the trainer makes progress."""
    return "pause", trainer.pid, trainer.file.of(None).progress


def _may_be_the_restart(symptom: Stall | Death) -> bool:
    """Whether restarting the workers can be blamed. A first read may just be of a bad sample."""
    if isinstance(symptom, Death) or symptom.state in ("stopped", "blocked on its output"):
        return False
    return symptom.process.index is None or symptom.state == "deadlocked"


def _why_not_replaceable(trainer: TrainerReader, loader: int) -> str:
    use = trainer.loaders.get(loader)
    if use and not use.can_replay:
        return "a stream cannot be asked again for the batches that were lost"
    if use and not use.settings.num_workers:
        return "the loader has no workers to replace"
    return "the workers were still starting, or the loader has an iterator of its own"


def _why_not_recoverable(
    stall: Stall, trainer: TrainerReader, iterator: IteratorReader
) -> str | None:
    instructions = iterator.file.instructions
    if instructions.is_closing or not (instructions.can_recover and iterator.worker_pids()):
        return _why_not_replaceable(trainer, instructions.loader)
    if stall.process.worker is not None or stall.state == "dropped batch":
        return None
    waits_for_a_batch = any(frame.function == "_get_data" for frame in stall.frames)
    return None if waits_for_a_batch or not stall.frames else _TRAINER_STUCK


def _unrecoverable(cause: Cause, reason: str) -> Cause:
    return cause.but(severity="error").with_remark(f"It cannot be recovered: {reason}.")


def _recovered(note: Replaced, rank: int, when: Circumstances) -> Cause:
    batches = "missing batch" if note.batches == 1 else f"{note.batches:,} missing batches"
    what = (
        f"Replaced {counted(note.workers, 'worker')}, and requested the {batches} again. No batch "
        "is lost, repeated or reordered. Random augmentations, and whatever else the old workers "
        "held, are not reproduced."
    )
    return when.cause("recovered", what, "Fix the cause, which was reported just before.", rank)
