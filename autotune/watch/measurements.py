"""Measuring a real run's rate and resources, and the warnings that follow from them."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autotune.core.answers import Setup
from autotune.core.finding import Cause, Finding
from autotune.core.record import Limits, Measured, TimeShares
from autotune.core.resources import HOST_MEMORY, Reading, Usage
from autotune.core.units import format_rate, format_size
from autotune.findings.affinity import CpuLog
from autotune.monitor.cpus import read_cpus
from autotune.monitor.limits import SHM, free_bytes, tasks_on_node
from autotune.monitor.memory import TreeMemory
from autotune.monitor.system import system
from autotune.watch.forecast import Moment, Timeline, forecasts, last_readings
from autotune.watch.log import RunLog
from autotune.watch.trainers import TrainerReader
from autotune.wire.heartbeat import ProcessState
from autotune.wire.real_run import TIME_COUNTERS, Counters

_WINDOW_S, _WINDOW_BATCHES = 5.0, 4  # a window has at least both
# Every window must be slow, so that one checkpoint, compilation or suspension does not count.
_WINDOWS, _SLOW_SHARE, _RECOVERED_SHARE = 3, 0.65, 0.85
_READINGS_PER_FORECAST = 4
_CPU_CHECK_EVERY = 16  # readings, after as many at the start
# A forecast is printed again once the time left has fallen to a quarter, but not under a minute.
_REPEAT_SHARE, _MIN_REPEAT_S = 0.25, 60.0
_NEAR_LIMIT_SHARE = 0.9


class Training(NamedTuple):
    """One rank's batches from its training loader, and the time that they took."""

    batches: float = 0
    samples: float = 0
    wait_s: float = 0
    step_s: float = 0

    def since(self, earlier: Training) -> Training:
        return Training(*(a - b for a, b in zip(self, earlier, strict=True)))

    @property
    def samples_per_s(self) -> float:
        return self.samples / max(self.wait_s + self.step_s, 1e-9)


