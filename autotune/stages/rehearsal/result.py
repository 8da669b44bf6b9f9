"""A rehearsal's result: which findings to keep where checks overlap, and what was covered."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, Code, errors_in
from autotune.core.record import Coverage
from autotune.core.resources import HOST_MEMORY, RESOURCES, Usage
from autotune.core.sameness import Doubt
from autotune.core.units import format_size
from autotune.findings.projection import Projection, over_limits
from autotune.stages.rehearsal.epochs import (
    Observations,
    Result,
    Results,
    Skipped,
    causes_in,
    unconfirmed,
)
from autotune.tune.lengths import Longest
from autotune.wire.delivery import StateChange
from autotune.wire.replies import Lengths, Load, Mutation
from autotune.wire.script_epochs import RunScript, ScriptReport
from autotune.wire.times import ScriptTimes

NO_OPTIMIZER_STEP = (
    "The optimizer never took a step, so the memory of its state is not known. If its steps are "
    "far apart, give a larger --budget, of which a quarter goes to waiting for one. Otherwise look "
    "for what skips them, such as a GradScaler whose gradients always overflow."
)
_PROJECTED_POINTS = 20
_OUTGROWN = Skipped("the rest of the data: the loop keeps more than fits in one long epoch")


@dataclass(frozen=True)
class RehearsedScript:
    """A script's own epochs, which have run without failing."""

    plan: RunScript
    times: ScriptTimes | None
    loads: Sequence[Load]
    peak: Usage
    epochs: int  # of the real run


@dataclass(frozen=True)
class RehearsalResult:
    findings: Sequence[Cause]
    skipped_checks: Sequence[str] = ()
    peak: Usage = field(default_factory=Usage)
    coverage: Coverage = field(default_factory=Coverage)
    projected_host_bytes: tuple[tuple[int, int], ...] = ()
    pool_cpu_share: float = 0.0
    longest: Longest | None = None  # whether or not the step survived it
    lengths: Sequence[Lengths] = ()
    doubts: Sequence[Doubt] = ()
    lost_cache: StateChange | None = None  # that workers fill, and lose with each epoch
    script: RehearsedScript | None = None
    lacks_worst_batch: bool = False  # shapes vary, and it was neither met nor built
    lacks_optimizer_step: bool = False  # though there is an optimizer


class RehearsalCutShort(OutOfTime):
    """The budget ended in a rehearsal. What it had found stands, but nothing is shown safe."""

    def __init__(self, result: RehearsalResult) -> None:
        self.result = result


def check_memory(
    seen: Observations, peak: Usage, survived: Longest | None, has_errors: bool
) -> Results:
    """Compare the peak with the limits, and say what could still raise it."""
    workload, limit_bytes = seen.setup.workload, seen.setup.limits.device_bytes
    if limit_bytes and peak.device_bytes > limit_bytes:
        what = f"The peak of {format_size(peak.device_bytes)} leaves the device under 10% free."
        advice = "Use a smaller batch: fragmentation or a larger sample could end the run."
        yield Cause("device-memory", what, advice, severity="warning")
    if not has_errors:
        yield from over_limits(peak, seen.setup)
    if not workload.has_step:
        yield Skipped("the step and device memory: there is no --model")
    elif not has_errors:
        is_complete = seen.long_epoch and seen.long_epoch.complete
        if not (workload.has_length or is_complete):
            yield Skipped("the short last batch: the epoch did not end")
        if seen.reports and not (
            seen.reports[-1].has_optimizer or seen.reports[-1].optimizer_stepped
        ):
            yield Skipped("the memory of the optimizer's state: there is no torch optimizer")
        if lacks_worst_batch(seen, survived):
            why = "their shapes vary in a way that cannot be forced"
            yield Skipped(f"batches larger than those seen: {why}")


def lacks_worst_batch(seen: Observations, survived: Longest | None) -> bool:
    is_complete = seen.long_epoch and seen.long_epoch.complete
    varies = seen.reports and seen.shapes_vary and seen.setup.workload.has_step
    return bool(varies and not (survived or is_complete))


def lacks_optimizer_step(seen: Observations, script: ScriptReport | None) -> bool:
    """A script that has run to its end, unshortened, has shown that it never makes one."""
    if script and (
        script.optimizer_stepped or (script.is_at_exit and not script.loaders[0].cut_to)
    ):
        return False
    reports, facts = seen.reports, seen.setup.workload.script
    if seen.setup.job.relaunch:
        return bool(facts and facts.accumulation is None)
    return any(one.has_optimizer for one in reports) and not any(
        one.optimizer_stepped for one in reports
    )


