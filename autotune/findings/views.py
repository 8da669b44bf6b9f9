"""Views that take a much larger tensor into shared memory with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.core.answers import Setup
from autotune.core.finding import Cause
from autotune.core.resources import HOST_MEMORY, SHARED_MEMORY, Usage
from autotune.core.units import MIB, format_size
from autotune.wire.memory_notes import MemoryNote, SentViews

_WASTEFUL = 3  # times the bytes that they need
_RECURRING = 3  # batches
_NOTABLE_BYTES = 64 * MIB  # in the queues, which is all the /dev/shm that Docker gives by default
_BLAMED_SHARE = 0.1  # of the limit that was reached


@dataclass(frozen=True)
class Waste:
    sent: SentViews

    @property
    def _storage_bytes(self) -> float:
        return self.sent.carried_bytes / self.sent.storages

    def queued_bytes(self, batches: int, workers: int) -> float:
        """A storage that every batch shares is copied once by each worker."""
        copies = batches if self.sent.batches > 1 or self.sent.most_in_a_batch > 1 else workers
        return self._storage_bytes * self.sent.most_in_a_batch * copies

    @property
    def sentence(self) -> str:
        needed = format_size(self.sent.needed_bytes / self.sent.views)
        return (
            f"{self.sent.field} is a view that needs {needed} and carries "
            f"{format_size(self._storage_bytes)}: a worker sends the whole tensor that it was cut "
            "from through shared memory, unless it is a clone."
        )

    @property
    def advice(self) -> str:
        return f"Call .clone() on {self.sent.field} before it is returned."


def _wastes(notes: Sequence[MemoryNote]) -> Iterator[Waste]:
    """Judge by each worker's last note, which sums up the batches before it."""
    last = {(one.pid, one.field): one for one in notes if isinstance(one, SentViews)}
    return (Waste(one) for one in last.values() if one.carried_bytes > _WASTEFUL * one.needed_bytes)


def naming_views(
    cause: Cause, notes: Sequence[MemoryNote], limit_bytes: int, batches: int, workers: int
) -> Cause:
    """Add the views that took much of the memory that ran out, with ``batches`` in the queues."""
    worst = max(_wastes(notes), key=lambda one: one.queued_bytes(batches, workers), default=None)
    if not worst or worst.queued_bytes(batches, workers) < _BLAMED_SHARE * limit_bytes:
        return cause
    known = {"advice": worst.advice, "location": worst.sent.location, "index": None}
    return cause.but(**known).with_remark(worst.sentence)


def carried_storages(
    notes: Sequence[MemoryNote], setup: Setup, batches: int, peak: Usage
) -> Cause | None:
    """Warn of views that have fitted. They are an error if full queues of them would not.

    The queues that were measured may have held copies of samples, which are no views.
    """
    recurring = [one for one in _wastes(notes) if one.sent.batches >= _RECURRING]
    worst = max(recurring, key=lambda one: one.queued_bytes(batches, 1), default=None)
    if not worst or (queued_bytes := worst.queued_bytes(batches, 1)) < _NOTABLE_BYTES:
        return None
    what = f"{worst.sentence} Full queues are predicted to take {format_size(queued_bytes)}"
    for resource in (SHARED_MEMORY, HOST_MEMORY):
        limit = resource.limit(setup.limits)
        if limit and resource.peak(peak) - peak.shm_bytes + queued_bytes > limit:
            what += f", which passes the limit of {format_size(limit)} of {resource.name}."
            return Cause(resource.code, what, worst.advice, location=worst.sent.location)
    advice, location = worst.advice, worst.sent.location
    return Cause("shared-memory", f"{what}.", advice, severity="warning", location=location)