class SlowdownWatch:
    def __init__(self, tuned: Measured, ranks: int) -> None:
        assert tuned.samples_per_s
        self._ranks, self._tuned_per_s = ranks, tuned.samples_per_s / ranks
        self._tuned_wait_share = tuned.data_wait_share or 0.0
        self._start: Training | None = None
        self._windows: deque[Training] = deque(maxlen=_WINDOWS)
        self._is_slow = False

    def add(self, so_far: Training) -> Finding | None:
        """Return a finding when a slow spell begins."""
        if self._start is None or so_far.batches < self._start.batches:
            self._start = so_far if so_far.batches >= _WINDOW_BATCHES else None  # past warm-up
            return None
        window = so_far.since(self._start)
        if window.batches < _WINDOW_BATCHES or window.wait_s + window.step_s < _WINDOW_S:
            return None
        self._start = so_far
        self._windows.append(window)
        shares = [one.samples_per_s / self._tuned_per_s for one in self._windows]
        if min(shares) >= _RECOVERED_SHARE:
            self._is_slow = False
        if self._is_slow or len(shares) < _WINDOWS or max(shares) > _SLOW_SHARE:
            return None
        self._is_slow = True
        by_rate = sorted(self._windows, key=lambda one: one.samples_per_s)
        return self._finding(by_rate[_WINDOWS // 2])

    def _finding(self, window: Training) -> Finding:
        tuned_ms = 1000 * window.samples / window.batches / self._tuned_per_s
        tuned_wait_ms = tuned_ms * self._tuned_wait_share
        tuned_step_ms = tuned_ms - tuned_wait_ms
        wait_ms, step_ms = (1000 * s / window.batches for s in (window.wait_s, window.step_s))
        if wait_ms - tuned_wait_ms > step_ms - tuned_step_ms:
            what, now_ms, was_ms = "loader has slowed: each step waits", wait_ms, tuned_wait_ms
            remedy = "Look at the storage, and at what else uses this host's CPUs."
        else:
            what, now_ms, was_ms = "step has slowed: it takes", step_ms, tuned_step_ms
            remedy = "Look at what else uses the device, at throttling, and at logging in the loop."
        now, tuned = (self._ranks * n for n in (window.samples_per_s, self._tuned_per_s))
        message = (
            f"Training runs at {format_rate(now)} samples/s, which is {now / tuned:.0%} of the "
            f"tuned {format_rate(tuned)}. The {what} {now_ms:,.0f} ms, up from {was_ms:,.0f} ms."
        )
        return Cause("slowdown", message, remedy, severity="warning").finding()


def _training(counts: Counters) -> Training:
    return Training(counts.batches, counts.samples, counts.wait_ns / 1e9, counts.step_ns / 1e9)


def _with_training_first(trainer: TrainerReader) -> list[ProcessState]:
    """Give the training loader the tuned one's number, where no loader is tuned."""
    training = min((number for number, use in trainer.loaders.items() if use.trains), default=0)
    processes = trainer.with_workers()
    return [replace(one, loader=0) if one.loader == training else one for one in processes]


def _position(counters: Counters) -> float:
    """Return how many epochs lie behind, with the share of this one where its length is known."""
    done = counters.epoch_batches and counters.batches_in_epoch / counters.epoch_batches
    return max(0, counters.epoch - 1) + min(done, 0.999)


class Measurements:
    def __init__(self, setup: Setup, root_pid: int, log: RunLog) -> None:
        self._job, self._log, host = setup.job, log, setup.host
        self._setup, self.cpus = setup, CpuLog()
        self.memory = TreeMemory(root_pid, (), host.allowed_bytes)
        self.limits = Limits(host_bytes=host.allowed_bytes, shm_bytes=host.shm_free_bytes)
        self.timeline, self.peak, self._readings = Timeline(), Usage(), 0
        self.latest = Usage()
        self.epoch = self.samples = self._gone_samples = 0
        self.tuned_samples_per_s: float | None = None
        self._slowdown: SlowdownWatch | None = None
        self._slowest, self._ranks = Training(), 1
        self.time_shares: TimeShares | None = None
        self._told_left_s: dict[str, float] = {}

    def expect(self, tuned: Measured, ranks: int) -> None:
        self.tuned_samples_per_s = tuned.samples_per_s
        self._slowdown = SlowdownWatch(tuned, ranks) if tuned.samples_per_s else None

    def trainer_has_gone(self, trainer: TrainerReader) -> None:
        counters = trainer.counters
        self._gone_samples += counters.samples
        self.samples = max(self.samples, self._gone_samples)
        self.epoch = max(self.epoch, counters.epoch)
        if counters.batches >= self._slowest.batches:
            self._go_by(counters)

    def _go_by(self, counters: Counters) -> None:
        self._slowest, self._ranks = _training(counters), counters.ranks
        parts = (getattr(counters, name) for name in TIME_COUNTERS)
        self.time_shares = None if counters.is_in_thread else TimeShares.of(*parts)

    def read(self, time_s: float, trainers: Sequence[TrainerReader]) -> None:
        if not self._readings:
            self.memory.count_libraries()
        self._readings += 1
        usage = self.memory.estimate([p for one in trainers for p in one.with_workers()])
        self.latest, self.peak = usage, self.peak.highest(usage)
        # The others wait for a rank with a slow loader in their step, so go by that rank.
        counters = max((one.counters for one in trainers), key=lambda one: one.wait_ns)
        self._go_by(counters)
        self.epoch = counters.epoch
        self.samples = self._gone_samples + sum(one.counters.samples for one in trainers)
        wait_s = self._wait_s(time_s, trainers)
        self.timeline.add(Moment(time_s, _position(counters), self.samples, wait_s, usage))
        if self._slowdown and (finding := self._slowdown.add(self._slowest)):
            self._log.add(finding.but(epoch=self.epoch))
        self._warn_if_over_the_limit(usage)
        if self._readings < _CPU_CHECK_EVERY or self._readings % _CPU_CHECK_EVERY == 0:
            self._check_cpus(trainers, usage)
        if self._readings % _READINGS_PER_FORECAST == 1:
            self._read_limits(trainers[0].pid, usage)
            self._forecast(self._planned_epochs(counters))

    def _check_cpus(self, trainers: Sequence[TrainerReader], usage: Usage) -> None:
        processes = [process for one in trainers for process in _with_training_first(one)]
        self.cpus.add(None, [Reading(usage, cpus=read_cpus(processes))], self._setup)
        if cause := self.cpus.cause(self._setup):
            self._log.add(cause.finding(), "affinity")

    def _wait_s(self, time_s: float, trainers: Sequence[TrainerReader]) -> float:
        """Return the time spent waiting for data. A trainer counts a wait only once it ends."""
        last = (self.timeline.moments or [Moment(time_s)])[-1]
        is_waiting = any(use and use.trains for one in trainers for use in one.awaited_loaders())
        ongoing_s = time_s - last.time_s if is_waiting and self.samples == last.samples else 0
        return max(self._slowest.wait_s, last.wait_s + ongoing_s)

    def _warn_if_over_the_limit(self, usage: Usage) -> None:
        if self._job.max_memory and usage.host_bytes > self._job.max_memory:
            held, limit = format_size(usage.host_bytes), format_size(self._job.max_memory)
            message = f"The run holds {held} of host memory, over its limit of {limit}."
            finding = Cause(
                "host-memory", message, HOST_MEMORY.remedy, severity="warning"
            ).finding()
            self._log.add(finding.but(epoch=self.epoch), "over the limit")

    def _read_limits(self, pid: int, usage: Usage) -> None:
        changes = {"open_files": system.descriptor_limit(pid)}
        if (tasks := tasks_on_node(os.environ)) > 1 and not self._job.max_memory:
            changes["host_bytes"] = usage.host_bytes + free_bytes() // tasks
        if self.limits.shm_bytes:  # others share it
            changes["shm_bytes"] = usage.shm_bytes + shutil.disk_usage(SHM).free // tasks
        self.limits = self.limits.model_copy(update=changes)

    def _planned_epochs(self, counters: Counters) -> float | None:
        """Return the run's length, if it was given and the run has not gone beyond it."""
        job, planned = self._job, None
        if job.max_steps and counters.epoch_batches:
            accumulation = job.accumulation(counters.samples // max(1, counters.batches))
            planned = 1 + job.max_steps * accumulation / counters.epoch_batches
        elif "epochs" in job.model_fields_set:
            planned = job.epochs
        return planned if planned and self.epoch <= planned else None

    def _forecast(self, planned_epochs: float | None) -> None:
        for one in forecasts(self.timeline.moments, self.limits, planned_epochs):
            told_s = self._told_left_s.get(one.resource)
            is_news = told_s is None or max(one.left_s, _MIN_REPEAT_S) < _REPEAT_SHARE * told_s
            self._log.revise(one.resource, one.finding, tells=is_news)
            if is_news:
                self._told_left_s[one.resource] = one.left_s

    def last_memory(self) -> tuple[str, bool]:
        """Describe the last readings, and say whether they were near the limit."""
        moments, limit_bytes = self.timeline.moments, self.limits.host_bytes or 0
        is_near = bool(moments) and moments[-1].usage.host_bytes > _NEAR_LIMIT_SHARE * limit_bytes
        return last_readings(moments, limit_bytes).strip(), is_near

    def measured(self) -> Measured:
        """The rate is that of the training alone, over all ranks."""
        work, peaks = self._slowest, {name: n or None for name, n in self.peak.figures().items()}
        busy_s = work.wait_s + work.step_s
        return Measured(
            samples_per_s=round(self._ranks * work.samples_per_s, 1) if work.step_s else None,
            data_wait_share=round(work.wait_s / busy_s, 3) if work.step_s else None,
            **peaks,
        )
