"""The policy of trials: it holds a script inside one epoch, whose loop runs every trial's steps.

The process exits inside ``next()``. What the script does between epochs is left to own_epochs/.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.core import placeholders
from autotune.core.commands import Options
from autotune.core.errors import LoopNotHeld, exhausted_resource
from autotune.frameworks.argparse import record_parsers
from autotune.inside.batches import shallow_copy
from autotune.inside.checks.setup_mistakes import setup_mistake
from autotune.inside.driver import culprits
from autotune.inside.driver.device import open_script_device
from autotune.inside.driver.driver import Driver
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.guest.applying import apply
from autotune.inside.handles import script_handles
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LoaderState, Step
from autotune.inside.hooks.other_work import announce_trainer
from autotune.inside.hooks.patches import is_being_spawned, new_iterator
from autotune.inside.hooks.settings import Iterate, TorchLoader, current_settings
from autotune.inside.hooks.tracer import ReadWrapper, Tracer
from autotune.inside.loader.base import END, copy_with
from autotune.inside.loader.indexed import IndexedLoader
from autotune.inside.loader.samplers import keep_generators_open
from autotune.inside.loader.trial_tracer import trial_tracer
from autotune.inside.loader.wrap import wrap
from autotune.inside.script.discovery import Discovery
from autotune.inside.script.policy import (
    InnerLoaders,
    ScriptIterator,
    ScriptPolicy,
    has_training_begun,
    own_device,
    stop_uploads,
)
from autotune.inside.serve import failure, serve
from autotune.wire.applying import LoaderMark
from autotune.wire.frames import describe
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import FED_FILE, Launch
from autotune.wire.replies import RankError, ScriptEnded, ScriptFacts

# What len(loader) reports: frameworks count their steps from it, and a trial needs many.
_PRETENDED_BATCHES = 100_000
_EVALUATED_BATCHES = 16  # a count, since ranks must end an evaluation together
_MAIN_GUARD = 'if __name__ == "__main__"'


class EndlessEpoch(ScriptPolicy):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._facts = launch.briefing.facts
        self._discovery = Discovery(self.job.loader, self.job.hang_timeout)
        self._parsers = record_parsers()
        self._driver: Driver | None = None
        self._batches: Iterator[Any] = iter(())
        self._first_reads: Tracer | None = None  # the latest
        self._left_training_at: float | None = None
        self._steps, self._delivered = 0, 0
        self._spare_batches: dict[LoaderMark, Any] = {}  # to count the accumulation with

    def built(self, loader: TorchLoader, state: LoaderState) -> None:
        self._discovery.has_loader = True
        if state.other is not None and follower.is_paused:  # in a trial's read of the dataset
            apply(self.sought.others[state.other].wishes, loader, state)

    def length(self, own: Callable[..., int], loader: TorchLoader, state: LoaderState) -> int:
        length, facts = own(loader), self._facts
        is_training = facts and (state.mark == facts.mark or state.key == facts.loader_key)
        return max(length, _PRETENDED_BATCHES) if is_training and length else length

    def stepped(self, step: Step) -> None:
        if is_being_spawned():
            raise RuntimeError(
                f"each one runs the training again, as it is not under {_MAIN_GUARD}"
            )
        self._left_training_at, self.is_past_backward = None, True
        self._steps += 1
        optimizers.add_backward(max(step.batches.values(), default=0))
        if self._steps == 1:
            announce_trainer(has_stepped=True)
        if not self._facts:
            self._discovery.stepped(step)
            self._require_batches(step)
        if self._driver:
            self._driver.losses.add_loss(step.tensors)

    def _require_batches(self, step: Step) -> None:
        """Trials hand out batches, so each rank's steps must wait for those of its own loader."""
        self.connect()
        fed = self._launch.folder / FED_FILE
        if step.batches:
            fed.touch()
        is_fed_by_another = not follower.ledger.has_stepped and self._steps > 1 and fed.exists()
        if is_fed_by_another:
            self.end(LoopNotHeld("One rank reads the batches of the others.", "").as_reply())
        if self._discovery.is_unfed:
            self.end(LoopNotHeld("No DataLoader feeds its steps.", "").as_reply())

    def iterate(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> Iterator[Any]:
        if is_being_spawned():  # a worker's import of the script reads it
            return own(loader)
        self.apply_if_other(loader, state)
        if state.is_inner:
            self._discovery.has_inner_loader = True
            return own(loader)
        stop_uploads()
        keep_generators_open(loader)
        batches = _Batches(self._next, loader, state)
        batches.own_iter = own
        if not self._facts:
            self._discovery.began(own, loader, state)
            batches.own = own(self._traced(loader))
        elif not self._is_training(state):
            self._left_training_at = self._left_training_at or time.perf_counter()
            batches.own = own(loader)
        return batches

    def _traced(self, loader: TorchLoader) -> TorchLoader:
        """Until the training loader is known, read in this process, where a fault can be named."""
        refuses = partial(_RefusesSetupMistakes, policy=self, loader=loader)
        heartbeats = self.connect().heartbeats
        self._first_reads = trial_tracer(heartbeats, None, loader.dataset, refuses, InnerLoaders)
        if loader.worker_init_fn or isinstance(loader.dataset, IterableDataset):
            return loader  # it may not work without its workers
        asked = None if placeholders.knobs(self.job.command) else self.job.batch_size
        own = current_settings(loader)
        return copy_with(loader, own.but(num_workers=0, batch_size=asked and asked.low))

    def _is_training(self, state: LoaderState) -> bool:
        facts = self._facts
        return bool(facts and state.mark == facts.mark and has_training_begun(facts))

    def on_error(self, error: BaseException) -> object:
        if self._driver:
            return failure(self._driver, error)
        raised, long_sample = describe(error), None
        if (tracer := self._first_reads) and exhausted_resource(raised.text):
            long_sample = culprits.long_sample(tracer.dataset, tracer.indices)
        rank = self.connect().heartbeats.rank
        return RankError(rank, raised, Phase.STARTING, long_sample=long_sample)

    def on_end(self) -> object:
        """Say how many batches the script took, so that the next launch can hold it back."""
        with self.ending_if_refused():
            facts = self._facts or self._found_facts(has_ended=True)
        if not (facts and self._launch.briefing.facts):  # only this launch saw the true length
            return ScriptEnded(self._steps, facts and optimizers.counted_in(facts))
        taken = self._delivered
        if facts.max_batches:  # sooner than before, as with early stopping
            taken //= 2
        return ScriptEnded(self._steps, replace(facts, max_batches=max(1, taken)))

    def _found_facts(self, has_ended: bool) -> ScriptFacts | None:
        found = self._discovery.found(has_ended)
        return found[0] if found else None

    def _next(self, batches: _Batches) -> Any:
        if not self._facts:
            with self.ending_if_refused():
                self._facts = self._found_facts(has_ended=False)
        batches.is_served = batches.is_served or self._is_training(batches.state)
        if not batches.is_served:
            return self._other_next(batches)
        batches.own = None  # which stops its workers
        batch = self.batch_to_skip()
        if batch is END:
            self.offer_for_skipping(batch := self._serve(batches))
        self._delivered += 1
        self.is_past_backward = False
        return batch

    def _other_next(self, batches: _Batches) -> Any:
        """While a trial is timed, a second training loader costs nothing: it is tuned later."""
        if not (self._facts and batches.state.key in self._facts.also_trained_on):
            return self._own_next(batches)
        if batches.latest is END or not (self._driver and self._driver.is_timed):
            batches.latest = self._own_next(batches)
        return shallow_copy(batches.latest)

    def _own_next(self, batches: _Batches) -> Any:
        assert batches.own is not None
        if self._steps and not torch.is_grad_enabled():  # an evaluation, which no trial measures
            batches.evaluated += 1
            if batches.evaluated > _EVALUATED_BATCHES and not self._is_fed_by(batches.state):
                batches.own = iter(())
        link = self.link
        if link and not self._facts:
            link.heartbeat.phase = Phase.WAITING
        try:
            batch = next(batches.own)
            if not self._facts:
                with self.ending_if_refused():
                    self._discovery.delivered(batches.state.mark, batch)
                if self._steps and not optimizers.is_counted:
                    self._spare_batches[batches.state.mark] = shallow_copy(batch)
            return batch
        except StopIteration:
            self._discovery.ended(batches.state.mark)
            raise
        finally:
            if link:
                link.heartbeat.progress += 1
                link.heartbeat.phase = link.heartbeat.phase if self._facts else Phase.STARTING

    def _is_fed_by(self, state: LoaderState) -> bool:
        """A script may fetch its training batches under no_grad too."""
        is_known = self._facts and state.key in self._facts.also_trained_on
        return bool(is_known or follower.ledger.waiting[state.mark] < _EVALUATED_BATCHES)

    def _serve(self, batches: _Batches) -> Any:
        follower.is_paused = True
        if self._driver is None:
            self._driver = self._new_driver(batches.loader, batches.own_iter)
            self._batches = self._served(self._driver)
        elif self._left_training_at:
            self._driver.paused_s += time.perf_counter() - self._left_training_at
        self._left_training_at = None
        batch = next(self._batches, END)
        if batch is END:
            os._exit(0)
        follower.is_paused = False
        return batch

    def _served(self, driver: Driver) -> Iterator[Any]:
        assert self._facts is not None
        if not self._launch.briefing.facts:
            spare, self._spare_batches = self._spare_batches.get(self._facts.mark), {}
            yield from driver.count_accumulation(spare)
            del spare
            driver.script = self._facts = optimizers.counted_in(self._facts)
        facts = self._facts
        options = Options(driver.loader.own_settings(), driver.ranks.size, facts.accumulation or 1)
        yield from serve(driver, True, script_handles(options, facts.location, self._parsers))

    def _new_driver(self, template: TorchLoader, own_iter: Iterate) -> Driver:
        assert self._facts is not None
        link = self.connect()
        with self.ending_if_refused():
            device = open_script_device(own_device(self._facts))
            iterate = DataLoader.__iter__ if own_iter is new_iterator else own_iter
            loader = wrap(template, link.heartbeats, iterate=iterate)
        if isinstance(loader, IndexedLoader):
            loader.let_sampler_run_out()
        is_passed = "batch_size" in placeholders.knobs(self.job.command)
        if is_passed and loader.collates and not loader.forms_batches:
            batching = template.batch_sampler
            first_batch = next(iter(batching or ()), ())
            loader.stated_batch_size = getattr(batching, "batch_size", len(first_batch))
        with self.ending_if_refused():
            return Driver(self.job, link, loader, device, self._facts)


class _RefusesSetupMistakes(ReadWrapper):
    """Refuses a script whose samples all fail, before one of them is blamed."""

    def __init__(self, tracer: Tracer, policy: ScriptPolicy, loader: TorchLoader) -> None:
        super().__init__(tracer)
        self._policy, self._loader = policy, loader
        self._has_looked = isinstance(loader.dataset, IterableDataset)

    def before_error(self) -> None:
        if not (self._has_looked or get_worker_info()):
            self._has_looked = True
            if mistake := setup_mistake(self._policy.job, self._loader, self.tracer.heartbeat):
                self._policy.end(mistake.as_reply())


class _Batches(ScriptIterator):
    own_iter: Iterate
    is_served = False
    evaluated = 0  # batches
    latest: Any = END


install = EndlessEpoch.install
