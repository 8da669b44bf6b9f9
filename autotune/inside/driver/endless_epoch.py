"""Drives a script by holding it inside one epoch, so that its loop runs the steps of every trial.

The process exits inside ``next()``. What the script does between epochs is left to ``whole_run``.
"""

from __future__ import annotations

import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from autotune.core import placeholders
from autotune.core.error_text import exhausted_resource
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.inside.driver import culprits, trainers
from autotune.inside.driver.device import open_script_device
from autotune.inside.driver.driver import Driver
from autotune.inside.driver.script_batches import ScriptBatches
from autotune.inside.driver.script_link import ScriptLink
from autotune.inside.driver.serve import failure, serve
from autotune.inside.hooks.discovery import Discovery, Identity
from autotune.inside.hooks.large_opens import announce_large_opens
from autotune.inside.hooks.patches import install_hooks
from autotune.inside.hooks.settings import TorchLoader, settings_of
from autotune.inside.loader.base import END, Iterate, copy_with, only_groups_indices
from autotune.inside.loader.trial_tracer import TrialTracer
from autotune.inside.loader.wrap import wrap
from autotune.wire.frames import describe, is_at
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import LAUNCH_VARIABLE, Launch
from autotune.wire.replies import RankError, ScriptEnded, ScriptFacts

# What len(loader) reports: frameworks count their steps from it, and a trial needs many.
_PRETENDED_BATCHES = 100_000


def install() -> None:
    """The start-up hook calls this once the script has imported torch."""
    launch: Launch = pickle.loads(Path(os.environ[LAUNCH_VARIABLE]).read_bytes())
    announce_large_opens(launch.folder)
    install_hooks(EndlessEpoch(launch))


