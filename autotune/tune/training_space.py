"""The settings that the training loader of a script that is only watched may have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from autotune.core.job import Job
from autotune.core.sameness import Doubt
from autotune.tune.loader_cost import LoaderCost
from autotune.tune.other_loaders import OtherSpace
from autotune.tune.space import USUAL_WORKERS
from autotune.wire.settings import DEFAULT_PREFETCH, Settings


@dataclass(frozen=True)
class TrainingSpace(OtherSpace):
    """Unlike another loader, it follows the user's options, and may lose its workers."""

    job: Job = field(default_factory=Job)
    frozen_knobs: frozenset[str] = frozenset()

    def _nearest_asked(self, settings: Settings) -> Settings:
        job, own = self.job, self.times.own
        changes: dict[str, object] = {}
        if job.persistent_workers is not None:
            changes["persistent_workers"] = job.persistent_workers
        if job.pin_memory is not None and self.model.can_pin:
            changes["pin_memory"] = job.pin_memory
        if job.start_method:
            changes["multiprocessing_context"] = job.start_method
        if job.num_workers and not job.num_workers.allows(settings.num_workers):
            counts = job.num_workers.among(USUAL_WORKERS)
            changes["num_workers"] = min(counts, key=lambda n: abs(n - settings.num_workers))
        prefetch = settings.prefetch_factor or DEFAULT_PREFETCH
        if job.prefetch_factor and not job.prefetch_factor.allows(prefetch):
            changes["prefetch_factor"] = job.prefetch_factor.low
        changes |= {name: getattr(own, name) for name in self.frozen_knobs if hasattr(own, name)}
        return settings.but(**changes)

    def is_asked(self, settings: Settings) -> bool:
        return self._nearest_asked(settings) == settings

    def allows(self, settings: Settings) -> bool:
        return super().allows(settings) and self.is_asked(settings)

    def with_doubts(self, doubts: Iterable[Doubt]) -> TrainingSpace:
        """Leave out those that the user's options override."""
        own = self.times.own
        binding = [one for one in doubts if one.allows(self._nearest_asked(own), own)]
        return replace(self, doubts=tuple(dict.fromkeys((*self.doubts, *binding))))

    def candidates(self, cost: LoaderCost) -> Iterator[Settings]:
        own = self.times.own
        found = (own, own.but(num_workers=0), *super().candidates(cost))
        return iter(dict.fromkeys(map(self._nearest_asked, found)))

    def with_pinning(self, settings: Settings) -> Settings | None:
        """No replay predicts what pinning gains, so it has to be tried."""
        pinned = replace(settings, pin_memory=True)
        return pinned if self.model.can_pin and pinned != settings and self.allows(pinned) else None
