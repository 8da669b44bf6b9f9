"""What every stage is given: the budget, the Runner that runs the user's code, and the log."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from autotune.core.answers import Answer, Setup
from autotune.core.commands import BatchFlags
from autotune.core.errors import OutOfTime
from autotune.core.events import Listener
from autotune.core.finding import Cause
from autotune.core.record import StoredTrial
from autotune.core.resources import Host, Usage
from autotune.findings.affinity import CpuLog
from autotune.findings.odd_samples import OddLabels
from autotune.monitor.stalls import AwakeClock
from autotune.stages import pace
from autotune.stages.pace import Pace
from autotune.stages.retakes import Retakes
from autotune.tune.estimates import Measurement
from autotune.wire.replies import Workload
from autotune.wire.requests import ReplyT, Request
from autotune.wire.settings import Settings

DEFAULT_BUDGET_S = 600.0
_WIND_DOWN_S = 2.0  # to start Python, end the trial and write the files


class Budget:
    """The stages' only source of time. Unless it is stated, starting and compiling are free."""

    def __init__(
        self,
        budget_s: float | None,
        default_s: float = DEFAULT_BUDGET_S,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._clock = clock or AwakeClock()
        self._started = self._last_tick = self._clock()
        self._is_stated = budget_s is not None
        self._limit_s = budget_s - min(_WIND_DOWN_S, budget_s / 4) if budget_s else default_s
        self._reserve_s = self._free_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._started

    @property
    def left_s(self) -> float:
        return self._limit_s - self._reserve_s - self.charged_s

    @property
    def charged_s(self) -> float:
        """The time so far that counts against the budget."""
        return self.elapsed_s - self._free_s

    def tick(self, is_starting: bool) -> None:
        """Raise ``OutOfTime`` if the budget has ended. The Runner calls this while it waits."""
        now = self._clock()
        if is_starting and not self._is_stated:
            self._free_s += now - self._last_tick
        self._last_tick = now
        if self.left_s <= 0:
            raise OutOfTime

    @contextlib.contextmanager
    def reserving(self, reserve_s: float) -> Iterator[None]:
        """Leave the block early, if need be, so that ``reserve_s`` remain for what follows."""
        self._reserve_s += reserve_s
        try:
            yield
        except OutOfTime:
            pass
        finally:
            self._reserve_s -= reserve_s


class Runner(Protocol):
    """The stages' only way to run the user's code.

    Any call that does may raise ``TrialFailed``, ``UsageError`` or ``OutOfTime``.
    """

    @property
    def host(self) -> Host: ...

    @property
    def throttled_by(self) -> set[str] | None:
        """Why the GPU has lowered its clocks so far, or None if that cannot be read."""

    @property
    def guard_findings(self) -> list[Cause]:
        """What the guards have held back so far, without stopping the job."""

    @property
    def unguarded(self) -> list[str]:
        """What the guards could not see, or have kept from being checked."""

    @property
    def script_batches(self) -> int | None:
        """How many batches a script takes before it ends, if a trial has needed more."""

    def start(self) -> Setup:
        """Build the dataset and model for the first time, and describe them."""

    def only_watch(self) -> None:
        """From the next ``start`` on, only watch the script. It then takes only ``RunScript``."""

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        """Ask every rank, in new processes if the last ones failed or would distort the answer."""

    def restart(self, settings: Settings) -> None:
        """Have processes ready, launched with these settings, in which nothing has run yet."""

    def settings_under(self, command: list[str]) -> Settings | None:
        """Launch the script with another command, and return what its loader then has."""

    def workload_under(self, command: list[str]) -> Workload:
        """The same, but find everything out anew, such as its accumulation."""

    def pass_batch_size(self, flags: BatchFlags, usual_size: int) -> None:
        """From now on, launch the script anew for each batch size, with these flags."""

    def stop(self) -> None:
        """End the current processes, if there are any."""

    def wait_for_quiet(self, max_s: float) -> bool:
        """Wait until other programs leave the CPUs alone, and say whether they have."""

    def pose_as_worker(self) -> None:
        """From now on, make reads without workers look to the dataset as if in a worker."""

    def read_usage(self) -> Usage: ...


class Log:
    """Tells the listener what is happening, and keeps the list of trials for the record."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._stage = listener, ""
        self.doing, self.tell = listener.doing, listener.tell
        self.trials: list[StoredTrial] = []

    def begin(self, stage: str, expected_left_s: float | None = None) -> None:
        self._stage = stage
        self._listener.stage_started(stage, expected_left_s)

    def add_trial(
        self,
        settings: Settings,
        cause: Cause | None,
        measured: Measurement | None = None,
        duration_s: float = 0.0,
    ) -> None:
        outcome = cause.code if cause else "pruned" if measured and measured.is_pruned else "ok"
        rate = round(measured.samples_per_s, 2) if measured else None
        trial = StoredTrial(
            stage=self._stage,
            dataloader=settings.dataloader(),
            env=dict(settings.env),
            outcome=outcome,
            samples_per_s=rate,
            relative_error=round(measured.relative_error, 4) if measured else None,
            duration_s=round(measured.duration_s if measured else duration_s, 2),
        )
        self.trials.append(trial)
        self._listener.trial_ended(settings, outcome, rate)


@dataclass(frozen=True)
class Context:
    runner: Runner
    budget: Budget
    log: Log
    setup: Setup
    odd_labels: OddLabels = field(default_factory=OddLabels)
    pace: Pace = field(default_factory=lambda: pace.PACE)  # read late: tests replace it
    cpus: CpuLog = field(default_factory=CpuLog)
    retakes: Retakes = field(default_factory=Retakes)
    earlier_warning: Cause | None = None  # from the trials, before the script was only watched

    def may_retake(self, duration_s: float) -> bool:
        """Say whether to repeat a disturbed measurement, after waiting for a quiet moment."""
        self.log.doing("other programs take the CPUs: waiting, to measure again")
        times_s = duration_s, self.budget.left_s, self.pace.quiet_wait_s
        return self.retakes.is_worth_it(*times_s, self.runner.wait_for_quiet)

    def started(self) -> Context:
        self.log.doing("importing torch, and building the dataset and model")
        return replace(self, setup=self.runner.start())
