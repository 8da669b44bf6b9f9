"""The settings that are allowed, narrowed by each fault that is found."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from autotune.core.answers import DEVICE_SHARE
from autotune.core.finding import Cause, Code, Origin
from autotune.core.job import Job
from autotune.core.record import Limits
from autotune.core.sameness import Doubt
from autotune.tune.cost_model import FORKED_WORKER_BYTES, CostModel
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

USUAL_WORKERS = [*range(9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128, 192, 256]
_DEEPER_PREFETCH = (4, 8)
_MIN_WORKER_LIMIT, _WORKERS_PER_CORE = 64, 4
HEADROOM = 0.9  # of /dev/shm and of the descriptor limit
_MAX_START_SHARE = 0.1  # of the planned run
_ORDER_GAIN = 1.03
_RETREAT = 0.75  # how far under a failed prediction the next one must be
_MEMORY_RETREAT = 0.4  # further for memory: a trial is ended at the limit, so its need is unknown


def worker_limit(cpus: float) -> int:
    return max(_MIN_WORKER_LIMIT, _WORKERS_PER_CORE * math.ceil(cpus))


@dataclass(frozen=True)
class Space:
    job: Job
    model: CostModel
    limits: Limits
    base: Settings  # gives every knob that is not searched
    batch_sizes: tuple[int, ...]
    own: Settings | None = None  # the user's, which run without any thread cap of ours
    any_batch_size: bool = False  # not only those listed
    frozen_knobs: frozenset[str] = frozenset()
    can_spawn: bool = True
    doubts: tuple[Doubt, ...] = ()  # which keep settings as `base` has them
    forced_persistence: bool | None = None  # by the loader, whatever the setting
    # What failures have ruled out. `ceilings` bound the predicted use, not the measured one.
    max_workers: dict[str, int] = field(default_factory=dict)  # by start method
    banned: frozenset[Settings] = frozenset()
    no_workers_fails: bool = False
    persistence: bool | None = None
    max_batch_size: float = math.inf
    step_limit_bytes: float = math.inf  # of host memory, with the headroom that steps on it need
    kept_cache: str | None = None  # for whose sake the workers persist
    ceilings: dict[str, float] = field(default_factory=dict)  # by finding code

    def start_method(self, settings: Settings) -> str:
        return settings.multiprocessing_context or self.model.default_start_method

    def needs(self, settings: Settings) -> dict[Code, int]:
        return {
            "host-memory": self.model.host_bytes(settings),
            "shared-memory": self.model.shm_bytes(settings),
            "open-files": self.model.open_files(settings),
        }

    def lacks(self, settings: Settings) -> Code | None:
        """Return the code of a resource that these settings are predicted to exhaust."""
        available = {
            "host-memory": min(self.limits.host_bytes or math.inf, self.step_limit_bytes),
            "shared-memory": self.limits.shm_bytes and HEADROOM * self.limits.shm_bytes,
            "open-files": self.limits.open_files and HEADROOM * self.limits.open_files,
        }
        for code, need in self.needs(settings).items():
            if need > min(available[code] or math.inf, self.ceilings.get(code, math.inf)):
                return code
        return None

    def is_safe(self, settings: Settings) -> bool:
        """Whether no failure and no prediction rules these settings out."""
        if settings in self.banned or (settings.batch_size or 0) > self.max_batch_size:
            return False
        if settings.drop_last != self.base.drop_last:
            return False
        if settings.env != self.base.env and settings != self.own:
            return False
        if self.doubt_about(settings):
            return False
        if not settings.num_workers:
            return not self.no_workers_fails and not self.lacks(settings)
        within = settings.num_workers <= self.max_workers.get(self.start_method(settings), 1 << 20)
        persists_as_needed = self.persistence in (None, settings.persistent_workers)
        return within and persists_as_needed and not self.lacks(settings)

    def doubt_about(self, settings: Settings) -> Doubt | None:
        return next((one for one in self.doubts if not one.allows(settings, self.base)), None)

    def with_doubts(self, doubts: Iterable[Doubt]) -> Space:
        """Leave out any that would leave no settings: an option or a failure overrides it."""
        space = self
        for doubt in doubts:
            narrower = replace(space, doubts=(*space.doubts, doubt))
            space = narrower if doubt not in space.doubts and narrower.candidates() else space
        return space

    def is_asked(self, settings: Settings) -> bool:
        """Whether these settings obey the user's options."""
        job = self.job
        if job.num_workers and not job.num_workers.allows(settings.num_workers):
            return False
        if self.batch_sizes and settings.batch_size not in self.batch_sizes:
            size = settings.batch_size or 0
            is_between = self.any_batch_size and self.batch_sizes[0] <= size <= self.batch_sizes[-1]
            if not (is_between and settings == self.own):
                return False
        if job.pin_memory not in (None, settings.pin_memory) and self.model.can_pin:
            return False
        if settings.pin_memory and not self.model.can_pin:
            return "pin_memory" in self.frozen_knobs
        if not settings.num_workers:
            return not job.persistent_workers
        prefetch, forced = job.prefetch_factor, self.forced_persistence
        persistence = job.persistent_workers if forced is None else forced
        return (
            persistence in (None, settings.persistent_workers)
            and job.start_method in (None, self.start_method(settings))
            and (prefetch is None or prefetch.allows(settings.prefetch_factor or 0))
        )

    def allows(self, settings: Settings) -> bool:
        return self.is_safe(settings) and self.is_asked(settings)

    def candidates(self) -> list[Settings]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Settings]:
        return list(filter(self.allows, dict.fromkeys(self._combinations())))

    def leanest(self) -> Settings:
        return min(self._combinations(), key=self.model.host_bytes)

    def _combinations(self) -> Iterator[Settings]:
        sizes: tuple[int | None, ...] = self.batch_sizes or (None,)
        is_fixed = self.job.num_workers or "num_workers" in self.frozen_knobs
        for size, pin, context in product(sizes, self._pinning(), self._contexts()):
            start = replace(self.base, batch_size=size, pin_memory=pin)
            for workers in self._worker_counts(start):
                settings = start.but(
                    num_workers=workers,
                    persistent_workers=self.is_persistent(),
                    multiprocessing_context=context,
                )
                if is_fixed or not self.starts_too_slowly(settings):
                    for one in self._with_prefetch(settings):
                        yield from self._with_order(one)

    def _with_order(self, settings: Settings) -> list[Settings]:
        """Offer any order only where it should gain: it costs a run its repeatability."""
        if not self.job.any_order or "in_order" in self.frozen_knobs or settings.num_workers < 2:
            return [settings]
        unordered, rate = replace(settings, in_order=False), self.model.samples_per_s
        gains = self.model.deviations and rate(unordered) > _ORDER_GAIN * rate(settings)
        return [settings, unordered] if gains else [settings]

    def starts_too_slowly(self, settings: Settings) -> bool:
        """Whether starting the workers takes too long. Unless forked, each imports torch."""
        model = self.model
        if model.forks(settings) or settings.num_workers <= 2 * math.ceil(model.cpus):
            return False
        run_s = self.job.epochs * model.ranks * model.epoch_samples / model.samples_per_s(settings)
        return model.start_s(settings) > _MAX_START_SHARE * run_s

    def _with_prefetch(self, settings: Settings) -> list[Settings]:
        if not settings.num_workers or "prefetch_factor" in self.frozen_knobs:
            return [settings]
        asked = self.job.prefetch_factor
        batches = self.model.epoch_samples / self.model.batch_samples(settings)
        # Leave out queues that are longer than an epoch.
        deeper = [n for n in _DEEPER_PREFETCH if n * settings.num_workers <= batches]
        usual = [DEFAULT_PREFETCH, *deeper]
        factors = asked.among(usual) if asked else usual
        variants = [replace(settings, prefetch_factor=factor) for factor in factors]
        if not (asked or self.is_safe(variants[0])):  # 1 is tried only to save memory
            return [replace(settings, prefetch_factor=1)]
        return variants

    def is_persistent(self) -> bool:
        """Whether trials use persistent workers. They do where allowed, as that is never slower."""
        if self.forced_persistence is not None:
            return self.forced_persistence
        if "persistent_workers" in self.frozen_knobs:
            return self.base.persistent_workers
        asked = self.job.persistent_workers
        if asked is not None:
            return asked
        persistent = self.base.but(num_workers=1, persistent_workers=True)
        of_persistence = (one for one in self.doubts if one.setting == "persistent_workers")
        is_proved = all(one.allows(persistent, self.base) for one in of_persistence)
        return self.persistence is not False and is_proved

    def _pinning(self) -> list[bool]:
        if "pin_memory" in self.frozen_knobs:
            return [self.base.pin_memory]
        if not (self.model.can_pin and self.model.samples.can_be_pinned):
            return [False]
        return [False, True] if self.job.pin_memory is None else [self.job.pin_memory]

    def _contexts(self) -> list[str | None]:
        usual = self.base.multiprocessing_context
        if self.job.start_method:
            is_default = self.job.start_method == self.model.default_start_method
            return [None if is_default else self.job.start_method]
        forked, spawned = (self.max_workers.get(name, math.inf) for name in ("fork", "spawn"))
        fork_failed = self.start_method(self.base) == "fork" and forked < spawned
        may_change = self.can_spawn and "multiprocessing_context" not in self.frozen_knobs
        return [usual, "spawn"] if fork_failed and may_change else [usual]

    def _worker_counts(self, settings: Settings) -> list[int]:
        if "num_workers" in self.frozen_knobs:
            return [self.base.num_workers]
        if self.model.samples.on_device and not self.job.num_workers:
            return [0]  # a forked worker cannot use the device
        cores, shards = math.ceil(self.model.cpus), self.model.shards
        batches = math.ceil(self.model.epoch_samples / self.model.batch_samples(settings))
        most = min(worker_limit(self.model.cpus), batches, shards or batches)
        even = [n for n in range(1, (shards or 0) + 1) if (shards or 0) % n == 0]
        usual = sorted(n for n in {*USUAL_WORKERS, cores - 1, cores, *even} if n <= most)
        usual = sorted({*usual, self.base.num_workers}) if self.doubts else usual
        counts = self.job.num_workers.among(usual) if self.job.num_workers else usual
        return [n for n in counts if n or not self.job.persistent_workers]

    def most_workers(self, settings: Settings) -> float:
        """Return how many workers the data and its faults allow, on any machine."""
        more = settings.but(num_workers=settings.num_workers + 1)
        if self.doubt_about(more) or self.model.samples.on_device:
            return settings.num_workers
        return self.max_workers.get(self.start_method(settings), math.inf)

    def with_worker_cost(self, settings: Settings, worker_bytes: int) -> Space:
        """Return the space once it is known how much memory a trial's workers took in all."""
        model = self.model
        if not (settings.num_workers and worker_bytes):
            return self
        each_bytes = worker_bytes // (settings.num_workers * model.ranks_per_node)
        gained_bytes = each_bytes - FORKED_WORKER_BYTES - model.batch_bytes(settings)
        if not model.forks(settings):  # from 200 MiB to gigabytes, with CUDA's libraries on Windows
            own_bytes = max(0, gained_bytes - model.reader_bytes) + FORKED_WORKER_BYTES
            model = replace(model, spawned_bytes=max(own_bytes, model.spawned_bytes or 0))
        elif gained_bytes > model.reader_bytes:
            model = replace(model, reader_bytes=gained_bytes)
        if model.host_bytes(settings) <= self.model.host_bytes(settings):
            return replace(self, model=model)
        # Drop the host memory ceiling: it only made up for the prediction that is now corrected.
        ceilings = {code: most for code, most in self.ceilings.items() if code != "host-memory"}
        return replace(self, model=model, ceilings=ceilings)

    def is_too_large_a_batch(self, cause: Cause, settings: Settings) -> bool:
        """On the CPU, a smaller batch may free more host memory than fewer workers would."""
        if cause.code != "host-memory" or cause.other_loader or not self.batch_sizes:
            return cause.code == "device-memory"
        alone, needed_bytes = settings.but(num_workers=0), self.model.host_bytes
        smaller = max((n for n in self.batch_sizes if n < (settings.batch_size or 0)), default=None)
        if not (smaller and self.step_limit_bytes < math.inf):
            return False
        freed_bytes = needed_bytes(alone) - needed_bytes(alone.but(batch_size=smaller))
        return freed_bytes > needed_bytes(settings) - needed_bytes(alone)

    def after(self, cause: Cause, settings: Settings) -> Space:
        """Return the space without the settings that would repeat this fault."""
        return replace(self, doubts=())._without(cause, settings).with_doubts(self.doubts)

    def _without(self, cause: Cause, settings: Settings) -> Space:
        code, method = cause.code, self.start_method(settings)
        space = replace(self, banned=self.banned | {settings})
        if code == "last-batch" and "drop_last" not in self.frozen_knobs:
            return replace(space, base=replace(self.base, drop_last=True))
        if code == "last-batch":  # another batch size may leave a remainder that works
            others = tuple(size for size in self.batch_sizes if size != settings.batch_size)
            largest = self.max_batch_size if others else -1
            return replace(space, batch_sizes=others or self.batch_sizes, max_batch_size=largest)
        if self.is_too_large_a_batch(cause, settings):
            return space._with_smaller_batches(settings)
        if code == "stale-epoch" and cause.origin is not Origin.SENDING:
            return replace(space, persistence=False)
        if cause.origin is Origin.READS:
            return replace(space, persistence=False, no_workers_fails=True)
        if cause.origin is Origin.SENDING:
            return space._with_at_most(0, "fork", "spawn", "forkserver")
        if cause.is_held_by_readers and (costlier := space._with_readers_using(cause, settings)):
            return costlier
        # Descriptors are limited per process, so without workers a smaller batch frees none.
        is_shared_limit = settings.num_workers or code != "open-files"
        if code in ("host-memory", "growth", "shared-memory", "open-files") and is_shared_limit:
            return space._with_less(cause, settings)
        if not settings.num_workers:
            return replace(space, no_workers_fails=True)
        if code == "wrong-data":
            return space._with_at_most(min(1, settings.num_workers - 1), method, "spawn")
        if code == "hang" and method == "fork":
            only_restarts_hang = (cause.epoch or 1) > 1 and not settings.persistent_workers
            may_change = "multiprocessing_context" not in self.frozen_knobs
            spawn_is_open = self.can_spawn and may_change and not self.job.start_method
            if only_restarts_hang and not spawn_is_open and self.persistence is None:
                return replace(space, persistence=True)
            return space._with_at_most(0, method)
        if cause.origin is Origin.RESTARTS and self.persistence is None:
            return replace(space, persistence=True)
        alone_may_work = settings.num_workers > 1 and code != "not-picklable"
        return space._with_at_most(int(alone_may_work), method)

    def _with_at_most(self, workers: int, *methods: str) -> Space:
        bounds = {name: min(workers, self.max_workers.get(name, workers)) for name in methods}
        return replace(self, max_workers=self.max_workers | bounds)

    def _with_smaller_batches(self, settings: Settings) -> Space:
        limit = int(DEVICE_SHARE * (settings.batch_size or 0))
        sizes = self.batch_sizes
        if self.any_batch_size and limit > sizes[0]:
            sizes = tuple(sorted({*sizes, limit}))
        return replace(self, batch_sizes=sizes, max_batch_size=limit if settings.batch_size else -1)

    def _with_readers_using(self, cause: Cause, settings: Settings) -> Space | None:
        """Charge the readers with what was not predicted, unless that would leave no settings."""
        missing_bytes = (cause.used_bytes or 0) - self.model.host_bytes(settings)
        each_bytes = missing_bytes / (max(1, settings.num_workers) * self.model.ranks_per_node)
        model = replace(self.model, reader_bytes=self.model.reader_bytes + math.ceil(each_bytes))
        space = replace(self, model=model)
        return space if space.lacks(settings) and space.candidates() else None

    def _with_less(self, cause: Cause, settings: Settings) -> Space:
        code = "host-memory" if cause.code == "growth" else cause.code
        leanest = self.needs(self.leanest())[code]
        need = self.needs(settings)[code]
        if need <= leanest:
            return replace(self, ceilings=self.ceilings | {code: -1})
        # Shrink the need above that of the leanest settings, and by more after a wide miss.
        share = _MEMORY_RETREAT if code == "host-memory" else _RETREAT
        if cause.used_bytes and self.limits.host_bytes and cause.used_bytes > leanest:
            share = min(share, (self.limits.host_bytes - leanest) / (cause.used_bytes - leanest))
        most = leanest + max(0, share) * (need - leanest)
        return replace(self, ceilings=self.ceilings | {code: most})
