"""The real Runner: it sends each request to a suitable process, and starts as few as it can."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core import placeholders
from autotune.core.answers import Answer, Setup, TrialFailed
from autotune.core.commands import BatchFlags
from autotune.core.errors import GuardRefused, OutOfTime, UsageError
from autotune.core.finding import Cause, Origin, Reach
from autotune.core.job import Job
from autotune.core.record import Record, refusal_record
from autotune.core.resources import Host, Usage
from autotune.findings import held_back
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import diagnose
from autotune.findings.ranks import unequal_steps
from autotune.launch import blame
from autotune.launch.cluster.nodes import Cluster
from autotune.launch.launchers import ScriptFailed, ScriptStopped, require_applied
from autotune.launch.node import Node
from autotune.monitor.neighbours import CpuWatch
from autotune.monitor.nvml import GpuReader, IdleWatch
from autotune.monitor.stalls import is_bystander
from autotune.wire import requests
from autotune.wire.applying import Sought
from autotune.wire.delivery import TrySetEpoch
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import Phase, ProcessState
from autotune.wire.messages import Briefing
from autotune.wire.replies import Fitted, RankError, ScriptFacts, Workload
from autotune.wire.requests import ReplyT, Request
from autotune.wire.script_epochs import RunScript
from autotune.wire.settings import Settings

_QUIET_S = 0.2
_RELAUNCHES = 4  # of a script that ends sooner than it did before
_FEWEST_STEPS = 3  # from which a script's step can be timed
_LONG_START_S = 120.0
_LONG_START = (
    "The script has run for 2 minutes, and has not yet trained on a loader. "
    "That time counts only against a --budget that you give."
)
_NATIVE_TRAFFIC = "what native code and other programs send: this system cannot hold it back"


class ProcessRunner:
    """A Runner. ``first`` gives the environment and the placeholders of the first launch.

    ``on_poll`` is told whether the processes are starting or compiling, and may raise to stop.
    ``typed_env`` holds the variables of the user's file. Every launch gets them, whatever its
    settings say. The stages never see them, so they reach no journal. ``sought`` is what `run`
    would know of the loader that the file is for.
    """

    def __init__(
        self,
        job: Job,
        first: Settings,
        on_poll: Callable[[bool], None],
        live_objects: Path | None = None,
        typed_env: Mapping[str, str] | None = None,
        sought: Sought | None = None,
    ) -> None:
        self._node = (Cluster if job.nnodes > 1 else Node)(job, self._poll)
        self._job, self._on_poll, self._live_objects = job, on_poll, live_objects
        self._typed_env, self._sought = typed_env or {}, sought
        self._first = self._launched = self._with_typed_env(first)
        self._setup: Setup | None = None
        self._facts: ScriptFacts | None = None
        self._gpu: GpuReader | None = None
        self._idle = IdleWatch()
        self._knobs_in_command = placeholders.knobs(job.command)
        self._is_live = self._is_used = self._has_read = self._poses_as_worker = False
        self._stepped_size: int | None = None
        self._batch_flags: BatchFlags | None = None
        self._tell: Callable[[str], None] = lambda _: None
        self._long_start_at = time.monotonic() + _LONG_START_S

    def _with_typed_env(self, settings: Settings) -> Settings:
        return settings.with_env({**dict(settings.env), **self._typed_env})

    def supervise(
        self, work: Callable[[], Record], tell: Callable[[str], None] = lambda _: None
    ) -> Record:
        """Do the work, leave no process behind, and tell any other nodes the result."""
        self._tell = tell
        record = Record(status="inconclusive", notes=["Node 0 was stopped."])
        try:
            if isinstance(self._node, Cluster):
                self._node.meet()
            if not self._job.command:  # start importing torch now, while Optuna is imported here
                self._node.prepare(self._job, self._first, Briefing())
            record = work()
            self.stop()
            if note := self._cut_writes_note():
                record = record.model_copy(update={"notes": [note, *record.notes]})
            return record
        except UsageError as error:
            record = refusal_record("profile", error, self._job)
            raise
        finally:
            self._node.close()
            self._node.network.close()
            if note := self._cut_writes_note():
                tell(note)
            if isinstance(self._node, Cluster):
                self._node.finish(record)

    def _cut_writes_note(self) -> str | None:
        paths, self._node.cut_writes = dict.fromkeys(map(str, self._node.cut_writes)), []
        note = "A process had to be killed while it was writing. Check or delete: {}."
        return note.format(", ".join(paths)) if paths else None

    @property
    def host(self) -> Host:
        return self._node.host

    @property
    def throttled_by(self) -> set[str] | None:
        return self._gpu.throttled_by if self._gpu and self._gpu.is_available else None

    @property
    def guard_findings(self) -> list[Cause]:
        return held_back.warnings(self._node.network.held_back())

    @property
    def unguarded(self) -> list[str]:
        network = self._node.network
        missing = [] if network.sees_native_code else [_NATIVE_TRAFFIC]
        return missing + held_back.not_checked(network.held_back())

    @property
    def script_batches(self) -> int | None:
        return self._facts.max_batches if self._facts else None

    @property
    def _compiles(self) -> bool:
        return self._facts.compiles if self._facts else self._job.compile

    def start(self) -> Setup:
        if not self._setup:
            self._until_it_lasts(partial(self._launch, self._first))
            if self._job.relaunch:
                self.stop()
        assert self._setup is not None
        return self._setup

    def only_watch(self) -> None:
        if self._job.relaunch:
            return
        self.stop()
        self._job = self._job.with_options({"relaunch": True})
        self._setup = self._facts = self._batch_flags = None
        self._knobs_in_command = placeholders.knobs(self._job.command)

    def restart(self, settings: Settings) -> None:
        if self._job.relaunch:  # each request has a launch of its own
            return
        settings, passed = self._with_typed_env(settings), self._knobs_in_command
        if self._is_used or any(getattr(settings, k) != getattr(self._launched, k) for k in passed):
            self.stop()
        self._launch(settings)

    def settings_under(self, command: list[str]) -> Settings | None:
        return self._launch_once(command, self._briefing()).own_settings

    def workload_under(self, command: list[str]) -> Workload:
        try:
            return self._launch_once(command, replace(self._briefing(), facts=None))
        except ScriptStopped as stopped:  # it has only run out of steps, if it knows these
            if not stopped.facts:
                raise
            return self._launch_once(command, replace(self._briefing(), facts=stopped.facts))

    def _launch_once(self, command: list[str], briefing: Briefing) -> Workload:
        self.stop()
        job = self._job.model_copy(update={"command": command})
        try:
            return self._ask(partial(self._start, job, self._first, briefing)).reply
        finally:
            self.stop()

    def pass_batch_size(self, flags: BatchFlags, usual_size: int) -> None:
        self.stop()
        self._batch_flags, self._knobs_in_command = flags, {"batch_size"}
        self._first = self._launched = replace(self._first, batch_size=usual_size)

    def stop(self) -> None:
        self._node.end_session()
        self._is_live = self._is_used = self._has_read = False
        self._stepped_size = None

    def wait_for_quiet(self, max_s: float) -> bool:
        deadline = time.monotonic() + max_s
        while time.monotonic() < deadline:
            cpus = CpuWatch(os.getpid())
            time.sleep(_QUIET_S)
            self._on_poll(False)
            if not cpus.are_others_busy():
                return True
        return False

    def pose_as_worker(self) -> None:
        self._poses_as_worker = True

    def read_usage(self) -> Usage:
        self._launch(self._launched)
        return self._node.read_usage()

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        asked: Any = request
        if settings := getattr(request, "settings", None):
            asked = replace(asked, settings=self._with_typed_env(settings))
        if isinstance(asked, RunScript):
            return self._run_script(asked)
        answer: Answer[ReplyT] = self._until_it_lasts(partial(self._run, asked))
        return answer

    def _until_it_lasts(self, action: Callable[[], Any]) -> Any:
        """Act again if the script ends or is stopped, now knowing how many batches it takes."""
        for _ in range(_RELAUNCHES):
            batches = self.script_batches
            try:
                return action()
            except GuardRefused:
                if self.script_batches == batches:
                    raise
            except ScriptStopped as stopped:
                self.stop()
                if not stopped.facts:
                    raise
                self._facts = stopped.facts
        return action()

    def _run_script(self, request: RunScript) -> Answer[Any]:
        self.stop()
        only_watches = self._job.relaunch or bool(request.until)
        briefing = Briefing(self._facts, request, only_watches=only_watches)
        try:
            return self._ask(partial(self._start_sized, request.settings, briefing), request)
        except ScriptStopped as stopped:
            output, origin = stopped.user_traceback, Origin.TRAINER
            cause = Cause(
                "script-error", stopped.message, stopped.remedy, stack=output, origin=origin
            )
            if isinstance(stopped, ScriptFailed):
                cause = cause.but(symptom=RankError(0, Raised(output, ()), Phase.STARTING))
            raise TrialFailed(cause.but(reach=Reach(0, 0, request.settings, request))) from None
        finally:
            self.stop()

    def _run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        settings: Settings | None = getattr(request, "settings", None)
        has_workers = bool(settings and settings.num_workers)
        ready_step = (
            request if isinstance(request, requests.TimeStep | requests.StepOnLongest) else None
        )
        size = ready_step.batch_size if ready_step else None
        size = settings.batch_size if settings else size
        # Never fork workers from a process that has read: they would inherit its caches and files.
        if (has_workers and self._has_read) or (size and self._is_bound_to_another_size(size)):
            self.stop()
        if ready_step and self.script_batches is not None and self._stepped_size:
            self.stop()  # it needs real steps, and a new launch has all of the script's again
        env = settings.env if settings else self._launched.env
        size = size or self._launched.batch_size
        self._launch(replace(self._first, batch_size=size, env=env))
        if settings or (ready_step and not ready_step.eager):
            self._stepped_size = size
        if not has_workers and not isinstance(request, requests.TryPickling | TrySetEpoch):
            if self._poses_as_worker and not self._has_read:
                self._ask(partial(self._node.run, requests.PoseAsWorker()), request)
            self._has_read = True
        if self._gpu:
            self._gpu.take_utilization()
        answer = self._ask(partial(self._node.run, request), request)
        self._is_used = True
        return replace(
            answer,
            longest_wait_s=self._node.timeouts.longest_wait_s,
            device_utilization=self._gpu.take_utilization() if self._gpu else None,
        )

    def _is_bound_to_another_size(self, size: int) -> bool:
        if "batch_size" in self._knobs_in_command:
            return size != self._launched.batch_size
        # Compile one size per process: a second would get dynamic shapes, unlike the real run.
        # And a script with few steps would have none left to time it.
        is_bound = self._compiles or self.script_batches is not None
        return is_bound and self._stepped_size not in (None, size)

    def _launch(self, settings: Settings) -> None:
        """Start a session, unless one is running with this environment."""
        if self._is_live and self._launched.env == settings.env:
            return
        if self._is_live:
            self.stop()
        started, job = time.monotonic(), self._job
        try:
            answer = self._ask(partial(self._start_sized, settings, self._briefing()))
        except ScriptStopped as stopped:
            self.stop()
            if not (self._setup and self._knobs_in_command):
                raise
            advice = "If the script should accept these values, fix the error shown."
            cause = Cause("model-error", stopped.message, advice, stack=stopped.user_traceback)
            raise TrialFailed(cause) from None
        if isinstance(fitted := answer.replies[0], Fitted):
            # Start again, since the samples that it has read would distort the first timings.
            self._job = job.with_options({"assumed": fitted.assumed})
            self.stop()
            self._launch(settings)
            return
        require_applied(job, settings, answer.reply)
        self._is_live, self._launched = True, settings
        if not self._setup:
            self._adopt(answer.reply)
            usage, start_s = answer.readings[0].usage, time.monotonic() - started
            workloads = tuple(filter(None, answer.replies))  # of a watched script, not every rank's
            others = max(self._idle.utilization(one.device.uuid or "") for one in workloads)
            usage = usage.highest(answer.peak) if answer.reply.steps_alone else usage
            self._setup = Setup(self._job, self.host, workloads, usage, start_s, others)

    def _start_sized(self, settings: Settings, briefing: Briefing) -> Answer[Workload]:
        """Start the job, with the accumulation that goes with this batch size, if it is passed."""
        job, flags, size, facts = self._job, self._batch_flags, settings.batch_size, briefing.facts
        if flags and size and facts:
            job = job.model_copy(update={"command": flags.rewritten(job.script_command, size)})
            facts = facts.accumulating(max(1, flags.step_samples // size))
        elif facts and placeholders.passes_accumulation(job.command):
            facts = facts.accumulating(job.accumulation(size))
        return self._start(job, settings, replace(briefing, facts=facts))

    def _start(self, job: Job, settings: Settings, briefing: Briefing) -> Answer[Workload]:
        self._node.network.begin_launch()
        return self._node.start(job, settings, briefing)

    def _briefing(self) -> Briefing:
        assumed = self._job.assumed.model_dump() if self._job.assumed else None
        objects, only_watches = self._live_objects, self._job.relaunch
        return Briefing(self._facts, None, assumed, objects, self._sought, only_watches)

    def _adopt(self, workload: Workload) -> None:
        """Take in what the first launch has shown: the GPU, and a script's number of ranks."""
        if workload.device.uuid:
            self._gpu = GpuReader(workload.device.uuid)
        if workload.script:
            self._facts = workload.script
            self._is_used = self._has_read = True  # it read batches to find its training loader
            ranks_per_node, own = workload.ranks // self._job.nnodes, workload.own_settings
            if self._compiles and own:
                self._stepped_size = own.batch_size
            if ranks_per_node != self._job.ranks_per_node:
                self._job = self._job.with_options({"nproc_per_node": ranks_per_node})
                self._launched = replace(self._launched, batch_size=own.batch_size if own else None)

    def _ask(self, action: Callable[[], Answer[ReplyT]], request: object = None) -> Answer[ReplyT]:
        """Return the action's answer, or diagnose its symptom and end the processes."""
        try:
            answer = action()
        except OutOfTime:
            self.stop()
            raise
        except UsageError as error:
            held, has_started = self._node.network.held_in_this_launch(), bool(self._setup)
            if refusal := blame.refusal_behind_early_end(held, error, has_started):
                self.stop()
                raise refusal from None
            raise
        if not answer.symptom:
            return answer
        self._require_own_symptom(answer, request)
        settings, epoch = getattr(request, "settings", None), getattr(request, "epoch", None)
        when = Circumstances(self._setup or Setup(self._job, self.host), settings, epoch)
        when = when.in_script_epochs(answer) if isinstance(request, RunScript) else when
        cause = self._unequal_steps(answer) or diagnose(answer, when)
        if self._job.command:
            plan = request if isinstance(request, RunScript) else None
            cause = cause.but(reach=Reach(answer.steps, when.epoch or 0, settings, plan))
        failed = TrialFailed(cause, not self._is_used, answer)
        self._is_used = True
        if not (isinstance(answer.symptom, RankError) and answer.symptom.recovered):
            self.stop()
        raise failed

    def _unequal_steps(self, answer: Answer[Any]) -> Cause | None:
        """A rank that only waits for another, or has lost it, is explained by their steps."""
        if not (self._facts and is_bystander(answer.symptom)):
            return None
        cause = unequal_steps(answer.step_counts, self._facts.iterated_at)
        return cause and cause.but(symptom=answer.symptom, epoch=answer.epoch or None)

    def _require_own_symptom(self, answer: Answer[Any], request: object) -> None:
        """Raise in place of a finding that would blame the job for the network guard's doing."""
        held = self._node.network.held_in_this_launch()
        if not (refusal := blame.refusal_behind_symptom(held, answer, time.monotonic())):
            return
        self.stop()
        is_saving = not (refusal.attempt.sender.reader or isinstance(request, RunScript))
        if self._facts and is_saving and answer.steps >= _FEWEST_STEPS:
            self._facts = replace(self._facts, max_batches=answer.steps)  # keep it from there
        raise refusal

    def _poll(self, processes: Sequence[ProcessState]) -> None:
        is_warming = any(one.worker is None and one.phase is Phase.WARMING for one in processes)
        is_starting = all(one.phase in (Phase.IDLE, Phase.STARTING) for one in processes)
        if is_starting and not self._is_live:
            held, patience_s = self._node.network.held_in_this_launch(), self._job.hang_timeout
            if refusal := blame.refusal_behind_endless_start(held, patience_s):
                raise refusal
        if self._job.command and not self._setup and time.monotonic() > self._long_start_at:
            self._long_start_at = math.inf
            self._tell(_LONG_START)
        self._idle.poll()
        if self._gpu:
            self._gpu.poll()
        self._on_poll(not self._is_live or (self._compiles and is_warming))
