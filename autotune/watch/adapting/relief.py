"""Keeping a run within its limits, by renewing a worker that leaks or by doing with fewer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from autotune.core.resources import HOST_MEMORY, Resource
from autotune.monitor.limits import free_bytes
from autotune.watch.adapting.loaders import AdaptedLoader
from autotune.watch.adapting.room import Cost, Headroom
from autotune.watch.measurements import Measurements
from autotune.watch.trainers import TrainerReader
from autotune.wire.adapting import LoaderMeter

_SHRINKS_TO = 0.75
# Forks keep the old copy of what the trainer overwrites. Those of the first epoch hold only the
# weights, and later ones the optimizer's state too.
_OVERWRITTEN_FACTOR = 3
_WORTH_SHRINKING = 0.02  # of the limit, that each of the script's own workers must hold


class Renewal(NamedTuple):
    loader: AdaptedLoader
    meter: LoaderMeter
    pid: int
    why: str


class Relief:
    def __init__(self, measurements: Measurements) -> None:
        self._measurements, self._weighed_at_s = measurements, 0.0
        self._headroom = Headroom(measurements.latest, measurements.limits)
        self._renewal: Renewal | None = None
        self._shared_by_workers_bytes = 0

    def more_workers(
        self, loader: AdaptedLoader, loaders: Sequence[AdaptedLoader]
    ) -> tuple[int, Resource]:
        overwritten = Cost(_OVERWRITTEN_FACTOR * self._shared_by_workers_bytes)
        promised = reduce(Cost.plus, (one.promised for one in loaders), overwritten)
        leaked_bytes = sum(one.leaked_bytes for one in loaders)
        return self._headroom.more_workers(loader.worker_cost, promised, leaked_bytes)

    def finished_renewal(self) -> Renewal | None:
        if not (renewal := self._renewal):
            return None
        loader, meter, pid, _ = renewal
        if meter.renewed_pid == pid:
            self._renewal, loader.has_been_renewed = None, True
            return renewal
        # A worker may also end with its epoch, which leaves the trainer nothing to do.
        has_ended = pid not in loader.rises and self._headroom.to_renew(loader.rises)
        if loader.is_kept or has_ended or not loader.rises:
            self._renewal, meter.pid_to_renew = None, 0
        return None

    def look(
        self, time_s: float, loaders: Sequence[AdaptedLoader], trainers: Sequence[TrainerReader]
    ) -> None:
        """Act on each new reading of the memory."""
        measurements, usage = self._measurements, self._measurements.latest
        if usage is self._headroom.usage:
            return
        own_bytes = measurements.memory.own_bytes([p for t in trainers for p in t.with_workers()])
        for loader in loaders:
            loader.weigh(own_bytes, time_s - self._weighed_at_s)
        self._shared_by_workers_bytes = max(0, usage.worker_bytes - sum(own_bytes.values()))
        # Other programs may have taken some of what was free at the start.
        limit_bytes = min(measurements.limits.host_bytes or 0, usage.host_bytes + free_bytes())
        limits = measurements.limits.model_copy(update={"host_bytes": limit_bytes})
        self._headroom = Headroom(usage, limits, sum(one.coming_bytes for one in loaders))
        self._weighed_at_s = time_s
        self._relieve([one for one in loaders if one.rises and not one.is_kept])

    def _relieve(self, loaders: list[AdaptedLoader]) -> None:
        for loader in loaders:
            if self._headroom.to_renew(loader.rises, soon=True):
                for meter in loader.meters.values():
                    meter.may_soon_be_told = True
        renewable = [one for one in loaders if one.facts.workers]
        rises = {pid: rise for one in renewable for pid, rise in one.rises.items()}
        if (leak := self._headroom.to_renew(rises)) and not self._renewal:
            self._renew(next(one for one in renewable if leak[0] in one.rises), *leak)
        headroom = replace(self._headroom, coming_bytes=0) if leak else self._headroom
        if loaders and (resource := headroom.pressure()):
            self._shrink(max(loaders, key=_added_first), resource)

    def _near(self, resource: Resource) -> str:
        usage, limit = self._headroom.usage, resource.limit(self._headroom.limits) or 0
        used = resource.shown(resource.used(usage))
        return f"{resource.name} had reached {used} of {resource.shown(limit)}"

    def _renew(self, loader: AdaptedLoader, pid: int, resource: Resource) -> None:
        rise = loader.rises[pid]
        amount = (
            resource.shown(rise.host_bytes) if resource is HOST_MEMORY else f"{rise.files:,} files"
        )
        for meter, process in loader.workers():
            if process.pid == pid:
                loader.ask_for(loader.controller.workers)
                meter.pid_to_renew = pid
                why = f"it had gained {amount}, and {self._near(resource)}"
                self._renewal = Renewal(loader, meter, pid, why)

    def _shrink(self, loader: AdaptedLoader, resource: Resource) -> None:
        wanted, workers, own = loader.controller.workers, loader.told_workers, loader.facts.workers
        fewer = max(own if workers > own else 1, int(_SHRINKS_TO * workers)) if own else 0
        fewer = workers if wanted > workers else fewer  # first call off those that are to come
        limit_bytes = self._headroom.limits.host_bytes or 0
        frees_little = loader.worker_cost.host_bytes < _WORTH_SHRINKING * limit_bytes
        is_futile = fewer < own and resource is HOST_MEMORY and frees_little
        if fewer < wanted and wanted >= workers and not is_futile:
            loader.controller.set(fewer)
            loader.ask_for(fewer)
            loader.why = self._near(resource)


def _added_first(loader: AdaptedLoader) -> tuple[int, int]:
    workers = loader.controller.workers
    return max(0, workers - loader.facts.workers), workers
