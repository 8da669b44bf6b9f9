"""What every command works with: the loader, the device, and the way to have a step run."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Generator
from typing import Any, TypeVar

from autotune.board import INDEX, NO_INDEX, PHASE, PROGRESS, Phase
from autotune.job import Job
from autotune.protocol import Mark
from autotune.settings import Settings
from autotune.trial.device import Device
from autotune.trial.feed import Feed
from autotune.trial.link import Link
from autotune.trial.novelty import Novelty
from autotune.trial.source import Source
from autotune.trial.tracer import Tracer

ResultT = TypeVar("ResultT")
# Yields each batch that the training loop is to run a step on, and returns a result.
Steps = Generator[Any, None, ResultT]
_WARMING_STEPS = 2


class Rig:
    def __init__(self, job: Job, link: Link, source: Source, device: Device) -> None:
        self.job, self.link, self.source, self.device = job, link, source, device
        self.tracer = Tracer(link.board, None, source.dataset)
        self.feed: Feed | None = None
        self.novelty = Novelty()
        self.accumulation = 1
        self.step_error: BaseException | None = None  # set by the training loop
        self.short_batch: int | None = None  # the size of the batch in the step, if short
        self._steps_by_size: Counter[int | None] = Counter()

    def open(self, settings: Settings) -> Feed:
        """Return a loader with these settings: the open one, if it has them."""
        if self.feed is None or self.feed.settings != settings:
            self.close_feed()
            self.feed = Feed(self.source, settings, self.link.board)
            self.accumulation = self.job.accumulation(settings.batch_size)
        return self.feed

    def close_feed(self) -> None:
        if self.feed:
            self.feed.close()
            self.link.board.expect_workers(0)
        self.feed = None

    def is_warm(self, batch_size: int | None) -> bool:
        return self._steps_by_size[batch_size] > 0

    def has_settled(self, batch_size: int | None) -> bool:
        """Whether the optimizer has stepped twice, and so holds all the memory that it will."""
        return self._steps_by_size[batch_size] >= _WARMING_STEPS * self.accumulation

    def step(self, batch: Any, samples: int, batch_size: int | None) -> Steps[None]:
        is_short = bool(batch_size and samples < batch_size) and self.is_warm(batch_size)
        self.short_batch = samples if is_short else None
        size = samples if is_short else batch_size
        # A new shape may be compiled, or have its kernels chosen, and that is no hang.
        may_compile = "torch._inductor.compile_fx" in sys.modules
        warming = may_compile or self._steps_by_size[size] < _WARMING_STEPS
        words = self.link.words
        words[INDEX], words[PHASE] = NO_INDEX, Phase.WARMING if warming else Phase.STEPPING
        yield batch
        if self.step_error:
            error, self.step_error = self.step_error, None
            raise error
        words[PROGRESS] += 1
        self._steps_by_size[size] += 1
        self.short_batch = None

    def synchronize(self) -> None:
        """Wait for the device. Its errors surface here, and they are the step's."""
        self.link.words[PHASE] = Phase.STEPPING
        self.device.synchronize()

    def mark(self) -> None:
        """Hold still while the supervisor measures memory and descriptors."""
        reads = self.feed.reads() if self.feed else 0
        self.link.send(Mark(reads, self.device.pinned_bytes(), self.device.live_bytes()))
        self.link.receive()
        self.link.words[PROGRESS] += 1
