"""The Driver: it holds a rank's loader and device, and has the training loop run steps."""

import statistics
import sys
import time
from collections import Counter, deque
from collections.abc import Generator
from itertools import count
from typing import Any, TypeVar

from autotune.core.job import Job
from autotune.inside import batches, lengths
from autotune.inside.driver.batch_watch import LabelWatch, UnusualBatches
from autotune.inside.driver.culprits import LossWatch
from autotune.inside.driver.device import Device
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.driver.ranks import Ranks, UnevenStreams
from autotune.inside.link import Link
from autotune.inside.loader.base import Loader
from autotune.inside.loader.trial_tracer import trial_tracer
from autotune.wire.heartbeat import NO_INDEX, Mode, Phase
from autotune.wire.replies import Pause, ScriptFacts
from autotune.wire.settings import Settings

ResultT = TypeVar("ResultT")
# Yields each batch that the training loop is to run a step on, and returns a result.
Steps = Generator[Any, None, ResultT]
_WARMING_STEPS = 2
# A GradScaler skips up to 16 steps.
_MIN_TRIES_FOR_OPTIMIZER, _MIN_WAIT_FOR_OPTIMIZER_S = 20, 2.0
_REMEMBERED_BATCHES = 8  # the host may be this far ahead of a kernel that fails


