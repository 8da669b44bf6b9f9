"""What a host allows, and what a run's processes use of it."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from itertools import compress
from typing import Any, Literal

Scheduler = Literal["slurm", "kubernetes", "docker"]  # what a job asks for its resources


@dataclass(frozen=True)
class Host:
    cpus: float
    total_bytes: int
    allowed_bytes: int  # --max-memory, or what is free less headroom
    shm_total_bytes: int | None
    shm_free_bytes: int | None
    open_files: int | None  # for each process
    scheduler: Scheduler | None = None


@dataclass(frozen=True)
class Usage:
    """The resources that a run's processes hold at one moment."""

    host_bytes: int = 0  # everything, each page counted once
    spike_bytes: int = 0  # how far the high-water marks are above that
    shm_bytes: int = 0
    trainer_bytes: int = 0  # heap
    worker_bytes: int = 0  # heap that workers add to the trainer's
    worker_mapped_bytes: int = 0  # workers' heap, shared or not: copy-on-read leaves it unchanged
    trainer_files: int = 0
    worker_files: int = 0  # in the worker that has most
    device_bytes: int = 0  # in live tensors, on the rank that has most
    helper_bytes: int = 0  # heap of the processes that neither train nor load, such as a Manager
    other_worker_bytes: int = 0  # heap of the workers of a script's other loaders
    # Whether some process could not be read, so that the figure is only a lower bound.
    host_is_unread: bool = False
    shm_is_unread: bool = False
    files_are_unread: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.host_bytes + self.spike_bytes

    @property
    def files(self) -> int:
        return max(self.trainer_files, self.worker_files)

    def figures(self) -> dict[str, Any]:
        """Return the record's peaks, without those that could not be read."""
        return {
            "peak_host_bytes": None if self.host_is_unread else self.peak_bytes,
            "peak_shm_bytes": None if self.shm_is_unread else self.shm_bytes,
            "peak_open_files": None if self.files_are_unread else self.files,
        }

    def not_checked(self) -> list[str]:
        flags = (self.host_is_unread, self.shm_is_unread, self.files_are_unread)
        names = compress(("host memory", "shared memory", "open files"), flags)
        return [f"{name}: the system would not give that figure" for name in names]

    def highest(self, other: Usage) -> Usage:
        """Return the peak of each resource. Host memory and its spike come from one reading."""
        host = max(self, other, key=lambda usage: usage.peak_bytes)
        highest = Usage(*map(max, astuple(self), astuple(other)))
        return replace(highest, host_bytes=host.host_bytes, spike_bytes=host.spike_bytes)


@dataclass(frozen=True)
class Reading:
    """One row of a run's growth table. The counts start where the table does."""

    usage: Usage
    time_s: float = 0.0
    reads: int = 0
    new_reads: int = 0  # those that are not known to repeat an earlier read
    epoch: int = 0
    helper: str = ""  # the name of the one that has grown most
    loader: int = 0  # that the trainer was using
    steps: int = 0
