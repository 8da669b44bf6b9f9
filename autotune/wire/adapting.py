"""`run --adapt`: what a trainer measures for each loader, and what the watcher asks of it."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.wire.applying import LoaderMark
from autotune.wire.heartbeat import mapped

MAX_ADAPTED_LOADERS, MAX_ADAPTED_WORKERS = 16, 128
DRAWS_IN_STEP = "its sampler may give other indices if they are drawn further ahead"


def _whole_numbers(*names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, ctypes.c_int64) for name in names)


class WorkerMeter(ctypes.Structure):
    """The sums of all the workers that have had one id."""

    _fields_ = _whole_numbers("batches", "load_ns", "cpu_ns", "longest_load_ns")


class LoaderMeter(ctypes.Structure):
    """Each field has one writer. The sums of batches leave out each epoch's first."""

    _fields_ = (
        # From the trainer:
        *_whole_numbers("batches", "wait_ns", "work_ns", "trainer_cpu_ns"),
        *_whole_numbers("epochs", "epoch_batches"),
        *_whole_numbers("epoch_start_ns"),  # the waits at the last epoch's start and end
        *_whole_numbers("batch_bytes", "batch_tensors"),  # the most seen
        *_whole_numbers("copied_bytes"),  # of the dataset, by a worker that reads all of it
        *_whole_numbers("workers"),  # that it has, once a change is complete
        *_whole_numbers("most_workers"),  # that could be kept busy
        *_whole_numbers("renewed_pid"),
        # From the watcher:
        *_whole_numbers("is_told", "wanted_workers", "pid_to_renew"),
        *_whole_numbers("may_soon_be_told"),  # so that what has to be shown first is shown in time
        # From the workers:
        ("by_worker", WorkerMeter * MAX_ADAPTED_WORKERS),
    )


class MeterFile:
    """The meters of one trainer, by the number of the loader."""

    def __init__(self, folder: Path, rank: int, pid: int) -> None:
        self.place = folder, rank, pid
        layout = LoaderMeter * MAX_ADAPTED_LOADERS
        memory = mapped(folder / f"meters-{rank}-{pid}", ctypes.sizeof(layout))
        self._meters = layout.from_buffer(memory)

    def of(self, loader: int) -> LoaderMeter:
        meter: LoaderMeter = self._meters[loader]
        return meter


@dataclass(frozen=True)
class Metered:
    """A loader has a meter now."""

    loader: int
    mark: LoaderMark
    workers: int  # that it starts with
    scripts_workers: int  # without a config file


@dataclass(frozen=True)
class LeftAlone:
    """A loader has not been changed as the watcher asked."""

    loader: int
    reason: str  # a clause, such as "it reads a stream"
    until_next_epoch: bool = False


@dataclass(frozen=True)
class UnknownTorch:
    version: str