class Driver:
    def __init__(
        self,
        job: Job,
        link: Link,
        loader: Loader,
        device: Device,
        script: ScriptFacts | None = None,
        trains: bool = True,
    ) -> None:
        self.job, self.link, self.loader, self.device = job, link, loader, device
        self.script = script
        self.ranks = Ranks(link.heartbeat)
        is_uneven = self.ranks.differ(loader.length or loader.own_batches or 0)
        self._may_end_unevenly = self.ranks.size > 1 and (loader.splits_itself or is_uneven)
        self.is_outlasting = False  # its epoch was ended for another rank's sake
        self.paused_s = 0.0  # the time that a script has spent on other things than training
        self.tracer = trial_tracer(link.heartbeats, None, loader.dataset)
        self.unusual_batches = UnusualBatches()
        self.labels = LabelWatch(loader, self.tracer)
        self.losses, self.has_step = LossWatch(link.heartbeats.rank, self.warm_up_batches), trains
        self.few_steps: _FewSteps | None = None
        if script and script.max_batches:  # hold back the last, after which it would not ask again
            self.few_steps = _FewSteps(script.max_batches - 1, 2 * script.batches_per_step)
        self.accumulation = 1
        self.kept_workers_cold_s: float | None = None  # their first batch, while they are kept
        self.last_step_s = 0.0
        self.is_timed = False
        self.is_on_ready_batch = False  # and not on the loader's
        self.step_error: BaseException | None = None  # set by the training loop
        self._short_size: int | None = None
        self._steps_since_short = 0
        self._steps_by_size: Counter[int | None] = Counter()
        self.stepped_indices: deque[list[Any]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._stepped_shapes: set[object] = set()
        self._earlier_peak_bytes = 0
        self._has_waited_for_optimizer = not trains
        self._recent_steps_s: deque[float] = deque(maxlen=script.batches_per_step if script else 1)
        optimizers.install()

    @property
    def optimizer_stepped(self) -> bool:
        return optimizers.has_stepped or not self.has_step

    def open(self, settings: Settings) -> None:
        self.loader.open(settings)
        self.accumulation = self.batches_per_step(settings.batch_size)

    def end_kept_workers(self) -> None:
        if self.kept_workers_cold_s is not None:
            self.kept_workers_cold_s = None
            self.loader.close()

    def read_here(self, mode: Mode = Mode.PLAIN, unseeded_reads: int = 0) -> None:
        """End any workers, and prepare to read samples in this process."""
        self.loader.close()
        self.loader.set_mode(mode, unseeded_reads)
        self.loader.set_notes()
        self.link.heartbeats.instructions.locks_reads = self.ranks.size > 1
        self.tracer.begin_epoch()

    def batches_per_step(self, batch_size: int | None) -> int:
        return self.script.step_batches if self.script else self.job.accumulation(batch_size)

    @property
    def warm_up_batches(self) -> int:
        """How many batches it takes to be sure of one step, since a script may fetch ahead."""
        return self.script.batches_per_step + 1 if self.script else 1

    @property
    def has_real_steps(self) -> bool:
        return not self.few_steps or self.few_steps.left > 0

    def now_s(self) -> float:
        return time.perf_counter() - self.paused_s

    def next(self, is_timed: bool = False) -> tuple[Any, int] | None:
        """Return the open loader's next batch and its size, or None at the end of the epoch."""
        item = self.loader.next()
        if self._may_end_unevenly:
            some_ended, some_go_on = self.ranks.any(item is None, item is not None)
            self.is_outlasting = some_ended and item is not None
            if some_ended and self.script:  # its own epochs will show whether its loop copes
                return None
            if some_ended and some_go_on:
                if item is None:
                    raise UnevenStreams
                self.link.receive()  # the supervisor ends the trial
        # Reading labels that are on the device would wait for it.
        if item and not (is_timed and self.labels.is_on and batches.is_on_device(item[0])):
            self.labels.inspect(*item)
        return item

    def is_warm(self, batch_size: int | None) -> bool:
        return self._steps_by_size[batch_size] > 0

    def has_settled(self, batch_size: int | None) -> bool:
        """Whether the optimizer has stepped twice, and so holds all the memory that it will."""
        return self._steps_by_size[batch_size] >= _WARMING_STEPS * self.accumulation

    def step(self, batch: Any, samples: int, batch_size: int | None) -> Steps[None]:
        is_short = bool(batch_size and samples < batch_size) and self.is_warm(batch_size)
        self._steps_since_short = 0 if is_short else self._steps_since_short + 1
        self._short_size = samples if is_short else self._short_size
        size = samples if is_short else batch_size
        # Allow a step on a new shape more time: it may compile, or choose its kernels.
        may_compile = "torch._inductor.compile_fx" in sys.modules
        warming = may_compile or self._steps_by_size[size] < _WARMING_STEPS
        heartbeat = self.link.heartbeat
        heartbeat.index, heartbeat.phase = NO_INDEX, Phase.WARMING if warming else Phase.STEPPING
        self.stepped_indices.append(self.loader.last_indices)
        started, cpu_started, few = self.now_s(), time.process_time(), self.few_steps
        if few and not few.left:
            few.stand_in()
        else:
            yield batch
            self.link.heartbeats.instructions.steps += 1
            if few:
                cpu_s = time.process_time() - cpu_started
                self.device.synchronize()
                few.add(self.now_s() - started, cpu_s)
        self._recent_steps_s.append(self.now_s() - started)  # a script may fetch several first
        self.last_step_s = statistics.fmean(self._recent_steps_s)
        if self.step_error:
            error, self.step_error = self.step_error, None
            raise error
        heartbeat.progress += 1
        self._steps_by_size[size] += 1

    def count_accumulation(self, batch: Any) -> Steps[None]:
        """Repeat a batch until a script's optimizer steps have shown how many each takes."""
        deadline = self.now_s() + optimizers.wait_s(self.job.budget)
        while True:
            is_late = self.now_s() > deadline or batch is None
            is_unknown, is_late = self.ranks.any(not optimizers.is_counted, is_late)
            if is_late or not is_unknown:
                return
            yield from self.step(batches.shallow_copy(batch), 1, None)

    def step_until_optimizer_does(self, batch: Any, samples: int, size: int | None) -> Steps[None]:
        """Repeat a batch until the optimizer has really stepped, and so has allocated its state."""
        if self._has_waited_for_optimizer:
            return
        accumulation, started = self.accumulation, self.now_s()
        self.accumulation = accumulation if self.script else min(2, accumulation)
        for tries in count():
            waited_s = self.now_s() - started
            is_enough = tries >= _MIN_TRIES_FOR_OPTIMIZER and waited_s > _MIN_WAIT_FOR_OPTIMIZER_S
            is_enough &= (
                tries >= _MIN_TRIES_FOR_OPTIMIZER * self.accumulation or not optimizers.exists
            )
            is_late = waited_s > optimizers.wait_s(self.job.budget) or not self.has_real_steps
            if self.ranks.any(self.optimizer_stepped or is_enough or is_late)[0]:
                break
            yield from self.step(batches.shallow_copy(batch), samples, size)
        self.accumulation, self._has_waited_for_optimizer = accumulation, True

    def step_for_peak(self, batch: Any, samples: int, size: int | None) -> Steps[None]:
        """Step, and keep out of the peak what cuDNN takes only to try kernels for a new shape."""
        shapes, before = lengths.shapes(batch), self.device.peak_bytes()
        is_new = before is not None and self.ranks.any(shapes not in self._stepped_shapes)[0]
        if is_new and before is not None:
            self._stepped_shapes.add(shapes)
            for _ in range(self.warm_up_batches):
                yield from self.step(batches.shallow_copy(batch), samples, size)
            self._earlier_peak_bytes = max(self._earlier_peak_bytes, before)
            if not self.ranks.any((self.device.peak_bytes() or 0) > self._earlier_peak_bytes)[0]:
                return
            self.synchronize()
            self.device.release()
        yield from self.step(batch, samples, size)

    def start_peak(self) -> None:
        self.device.release()
        self._earlier_peak_bytes = 0

    def peak_bytes(self) -> int | None:
        peak_bytes = self.device.peak_bytes()
        return peak_bytes and max(peak_bytes, self._earlier_peak_bytes)

    @property
    def short_batch(self) -> int | None:
        """The size of the batch in the step, if it is short. A script may be fetching ahead."""
        lag = self.accumulation if self.script else 0
        return self._short_size if self._steps_since_short <= lag else None

    def synchronize(self) -> None:
        """Wait for the device, as part of the step: the step's errors on a GPU surface here."""
        self.link.heartbeat.phase = Phase.STEPPING
        self.device.synchronize()

    def pause(self) -> None:
        loader, held = self.loader, (self.device.pinned_bytes(), self.device.live_bytes())
        self.link.pause(Pause(loader.epoch_reads(), *held, queued_bytes=loader.queued_bytes()))


class _FewSteps:
    """For a script that would end if it took more than ``real`` batches.

    It gets those, and each later step is replaced by the time that they took.
    """

    def __init__(self, real: int, warming: int) -> None:
        self.left, self._warming = real, warming
        self._times_s: list[tuple[float, float]] = []  # on the clock, and on the CPU

    def add(self, step_s: float, cpu_s: float) -> None:
        self.left -= 1
        self._times_s.append((step_s, cpu_s))

    def stand_in(self) -> None:
        timed = self._times_s[self._warming :] or self._times_s[-1:] or [(0.0, 0.0)]
        step_s, cpu_s = map(statistics.fmean, zip(*timed, strict=True))
        started = time.perf_counter()
        while time.perf_counter() < started + min(step_s, cpu_s):
            time.sleep(0)  # keeps a core busy, but lets the pinning thread run
        time.sleep(max(0.0, started + step_s - time.perf_counter()))
