"""The policy that only watches a script's first steps, and then describes its training loader."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from autotune.core.commands import Options
from autotune.core.errors import exhausted_resource
from autotune.frameworks.argparse import record_parsers
from autotune.inside.driver.device import Device, open_watched_device
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.handles import script_handles
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LoaderState, Step
from autotune.inside.hooks.other_work import announce_trainer, world_size
from autotune.inside.hooks.patches import is_being_spawned
from autotune.inside.hooks.settings import Iterate, TorchLoader, current_settings, length_of
from autotune.inside.hooks.workers import HeartbeatPool, deaths
from autotune.inside.link import Link
from autotune.inside.loader import workload
from autotune.inside.loader.samplers import keep_generators_open
from autotune.inside.script.discovery import Discovery
from autotune.inside.script.own_epochs.iteration import Iteration
from autotune.inside.script.policy import ScriptPolicy, stop_uploads
from autotune.wire.frames import describe
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import Launch
from autotune.wire.replies import RankError, ScriptEnded, ScriptFacts, StepsAlone, Workload

_TIMED_STEPS = 1000  # the latest


class FirstSteps(ScriptPolicy):
    """The loader keeps its own settings, sampler and length. Each node's first rank reports."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._discovery = Discovery(self.job.loader, self.job.hang_timeout)
        self._parsers = record_parsers()
        self._facts: ScriptFacts | None = None
        self._loader: TorchLoader | None = None  # the training loader, once that is known
        self._device: Device | None = None
        self._stepped_at: list[float] = []
        self._steps, self._counts_until, self._reports = 0, 0.0, True

    def on_connect(self, link: Link) -> None:
        self._pool = HeartbeatPool(link.heartbeats, link.heartbeats.add_channel)
        self._reports = self.is_first_on_node
        if not self._reports:
            link.send(None)

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        self._discovery.has_loader = True

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        if is_being_spawned() or state.is_inner:
            self._discovery.has_inner_loader |= state.is_inner
            return own(loader)
        link = self.connect()
        stop_uploads()
        keep_generators_open(loader)
        if not self._facts:
            self._discovery.began(own, loader, state)
        running = Iteration(self._next, loader, state, self._pool)
        with follower.looking_away():
            running.start(own, choose=None)
        link.heartbeat.phase = Phase.STARTING
        return running

    def _next(self, running: Iteration) -> Any:
        self._report_if_known()
        with follower.looking_away():
            item = running.take()
        self.connect().heartbeat.phase = Phase.STARTING
        if item is None:
            self._discovery.ended(running.state.mark)
            raise StopIteration
        if not self._facts:
            with self.ending_if_refused():
                self._discovery.delivered(running.state.mark, item[0])
        return item[0]

    def stepped(self, step: Step) -> None:
        if is_being_spawned():
            return
        link = self.connect()
        link.heartbeat.progress += 1
        self._steps = link.heartbeats.instructions.steps = self._steps + 1
        self._stepped_at = [*self._stepped_at[-_TIMED_STEPS:], time.perf_counter()]
        optimizers.add_backward(max(step.batches.values(), default=0))
        announce_trainer(has_stepped=True)
        if not self._facts:
            self._discovery.stepped(step)
        self._device = self._device or open_watched_device(self._discovery.device)
        if self._reports and self._discovery.is_unfed:
            self._report(self._without_loader())

    def _report_if_known(self) -> None:
        if self._reports and not self._facts:
            self._find_loader(has_ended=False)
        is_counted = optimizers.is_counted or time.monotonic() > self._counts_until
        if self._reports and self._facts and is_counted:
            self._report(self._with_loader())

    def _find_loader(self, has_ended: bool) -> None:
        with self.ending_if_refused():
            found = self._discovery.found(has_ended)
        if found:
            self._facts, self._loader = found
            self._counts_until = time.monotonic() + optimizers.wait_s(self.job.budget)

    def _report(self, found: Workload) -> None:
        if self.job.nnodes == 1:
            self.end(found)
        self._reports = False  # go on, since the other nodes may need a step more
        self.connect().send(found)

    def _with_loader(self) -> Workload:
        assert self._facts and self._loader is not None and self._device
        loader, device = self._loader, self._device.info()
        facts = optimizers.counted_in(self._facts)
        persists = facts.forced_persistence
        own = current_settings(loader)
        own = own if persists is None else own.but(persistent_workers=persists)
        with follower.looking_away():
            batches = length_of(loader)
        options = Options(own, world_size(), facts.accumulation or 1)
        return replace(
            workload.of_process(device),
            **workload.of_loader(loader, facts),
            length=batches * own.batch_size if batches and own.batch_size else None,
            batches=None if own.batch_size else batches,
            has_length=bool(batches),
            has_step=True,
            batch_s=self._step_s,
            can_change_batch_size=bool(own.batch_size),
            forms_batches=bool(own.batch_size),
            own_settings=own.but(pin_memory=own.pin_memory and device.can_pin),
            forced_persistence=persists,
            handles=tuple(script_handles(options, facts.location, self._parsers)),
        )

    @property
    def _step_s(self) -> float | None:
        """The first step is left out, since it may compile or allocate."""
        gaps_s = [later - earlier for earlier, later in pairwise(self._stepped_at)]
        return statistics.fmean(gaps_s[1:] or gaps_s) if gaps_s else None

    def _without_loader(self) -> Workload:
        assert self._device
        peak_bytes = self._device.peak_bytes()
        alone = StepsAlone(self._steps, self._step_s, peak_bytes, optimizers.has_stepped)
        return replace(workload.of_process(self._device.info()), has_step=True, steps_alone=alone)

    def on_end(self) -> object:
        if not self._reports:  # wait for the rank that does
            self.connect().heartbeat.phase = Phase.IDLE
            self.connect().receive()
        if not self._facts:
            self._find_loader(has_ended=True)
        if self._facts:
            return self._with_loader()
        return self._without_loader() if self._steps else ScriptEnded(steps=0)

    def on_error(self, error: BaseException) -> object:
        link, raised = self.connect(), describe(error)
        deaths.note_after(error)
        is_loading = link.heartbeat.phase == Phase.WAITING and exhausted_resource(raised.text)
        phase = Phase.WAITING if is_loading else Phase.STARTING
        return RankError(link.heartbeats.rank, raised, phase)


install = FirstSteps.install
