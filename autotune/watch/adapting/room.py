"""What the limits allow: how many workers may be added, and which must go."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.record import Limits
from autotune.core.resources import HOST_MEMORY, OPEN_FILES, SHARED_MEMORY, Resource, Usage
from autotune.core.units import MIB

LEAST_WORKER_BYTES = 32 * MIB
_FILES_OF_A_WORKER = 4  # its queue and its process, in the trainer
_HELD_BATCHES = 2  # that a new worker inherits from the loop
# Shares of a limit.
_MAY_SOON_RENEW, _RENEWS_AT, _SHRINKS_AT = 0.5, 0.85, 0.95
_GROWS_TO, _GROWS_TO_WITH_LEAKS = 0.8, 0.9
_WORTH_RENEWING = 0.01
# A new worker inherits the trainer's descriptors, and each has the limit to itself. So all that
# leak come to it at once, and renewing them one by one has to begin early.
_OF_FILES = 0.6
_LEAST_LEAKED_FILES = 32


class Cost(NamedTuple):
    """Of some workers with full queues. The descriptors are those in one trainer."""

    host_bytes: float = 0
    shm_bytes: float = 0
    files: float = 0

    def plus(self, other: Cost, times: float = 1) -> Cost:
        return Cost(*(one + times * more for one, more in zip(self, other, strict=True)))


def queue_cost(batch_bytes: int, tensors: int, prefetch: int, is_pinned: bool, ranks: int) -> Cost:
    """Return what one worker on each rank may have queued."""
    queued_bytes = ranks * (prefetch + _HELD_BATCHES) * batch_bytes
    pinned_bytes = ranks * prefetch * batch_bytes * 2 if is_pinned else 0  # blocks are rounded up
    return Cost(queued_bytes + pinned_bytes, queued_bytes, _FILES_OF_A_WORKER + prefetch * tensors)


class WorkerGrowth(NamedTuple):
    """What a worker has gained since its first reads."""

    host_bytes: int
    files: int


@dataclass(frozen=True)
class Headroom:
    usage: Usage
    limits: Limits
    coming_bytes: float = 0.0  # that workers will gain before a change can take effect

    def _pairs(self) -> list[tuple[Resource, float, int | None]]:
        usage, limits = self.usage, self.limits
        return [
            (HOST_MEMORY, usage.host_bytes + self.coming_bytes, limits.host_bytes),
            (SHARED_MEMORY, usage.shm_bytes, limits.shm_bytes),
            (OPEN_FILES, usage.trainer_files, limits.open_files),
        ]

    def more_workers(self, each: Cost, promised: Cost, leaked_bytes: int) -> tuple[int, Resource]:
        """Return how many fit, and what sets that bound. Renewal would free ``leaked_bytes``."""
        fitting = []
        for (resource, used, limit), one, more in zip(self._pairs(), each, promised, strict=True):
            if limit and one:
                freed = leaked_bytes if resource is HOST_MEMORY else 0
                most = min(_GROWS_TO * limit + freed, _GROWS_TO_WITH_LEAKS * limit)
                most *= _OF_FILES if resource is OPEN_FILES else 1
                fitting.append((max(0, int((most - used - more) // one)), resource))
        is_unread = self.usage.host_is_unread or not self.usage.host_bytes
        return (0, HOST_MEMORY) if is_unread else min(fitting, key=lambda pair: pair[0])

    def pressure(self) -> Resource | None:
        over = (one for one, used, limit in self._pairs() if limit and used > _SHRINKS_AT * limit)
        return next(over, None)

    def to_renew(
        self, rises: Mapping[int, WorkerGrowth], soon: bool = False
    ) -> tuple[int, Resource] | None:
        """Return the PID of the worker whose leak must be freed, now or ``soon``."""
        share, limits = _MAY_SOON_RENEW if soon else _RENEWS_AT, self.limits
        if not rises:
            return None
        pid = max(rises, key=lambda one: rises[one].files)
        is_short = (
            limits.open_files and self.usage.worker_files > _OF_FILES * share * limits.open_files
        )
        if is_short and rises[pid].files >= _LEAST_LEAKED_FILES:
            return pid, OPEN_FILES
        pid, limit_bytes = max(rises, key=lambda one: rises[one].host_bytes), limits.host_bytes or 0
        is_short = self.usage.host_bytes + self.coming_bytes > share * limit_bytes
        is_worth_it = rises[pid].host_bytes >= max(
            LEAST_WORKER_BYTES, _WORTH_RENEWING * limit_bytes
        )
        return (pid, HOST_MEMORY) if is_short and is_worth_it else None
