"""The ranks of one launch: sends them requests, and waits for their answers or a symptom."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from autotune.core.answers import Answer, RequestCutShort
from autotune.core.errors import TMPDIR_REMEDY, LoopNotHeld, OutOfTime, UsageError, require_space
from autotune.core.finding import Death, OverMemory, Stall, Symptom
from autotune.core.resources import Reading
from autotune.launch.guard.leftovers import Ending
from autotune.launch.launchers import ScriptLauncher, TargetLauncher
from autotune.launch.reaper import READ_GRACE_S, files_being_written, let_reads_finish
from autotune.monitor.monitor import Monitor
from autotune.monitor.neighbours import CpuWatch
from autotune.monitor.processes import descendants
from autotune.monitor.stalls import AwakeClock, Timeouts, is_bystander
from autotune.monitor.system import system
from autotune.wire.delivery import Delivery, step_count_of
from autotune.wire.heartbeat import HeartbeatFile, Mode, Phase, ProcessState
from autotune.wire.messages import BEGAN_FILE
from autotune.wire.replies import (
    BadSample,
    Fingerprint,
    Lengths,
    Load,
    Pause,
    RankError,
    Refused,
    ScriptEnded,
    Workload,
)
from autotune.wire.requests import Measure, ReplyT, Request, RunEpoch, TimeStep
from autotune.wire.script_epochs import ScriptReport

# Called at every poll with the processes' states. It may raise to end the wait.
OnPoll = Callable[[Sequence[ProcessState]], None]
Launcher = TargetLauncher | ScriptLauncher
_LAUNCHED_FILE = "launched"
_POLL_S = 0.12
_EXIT_S = 1.0  # for the user's atexit handlers
_REPORT_S = 1.0  # for a rank to report what it has seen
_WORKER_CHECK_S = 5.0  # how often torch looks for dead workers, if no signal tells it


def _changed_ns(path: Path) -> int | None:
    return path.stat().st_ctime_ns if path.exists() else None


class Session:
    def __init__(
        self, launcher: Launcher, limit_bytes: int, timeouts: Timeouts, on_poll: OnPoll
    ) -> None:
        self._launcher, self._timeouts, self._on_poll = launcher, timeouts, on_poll
        self._limit_bytes = limit_bytes
        self._connections: dict[int, Connection] = {}
        self._expected_ranks = 1
        self._output_offset = launcher.tree.output_size()
        self._readings: list[Reading] = []
        self._grace_s, self._clock = READ_GRACE_S, AwakeClock()
        self._folder: Path | None = None
        self._is_cut = False  # a process has died, or is to be killed, in the middle of its work

    def start(self, serial: int) -> Answer[Workload]:
        launcher = self._launcher
        (launcher.tree.scratch / _LAUNCHED_FILE).touch()
        folder = self._folder = launcher.launch(self._while_importing, serial)
        reaper_pid = launcher.tree.reaper_pid
        helpers = {reaper_pid, *launcher.helper_pids}
        self.monitor = Monitor(reaper_pid, self._limit_bytes, self._timeouts, helpers, self._output)
        plan = launcher.briefing.whole_run
        cpus = CpuWatch(os.getpid()) if plan and plan.is_timed else None
        answer = self._collect(admit_to=folder)
        is_disturbed = bool(cpus and cpus.is_disturbed())
        if isinstance(launcher, TargetLauncher):
            (folder / BEGAN_FILE).touch()
        self._readings.append(Reading(self.monitor.usage()))
        answer = self._answer(answer.replies, answer.symptom or self._symptom())
        return replace(answer, is_disturbed=is_disturbed)

    @property
    def is_setting_up(self) -> bool:
        """Whether a script has yet to use a loader, or a TARGET to be built."""
        return not (self._folder and (self._folder / BEGAN_FILE).exists())

    def _while_importing(self) -> None:
        self._launcher.require_starting(self._timeouts)
        self._on_poll(())

    def _admit(self, folder: Path) -> None:
        """Accept new ranks. A later one replaces an earlier, as a script may start its own."""
        while arrival := self._launcher.tree.next_arrival(0 if self._connections else _POLL_S):
            hello, connection = arrival
            assert hello.rank is not None
            self._connections[hello.rank], self._expected_ranks = connection, hello.ranks_on_node
            self.monitor.add(HeartbeatFile(folder, hello.rank))
        if not self._connections:
            self._launcher.require_starting(self._timeouts)

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        self._output_offset, self._readings = self._launcher.tree.output_size(), []
        self.monitor.reset(tolerant=getattr(request, "mode", None) is Mode.TOLERANT)
        for process in self.monitor.processes():
            system.forget_peak(process.pid)
        is_long = isinstance(request, RunEpoch) and request.pauses > 1
        is_timed = isinstance(request, Measure | TimeStep)
        cpus = CpuWatch(os.getpid()) if is_timed or is_long else None
        self._clock = AwakeClock()
        self._send_all(request)
        try:
            answer = self._collect()
        except OutOfTime:
            raise RequestCutShort(self._answer([], None)) from None
        self._clock()
        is_disturbed = cpus and (self._clock.skipped_s or cpus.is_disturbed())
        return replace(answer, is_disturbed=bool(is_disturbed))

    def _send_all(self, message: object) -> None:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):  # a dead rank shows when its reply is read
                connection.send(message)

    def _output(self) -> str:
        return self._launcher.tree.output_since(self._output_offset)

    def _collect(self, admit_to: Path | None = None) -> Answer[Any]:
        replies: dict[int, Any] = {}
        pauses: list[Pause] = []
        while len(replies) < self._expected_ranks:
            if admit_to:
                self._admit(admit_to)
            self._clock()
            for rank, message in self._messages():
                if isinstance(message, Symptom):
                    return self._answer([], message)
                if isinstance(message, Pause) and message.is_alone:
                    self._take_reading([message])
                    self._connections[rank].send("measured")
                elif isinstance(message, Pause):
                    pauses.append(message)
                else:
                    replies[rank] = message
            if len(pauses) == self._expected_ranks:
                self._take_reading(pauses)
                self._send_all("measured")
                pauses = []
            if symptom := self._symptom():
                return self._answer([], symptom)
            if obstacles := self._launcher.files.obstacles:
                obstacles.watch(
                    self._launcher.tree.reaper_pid, self.monitor.memory.latest.host_bytes
                )
            self._on_poll(self.monitor.processes())
        return self._answer([replies[rank] for rank in sorted(replies)], None)

    def keep_watching(self, duration_s: float) -> Answer[Any]:
        """Wait for a symptom, for at most this long."""
        deadline, symptom = time.monotonic() + duration_s, None
        while not symptom and time.monotonic() < deadline:
            reported = (message for _, message in self._messages() if isinstance(message, Symptom))
            symptom = next(reported, None) or self._symptom()
        return self._answer([], symptom)

    def _messages(self) -> Iterator[tuple[int, Any]]:
        ready = wait(list(self._connections.values()), _POLL_S) if self._connections else []
        for rank, connection in list(self._connections.items()):
            if connection in ready:
                yield rank, self._receive(rank)

    def _receive(self, rank: int) -> Any:
        """Return the rank's next message, or a symptom if it has failed or died."""
        monitor = self.monitor
        try:
            message = self._connections[rank].recv()
        except (EOFError, OSError):
            trainer = monitor.trainer(rank)
            return monitor.death(trainer, self._launcher.rank_status(trainer.pid))
        if isinstance(message, Refused):
            error = LoopNotHeld if message.may_be_ours else UsageError
            raise error(message.message, message.remedy, message.user_traceback)
        if not isinstance(message, RankError | ScriptEnded):
            return message
        if isinstance(message, RankError) and is_bystander(message) and len(self._connections) > 1:
            self._connections.pop(rank)
            if symptom := self.keep_watching(_REPORT_S).symptom:  # of the rank at fault
                return symptom
        if bad_sample := monitor.fatal_sample():
            return bad_sample
        if isinstance(self._launcher, ScriptLauncher):  # the built-in loop reports misuse itself
            self._launcher.require_no_misuse(message)
        assert isinstance(message, RankError)
        monitor.usage()  # count the descriptors: the error may not say that they ran out
        return monitor.dead_worker() or message

    def _take_reading(self, pauses: list[Pause]) -> None:
        self.monitor.memory.pinned_bytes = sum(pause.pinned_bytes for pause in pauses)
        self.monitor.memory.queued_bytes = sum(pause.queued_bytes for pause in pauses)
        usage = replace(self.monitor.usage(), device_bytes=max(p.device_bytes for p in pauses))
        names = {pid: name for pause in pauses for pid, name in pause.children.items()}
        helper = self.monitor.memory.growing_helper()
        told = self.monitor.heartbeats[min(self.monitor.heartbeats)].instructions
        reading = Reading(
            usage,
            time.monotonic(),
            sum(pause.reads for pause in pauses),
            epoch=pauses[0].epochs_ended,
            helper=names.get(helper) or system.name(helper) if helper else "",
            loader=told.loader,
            steps=told.steps,
            cpus=self.monitor.cpus(),
        )
        self._readings.append(reading)

    def _symptom(self) -> Symptom | None:
        symptom = self.monitor.symptom()
        if isinstance(symptom, Death) and symptom.status is None:
            return self._with_status(symptom)
        return symptom

    def _with_status(self, death: Death) -> Symptom:
        """Wait for the trainer to report the exit status, which it or a fork server collected."""
        rank, deadline = death.process.rank, time.monotonic() + _WORKER_CHECK_S + _REPORT_S
        while rank in self._connections and time.monotonic() < deadline:
            if wait([self._connections[rank]], _POLL_S):
                message = self._receive(rank)
                return message if isinstance(message, Symptom) else death
            if self.monitor.memory.over_limit(self.monitor.processes()):
                break
        return death

    def _answer(self, replies: list[Any], symptom: Symptom | None) -> Answer[Any]:
        monitor = self.monitor
        if symptom:
            require_space(self._launcher.tree.scratch.parent, TMPDIR_REMEDY)
        if isinstance(symptom, Stall | OverMemory):  # waiting would not help, or would be unsafe
            self._grace_s = 0.0
        self._is_cut |= isinstance(symptom, Death)
        trainers = [file.of(None) for file in monitor.heartbeats.values()]
        told = [file.instructions for _, file in sorted(monitor.heartbeats.items())]
        fatal_sample = monitor.fatal_sample()  # reads the last notes
        return Answer(
            replies,
            self._readings,
            monitor.memory.peak,
            monitor.notes[Fingerprint],
            monitor.notes[BadSample],
            monitor.notes[Load],
            monitor.notes[Lengths],
            monitor.notes[Delivery],
            [step_count_of(file) for _, file in sorted(monitor.heartbeats.items())],
            delivered_batches=min((trainer.batches for trainer in trainers), default=0),
            trainer_reads=sum(trainer.reads for trainer in trainers),
            script=next(reversed(monitor.notes[ScriptReport]), None),
            epoch=max((one.epoch for one in told), default=0),
            steps=max((one.steps for one in told), default=0),
            loader=max((one.loader for one in told), default=0),
            symptom=symptom and (fatal_sample or symptom),
            output=self._output() if symptom else "",
            memory_notes=monitor.memory_notes(),
        )

    def stop_reading(self) -> list[Path]:
        """Return the user's files that a reader which could not finish has open for writing."""
        launcher, tree = self._launcher, self._launcher.tree
        if not tree.is_started:
            return []
        busy = let_reads_finish(tree.scratch, tree.reaper_pid, self._grace_s)
        self._is_cut |= bool(busy) or (not self._connections and tree.exit_status() is None)
        return list(filter(launcher.files.keeps_writes, files_being_written(busy, tree.scratch)))

    def ending(self) -> Ending:
        """Return how things stand, once the readers have stopped and before anything is killed."""
        launcher, tree = self._launcher, self._launcher.tree
        if not (self._folder and launcher.files.obstacles):
            return Ending()
        began_ns, launched_ns = map(
            _changed_ns, (self._folder / BEGAN_FILE, tree.scratch / _LAUNCHED_FILE)
        )
        family, is_script = descendants(tree.reaper_pid), isinstance(launcher, ScriptLauncher)
        return Ending(
            saves_since_ns=began_ns if is_script else None,
            cut_since_ns=(began_ns or launched_ns) if self._is_cut else None,
            held={Path(p): use for one in family for p, use in system.held_files(one.pid).items()},
            restores=is_script,  # for a TARGET, that would cost a new fork server
        )

    def close(self) -> None:
        """Let idle trainers exit by themselves, then end whatever remains."""
        processes = self.monitor.processes() if self._connections else []
        for connection in self._connections.values():
            connection.close()
        idle = [one.pid for one in processes if one.worker is None and one.phase is Phase.IDLE]
        is_reading = any(process.loading for process in processes)
        deadline = time.monotonic() + (0.0 if is_reading else _EXIT_S)
        while any(map(system.is_running, idle)) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._launcher.end_ranks()
        self.unmap()

    def unmap(self) -> None:
        """Let go of the heartbeats, since Windows deletes no file that is mapped."""
        if hasattr(self, "monitor"):
            self.monitor.heartbeats.clear()
