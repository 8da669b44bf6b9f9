"""The delivery ledger: what each loader gave each rank in each epoch, and from which state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from autotune.wire.heartbeat import HeartbeatFile
from autotune.wire.requests import Request
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

_MIN_INDICES = 8
Hashes = dict[str, int]  # of a sample or a batch, by field


class How(Enum):
    """How a part of a dataset's state has changed."""

    NUMBER = auto()
    VALUE = auto()  # a flag, a text, or an object that was replaced
    DRAWN = auto()  # a random generator
    OPENED = auto()  # it was missing or None, as a handle is until it is opened
    GROWN = auto()  # a list or a dict, as a cache does
    SHRUNK = auto()
    EDITED = auto()  # a list, a dict or an array, at the same length


@dataclass(frozen=True)
class StateChange:
    path: str  # as in dataset.transform.size
    how: How
    is_read_by_user: bool = False  # their own code, and not only a library's, names it
    is_set_by_reading: bool = False  # the code that reads samples assigns to it
    before: float = 0  # the number, or the length
    after: float = 0
    files: tuple[str, ...] = ()  # of the user's, in which the line may be
    variables: tuple[str, ...] = ()  # by which their running code knows the dataset or its parts

    @property
    def is_surely_a_setting(self) -> bool:
        """Whether it is no cache, handle or generator, and the user's samples depend on it."""
        is_upkeep = self.is_set_by_reading or self.how in (How.DRAWN, How.OPENED)
        return self.is_read_by_user and not is_upkeep


@dataclass(frozen=True)
class ReadingCode:
    """What the code that reads samples is like."""

    shuffles: bool = False  # the user's own code does
    is_endless: bool | None = None  # a stream's __iter__; None where that cannot be told
    counters: tuple[StateChange, ...] = ()  # numbers that it assigns to, as they are now
    has_own_generator: bool = False  # of random numbers, so the global seeds may not fix its draws
    asks_for_worker: bool = False  # by get_worker_info()
    holds_iterator: bool = False  # whose position does not show
    holds_open_file: bool = False  # or a connection, which forked workers would share
    location: str | None = None  # of its __iter__ or __getitem__


@dataclass(frozen=True)
class WorkerRole:
    """What a new worker is told, and what is done to its copy of the dataset before it reads."""

    id: int = 0
    num_workers: int = 1  # with 0, it reads as the trainer does
    seed: int = 0  # for its start and its first read; later reads are seeded alike in all roles
    advanced: tuple[tuple[str, float], ...] = ()  # numbers by their path, and what is added to each
    backwards: int = 0  # read this many of the samples, from the last to the second
    notes_lists: bool = False  # those that a stream holds at its first sample


# All the workers of three loaders, with the seeds that torch would give them.
LISTING_ROLES = tuple(
    tuple(WorkerRole(n, count, seed=n, notes_lists=True) for n in range(count))
    for count in (1, 2, 3)
)


@dataclass(frozen=True)
class HeldList:
    """A list of shards or indices. Its entries are given as text."""

    length: int
    lowest: frozenset[str]
    first: tuple[str, ...]
    is_a_range: bool  # the numbers from 0, in any order


@dataclass(frozen=True)
class IdleSeed:
    """A read seeds one generator twice with the same seed, and then draws from another."""

    seeded: str
    drawn: str
    location: str


@dataclass(frozen=True)
class EmptyBatch:
    """Some samples are None. The collate function leaves those out, but fails if none is left."""

    share: float  # of the samples
    error: str
    location: str | None


@dataclass(frozen=True)
class WorkerRead:
    samples: tuple[Hashes, ...]
    collated: Hashes
    changes: tuple[StateChange, ...] = ()  # that reading made
    reopened: tuple[Hashes, ...] | None = None  # a stream's first samples again, if it has state
    later_changes: tuple[StateChange, ...] = ()  # by that
    code: ReadingCode = ReadingCode()
    has_ended: bool = False
    asks_num_workers: bool = False
    draws_as_it_opens: bool = False  # from a global generator, up to its first sample
    read_s: float = 0.0
    reread_s: float | None = None  # the same samples again, if the first reads filled something
    label_fields: frozenset[str] = frozenset()  # that hold one whole number or a text
    idle_seed: IdleSeed | None = None
    empty_batch: EmptyBatch | None = None
    lists: dict[str, HeldList] = field(default_factory=dict)  # by name


