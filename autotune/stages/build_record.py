"""The one place where the stages' results become a Record, and their causes findings."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.core.answers import Setup
from autotune.core.finding import Cause, Finding
from autotune.core.job import Job
from autotune.core.record import (
    MAX_RECORD_BYTES,
    CommandName,
    Coverage,
    Measured,
    Record,
    Status,
    StoredMark,
    TimeShares,
)
from autotune.core.units import counted, format_size
from autotune.findings import held_back
from autotune.findings.machines import device_shared, throttled
from autotune.monitor.system import system
from autotune.stages.context import Context
from autotune.stages.rehearsal.result import RehearsalResult
from autotune.tune import estimates
from autotune.tune.epoch_time import EpochTime
from autotune.tune.estimates import Estimate, Measurements
from autotune.wire.replies import DeviceInfo, Workload
from autotune.wire.settings import Settings

_SEVERITY_ORDER = {"error": 0, "warning": 1, "info": 2}
_FINDINGS_WITH_STACKS = 100  # later ones have theirs only if it is a new one
_NOTABLY_OCCUPIED = 0.15


def build_record(
    command: CommandName,
    status: Status,
    context: Context,
    findings: Sequence[Cause],
    notes: Sequence[str],
    skipped_checks: Sequence[str],
    settings: Settings | None,
    rehearsal: RehearsalResult | None,
    measurements: Measurements = (),
    figures: dict[str, Any] | None = None,
    **of_search: Any,
) -> Record:
    """The search gives its own ``figures`` of speed, and further fields of the record."""
    setup, job, throttled_by = context.setup, context.setup.job, context.runner.throttled_by
    workload = next(iter(setup.workloads), None)
    script = workload.script if workload else None
    if workload and not (script or workload.steps_alone):
        job = job.model_copy(update={"device": job.device or workload.device.kind})
    held = held_back.not_yet_told(context.runner.guard_findings, findings)
    of_device = (throttled(throttled_by), device_shared(setup.others_utilization))
    of_cpus = context.cpus.cause(setup)
    causes = (*findings, context.earlier_warning, *held, *of_device, of_cpus)
    stored = dict.fromkeys(one.finding() for one in causes if one)
    kept, of_too_many = _within_a_record(
        sorted(stored, key=lambda one: _SEVERITY_ORDER[one.severity])
    )
    skipped = [*system.missing_guards(), *skipped_checks, *_not_checked(workload, throttled_by)]
    skipped += context.runner.unguarded
    skipped += rehearsal.peak.not_checked() if rehearsal else []
    if measurements:
        figures = (figures or {}) | speed_figures(estimates.pooled(measurements), measurements)
    of_peak = rehearsal.peak.figures() if rehearsal else {}
    device_bytes = rehearsal and rehearsal.peak.device_bytes
    accumulation = setup.accumulation(settings.batch_size) if settings else 1
    return Record(
        command=command,
        status=status,
        dataloader=settings.dataloader() if settings else {},
        gradient_accumulation=accumulation,
        baseline_gradient_accumulation=_own_accumulation(setup, accumulation),
        env=dict(settings.env) if settings else {},
        job=job,
        measured=Measured(**figures or {}, **of_peak, peak_device_bytes=device_bytes or None),
        machine=setup.machine,
        limits=setup.shown_limits,
        loader_location=script.location if script else None,
        tuned_loader=StoredMark(**asdict(script.mark)) if script and script.mark else None,
        trials=context.log.trials,
        workers=context.cpus.workers(settings) if settings else None,
        findings=kept,
        coverage=rehearsal.coverage if rehearsal else Coverage(),
        projected_host_bytes=list(rehearsal.projected_host_bytes) if rehearsal else [],
        skipped_checks=list(dict.fromkeys(skipped)),
        notes=[
            *notes,
            *of_too_many,
            *_guard_notes(job),
            *_stand_in_notes(context.runner.script_batches),
            *(_device_notes(workload.device, job) if workload else ()),
        ],
        duration_s=round(context.budget.elapsed_s, 1),
        **of_search,
    )


def _within_a_record(findings: list[Finding]) -> tuple[list[Finding], list[str]]:
    """Return as many as a record can hold and still be opened, and a note on any others."""
    kept, room_bytes, stacks = list[Finding](), MAX_RECORD_BYTES // 2, set[str | None]()
    for number, one in enumerate(findings):
        if number >= _FINDINGS_WITH_STACKS and one.stack in stacks:
            one = one.but(stack=None)
        stacks.add(one.stack)
        room_bytes -= len(json.dumps(one.model_dump(), indent=6))
        if room_bytes < 0:
            return kept, [f"{len(findings) - number:,} more findings did not fit in the record."]
        kept.append(one)
    return kept, []


def _own_accumulation(setup: Setup, chosen: int) -> int | None:
    if not (setup.workloads and setup.workload.script and setup.own_batch_size):
        return None
    is_at_stake = setup.step_samples or max(setup.own_accumulation, chosen) > 1
    return setup.own_accumulation if is_at_stake else None


def epoch_figures(epochs: Sequence[EpochTime]) -> dict[str, Any]:
    mean_s = statistics.fmean(one.total_s for one in epochs)
    return {
        "epoch_s": round(mean_s, 3) if epochs[0].has_length else None,
        "epoch_is_predicted": epochs[0].is_predicted or None,
    }


def trial_shares(samples_per_s: float, step_s_per_sample: float) -> TimeShares | None:
    """Return those of a loop that only trains. Both figures are of one rank."""
    step = min(1.0, samples_per_s * step_s_per_sample)
    return TimeShares.of(step, 1 - step)


def speed_figures(estimate: Estimate, measurements: Measurements) -> dict[str, Any]:
    return {
        "samples_per_s": round(estimate.samples_per_s, 1),
        "interval": tuple(round(edge, 1) for edge in estimate.interval),
        "data_wait_share": round(measurements[-1].wait_share, 3) if measurements else None,
    }


def _not_checked(workload: Workload | None, throttled_by: set[str] | None) -> Iterator[str]:
    if workload and workload.device.kind == "cuda" and throttled_by is None:
        yield "GPU utilisation and throttling: NVML did not answer"
    if workload and workload.device.also_used:
        yield f"the memory of {', '.join(workload.device.also_used)}: only the loss's GPU is read"
    if workload and workload.script and workload.script.batches_are_steps:
        yield "the backward pass: none was seen, so each batch was taken for a step"
    if workload and (name := workload.bypassed_class):
        yield f"{name}.__iter__: it cannot take a trial's settings, so torch's own was used"


def _guard_notes(job: Job) -> Iterator[str]:
    for path in job.allow_write:
        if Path.cwd().is_relative_to(Path(path).expanduser().resolve()):
            yield f"--allow-write {path} let trials change every file in the working folder."


def _stand_in_notes(batches: int | None) -> Iterator[str]:
    if batches:
        yield (
            f"The script stops after about {counted(batches, 'step')}. Beyond those, trials spent "
            "the time that its real steps took, and no batch reached the model."
        )


def _device_notes(device: DeviceInfo, job: Job) -> Iterator[str]:
    if device.visible_count > 1 and job.ranks == 1 and not job.command:
        yield (
            f"This ran on one of {device.visible_count} GPUs. More ranks will share this "
            f"host's cores and memory: pass --nproc-per-node {device.visible_count}."
        )
    if device.cuda_problem:
        yield f"The script trains on the CPU, and torch cannot use the GPU: {device.cuda_problem}."
    taken_bytes = (device.total_bytes or 0) - (device.free_bytes or 0)
    if device.total_bytes and taken_bytes > _NOTABLY_OCCUPIED * device.total_bytes:
        yield (
            f"Other processes and the driver held {format_size(taken_bytes)} of the device's "
            f"{format_size(device.total_bytes)}. Only the rest was counted as free."
        )
