"""This machine's share of a run: a launcher, and at most one session at a time."""

from pathlib import Path

from autotune.core.answers import Answer
from autotune.core.job import Job
from autotune.core.usage import Usage
from autotune.launch.network.guard import NetworkGuard
from autotune.launch.script_launcher import ScriptLauncher
from autotune.launch.session import Launcher, OnPoll, Session
from autotune.launch.target_launcher import TargetLauncher
from autotune.monitor.limits import read_host
from autotune.monitor.stalls import Timeouts
from autotune.wire.messages import Briefing
from autotune.wire.replies import Workload
from autotune.wire.requests import ReplyT, Request
from autotune.wire.settings import Settings


class Node:
    def __init__(self, job: Job, on_poll: OnPoll) -> None:
        self.host = self.own_host = read_host(job.max_memory)
        self.timeouts = Timeouts.for_job(job)
        self.network = NetworkGuard(job)
        self._on_poll = on_poll
        self._launcher: Launcher | None = None
        self._session: Session | None = None
        self._launches = 0
        self.cut_writes: list[Path] = []  # files that were open for writing in a killed reader

    def prepare(self, job: Job, settings: Settings, briefing: Briefing) -> None:
        """Make a launcher for these settings, unless the last one can be reused."""
        launcher = self._launcher
        if launcher and launcher.is_reusable and launcher.settings.env == settings.env:
            launcher.briefing = briefing
            return
        self.close()
        self._launcher = (ScriptLauncher if job.command else TargetLauncher)(
            job, settings, briefing, self.network
        )

    def start(self, job: Job, settings: Settings, briefing: Briefing) -> Answer[Workload]:
        self.prepare(job, settings, briefing)
        assert self._launcher is not None
        self._launches += 1
        limit_bytes = self.own_host.allowed_bytes
        self._session = Session(self._launcher, limit_bytes, self.timeouts, self._on_poll)
        return self._session.start(self._launches)

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        assert self._session is not None
        return self._session.run(request)

    def read_usage(self) -> Usage:
        assert self._session is not None
        return self._session.monitor.usage()

    def end_session(self) -> None:
        session, self._session = self._session, None
        if session:
            self.cut_writes += session.stop_reading()
            session.close()

    def close(self) -> None:
        launcher, session, self._launcher, self._session = self._launcher, self._session, None, None
        try:
            if session:
                self.cut_writes += session.stop_reading()
                session.unmap()
        finally:
            if launcher:
                launcher.close()
