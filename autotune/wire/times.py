"""The time ledger of a script's own epochs: how long each batch was awaited and worked on."""

from dataclasses import dataclass
from typing import Literal

from autotune.wire.applying import LoaderMark
from autotune.wire.delivery import WorkerRead
from autotune.wire.settings import Handle, Settings

Role = Literal["training", "validation", "inner"]  # the last is read from within a dataset


@dataclass(frozen=True)
class TimedPass:
    """One ``iter(loader)``. The series have an entry for each batch."""

    waits_s: tuple[float, ...]  # the first includes starting the workers
    works_s: tuple[float, ...]  # the loop's work on it
    gaps_s: tuple[float, ...]  # until the next was asked for, whatever was done meanwhile
    closing_s: float = 0.0  # the wait for the end, in which workers are stopped
    real_batches: int | None = None  # that the pass has in the real run, if that is known


@dataclass(frozen=True)
class WorkerProof:
    """The same samples, read in several new processes."""

    in_worker: WorkerRead | None
    again: WorkerRead | None  # which shows the fields that are random
    in_trainer: WorkerRead | None  # where get_worker_info() returns None
    backwards: WorkerRead | None = None  # of a map-style dataset
    shares: tuple[WorkerRead | None, ...] = ()  # of a stream: two workers with equal seeds
    listings: tuple[tuple[WorkerRead | None, ...], ...] = ()  # in the LISTING_ROLES
    copied_bytes: int = 0  # of the dataset's Python objects, which a forked worker may copy


@dataclass(frozen=True)
class LoaderTimes:
    number: int  # 0 for the tuned one
    mark: LoaderMark
    location: str
    role: Role
    own: Settings  # the script's
    settings: Settings  # that it ran with
    passes: tuple[TimedPass, ...]  # the first, and the last few
    passes_per_epoch: float = 1.0  # in the shortened epochs, as are the next
    batches_per_epoch: float = 0.0
    pass_count: int = 1
    shortened_to: int | None = None  # what len(loader) was made to say
    is_mid_epoch: bool = False  # it ran while the tuned loader had batches to come
    is_stream: bool = False
    is_rebuilt: bool = False  # for each pass, so no worker can persist
    is_in_thread: bool = False  # so its waits need not be the model's
    # The trainer's CPU time for each batch.
    wait_cpu_s: float = 0.0
    gap_cpu_s: float = 0.0
    batch_bytes: int = 0
    batch_samples: int = 1
    step_batches: int = 1  # that make one optimizer step
    handles: tuple[Handle, ...] = ()
    proof: WorkerProof | None = None


@dataclass(frozen=True)
class ScriptTimes:
    loaders: tuple[LoaderTimes, ...]
    other_s: float = 0.0  # in an epoch, outside the loops over loaders
    # The training batches between two validations, by a Trainer. 0 if that goes by the epoch.
    validation_interval: int | None = None