def unmade_starts(seen: Observations, covered: Coverage, script: ScriptReport | None) -> Results:
    uses = script.loaders.values() if script else ()
    restarts = seen.settings.restarts_workers or any(one.settings.restarts_workers for one in uses)
    made, planned = covered.epoch_starts, seen.setup.job.epochs
    if restarts and made < planned and not (script and script.is_at_exit):
        yield Skipped(f"starting the workers after epoch {made:,} of {planned:,} (check --full)")


def host_bytes_by_epoch(projection: Projection, planned: int) -> tuple[tuple[int, int], ...]:
    points = range(_PROJECTED_POINTS + 1)
    epochs = sorted({1 + n * (planned - 1) // _PROJECTED_POINTS for n in points})
    return tuple((epoch, projection.used(HOST_MEMORY, epoch)) for epoch in epochs)


def coverage(
    seen: Observations, compared: int, survived: Longest | None, script: ScriptReport | None
) -> Coverage:
    workload, reports, ranks = seen.setup.workload, seen.reports, seen.setup.job.ranks
    per_rank = workload.length if workload.has_length else seen.epoch_samples
    total = per_rank and per_rank * ranks
    read = seen.covered_samples or sum(report.samples for report in reports[:1])
    is_whole = is_complete = bool(seen.long_epoch and seen.long_epoch.complete)
    if workload.population:  # the sampler draws only some, or some twice
        total = workload.population
        read = sum(report.distinct_samples for report in reports[-ranks:])
        is_whole = read >= total
    read = min(read, total or read)
    loaders = script.loaders if script else {}
    if not reports and 0 in loaders:  # later passes may have met the same samples
        read = ranks * loaders[0].samples_read
        read = min(read, total or read)
        is_whole = is_complete = loaders[0].is_read_whole
    return Coverage(
        samples_read=read,
        dataset_samples=total or (read if is_complete else None),
        share=1.0 if is_whole else total and round(read / total, 6),
        epoch_starts=min(
            max(seen.epoch_starts, script.epoch_starts if script else 0), seen.setup.job.epochs
        ),
        planned_epochs=seen.setup.job.epochs,
        steps=sum(report.steps for report in reports) // ranks if workload.has_step else 0,
        samples_compared=compared,
        last_batch=any(report.stepped_short_batch for report in reports),
        largest_batch_bytes=seen.largest_batch_bytes,
        longest_length=survived.length if survived else None,
        longest_known_by=survived.known_by() if survived else None,
        longest_is_bounded=survived.is_bounded if survived else None,
        script_epochs=script.epochs_ended if script else None,
        script_steps=script.steps if script else None,
        other_loaders={use.location: use.samples_read for n, use in loaders.items() if n} or None,
    )


@dataclass(frozen=True)
class Explanations:
    """What the checks have learnt that bears on each other's findings."""

    mutation: Mutation | None = None
    wrong_fields: frozenset[str] = frozenset()  # that workers delivered otherwise
    script_failure: Cause | None = None  # that ended the script's own epochs
    failed_after_an_epoch: bool = False  # the loop had made more steps than a real epoch has
    # The resources that the end of a real epoch frees. None if the budget ended before that showed.
    freed_each_epoch: Collection[Code] | None = ()


def settle(
    of_loader: Sequence[Result], of_script: Sequence[Result], known: Explanations
) -> list[Result]:
    """Return what to report of the results of the loader's checks and the script's own epochs."""
    # A field that changes with each read also looks random, or wrongly read.
    look_alikes = {"repeated-randomness"} if known.mutation else set()
    if known.mutation and known.wrong_fields and known.wrong_fields <= known.mutation.fields:
        look_alikes.add("wrong-data")
    first: dict[object, Cause] = {}  # several epochs may meet one sample
    for position, one in enumerate(causes_in(of_loader)):
        first.setdefault((one.code, one.index) if one.is_about_a_sample else position, one)
    causes = [one for one in first.values() if one.code not in look_alikes]
    errors, others = errors_in(causes), [one for one in of_loader if not isinstance(one, Cause)]
    milder = [one for one in causes if one.severity != "error"]
    if script_errors := errors_in(causes_in(of_script)):
        causes = milder  # one long epoch cannot name another loader or an epoch
        if ran_out(known.script_failure) and any(one.code == "growth" for one in script_errors):
            of_script = [one for one in of_script if one is not known.script_failure]
    elif errors and known.failed_after_an_epoch and all(map(ran_out, errors)):
        # One long epoch never empties anything, so it can run out of what the real run would not.
        if known.freed_each_epoch is None:
            causes = [*milder, *map(unconfirmed, errors)]
        elif all(one.code in known.freed_each_epoch for one in errors):
            causes, of_script = milder, [*of_script, _OUTGROWN]
    return [*causes, *others, *of_script]


def ran_out(cause: Cause | None) -> bool:
    return bool(cause and cause.code in RESOURCES and cause.index is None)
