"""Advice: where the time of loading goes, and what machine would keep the model busy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.core.answers import TrialFailed
from autotune.core.finding import Cause
from autotune.core.record import MODEL_BOUND_SHARE, Hotspot, Measured, Needs
from autotune.core.resources import Scheduler
from autotune.core.secrets.masking import mask
from autotune.core.units import GIB, MIB, counted, format_size
from autotune.stages.context import Context
from autotune.stages.rehearsal.result import RehearsalResult
from autotune.tune import estimates
from autotune.tune.outlook import Outlook
from autotune.tune.space import HEADROOM
from autotune.wire.loading import LoadingProfile, PlaceCost, ProfileLoading, SampleTraits, Work
from autotune.wire.requests import OneBatch, Order, RunEpoch, TimedBatches
from autotune.wire.settings import Settings

_MAX_HOTSPOTS, _MIN_SHARE = 5, 0.03
_MIN_REMEDIED_SHARE = 0.1
_MAX_SOURCE_CHARACTERS = 70
_SHRUNK = 4  # times fewer pixels: a JPEG can be decoded at half its width and height
_LONG_LIST = 256
_MIN_WIDE_BYTES = 16 << 10
_STACKING = ("torch.stack", "torch.cat", "stack", "pad_sequence")


if TYPE_CHECKING:  # it imports Optuna, which `check` does without
    from autotune.stages.search.race import Race

_PROFILE_S, _THINNED_BATCH_S = 2.0, 0.25
_MIN_ALLOWANCE_S, _TUNE_SHARE = 4.0, 0.09
_MIN_READS = 3  # the first is left out, and one is timed plainly
_MAX_BATCHES, _MAX_SAMPLES = 1000, 50_000
_MAX_SPAWNED_WORKERS, _SPAWN_MARGIN = 2, 1.5
_CROWDING_SHARE = 0.25  # of the CPUs: loading that takes more slows a step that runs on them
_MEMORY_MARGIN = 1.25
_SHM_STEP_BYTES = 64 * MIB  # also Docker's default


class Adviser:
    def __init__(self, context: Context, race: Race, warm_whole: bool) -> None:
        self._context, self._race, self._warm_whole = context, race, warm_whole
        self._profile: LoadingProfile | None = None
        self._profiled_workers = 0
        self._why_not: str | None = None

    def _measured(self, pick: Settings) -> Measured:
        measurements = self._race.measurements_of(pick)
        return Measured(
            samples_per_s=estimates.pooled(measurements).samples_per_s,
            ceiling_samples_per_s=self._race.space.model.ceiling_samples_per_s(pick),
            data_wait_share=measurements[-1].wait_share,
        )

    def _is_fed(self, pick: Settings) -> bool:
        measured, model = self._measured(pick), self._race.space.model
        cpu_share = (measured.samples_per_s or 0) / model.ranks * model.samples.cpu_s / model.cpus
        is_idle = measured.never_waits and cpu_share < _CROWDING_SHARE
        return measured.is_at_ceiling or bool(measured.ceiling_samples_per_s and is_idle)

    def profile(self, pick: Settings, reserve_s: float) -> Cause | None:
        """Profile once, if the model waits. Return a fault that is there without a profiler too."""
        if self._profile or self._why_not or self._is_fed(pick):
            return None
        context = self._context
        if context.cpus.confinement:
            self._why_not = "the workers' CPU affinity is to be fixed first"
            return None
        if not (request := self._request(pick, context.budget.left_s - reserve_s)):
            self._why_not = "that would have taken too much of the time"
            return None
        context.log.doing("finding where the time of loading goes")
        try:
            self._profile = context.runner.run(request).reply
        except TrialFailed as failed:
            self._why_not = f"loading failed under the profiler, with {failed.cause.code}"
            return self._confirmed(failed.cause, request, pick)
        self._profiled_workers = request.settings.num_workers
        if not self._profile.samples:
            self._profile, self._why_not = None, "no sample was read in time"
        return None

    def _confirmed(self, cause: Cause, request: ProfileLoading, pick: Settings) -> Cause | None:
        if cause.code == "sample-error" and cause.location:
            return cause  # it may be one that only some random augmentations meet
        runner = self._context.runner
        order: Order = request.order
        if cause.index is not None and self._context.setup.workload.can_replay:
            order = OneBatch((cause.index,))
        try:
            runner.run(RunEpoch(request.settings, 1, order, request.max_s, without_steps=True))
            runner.restart(pick)
        except TrialFailed as again:
            return again.cause.but(epoch=None)
        return None

    def _request(self, pick: Settings, spare_s: float) -> ProfileLoading | None:
        model, workload = self._race.space.model, self._context.setup.workload
        workers = pick.num_workers
        if not model.forks(pick):
            workers = min(workers, _MAX_SPAWNED_WORKERS)
        settings, size = pick.but(num_workers=workers), model.batch_samples(pick)
        allowance_s = max(_MIN_ALLOWANCE_S, _TUNE_SHARE * self._context.budget.elapsed_s)
        start_s = model.start_s(settings) if workers else 0.0
        spawning_s = 0.0 if model.forks(settings) else _SPAWN_MARGIN * start_s
        max_s = min(allowance_s + spawning_s, spare_s)
        if start_s + _MIN_READS * model.samples.wall_s > max_s:
            return None
        # Read no more than an epoch, or a leak would outgrow the real run's.
        batches = min(_MAX_BATCHES, math.ceil(min(_MAX_SAMPLES, model.epoch_samples) / size))
        start = self._race.trials.take_unread(batches * size) if workload.can_replay else 0
        order = TimedBatches(start, max(_MIN_READS, batches), _THINNED_BATCH_S)
        profile_s = max(
            _PROFILE_S, min(allowance_s, max_s) / 2, 2 * _MIN_READS * model.samples.wall_s
        )
        times_s = (model.samples.wall_s, profile_s, max_s)
        return ProfileLoading(settings, order, *times_s, self._warm_whole)

    def skipped_checks(self, pick: Settings) -> Iterator[str]:
        if self._why_not and not self._is_fed(pick):
            yield f"where the time of loading goes: {self._why_not}"

    def record_fields(self, pick: Settings, rehearsal: RehearsalResult) -> dict[str, Any]:
        model, rate = self._race.space.model, self._measured(pick).samples_per_s or 0.0
        if self._context.cpus.confinement and not self._is_fed(pick):
            return {}  # the rate says nothing of what the dataset costs, or of the CPUs it needs
        if self._is_fed(pick) or not self._profile:
            return {"needs": self._needs(Outlook(model, pick, rate), pick, rehearsal)}
        profile = _incurred(self._profile, pick)
        outlook = Outlook(model, pick, rate, profile.places, self._profiled_workers)
        found = hotspots(profile, outlook.without)
        return {"hotspots": found, "needs": self._needs(outlook, pick, rehearsal)}

    def _needs(self, outlook: Outlook, pick: Settings, rehearsal: RehearsalResult) -> Needs | None:
        space, host, is_fed = self._race.space, self._context.setup.host, self._is_fed(pick)
        if not (ceiling := space.model.ceiling_samples_per_s(pick)):
            return None
        enough = outlook.enough(is_fed, space.most_workers(pick))
        if enough.cpus <= host.cpus and space.allows(enough.settings):
            enough = outlook.enough(keeps_settings=True)  # the search could have, and knows better
        projected = (size for _, size in rehearsal.projected_host_bytes)
        host_bytes = max([rehearsal.peak.peak_bytes, *projected]) + enough.added_host_bytes
        found = Needs(
            cpus=enough.cpus,
            host_bytes=_whole_gib(_MEMORY_MARGIN * host_bytes),
            shm_bytes=_whole_shm(max(enough.shm_bytes, rehearsal.peak.shm_bytes) / HEADROOM),
            num_workers=enough.settings.num_workers,
            samples_per_s=round(enough.samples_per_s, 1),
            feeds_model=is_fed or enough.samples_per_s >= MODEL_BOUND_SHARE * ceiling,
        )
        return found.model_copy(update={"request": _scheduler_request(found, host.scheduler)})


def _whole_gib(size_bytes: float) -> int:
    return math.ceil(size_bytes / GIB) * GIB


def _whole_shm(size_bytes: float) -> int:
    if size_bytes > GIB:
        return _whole_gib(size_bytes)
    return max(1, math.ceil(size_bytes / _SHM_STEP_BYTES)) * _SHM_STEP_BYTES


def _scheduler_request(needs: Needs, scheduler: Scheduler | None) -> str | None:
    """Return the options that ask the scheduler for such a machine."""
    cpus, host_gib, shm_mib = needs.cpus, needs.host_bytes // GIB, needs.shm_bytes // MIB
    words = {
        "slurm": f"--cpus-per-task={cpus} --mem={host_gib}G",
        "docker": f"--cpus={cpus} --memory={host_gib}g --shm-size={shm_mib}m",
        "kubernetes": f"cpu: {cpus}, memory: {host_gib}Gi, and for /dev/shm an emptyDir with "
        f"medium: Memory, sizeLimit: {shm_mib}Mi",
    }
    return words[scheduler] if scheduler else None


def _incurred(profile: LoadingProfile, settings: Settings) -> LoadingProfile:
    """Return the profile without the work that these settings do not have."""
    absent = {Work.TRANSFER: not settings.num_workers, Work.PIN: not settings.pin_memory}
    return replace(profile, places=tuple(p for p in profile.places if not absent.get(p.work)))


def hotspots(
    profile: LoadingProfile, without: Callable[[PlaceCost], float | None]
) -> list[Hotspot]:
    total_s, found = sum(place.wall_s for place in profile.places), list[Hotspot]()
    remedied = set[object]()
    for place in sorted(profile.places, key=lambda one: -one.wall_s)[:_MAX_HOTSPOTS]:
        if place.wall_s <= _MIN_SHARE * total_s:
            break
        rate = without(place)
        problem, remedy = _remedy(place, profile.traits, total_s) or (None, None)
        hotspot = Hotspot(
            location=place.location,
            label=_label(place),
            share=round(place.wall_s / total_s, 3),
            waiting_share=round(place.wait_s / place.wall_s, 3),
            predicted_samples_per_s=rate and round(rate, 1),
            remedy=None if problem in remedied else remedy,
        )
        found.append(hotspot)
        remedied.add(problem)
    return found


def _label(place: PlaceCost) -> str:
    text = mask(place.source)  # now, since half of a secret is harder to know
    if len(text) > _MAX_SOURCE_CHARACTERS:
        text = text[: _MAX_SOURCE_CHARACTERS - 3] + "..."
    if place.transform:
        text = place.transform
    elif place.is_loop:
        text = f"the loop at {text}"
    if place.work is not Work.READ or not text:
        text = ": ".join(filter(None, (place.work.value, text)))
    is_hidden = place.callee and place.callee.rpartition(".")[2] not in place.source
    return f"{text}, mostly in {place.callee}" if is_hidden else text


def _remedy(place: PlaceCost, traits: SampleTraits, total_s: float) -> tuple[object, str] | None:
    """Return what is wasteful at this place, and its remedy. Several places may share one."""
    if place.wall_s < _MIN_REMEDIED_SHARE * total_s:
        return None
    is_shrunk = traits.decoded_pixels >= _SHRUNK * traits.kept_pixels > 0
    if is_shrunk and place.decode_s >= _MIN_REMEDIED_SHARE * total_s:
        return "decoding", (
            f"Images of {traits.decoded_pixels:,} pixels are decoded to keep "
            f"{traits.kept_pixels:,}. Store them smaller, or decode JPEGs smaller with "
            "Pillow's Image.draft()."
        )
    if file := place.reopened:
        return file, (
            f"{file.path} was opened {counted(file.opens, 'time')} for "
            f"{counted(file.samples, 'sample')}. Open or parse it once in each worker, and keep it."
        )
    is_moving = place.work is not Work.READ
    if is_moving and traits.list_values >= _LONG_LIST:
        return "lists", (
            f"sample{traits.list_path} holds {traits.list_values:,} Python numbers. "
            "Return one tensor or array in their place."
        )
    # A line of the user's own collate function may be slow for any reason.
    is_moving &= not place.location or place.callee in _STACKING
    if is_moving and (wide := traits.wide_field) and wide.size_bytes >= _MIN_WIDE_BYTES:
        text = f"sample{wide.path} is {format_size(wide.size_bytes)} of {wide.dtype}"
        if wide.fits_uint8:
            text += ", with so few values that uint8 would do"
            return wide, f"{text}. Convert it on the device."
        return wide, f"{text}. float32 would halve that."
    return None
