"""Why each setting has its value, in a line that says if that was measured or predicted."""

import math
from dataclasses import replace

from autotune.core.units import counted, format_duration
from autotune.tune.batch_sizes import Bound
from autotune.tune.estimates import Estimate, Measurement, Measurements, pooled
from autotune.tune.space import Space
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

_AS_ASKED = "as you asked"
_AT_CEILING = 0.95
_BUSY_SHARE = 0.8  # of the CPUs
_SAME = 0.03  # rates this close count as equal
LIMIT_NAMES = {
    "host-memory": "host memory",
    "shared-memory": "/dev/shm",
    "open-files": "the limit on open files",
}


class Reasons:
    def __init__(
        self,
        space: Space,
        pick: Settings,
        estimate: Estimate,
        measured: Measurements,
        batch_bound: Bound,
    ) -> None:
        self._space, self._job, self._model = space, space.job, space.model
        self._pick, self._samples_per_s, self._estimate = pick, estimate.samples_per_s, estimate
        self._measured, self._batch_bound = measured, batch_bound
        own = (one for one in measured if one.settings.num_workers >= pick.num_workers)
        self._how = "predicted" if any(one.is_replayed for one in own) else "measured"

    def all(self) -> dict[str, str]:
        """Each of the loader's arguments has a method of its name below."""
        return {
            name: "the script's own" if name in self._space.frozen_knobs else getattr(self, name)()
            for name in self._pick.dataloader()
        }

    def _versus(self, subject: str, knob: str, value: int) -> str:
        """Compare the pick with trials that moved a setting toward ``value``, or else predict."""
        pick, model, own = self._pick, self._model, getattr(self._pick, knob)
        free = {knob, "persistent_workers"}
        if knob == "num_workers":
            free.add("prefetch_factor")
        like_pick = {name: getattr(pick, name) for name in free}
        runs: dict[Settings, list[Measurement]] = {}
        for one in self._measured:
            is_alike = one.settings.but(**like_pick) == pick and self._space.is_safe(one.settings)
            if is_alike and ((getattr(one.settings, knob) or 0) - own) * (value - own) > 0:
                runs.setdefault(one.settings, []).append(one)
        rival = max(map(pooled, runs.values()), key=lambda one: one.samples_per_s, default=None)
        predicted = model.samples_per_s(pick.but(**{knob: value})) / model.samples_per_s(pick)
        gain = (rival.samples_per_s / self._samples_per_s if rival else predicted) - 1
        change = f"{abs(gain):.0%} {'faster' if gain > 0 else 'slower'}"
        if not rival:
            return f"{subject}: not tried, predicted {change if abs(gain) > _SAME else 'no faster'}"
        subject += " measured" if self._how == "measured" else ": tried, and predicted"
        if abs(gain) <= _SAME:
            return f"{subject} no faster"
        noise = 2 * math.hypot(rival.relative_error, self._estimate.relative_error)
        if abs(gain) < noise:
            return f"{subject} {change}, which is within the noise"
        return f"{subject} {change}, but not confirmed" if gain > 0 else f"{subject} {change}"

    def batch_size(self) -> str:
        job = self._job
        if job.batch_size and job.batch_size.fixed:
            return _AS_ASKED
        if not (job.batch_size or job.effective_batch_size):
            if self._space.base.batch_size and not self._space.frozen_knobs:
                return "your own, kept because it affects convergence"
            if not self._model.steps:
                return "the default, as there is no model to time"
        size = self._pick.batch_size or 1
        is_largest = size == max(self._space.batch_sizes)
        bound = self._batch_bound if is_largest else None
        larger = [n for n in self._space.batch_sizes if n > size]
        is_limited = min(larger, default=size + 1) > self._space.max_batch_size
        is_limited |= bool(larger and self._space.lacks(self._pick.but(batch_size=min(larger))))
        if bound == "memory" or is_limited:
            return "the largest measured to leave memory headroom"
        if bound == "time":
            return "the budget left no time to try a larger one"
        is_tried = any((one.settings.batch_size or 0) > size for one in self._measured)
        if not is_tried and any(step.batch_size > size for step in self._model.steps) and larger:
            return "a larger batch: timed on ready batches, predicted no faster"
        if is_largest and job.batch_size:
            return self._versus("a smaller batch", "batch_size", max(1, size // 2))
        return self._versus("a larger batch", "batch_size", 2 * size)

    def num_workers(self) -> str:
        pick, space, model = self._pick, self._space, self._model
        if self._job.num_workers and self._job.num_workers.fixed is not None:
            return _AS_ASKED
        more = pick.but(num_workers=pick.num_workers + 1)
        subject = "more workers" if pick.num_workers else "workers"
        if doubt := space.doubt_about(more.but(persistent_workers=space.is_persistent())):
            return f"{subject} could change the data: {doubt.reason}"
        if more.num_workers > space.max_workers.get(space.start_method(more), more.num_workers):
            return f"{subject} fail: see the findings"
        ceiling = model.ceiling_samples_per_s(pick)
        if model.samples.on_device and not pick.num_workers:
            return "the batches are already on the device, which a forked worker cannot use"
        if pick.num_workers and ceiling and self._samples_per_s >= _AT_CEILING * ceiling:
            return f"{self._how} to keep up with the model"
        if lacking := space.lacks(more.but(prefetch_factor=1)):
            return f"{subject} are predicted not to fit in {LIMIT_NAMES[lacking]}"
        if pick.num_workers == model.shards:
            return f"one for each of the dataset's {counted(pick.num_workers, 'shard')}"
        if space.starts_too_slowly(more):
            return "more workers are predicted to start too slowly"
        busy_cores = pick.num_workers * model.samples.cpu_s / model.samples.wall_s
        if busy_cores >= _BUSY_SHARE * model.cpus:
            return f"predicted to keep {model.cpus:g} {'CPU' if model.cpus == 1 else 'CPUs'} busy"
        return self._versus(subject, "num_workers", more.num_workers)

    def pin_memory(self) -> str:
        if not self._model.can_pin:
            return "no accelerator to pin memory for"
        if not self._model.samples.can_be_pinned:
            return "the batches hold tensors that cannot be pinned, such as those on the GPU"
        if self._job.pin_memory is not None:
            return _AS_ASKED
        subject = "unpinned memory" if self._pick.pin_memory else "pinning"
        return self._versus(subject, "pin_memory", not self._pick.pin_memory)

    def persistent_workers(self) -> str:
        pick = self._pick
        if not pick.num_workers:
            return "no workers"
        if self._space.forced_persistence is not None:
            return (
                f"this loader {'keeps' if pick.persistent_workers else 'restarts'} workers anyway"
            )
        if self._job.persistent_workers is not None:
            return _AS_ASKED
        if self._space.persistence is not None:
            return f"{'restarted' if pick.persistent_workers else 'persistent'} workers fail"
        if self._space.kept_cache:
            return f"so that workers keep their cache `{self._space.kept_cache}`"
        if doubt := self._space.doubt_about(
            replace(pick, persistent_workers=not pick.persistent_workers)
        ):
            return f"the other way could change the data: {doubt.reason}"
        twin = replace(pick, persistent_workers=True)
        twins = [one for one in self._measured if one.settings == twin]
        if not twins or pick == self._space.own != twin:
            return self._versus("persistent workers", "persistent_workers", True)
        if not pick.persistent_workers:
            return "starting workers measured under 0.5% of an epoch"
        epoch_s = self._model.ranks * self._model.epoch_samples / self._samples_per_s
        return f"measured to save {format_duration(twins[-1].restart_share * epoch_s)} an epoch"

    def prefetch_factor(self) -> str:
        factor = self._pick.prefetch_factor
        if factor is None:
            return "no workers"
        if self._job.prefetch_factor and self._job.prefetch_factor.fixed:
            return _AS_ASKED
        if factor > DEFAULT_PREFETCH:
            return self._versus("less prefetching", "prefetch_factor", DEFAULT_PREFETCH)
        lacking = self._space.lacks(replace(self._pick, prefetch_factor=factor + 1))
        if lacking:
            return f"more prefetching is predicted not to fit in {LIMIT_NAMES[lacking]}"
        return self._versus("more prefetching", "prefetch_factor", 2 * factor)

    def multiprocessing_context(self) -> str:
        if self._job.start_method:
            return _AS_ASKED
        return "forked workers fail" if "fork" in self._space.max_workers else "your own"

    def drop_last(self) -> str:
        changed = any(not banned.drop_last for banned in self._space.banned)
        return "the step fails on the short last batch" if changed else "your own"

    def in_order(self) -> str:
        if not self._space.base.in_order:
            return "your own"
        return self._versus("keeping the order", "in_order", True)