def _fields(read: WorkerRead) -> Iterator[tuple[tuple[int, str], int]]:
    rows: list[tuple[int, Hashes]] = [*enumerate(read.samples), (-1, read.collated)]
    return (((n, field), value) for n, hashes in rows for field, value in hashes.items())


def differ(first: WorkerRead | None, control: WorkerRead | None, other: WorkerRead | None) -> bool:
    """Whether ``other`` differs in a field that ``first`` and ``control`` agree on throughout."""
    if not (first and control and other):
        return False
    before, again, after = (dict(_fields(one)) for one in (first, control, other))
    random = {key[1] for key in before.keys() & again.keys() if before[key] != again[key]}
    compared = (key for key in before.keys() & again.keys() & after.keys() if key[1] not in random)
    return any(before[key] != after[key] for key in compared)


@dataclass(frozen=True)
class ReadInNewWorkers(Request[list[WorkerRead | None]]):
    """Give each role a worker of its own. One that fails or takes too long has None."""

    settings: Settings
    roles: tuple[WorkerRole, ...]
    reads: int
    max_s: float  # after the first sample
    timeout_s: float


@dataclass(frozen=True)
class TrySetEpoch(Request[tuple[StateChange, ...]]):
    """The reply is what the dataset's ``set_epoch`` changes."""


@dataclass(frozen=True)
class Draws:
    """The samples that a sampler draws in a whole epoch, or the first so many of them."""

    identities: bytes  # 32 bits each, and the same for a sample in any loader and rank
    total: int
    dataset_samples: int
    may_overlap: bool = False  # by design: it draws by weight, or repeats samples for augmentation
    weights: int | None = None  # how many a WeightedRandomSampler has
    named_rows: frozenset[int] = frozenset()  # some from all over a dataset that lists names or ids


@dataclass(frozen=True)
class DataParallel:
    """What DistributedDataParallel has shown of itself."""

    ranks: tuple[int, ...]  # that average their gradients
    joins: bool  # it is under Join, so ranks may make unequal numbers of steps
    first_input: Hashes
    first_input_samples: int | None


@dataclass(frozen=True)
class Delivery:
    """One iteration of one loader on one rank. A later note of it replaces an earlier one."""

    rank: int
    loader: int
    use: LoaderUse
    iteration: int  # from 1
    epoch: int
    workers: int = 0  # that were alive
    batches: int = 0
    synced_steps: int = 0  # that DistributedDataParallel made with the other ranks
    is_complete: bool = False
    is_shuffled: bool = False  # as far as its code shows
    has_set_epoch: bool = False
    sampler_epoch: int | None = None  # as set_epoch has set it
    splits_by_rank: bool = False  # its sampler deals out the indices, as a DistributedSampler does
    repeats_samples: bool = False  # among ranks, on purpose
    first_indices: tuple[int, ...] = ()
    first_samples: tuple[int, ...] = ()  # their identities, as in Draws
    first_batches: tuple[Hashes, ...] = ()
    draws: Draws | None = None
    parallel: DataParallel | None = None
    # The trainer's dataset, against what it was when the workers copied it. Without workers,
    # against what it was at the last batch.
    changed_before: tuple[StateChange, ...] = ()
    changed_during: tuple[StateChange, ...] = ()
    has_old_workers: bool = False  # that persist from an earlier iteration
    new_reads: tuple[WorkerRead | None, ...] = ()  # from the trainer's dataset as it is now
    common_read: WorkerRead | None = None  # of indices and with seeds that all ranks use


@dataclass(frozen=True)
class StepCount:
    """A rank's training batches so far, and the backward passes that it has begun."""

    rank: int
    batches: int
    steps: int


def step_count_of(file: HeartbeatFile) -> StepCount:
    return StepCount(file.rank, file.instructions.fed_batches, file.instructions.begun_steps)


def is_one_mixed_order(epochs: Sequence[Sequence[int]]) -> bool:
    """Whether these epochs begin with the same indices, which are not simply in order."""
    shortest = min(map(len, epochs), default=0)
    starts = {tuple(epoch[:shortest]) for epoch in epochs}
    if len(epochs) < 2 or len(starts) > 1 or shortest < _MIN_INDICES:
        return False
    return list(start := starts.pop()) != sorted(start)
