"""How far a script has come: its epochs, the readings on the way, and when it has to stop."""

import contextlib
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from pathlib import Path
from types import CodeType

from autotune.core.units import MIB
from autotune.inside.driver.device import Device, open_watched_device
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.workers import note
from autotune.inside.link import Link
from autotune.inside.script.own_epochs.timekeeper import Timekeeper
from autotune.wire.files import PLAN_VARIABLE, read_plan
from autotune.wire.frames import is_users_file, running_frames
from autotune.wire.replies import Pause
from autotune.wire.script_epochs import RunScript, ScriptReport
from autotune.wire.times import ScriptTimes

_NAME = re.compile(r"(cur(rent)?_|i_?)?epoch(_?(i|id|idx|index|num|number))?")
WARMING_STEPS = 2
_MIN_EPOCHS, _OVERRUN = 3, 2.0  # allow up to twice the time, to finish three epochs
_EPOCHS_TO_JUDGE, _OVERRUN_TO_JUDGE = 6, 4.0  # a loop that keeps more batches after each epoch
_FIRST_READINGS, _LATER_READINGS = 8, 12
_SPARE_DISK_BYTES = 256 * MIB


class EpochCounter:
    """Follows the loop's own ``epoch`` variable, or else the iterations over the training loader.

    The two differ where a loop takes a fixed number of steps from an endless iterator.
    """

    def __init__(self, in_libraries_too: bool) -> None:
        self.epoch, self._in_libraries_too = 0, in_libraries_too
        self._variable: tuple[CodeType, str, int] | None = None  # and its first value
        self._has_looked = False

    @property
    def has_variable(self) -> bool:
        return self._variable is not None

    def on_iteration(self) -> None:
        if self._variable:
            self._read()
        else:
            self.epoch += 1

    def on_step(self) -> None:
        if not self._has_looked:
            self._has_looked, self.epoch = True, 1
            found = (
                (frame.f_code, name, value)
                for frame in reversed(running_frames())
                if self._in_libraries_too or is_users_file(frame.f_code.co_filename)
                for name, value in frame.f_locals.items()
                if type(value) is int and _NAME.fullmatch(name)
            )
            self._variable = next(found, None)
        self._read()

    def _read(self) -> None:
        if not self._variable:
            return
        code, name, first = self._variable
        frame = next((frame for frame in running_frames() if frame.f_code is code), None)
        if frame and type(value := frame.f_locals.get(name)) is int:
            self.epoch = max(self.epoch, value - first + 1)


def _disk_for_writes(scratch: Path) -> tuple[Path, int]:
    """Return where checkpoints end up, and how much must stay free there."""
    if PLAN_VARIABLE not in os.environ:
        return scratch, _SPARE_DISK_BYTES
    plan = read_plan(os.environ[PLAN_VARIABLE])
    return Path(plan.layer), plan.spared_bytes


def _keeps_ever_more(row: LedgerRow) -> bool:
    kept = [one.batches for one in row.use.kept_by_epoch]
    return len(kept) > 1 and all(before < after for before, after in pairwise(kept))


