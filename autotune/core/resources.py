"""The resources that a run can exhaust: what a host allows, what is used, and what to say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from autotune.core.units import MIB, format_size

if TYPE_CHECKING:  # the guards' own processes read usage, and must start quickly
    from autotune.core.finding import Code
    from autotune.core.record import Limits

from dataclasses import astuple, replace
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
    workers: int = 0  # of all loaders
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
class ProcessCpus:
    """Where a trainer or a worker may run."""

    rank: int
    worker: int | None  # None for the trainer
    loader: int
    cpus: tuple[int, ...] | None  # its affinity, where the system has any
    threads: int
    job_cpus: int = 0  # how many the command had as Python started, if a trainer knows
    fills_a_numa_node: bool = False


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
    cpus: tuple[ProcessCpus, ...] = ()


class Owner(Enum):
    """What holds a resource. Each value is how a message names it."""

    TRAINER = "the trainer"
    WORKERS = "workers"
    HELPER = "a helper process"
    OTHER_WORKERS = "another loader's persistent workers"
    KEPT_BATCHES = "kept batches"


@dataclass(frozen=True)
class Floors:
    """The least rise that counts. Allocators drift by a few MiB, and queues by a few files."""

    faint: int  # in a rehearsal, to be worth reading the same samples again
    rehearsal: int
    script: int  # over a script's own epochs, in which frameworks warm up
    real_run: int
    notable: int  # projected to the end of the run, to be worth a warning


@dataclass(frozen=True, eq=False)
class Resource:
    code: Code  # of the finding when it runs out
    name: str
    usage_field: str
    limit_field: str
    owners: Mapping[Owner, str]  # the field of Usage that says how much each holds
    floors: Floors
    remedy: str  # when it runs out
    leak_remedy: str  # when it grows in a real run, where little is known of the cause
    spike_field: str | None = None  # how far it has been above the usage between readings
    is_count: bool = False  # and not a size. A count is limited for each process

    def used(self, usage: Usage) -> int:
        return int(getattr(usage, self.usage_field))

    def peak(self, usage: Usage) -> int:
        return self.used(usage) + (getattr(usage, self.spike_field) if self.spike_field else 0)

    def limit(self, limits: Limits) -> int | None:
        return getattr(limits, self.limit_field) or None

    def shown(self, amount: float) -> str:
        if not self.is_count:
            return format_size(amount)
        return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


_CLONE = "Clone the tensors that the loop keeps: one from a worker holds shared memory and a file."
_CHECK = "`dltune check` tells a leak from a cache, and says what it grows with."

HOST_MEMORY = Resource(
    code="host-memory",
    name="host memory",
    usage_field="host_bytes",
    spike_field="spike_bytes",
    limit_field="host_bytes",
    owners={
        Owner.TRAINER: "trainer_bytes",
        Owner.WORKERS: "worker_bytes",
        Owner.HELPER: "helper_bytes",
        Owner.OTHER_WORKERS: "other_worker_bytes",
    },
    floors=Floors(MIB, 4 * MIB, 8 * MIB, 48 * MIB, 64 * MIB),
    remedy="Use fewer workers, a lower prefetch_factor or a smaller batch, or allow more memory.",
    leak_remedy=f"Find what is kept. {_CHECK}",
)
SHARED_MEMORY = Resource(
    code="shared-memory",
    name="shared memory (/dev/shm)",
    usage_field="shm_bytes",
    limit_field="shm_bytes",
    owners={},
    floors=Floors(MIB, 4 * MIB, 8 * MIB, 16 * MIB, 64 * MIB),
    remedy="Use fewer workers, a lower prefetch_factor or a smaller batch, or enlarge /dev/shm "
    "(docker run --shm-size=8g; on Kubernetes, an emptyDir with medium: Memory).",
    leak_remedy=_CLONE,
)
OPEN_FILES = Resource(
    code="open-files",
    name="file descriptors",
    usage_field="files",
    limit_field="open_files",
    owners={Owner.TRAINER: "trainer_files", Owner.WORKERS: "worker_files"},
    floors=Floors(4, 4, 4, 48, 256),
    remedy="Each queued tensor holds one: use fewer workers or a lower prefetch_factor, return "
    "fewer tensors per sample, close files after reading, or raise `ulimit -n`.",
    leak_remedy=f"Close files. {_CLONE}",
    is_count=True,
)
DEVICE_MEMORY = Resource(
    code="device-memory",
    name="device memory",
    usage_field="device_bytes",
    limit_field="device_bytes",
    owners={Owner.TRAINER: "device_bytes"},
    floors=Floors(MIB, 4 * MIB, 4 * MIB, 48 * MIB, 64 * MIB),
    remedy="Use a smaller batch (--effective-batch-size keeps the optimizer's), or --precision "
    "bf16.",
    leak_remedy=f"Find what is kept. {_CHECK}",
)
RESOURCES = {one.code: one for one in (HOST_MEMORY, SHARED_MEMORY, OPEN_FILES, DEVICE_MEMORY)}


def held_resources(but_not: Owner) -> list[tuple[Resource, Owner, str]]:
    """Return each resource with each of its owners, and the field of Usage for that pair."""
    pairs = ((one, *held) for one in RESOURCES.values() for held in one.owners.items())
    return [(resource, owner, field) for resource, owner, field in pairs if owner is not but_not]
