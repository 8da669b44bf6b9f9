"""Peaks and growth against the limits: when a limit is reached, and the words for that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from autotune.core.answers import Setup
from autotune.core.finding import Cause, Origin, loader_name
from autotune.core.record import Limits
from autotune.core.resources import HOST_MEMORY, RESOURCES, Owner, Resource, Usage
from autotune.core.units import format_size
from autotune.findings.holders import Filling
from autotune.wire.script_epochs import LoaderUse

_NEVER, _HALVINGS = 1e12, 80
_FAR_EPOCH = 1_000_000
_SAMPLER_REMEDY = (
    "No loader setting frees that. Shuffle shards or blocks, or draw with "
    "RandomSampler(replacement=True), which keeps no list. Or allow more memory."
)


class Per(Enum):
    """What a resource grows with. Each value is how a message says so."""

    READ = "for each sample, even one that was read before"
    READ_IN_AN_EPOCH = "for each sample, until the script frees it at the epoch's end"
    NEW_SAMPLE = "for each new sample, like a cache. It was still growing when the check ended"
    READ_UNTIL_FULL = "for each sample, until a buffer is full"
    NEW_SAMPLE_UNTIL_FULL = "for each new sample, until a buffer or a cache is full"
    COPIED_SAMPLE = (
        "for each new sample, through copy-on-read: reading a Python object changes its reference "
        "count, so each forked worker copies its page"
    )
    EPOCH = "in each epoch"
    BATCH = "for each batch of {loader}"
    KEPT_BATCH = f"{BATCH}. The training loop keeps them{{holder}} from one epoch to the next"
    KEPT_BATCH_IN_AN_EPOCH = f"{BATCH}. The training loop keeps a whole epoch of them{{holder}}"
    MINUTE = "a minute"


LOOP_REMEDY = (
    "Find what the loop keeps of each step, such as a batch, a loss without .item() or a metric "
    "that is never reset."
)
_CLONE_REMEDY = (
    "Keep less, or clone what is kept (tensor.clone()): a tensor from a worker holds its shared "
    "memory and a descriptor for as long as it lives."
)
_REMEDIES: dict[Owner | Per | None, str] = {  # the owner's comes first
    Owner.HELPER: "Bound what the dataset or the loop sends to that process, and close pools and "
    "managers that are done. No loader setting frees it.",
    Owner.OTHER_WORKERS: "Find what that dataset keeps of each read, or let its workers restart.",
    Per.READ: "Find what is kept after each read or step, such as a list that is appended to or a "
    "file that is never closed. Workers that do not persist free theirs every epoch.",
    Per.READ_IN_AN_EPOCH: "Keep less of each step, or reduce what is kept as the epoch goes.",
    Per.NEW_SAMPLE: "Bound the cache, or use fewer workers: each keeps its own. If it does level "
    "off beyond the samples read here, `dltune check --full` will show that.",
    Per.COPIED_SAMPLE: "Keep the dataset's lists and dicts in NumPy arrays, tensors or Arrow "
    "tables, which have no reference counts, or use fewer workers.",
    Per.EPOCH: "Find what each epoch opens or allocates and never frees, such as files, figures or "
    "stored outputs.",
    Per.BATCH: LOOP_REMEDY,
    Per.KEPT_BATCH: _CLONE_REMEDY,
    Per.KEPT_BATCH_IN_AN_EPOCH: _CLONE_REMEDY,
}


@dataclass(frozen=True)
class GrowthBound:
    """What a growth is predicted to have added, in all readers, once its holders are full."""

    full_bytes: float
    with_gaps_bytes: float  # at worst, when they have dropped entries for a while
    reads_to_full: float  # that are still to come
    is_sure: bool  # that they do stop there


@dataclass(frozen=True)
class Growth:
    resource: Resource
    owner: Owner | None
    rate: float
    per: Per
    helper: str = ""  # the name of the helper process that has grown most
    loader: LoaderUse | None = None  # whose batches it grows with
    filling: Filling | None = None  # what holds it, in a dataset or a stream
    bound: GrowthBound | None = None

    @property
    def field(self) -> str:
        """The field of Usage that grows."""
        return (self.owner and self.resource.owners.get(self.owner)) or self.resource.usage_field

    def cause(self, outlook: str, advice: str | None = None, **known: Any) -> Cause:
        """``outlook`` says where it leads. ``advice`` replaces the usual remedy."""
        resource, use = self.resource, self.loader
        what = f"The number of {resource.name}" if resource.is_count else resource.name.capitalize()
        if self.owner:
            what += f" in {self.owner.value}"
        if self.owner is Owner.HELPER and self.helper:
            what += f" ({self.helper})"
        holder = f" in `{use.holder}`" if use and use.holder else ""
        grows_with = self.per.value.format(loader=use and loader_name(use), holder=holder)
        what += f" grows by {resource.shown(self.rate)} {grows_with}. {outlook}"
        if self.filling:
            what += f" {self.filling.sentence}"
            known["location"] = self.filling.holder.location
            if self.bound or self.filling.holder.shuffles:
                advice = self.filling.advice
        advice = advice or _REMEDIES.get(self.owner) or _REMEDIES[self.per]
        # What has a bound is no growth to be stopped. It only needs more memory than there is.
        return Cause(resource.code if self.bound else "growth", what, advice, **known)

    def reaching(self, limit: int, when: str) -> str:
        return f"It reaches the limit of {self.resource.shown(limit)} {when}."


@dataclass(frozen=True)
class Rise:
    """A growth as it will go on in the real run. Time is in epochs, or in any other one unit."""

    growth: Growth
    times: float  # how often it grows by its rate in an epoch
    lasts: float = math.inf  # epochs, after which it grows no more
    # Each of these keeps every sample that it has read, and a shuffle deals it others each epoch.
    readers: int = 1
    most: float = math.inf

    def added_by(self, epoch: float) -> float:
        epochs = min(epoch, self.lasts)
        if self.readers > 1:
            epochs = self.readers * (1 - (1 - 1 / self.readers) ** epoch)
        return min(self.most, self.growth.rate * self.times * epochs)


def time_to_fill(room: float, rises: Sequence[Rise]) -> float:
    """Return when the rises together have added more than ``room``, which may be never."""

    def is_full(time: float) -> bool:
        return sum(rise.added_by(time) for rise in rises) > room

    if not is_full(_NEVER):
        return math.inf
    early, late = 0.0, _NEVER
    for _ in range(_HALVINGS):
        middle = (early + late) / 2
        early, late = (early, middle) if is_full(middle) else (middle, late)
    return late


@dataclass(frozen=True)
class Horizon:
    """The length of the planned run."""

    epochs: float
    steps: int | None = None  # if that is how it was given

    def when(self, epoch: int) -> str:
        if not self.steps:
            return f"in epoch {epoch:,}, of {self.epochs:,.0f} planned"
        step = math.ceil(epoch * self.steps / self.epochs)
        return f"in epoch {epoch:,}, by step {step:,} of {self.steps:,} planned"


@dataclass(frozen=True)
class Projection:
    """Extends rises from ``start``: the usage with full queues, before anything has grown."""

    rises: Sequence[Rise]
    start: Usage
    limits: Limits
    horizon: Horizon
    seen_peak: Usage = field(default_factory=Usage)  # no prediction is lower

    def used(self, resource: Resource, epoch: float) -> int:
        added = sum(one.added_by(epoch) for one in self.rises if one.growth.resource is resource)
        return max(int(resource.peak(self.start) + added), resource.peak(self.seen_peak))

    def times_to_limit(self, growth: Growth) -> float:
        """Return how often it can grow by its rate, all alone."""
        limit = growth.resource.limit(self.limits) or math.inf
        return max(0, limit - growth.resource.peak(self.start)) / growth.rate

    def time_to_limit(self, rise: Rise) -> float:
        """Return the epochs until it reaches the limit, with the other rises that share that."""
        resource = rise.growth.resource
        if not (limit := resource.limit(self.limits)):
            return math.inf
        if resource.is_count:
            time = time_to_fill(limit - getattr(self.start, rise.growth.field), [rise])
        else:
            sharing = [one for one in self.rises if one.growth.resource is resource]
            time = time_to_fill(limit - resource.peak(self.start), sharing)
        return time if time <= max(_FAR_EPOCH, self.horizon.epochs) else math.inf

    def is_fatal(self, rise: Rise) -> bool:
        return self.time_to_limit(rise) <= self.horizon.epochs

    def is_notable(self, rise: Rise) -> bool:
        return rise.added_by(self.horizon.epochs) >= rise.growth.resource.floors.notable

    def cause(self, rise: Rise, **known: Any) -> Cause:
        """It is an error if the planned run reaches the limit, and otherwise a warning."""
        growth, time = rise.growth, self.time_to_limit(rise)
        limit, epoch = growth.resource.limit(self.limits), None
        outlook = "It stays under the limit."
        if limit and time < math.inf:
            epoch = math.ceil(time)
            outlook = growth.reaching(limit, self.horizon.when(epoch))
        if not rise.times:
            outlook = "The epoch's length is unknown: give --steps-per-epoch to project this."
            if limit:
                samples = float(f"{self.times_to_limit(growth):.2g}")
                reached = growth.reaching(limit, f"after about {samples:,.0f} samples")
                outlook = f"{reached} {outlook}"
        severity = "error" if self.is_fatal(rise) else "warning"
        return growth.cause(outlook, severity=severity, epoch=epoch, **known)


def over_limits(peak: Usage, setup: Setup) -> Iterator[Cause]:
    """Name each peak over its limit, so that no verdict contradicts the figures beside it."""
    for resource in RESOURCES.values():
        used, limit = resource.peak(peak), resource.limit(setup.shown_limits)
        if limit and used > limit:
            needed = f"{resource.shown(used)}{'' if resource.is_count else ' of'} {resource.name}"
            what = f"The run needs {needed}, over its limit of {resource.shown(limit)}."
            cause = Cause(resource.code, what, resource.remedy)
            yield blaming_sampler(cause, used, setup) if resource is HOST_MEMORY else cause


def blaming_sampler(cause: Cause, used_bytes: int, setup: Setup) -> Cause:
    """Name the shuffling sampler, if it takes most of the memory that is needed."""
    sampler_bytes = sum(one.sampler_bytes for one in setup.workloads[: setup.job.ranks_per_node])
    if sampler_bytes < used_bytes / 2:
        return cause
    each = setup.workload.sampler_bytes // (setup.workload.length or 1)
    return cause.but(advice=_SAMPLER_REMEDY, origin=Origin.TRAINER).with_remark(
        f"A predicted {format_size(sampler_bytes)} is the sampler of shuffle=True, which keeps "
        f"{each} bytes for each sample."
    )
