"""What the supervisor can ask of the ranks of a trial.

Each rank connects, says ``Hello``, describes its ``Workload``, and then answers each request with
exactly one reply. Only that reply completes a request: an exit status proves nothing.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autotune.wire import replies
from autotune.wire.heartbeat import Mode
from autotune.wire.settings import Settings

ReplyT = TypeVar("ReplyT")


class Request(Generic[ReplyT]):
    """Something that every rank is asked to do. The type parameter is that of the reply."""


@dataclass(frozen=True)
class TimeSamples(Request[replies.SampleCosts]):
    max_s: float
    batch_size: int | None


@dataclass(frozen=True)
class PoseAsWorker(Request[None]):
    """From now on read as a loader's only worker would, for datasets that need to be in one."""


@dataclass(frozen=True)
class CountShards(Request[int | None]):
    """Count the workers that a stream has samples for. This may leave the stream changed."""

    max_s: float


@dataclass(frozen=True)
class TimeStep(Request[replies.StepCost]):
    """Time the step alone, by feeding it one ready batch again and again."""

    batch_size: int | None
    min_s: float
    eager: bool = False  # leave a compiled model uncompiled


@dataclass(frozen=True)
class LookUpLengths(Request[replies.Lengths]):
    """Read a few samples, and the longest ones too if the dataset has a list of lengths."""

    max_s: float


@dataclass(frozen=True)
class StepOnLongest(Request[int | None]):
    """Step on a batch that holds these samples and lengths. The reply is the device's peak."""

    batch_size: int | None
    indices: tuple[int, ...]
    lengths: tuple[tuple[str, int], ...]  # by axis; a sample is stretched to any that none reaches
    eager: bool = False
    copies: int = 1  # of the longest, so that the sum of the lengths is a high one too


@dataclass(frozen=True)
class CollateLonger(Request[bool]):
    """The reply says whether a far longer sample than these gives a batch of the same shape."""

    indices: tuple[int, ...]
    lengths: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Measure(Request[replies.Timing]):
    """Time the loader and the step together."""

    settings: Settings
    start: int  # position in the shuffled order, so that each trial reads unread samples
    min_s: float
    max_s: float
    prune_below_samples_per_s: float = 0.0
    warm_whole: bool = False  # read a whole epoch first, to fill the dataset's cache
    from_cold: bool = False  # time the first epoch: its start does not matter, or is like any other
    keeps_workers: bool = False  # for the next request, in case it measures the same settings
    burst_batches: float = 0.0  # that each worker fetches in one slow read


class Order:
    """Which batches an epoch holds. A stream cannot be steered, and is only cut to ``batches``."""

    batches: int | None  # None reads to the end of the epoch


@dataclass(frozen=True)
class Thinning:
    """Read only some samples of each batch and fill it with copies, to make it quickly."""

    reads: int | None = None
    max_s: float | None = None  # or as many as can be read in this time


@dataclass(frozen=True)
class UnreadBatches(Order):
    """A long epoch in the sampler's order, from position ``start``."""

    batches: int | None = None
    start: int = 0
    skip: frozenset[int] = frozenset()  # samples that are known to kill or hang a process
    reads_per_batch: int | None = None  # thins every batch after each worker's first
    noted_reads: int = 0  # that each worker of a stream fingerprints


@dataclass(frozen=True)
class DistinctSamples(Order):
    """Every sample once, from a sampler that draws only some of them, or some twice."""

    skip: frozenset[int] = frozenset()
    batches = None


@dataclass(frozen=True)
class ShortEpoch(Order):
    """The same few batches each time, and then one as short as the real epoch's last."""

    batches: int
    thinning: Thinning = Thinning()


@dataclass(frozen=True)
class MirroredEpoch(Order):
    """Rounds in which all workers read the same batch, and then ``batches`` that they share out."""

    batches: int
    mirrored_rounds: int
    noted_reads: int  # unseeded reads that each worker of a stream fingerprints first
    thinning: Thinning = Thinning()


@dataclass(frozen=True)
class TimedBatches(Order):
    """Batches from position ``start``, whose reading is timed and cut off at ``max_read_s``."""

    start: int
    batches: int
    max_read_s: float


@dataclass(frozen=True)
class RepeatedBatches(Order):
    """The start of the last long epoch, again and again. Each batch goes to the same worker."""

    batches: int
    different_batches: int | None = None  # or else all that are remembered


@dataclass(frozen=True)
class OneBatch(Order):
    """A batch of these samples, ``batches`` times."""

    indices: tuple[Any, ...]
    batches: int = 1


@dataclass(frozen=True)
class OneByOne(Order):
    """Each of these samples in a batch of its own, with a step on each."""

    indices: tuple[Any, ...]
    batches = None


@dataclass(frozen=True)
class RunEpoch(Request[replies.EpochReport]):
    """One epoch, on the same loader as the last one if the settings are the same."""

    settings: Settings
    epoch: int  # from 1
    order: Order
    max_s: float | None = None
    step_share: float = 0.0  # of the time, to spend in steps; unusual batches always get one
    pauses: int = 0  # how often to let the queues fill, and wait while memory is read
    mode: Mode = Mode.PLAIN
    without_steps: bool = False
    shapes_vary: bool = False  # that is known, so every sample's length is noted
    overrun_s: float = 0.0  # allowed beyond max_s, to finish the epoch or for slow steps


@dataclass(frozen=True)
class ReadWithoutWorkers(Request[list[replies.Fingerprint]]):
    reads: tuple[tuple[int, bool], ...]  # index (position, in a stream), and whether seeded
    max_s: float
    epoch: int | None  # for set_epoch


@dataclass(frozen=True)
class CountStream(Request[int | None]):
    """Read a whole stream without workers. The reply is None if it does not end in time."""

    max_s: float
    epoch: int
    noted_reads: int


@dataclass(frozen=True)
class FindMutation(Request[replies.Mutation | None]):
    """Read a few samples repeatedly, without workers."""

    max_s: float
    indices: tuple[int, ...] = ()  # or else any
    mode: Mode = Mode.TOLERANT


@dataclass(frozen=True)
class CompareOrders(Request[bool]):
    """The reply says whether a sampler that shuffles gives every epoch the same order."""


@dataclass(frozen=True)
class TryPickling(Request[str | None]):
    """The reply says why spawned workers could not receive the dataset, if so."""


@dataclass(frozen=True)
class FindSetupMistake(Request[None]):
    """Refuse the job if its samples all fail, or cannot be collated."""


@dataclass(frozen=True)
class NameFiles(Request[dict[int, str]]):
    """Look up the files of these samples in the dataset's lists."""

    indices: tuple[int, ...]