class ScriptProgress:
    """Only one rank on each node ``reports``. ``rows`` is a live view."""

    def __init__(
        self,
        link: Link,
        plan: RunScript,
        rows: Collection[LedgerRow],
        reports: bool,
        counter: EpochCounter,
        keeper: Timekeeper,
    ) -> None:
        self._link, self._plan, self._rows, self.reports = link, plan, rows, reports
        self._lock = threading.RLock()  # a script may fetch in one thread, and step in another
        self._counter, self._keeper = counter, keeper
        self._times: ScriptTimes | None = None
        self.before_reading: Callable[[int], None] | None = None  # of memory, after that epoch
        self._device: Device | None = None
        self.steps = self._epochs_ended = self._steps_in_ended = self._most_written_bytes = 0
        self.started = self._next_reading_at = math.inf
        self._disk, self._spare_bytes = _disk_for_writes(link.heartbeats.folder)
        self._free_bytes = shutil.disk_usage(self._disk).free
        self._lacks_disk = False
        self.epoch_starts = 0  # if more were made than the script came to

    @property
    def epoch(self) -> int:
        return self._counter.epoch

    def begin_iteration(self) -> None:
        self._counter.on_iteration()

    def add_step(self, device_name: Callable[[], str]) -> None:
        self.steps += 1
        self._link.heartbeats.instructions.steps = self.steps
        self._link.heartbeat.progress += 1
        self._counter.on_step()
        self._device = self._device or open_watched_device(device_name())
        if self.steps <= WARMING_STEPS:
            self._device.release()  # the first steps' peak includes trying out kernels
            self.started = self._next_reading_at = time.perf_counter()

    @property
    def has_run_its_course(self) -> bool:
        if until := self._plan.until:
            return self.steps >= until[0] and self._epochs_ended >= until[1]
        return self._epochs_ended >= self._plan.max_epochs

    def is_over(self) -> bool:
        """Take note if an epoch has ended, and say whether to stop."""
        self._link.heartbeats.instructions.epoch = self._counter.epoch
        with self._lock:
            if self.reports and self.steps and self._counter.epoch - 1 > self._epochs_ended:
                self._end_epoch(self._counter.epoch - 1)
        max_s = self._plan.max_s * (1 if self._epochs_ended >= _MIN_EPOCHS else _OVERRUN)
        if self._epochs_ended < _EPOCHS_TO_JUDGE and any(map(_keeps_ever_more, self._rows)):
            max_s = self._plan.max_s * _OVERRUN_TO_JUDGE
        is_late = time.perf_counter() - self.started > max_s
        return self.reports and (self.has_run_its_course or self._lacks_disk or is_late)

    def _end_epoch(self, number: int) -> None:
        self._epochs_ended, self._steps_in_ended, now = number, self.steps, time.perf_counter()
        if self.before_reading and (number <= _FIRST_READINGS or now >= self._next_reading_at):
            self._next_reading_at = now + self._plan.max_s / _LATER_READINGS
            with follower.ledger.times.leaving_out():
                self.before_reading(number)
                self.note_report()
                self.pause(number)
        # Stop before another epoch's checkpoints could fill the disk.
        before = self._free_bytes
        self._free_bytes = shutil.disk_usage(self._disk).free
        self._most_written_bytes = max(self._most_written_bytes, before - self._free_bytes)
        self._lacks_disk = self._free_bytes < 2 * self._most_written_bytes + self._spare_bytes

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Count this neither as the script's time, nor against the time that it may run."""
        began = time.perf_counter()
        with follower.ledger.times.leaving_out():
            yield
        self.started += time.perf_counter() - began

    def stop_timing(self, has_exited: bool = False) -> None:
        with follower.ledger.times.leaving_out():
            if self._device:
                self._device.synchronize()
        epochs = self._counter.epoch if has_exited else self._epochs_ended
        self._times = self._keeper.times(epochs, has_exited)

    def pause(self, epochs_ended: int = 0) -> None:
        with self._lock:
            if self.reports:
                device = self._device
                held = (device.pinned_bytes(), device.live_bytes()) if device else (0, 0)
                self._link.pause(Pause(0, *held, is_alone=True, epochs_ended=epochs_ended))

    def report(self, has_ended: bool = False, is_waited_for: bool = False) -> ScriptReport:
        """``has_ended`` says that the script has, by itself."""
        epochs, steps = self._epochs_ended, self._steps_in_ended
        if has_ended:
            epochs, steps = self._counter.epoch, self.steps
        return ScriptReport(
            loaders={row.number: row.use for row in self._rows},
            epochs_ended=epochs,
            steps=self.steps,
            epoch_steps=steps / max(1, epochs),
            has_ended=has_ended or self.has_run_its_course,
            is_at_exit=has_ended,
            is_waited_for=is_waited_for,
            counts_epochs=self._counter.has_variable,
            epoch_starts=max(self.epoch_starts, self.epoch),
            lacked_disk=self._lacks_disk,
            device_bytes=self._device.peak_bytes() if self._device else None,
            optimizer_stepped=optimizers.has_stepped,
            times=self._times,
        )

    def note_report(self) -> None:
        """Leave the report so far, since a hang or a crash would prevent the last."""
        if self.reports:
            note(self._link.heartbeats, self.report())