class EndlessEpoch:
    def __init__(self, launch: Launch) -> None:
        self._job, self._facts = Job(**launch.job), launch.briefing.facts
        self._script = ScriptLink(launch, self._job.nnodes, self._failure, self._ended)
        self._discovery, self._was_briefed = Discovery(), self._facts is not None
        self.built = self._discovery.built
        self._driver: Driver | None = None
        self._batches: Iterator[Any] = iter(())
        self._last_traced: tuple[TrialTracer, Any] | None = None  # and its dataset
        self._is_serving = False
        self._left_training_at: float | None = None
        self._steps, self._delivered = 0, Counter[Identity]()

    def length(self, own: Callable[..., int], loader: TorchLoader) -> int:
        length = own(loader)
        self._discovery.identity(loader)  # in every launch, since the order of first use counts
        is_training = self._facts and self._discovery.key(loader) == self._facts.loader_key
        pretends = is_training and length and not self._is_serving
        return max(length, _PRETENDED_BATCHES) if pretends else length

    def backward(self, tensors: Any) -> None:
        self._discovery.backward(tensors)
        self._left_training_at, self._script.is_past_backward = None, True
        self._steps += 1
        if self._steps == 1:
            trainers.stop_uploads()
        if self._driver:
            self._driver.losses.add_loss(tensors)

    def iterate(self, own: Iterate, loader: TorchLoader) -> Iterator[Any]:
        if self._is_serving or get_worker_info():  # a loader of ours, or one inside the dataset
            return own(loader)
        batches, identity = _Batches(self.next, loader), self._discovery.identity(loader)
        batches.identity, batches.own_iter = identity, own
        self._discovery.passes[identity] += 1
        if not self._facts:
            batches.own = own(self._traced(loader))
        elif not self._is_training_pass(identity):
            self._left_training_at = self._left_training_at or time.perf_counter()
            batches.own = own(loader)
        return batches

    def _traced(self, loader: TorchLoader) -> TorchLoader:
        """Until the training loader is known, read in this process, where a fault can be named."""
        tracer = TrialTracer(self._script.connect().heartbeats, None, loader.dataset)
        self._last_traced = tracer, loader.dataset
        if loader.worker_init_fn or isinstance(loader.dataset, IterableDataset):
            return loader  # it may not work without its workers
        asked = None if placeholders.knobs(self._job.command) else self._job.batch_size
        own = settings_of(loader, only_groups_indices(loader.batch_sampler))
        return copy_with(loader, own.but(num_workers=0, batch_size=asked and asked.low))

    def _is_training_pass(self, identity: Identity) -> bool:
        facts = self._facts
        if not facts or (identity.key, identity.ordinal) != (facts.loader_key, facts.ordinal):
            return False
        return self._discovery.passes[identity] > facts.earlier_passes

    def _failure(self, error: BaseException) -> object:
        if self._driver:
            return failure(self._driver, error)
        raised, long_sample = describe(error), None
        if self._last_traced and exhausted_resource(raised.text):
            tracer, dataset = self._last_traced
            long_sample = culprits.long_sample(dataset, culprits.whole_numbers(tracer.last_indices))
        rank = self._script.connect().heartbeats.rank
        return RankError(rank, raised, Phase.STARTING, long_sample=long_sample)

    def _ended(self) -> object:
        """Say how many batches the script took, so that the next launch can hold it back."""
        try:
            facts = self._facts or _training_loader(self._discovery, self._job.loader, True)
        except UsageError as error:
            return error.as_reply()
        if not self._was_briefed:  # it saw the true len(loader), which the next launch will not
            return ScriptEnded(self._steps, facts)
        taken = sum(
            n for one, n in self._delivered.items() if facts and one.key == facts.loader_key
        )
        if facts and facts.max_batches:  # sooner than before, as with early stopping
            taken //= 2
        return ScriptEnded(
            self._steps, replace(facts, max_batches=max(1, taken)) if facts else None
        )

    def next(self, batches: _Batches) -> Any:
        try:
            self._facts = self._facts or _training_loader(self._discovery, self._job.loader)
        except UsageError as error:
            self._script.end(error.as_reply())
        batches.is_served = batches.is_served or self._is_training_pass(batches.identity)
        if batches.is_served:
            batches.own = None  # which stops its workers
            batch = self._serve(batches)
            self._delivered[batches.identity] += 1
            self._script.is_past_backward = False
            return batch
        assert batches.own is not None
        link = self._script.link
        if link and not self._facts:
            link.heartbeat.phase = Phase.WAITING
        try:
            batch = next(batches.own)
        except StopIteration:
            self._discovery.ended(batches.identity)
            raise
        finally:
            if link:
                link.heartbeat.progress += 1
                link.heartbeat.phase = link.heartbeat.phase if self._facts else Phase.STARTING
        self._discovery.delivered(batches.identity)
        return batch

    def _serve(self, batches: _Batches) -> Any:
        self._is_serving = True
        if self._driver is None:
            self._driver = self._new_driver(batches.loader, batches.own_iter)
            self._batches = serve(self._driver, has_step=True)
        elif self._left_training_at:
            self._driver.paused_s += time.perf_counter() - self._left_training_at
        self._left_training_at = None
        batch = next(self._batches, END)
        if batch is END:
            os._exit(0)
        self._is_serving = False
        return batch

    def _new_driver(self, template: TorchLoader, own_iter: Iterate) -> Driver:
        assert self._facts is not None
        link, kind = self._script.connect(), self._facts.device
        try:
            device = open_script_device(kind)
            loader = wrap(template, link.heartbeats, iterate=own_iter)
        except UsageError as error:
            self._script.end(error.as_reply())
        is_passed = "batch_size" in placeholders.knobs(self._job.command)
        if is_passed and loader.collates and not loader.forms_batches:
            batching = template.batch_sampler
            first_batch = next(iter(batching or ()), ())
            loader.stated_batch_size = getattr(batching, "batch_size", len(first_batch))
        return Driver(self._job, link, loader, device, self._facts)


def _training_loader(
    discovery: Discovery, wanted: str | None, has_ended: bool = False
) -> ScriptFacts | None:
    """Return the loader to tune, once that is clear. ``wanted`` is the value of --loader."""
    if not (found := discovery.training_loaders(has_ended)):
        return None
    places = ", ".join(loader.location for loader in found)
    if len(found) > 1 and not wanted:
        message = f"The script trains on {len(found)} loaders, built at {places}."
        raise UsageError(message, "Choose one with --loader FILE:LINE.")
    for one, per_step in found.items():
        if not wanted or is_at(one.location, wanted):
            others = tuple(other.key for other in found if other != one)
            uses = (per_step, discovery.earlier_passes.get(one, 0), others)
            facts = ScriptFacts(one.location, one.key, one.ordinal, discovery.device, *uses)
            return replace(facts, mark=one.mark)
    message = f"No training loader is built at {wanted}."
    raise UsageError(message, f"Give --loader one of: {places}.")


class _Batches(ScriptBatches):
    identity: Identity
    own_iter: Iterate
    is_served = False
