"""The settings that a script's other loaders may have, and the best of those."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

from autotune.core.finding import Cause
from autotune.core.resources import RESOURCES
from autotune.core.sameness import Doubt, Keep
from autotune.tune.cost_model import CostModel
from autotune.tune.loader_cost import LoaderCost
from autotune.tune.selection import cheapness
from autotune.tune.space import USUAL_WORKERS, worker_limit
from autotune.wire.applying import OtherLoader, Wishes
from autotune.wire.settings import DEFAULT_PREFETCH, Settings
from autotune.wire.times import LoaderTimes

TUNED_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor")
_PREFETCH = (DEFAULT_PREFETCH, 4, 8)
_SLOWER_READS = 1.1  # than were timed, which the workers should still keep up with
_TIE = 0.004  # of an epoch
SpaceT = TypeVar("SpaceT", bound="OtherSpace")


@dataclass(frozen=True)
class Room:
    """The memory that the tuned loader has left."""

    host_bytes: float = math.inf
    shm_bytes: float = math.inf

    def less(self, used: Room) -> Room:
        return Room(self.host_bytes - used.host_bytes, self.shm_bytes - used.shm_bytes)

    def holds(self, used: Room) -> bool:
        return used.host_bytes <= self.host_bytes and used.shm_bytes <= self.shm_bytes


@dataclass(frozen=True)
class OtherSpace:
    """``model`` is the tuned loader's, whose workers are taken to be as large as these."""

    times: LoaderTimes
    model: CostModel
    start_method: str | None = None  # that the tuned loader needs
    doubts: tuple[Doubt, ...] = ()
    max_workers: float = math.inf

    def doubt_about(self, settings: Settings) -> Doubt | None:
        return next((one for one in self.doubts if not one.allows(settings, self.times.own)), None)

    def copied_bytes(self, settings: Settings) -> int:
        """Return the most that added workers copy of the dataset, which no short pass shows."""
        added = max(0, settings.num_workers - self.times.own.num_workers)
        return added * (self.times.proof.copied_bytes if self.times.proof else 0)

    def needs(self, settings: Settings) -> Room:
        if settings == self.times.own:
            return Room(0, 0)
        model, batch_bytes = self.model, self.times.batch_bytes
        worker_bytes = model.worker_bytes(settings) + batch_bytes
        shm_bytes = (settings.queued_batches + 2) * batch_bytes if settings.num_workers else 0
        host_bytes = settings.num_workers * worker_bytes + self.copied_bytes(settings)
        ranks = model.ranks_per_node
        return Room(ranks * (host_bytes + shm_bytes), ranks * shm_bytes)

    def candidates(self, cost: LoaderCost) -> Iterator[Settings]:
        times, own = self.times, self.times.own
        most = min(self.max_workers, worker_limit(self.model.cpus), math.ceil(cost.pass_batches))
        counts = sorted(n for n in {*USUAL_WORKERS, own.num_workers} if 0 < n <= most)
        can_persist = times.pass_count > 1 and not times.is_rebuilt and times.role != "inner"
        persistence = {own.persistent_workers, own.persistent_workers or can_persist}
        method = own.multiprocessing_context or self.start_method
        for workers, persists, prefetch in product(counts, persistence, _PREFETCH):
            yield own.but(
                num_workers=workers,
                persistent_workers=persists,
                prefetch_factor=prefetch,
                multiprocessing_context=method,
            )

    def allows(self, settings: Settings) -> bool:
        is_within = settings.num_workers <= max(self.max_workers, self.times.own.num_workers)
        return is_within and not self.doubt_about(settings)

    def best(self, cost: LoaderCost, epoch_s: float, room: Room) -> Settings:
        """Return the script's own settings, unless others are predicted to be faster."""
        own = self.times.own
        allowed = [
            one
            for one in (own, *self.candidates(cost))
            if room.holds(self.needs(one)) or one == own
        ]
        waits_s = {
            one: cost.predicted_wait_s(one, _SLOWER_READS) for one in filter(self.allows, allowed)
        }
        enough_s = min(waits_s.values(), default=0.0) + _TIE * epoch_s
        ties = [one for one, wait_s in waits_s.items() if wait_s <= enough_s]
        return own if own in ties else min(ties, key=cheapness, default=own)

    def after(self: SpaceT, cause: Cause, failed: Settings) -> SpaceT:
        """Take fewer workers where a resource ran out. Otherwise give up one change at a time."""
        if cause.code in RESOURCES and failed.num_workers > 1:
            return replace(self, max_workers=failed.num_workers // 2)
        is_made_persistent = failed.persistent_workers > self.times.own.persistent_workers
        keep = Keep.NO_PERSISTENCE if is_made_persistent else Keep.WORKER_COUNT
        doubt = Doubt(keep, f"that failed a rehearsal with {cause.code}", cause)
        return replace(self, doubts=(doubt, *self.doubts))


def as_wishes(times: LoaderTimes, settings: Settings) -> OtherLoader:
    names = [*TUNED_SETTINGS]
    if settings.multiprocessing_context != times.own.multiprocessing_context:
        names.append("multiprocessing_context")
    wanted, own = ({name: getattr(one, name) for name in names} for one in (settings, times.own))
    return OtherLoader(times.mark, Wishes(wanted, tuned_from=own))
