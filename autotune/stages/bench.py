"""Runs commands in a suitable process, and replaces the process only when it must."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, TypeVar

from autotune import __version__, protocol
from autotune.board import Phase, Slot
from autotune.decide.diagnosis import Circumstances, diagnose
from autotune.decide.faults import Fault
from autotune.decide.ladder import DEVICE_SHARE
from autotune.errors import OutOfTime
from autotune.evidence import Failure, TrialFault, Usage
from autotune.job import Job
from autotune.measure.launcher import Launcher
from autotune.measure.limits import read_host
from autotune.measure.nvml import GpuMonitor
from autotune.measure.session import Answer, Session
from autotune.measure.watchdog import DEFAULT_HANG_TIMEOUT_S, Patience
from autotune.protocol import Command, ReplyT, Workload
from autotune.records import Limits, Machine
from autotune.settings import Settings
from autotune.stages.clock import Clock

ResultT = TypeVar("ResultT")
_MIN_HANG_TIMEOUT_S = 10.0
_HANG_SHARE_OF_BUDGET = 0.2


class Faulted(Exception):
    def __init__(self, fault: Fault, in_fresh_process: bool, so_far: Answer[Any]) -> None:
        super().__init__(fault.finding.message)
        self.fault, self.in_fresh_process, self.so_far = fault, in_fresh_process, so_far


class Bench:
    def __init__(self, job: Job, clock: Clock, env: Mapping[str, str]) -> None:
        self.job, self.clock = job, clock
        self.host = read_host(job.max_memory)
        # A short budget should still leave time to name a hang.
        floor_s = max(_MIN_HANG_TIMEOUT_S, _HANG_SHARE_OF_BUDGET * (job.budget or float("inf")))
        self.patience = Patience(job.hang_timeout, min(DEFAULT_HANG_TIMEOUT_S, floor_s))
        self.gpu: GpuMonitor | None = None
        self.reads_need_a_worker = False
        self.session_start_s = 0.0
        self.ready_usage = Usage()
        self._workload: Workload | None = None
        self._launcher = Launcher(job, env)
        self._session: Session | None = None
        self._is_used = self._has_read = False
        self._stepped_size: int | None = None

    def __enter__(self) -> Bench:
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        try:
            if kind is None:
                self._end_session()
        finally:
            self._launcher.close()

    @property
    def has_started(self) -> bool:
        return self._workload is not None

    @property
    def workload(self) -> Workload:
        if self._workload is None:
            self._ensure_session(self._launcher.env)
        assert self._workload is not None
        return self._workload

    @property
    def limits(self) -> Limits:
        free_bytes = self._workload.device.free_bytes if self._workload else None
        return Limits(
            host_bytes=self.host.allowed_bytes,
            shm_bytes=self.host.shm_free_bytes,
            device_bytes=free_bytes and int(DEVICE_SHARE * free_bytes),
            open_files=self.host.open_files,
        )

    @property
    def machine(self) -> Machine:
        workload = self._workload
        return Machine(
            device=workload.device.name if workload else None,
            device_bytes=workload.device.total_bytes if workload else None,
            usable_cpus=self.host.cpus,
            host_bytes=self.host.total_bytes,
            shm_bytes=self.host.shm_total_bytes,
            open_files=self.host.open_files,
            versions={"dltune": __version__, **(workload.versions if workload else {})},
        )

    def circumstances(self, settings: Settings | None, epoch: int | None = None) -> Circumstances:
        workload = self._workload
        chosen = settings.multiprocessing_context if settings else None
        return Circumstances(
            settings=settings,
            forks=(chosen or (workload and workload.default_start_method)) == "fork",
            epoch=epoch,
            is_stream=bool(workload and workload.is_stream),
            several_ranks=self.job.ranks > 1,
        )

    def start_afresh(self, settings: Settings) -> None:
        """Have a process ready in which nothing has yet been read or run."""
        if self._is_used:
            self._end_session()
        self._ensure_session(dict(settings.env))

    def read_usage(self) -> Usage:
        return self._ensure_session(self._launcher.env).read_usage()

    def run(self, command: Command[ReplyT]) -> Answer[ReplyT]:
        settings: Settings | None = getattr(command, "settings", None)
        has_workers = bool(settings and settings.num_workers)
        size = command.batch_size if isinstance(command, protocol.TimeStep) else None
        size = settings.batch_size if settings else size
        # A second batch size would be compiled with dynamic shapes, unlike in the real run.
        would_recompile = self.job.compile and size and self._stepped_size not in (None, size)
        # Workers forked after a read would inherit its caches and open handles.
        if (has_workers and self._has_read) or would_recompile:
            self._end_session()
        session = self._ensure_session(dict(settings.env) if settings else self._launcher.env)
        self._stepped_size = size or self._stepped_size
        when = self.circumstances(settings, getattr(command, "epoch", None))
        if not has_workers and not isinstance(command, protocol.TryPickling):
            if self.reads_need_a_worker and not self._has_read:
                self._supervise(session, lambda: session.run(protocol.PoseAsWorker()), when)
            self._has_read = True
        answer = self._supervise(session, lambda: session.run(command), when)
        self._is_used = True
        return answer

    def _ensure_session(self, env: Mapping[str, str]) -> Session:
        if self._session and self._launcher.env == env:
            return self._session
        self._end_session()
        started = time.monotonic()
        if self._launcher.env != env or not self._launcher.is_reusable:
            self._launcher.close()
            self._launcher = Launcher(self.job, env)
        session = Session(self._launcher, self.host.allowed_bytes, self.patience, self._tick)
        self._session = session
        answer = self._supervise(session, session.start, self.circumstances(None))
        self.session_start_s = time.monotonic() - started
        self.ready_usage = answer.marks[0]
        self._workload = self._workload or answer.reply
        if self.gpu is None and answer.reply.device.uuid:
            self.gpu = GpuMonitor(answer.reply.device.uuid)
        return session

    def _supervise(
        self, session: Session, action: Callable[[], ResultT], when: Circumstances
    ) -> ResultT:
        try:
            return action()
        except TrialFault as seen:
            faulted = Faulted(diagnose(seen, when), not self._is_used, session.answer_so_far)
            self._is_used = True
            if not (isinstance(seen.cause, Failure) and seen.cause.failed.recovered):
                self._end_session()
            raise faulted from None
        except OutOfTime:
            self._end_session()
            raise

    def _tick(self, slots: Sequence[Slot]) -> None:
        trainers = [slot.phase for slot in slots if slot.worker is None]
        is_compiling = self.job.compile and Phase.WARMING in trainers
        if self.gpu:
            self.gpu.poll()
        self.clock.tick(is_starting=not slots or Phase.STARTING in trainers or is_compiling)

    def _end_session(self) -> None:
        if self._session:
            self._session.close()
        self._session = self._stepped_size = None
        self._is_used = self._has_read = False
