"""What the processes of a trial note about where their memory goes."""

import signal
from dataclasses import dataclass

# Asks a process for a census, when its trial is about to be ended for lack of memory.
CENSUS_SIGNAL: int | None = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else None


@dataclass(frozen=True)
class Holder:
    """A list, a dict, a cache or the like, that a dataset or its stream can reach."""

    name: str  # as a message gives it
    entries: int
    size_bytes: int  # estimated from a few entries
    location: str | None = None  # of the line that adds to it
    capacity: int | None = None  # in entries
    is_capacity_sure: bool = False  # or else the code only compares its length with that number
    is_local: bool = False  # a variable of a running function or generator
    shuffles: bool = False
    has_open_files: bool = False


@dataclass(frozen=True)
class Census:
    """What one process that reads samples holds at one moment."""

    pid: int
    loader: int
    reads: int  # in its life
    heap_bytes: int
    gap_bytes: int  # of the heap, that malloc holds free between allocations; 0 if unknown
    holders: tuple[Holder, ...]


@dataclass(frozen=True)
class SentViews:
    """The views of larger tensors in one field of a worker's batches, so far in an epoch."""

    pid: int
    loader: int
    field: str
    location: str | None  # of the function that returns them
    views: int
    needed_bytes: int  # by all those views
    storages: int  # that they took into shared memory
    carried_bytes: int  # by all those storages
    batches: int  # that took any
    most_in_a_batch: int  # storages


@dataclass(frozen=True)
class LiveWorkers:
    """The workers of all the loaders that one line has built, at the end of a script's epoch."""

    loader: int
    epoch: int
    count: int
    holder: str | None = None  # the variable that keeps the oldest alive


MemoryNote = Census | SentViews | LiveWorkers
