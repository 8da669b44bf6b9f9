"""Judging growth in a script's own epochs, by running it again with longer ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime, exhausted_resource
from autotune.core.finding import Cause, Code, Origin, OverMemory, Symptom
from autotune.core.resources import (
    DEVICE_MEMORY,
    HOST_MEMORY,
    OPEN_FILES,
    SHARED_MEMORY,
    Owner,
    Reading,
    Usage,
    held_resources,
)
from autotune.findings.evaluation import kept_totals, too_much_kept
from autotune.findings.growth import GrowthTable, rise_of, slope_of, steady_slope
from autotune.findings.holders import Trend, censuses_in, trend
from autotune.findings.piles import Pile, piles
from autotune.findings.projection import Growth, Per, Projection, Rise
from autotune.stages.context import Context
from autotune.stages.rehearsal.epochs import Observations, planned_batches, unconfirmed
from autotune.stages.rehearsal.kept_in_stream import BOUNDED_SHARE, KeptInStream
from autotune.wire.replies import RankError
from autotune.wire.script_epochs import Kept, LoaderUse, RunScript

_STRETCH, _MIN_STRETCHED_BATCHES, _STRETCHED_EPOCHS = 4, 24, 6
_STRETCHED_TIME, _BUDGET_SHARE = 1.5, 0.25  # times that of the first run, and of what is left
_MAX_STRETCHED_LOADERS = 2
_GONE_SHARE = 0.3  # of the rise that was expected
_KEPT_RESOURCES = (HOST_MEMORY, SHARED_MEMORY, OPEN_FILES)  # what a batch from a worker holds
_KEPT = (Per.KEPT_BATCH, Per.KEPT_BATCH_IN_AN_EPOCH)
_GROWN_BY_WORKERS = {HOST_MEMORY.owners[Owner.OTHER_WORKERS], OPEN_FILES.owners[Owner.TRAINER]}
_MIN_KEPT_BATCHES, _NEARLY_ALL = 4, 0.9
_NOTABLE_SHARE = 0.25  # of the memory that is left
_UNSHARED_REMEDY = "Keep less, or empty it after each epoch."
_CYCLE_REMEDY = "itertools.cycle keeps every batch. Use `while True: yield from loader` instead."


class ScriptGrowth:
    """Finds growth in ``answer``, and what that says about the growth in the long epoch."""

    def __init__(
        self, context: Context, seen: Observations, plan: RunScript, answer: Answer[Any]
    ) -> None:
        assert answer.script is not None
        self._context, self._seen, self._plan = context, seen, plan
        self._report = report = answer.script
        self._readings, self._notes = answer.readings, answer.memory_notes
        self._ran_out = bool(answer.symptom)
        context.cpus.add(None, answer.readings, seen.setup)
        self._in_long_epoch = GrowthTable(seen.readings).growths()
        self._stretched: dict[int, Answer[Any] | None] = {}
        # Whether its epoch is a count of steps, and not one iteration of the training loader.
        batches = report.loaders[0].cut_to or report.loaders[0].batches or 0
        self._counts_steps = bool(report.epochs_ended) and abs(report.epoch_steps - batches) >= 1.5
        self._horizon, planned = seen.horizon, planned_batches(seen.setup, seen.settings)
        if planned and self._counts_steps:
            self._horizon = replace(self._horizon, epochs=planned / report.epoch_steps)
        self.explained: set[str] = set()  # fields of Usage whose growth is judged here
        self.emptied: set[str] = set()  # fields of Usage that each epoch's end frees
        self.freed_each_epoch: set[Code] = set()  # resources, by the code for running out
        self.has_projected_evaluation = False

    def run(self) -> Iterator[Cause]:
        for pile in piles(self._notes, self._ran_out):
            if use := self._report.loaders.get(pile.loader):
                self.explained |= _GROWN_BY_WORKERS
                yield self._piling_up(pile, use)
        for number in self._report.loaders:
            cause = None
            for cause in self._kept_for_good(number) or self._kept_for_an_epoch(number):
                self.explained |= {one.owners[Owner.TRAINER] for one in (HOST_MEMORY, OPEN_FILES)}
                yield cause
            yield from () if cause else self._kept_results(number)
        helper = next((row.helper for row in reversed(self._readings) if row.helper), "")
        ends = [row for row in self._readings if row.epoch]
        for resource, owner, field in held_resources(but_not=Owner.WORKERS):
            rate = slope_of(ends, field, "epoch", resource.floors.script)
            if rate and field not in self.explained:
                for cause in self._leak(Growth(resource, owner, rate, Per.EPOCH, helper)):
                    self.explained.add(field)
                    yield cause
        self._note_what_is_emptied()

    def _projection(self, rises: list[Rise]) -> Projection:
        start = self._readings[0].usage if self._readings else Usage()
        return Projection(rises, start, self._seen.setup.limits, self._horizon)

    def _piling_up(self, pile: Pile, use: LoaderUse) -> Cause:
        """Each set of workers takes memory, and descriptors in the trainer."""
        rises, ends = [], [row for row in self._readings if row.epoch]
        for resource, owner in ((HOST_MEMORY, None), (OPEN_FILES, Owner.TRAINER)):
            growth = Growth(resource, owner, 0, Per.EPOCH)
            rate = slope_of(ends, growth.field, "epoch", 0) or _mean_rise(ends, growth.field) or 0
            if rate > 0:
                rises.append(Rise(replace(growth, rate=rate), times=1))
        return pile.cause(use, self._projection(rises), self._ran_out)

    def _causes(self, rises: list[Rise], **known: Any) -> list[Cause]:
        """Return a cause for the rise that reaches its limit first, unless all are harmless."""
        projection = self._projection(rises)
        limited = [one for one in rises if one.growth.resource.limit(projection.limits)]
        first = min(limited, key=projection.time_to_limit, default=None)
        if not first or projection.time_to_limit(first) == math.inf:
            return []
        if not (projection.is_fatal(first) or any(map(projection.is_notable, limited))):
            return []
        # Without workers, a kept batch holds neither shared memory nor a descriptor.
        is_sent = first.growth.per in _KEPT and first.growth.resource is not HOST_MEMORY
        is_avoidable = is_sent and first.growth.loader is self._report.loaders[0]
        origin = Origin.SENDING if is_avoidable else Origin.TRAINER
        return [projection.cause(first, origin=origin, **known)]

    def _real_batches(self, use: LoaderUse) -> float | None:
        return self._seen.epoch_batches if use.trains else use.batches

    def _scale(self, number: int) -> float:
        """Return how many times as many batches a loader gives in a real epoch."""
        use = self._report.loaders[number]
        if not use.cut_to or (use.trains and self._counts_steps):
            return 1.0
        return max(1.0, (self._real_batches(use) or 0) / use.cut_to)

    def _stretch(self, number: int) -> Answer[Any] | None:
        """Run with more batches of one loader: the same samples each epoch, so no cache grows."""
        if number not in self._stretched:
            self._context.log.doing("something grows: running the script with longer epochs")
            cut_to, left_s = self._report.loaders[number].cut_to, self._context.budget.left_s
            max_s = min(_STRETCHED_TIME * self._plan.max_s, _BUDGET_SHARE * left_s)
            batches = max(_MIN_STRETCHED_BATCHES, _STRETCH * (cut_to or 0))
            plan = replace(self._plan, stretched=(number, batches), replays=True, survey_s=0.0)
            plan = replace(plan, max_s=max_s, max_epochs=_STRETCHED_EPOCHS)
            try:
                answer = self._context.runner.run(replace(plan, reads_others_whole=False))
                self._stretched[number] = answer
            except (TrialFailed, GuardRefused) as failed:
                self._stretched[number] = failed.so_far if isinstance(failed, TrialFailed) else None
        return self._stretched[number]

    def _keeping(
        self, use: LoaderUse, kept: Kept, per: Per, per_epoch: float, lasts: float = math.inf
    ) -> list[Rise]:
        rises, amounts = [], (kept.size_bytes, kept.shared_bytes, kept.files)
        for resource, amount in zip(_KEPT_RESOURCES, amounts, strict=True):
            growth = Growth(resource, Owner.TRAINER, amount / kept.batches, per, loader=use)
            ranks = 1 if resource.is_count else self._seen.setup.job.ranks_per_node
            rises.append(Rise(growth, per_epoch * ranks, lasts))
        return [rise for rise in rises if rise.growth.rate and rise.times]

    def _kept_for_good(self, number: int) -> list[Cause]:
        report, use = self._report, self._report.loaders[number]
        points = [(kept.delivered, kept.batches) for kept in use.kept_by_epoch]
        if not (kept_share := steady_slope(points, _MIN_KEPT_BATCHES)):
            return []
        last = use.kept_by_epoch[-1]
        per_epoch = kept_share * use.delivered / max(1, report.steps) * report.epoch_steps
        rises = self._keeping(use, last, Per.KEPT_BATCH, per_epoch * self._scale(number))
        advice = None if last.shared_bytes else _UNSHARED_REMEDY
        return self._causes(rises, advice=advice, location=use.kept_at)

    def _kept_for_an_epoch(self, number: int) -> Iterator[Cause]:
        """Recognise a loop that holds all the batches of a loader, however many those are."""
        report, use = self._report, self._report.loaders[number]
        kept, real = use.kept_in_pass, self._real_batches(use)
        if not use.cut_to or kept.batches < max(3, _NEARLY_ALL * use.cut_to):
            return
        is_cycled = use.trains and use.passes == 1 and report.steps > 2 * use.delivered
        counts_steps = use.trains and self._counts_steps
        if counts_steps and not is_cycled:  # its epochs are whole, so their peak has been measured
            return
        if not real:
            yield from self._kept_in_stream(number)
            return
        self.freed_each_epoch |= {resource.code for resource in _KEPT_RESOURCES}
        per_epoch = report.epoch_steps if counts_steps else real
        rises = self._keeping(use, kept, Per.KEPT_BATCH_IN_AN_EPOCH, per_epoch, real / per_epoch)
        advice = _CYCLE_REMEDY if is_cycled else None
        for cause in self._causes(rises, advice=advice, location=use.kept_at):
            try:
                if self._keeps_a_longer_epoch(number):
                    yield cause
            except OutOfTime:
                yield unconfirmed(cause)
                raise

    def _kept_results(self, number: int) -> Iterator[Cause]:
        """Project what an evaluation keeps to its real length. A longer pass makes sure of it."""
        use, setup = self._report.loaders[number], self._seen.setup
        kept, batches = use.kept_results, use.batches
        is_unfinished = use.cut_to or (self._ran_out and not use.is_read_whole)
        if not (kept and batches and is_unfinished):
            return
        resting = reduce(Usage.highest, (row.usage for row in self._readings), Usage())
        totals = kept_totals(kept, batches, resting, setup)
        if not any(one.needs_more_than(_NOTABLE_SHARE) for one in totals):
            return
        suspected = list(too_much_kept(use, kept, totals, batches))
        try:
            answer = None if kept.is_sure or self._ran_out else self._stretch(number)
        except OutOfTime:
            yield from map(unconfirmed, suspected)
            raise
        longer = answer.script.loaders.get(number) if answer and answer.script else None
        has_run_out = self._ran_out or (answer and _is_out_of_memory(answer.symptom))
        if longer and not (longer.cut_to or has_run_out):
            return  # that was the whole pass
        if longer and longer.kept_results and longer.kept_results.is_sure:
            kept = longer.kept_results
        elif not (kept.is_sure or has_run_out):
            yield from (unconfirmed(one, "A longer pass ended") for one in suspected)
            return
        totals = kept_totals(kept, batches, resting, setup)
        self.has_projected_evaluation |= any(one.needs_more_than(_NOTABLE_SHARE) for one in totals)
        yield from too_much_kept(use, kept, totals, batches)

    def _kept_in_stream(self, number: int) -> Iterator[Cause]:
        use = self._report.loaders[number]
        if not (rises := self._keeping(use, use.kept_in_pass, Per.BATCH, per_epoch=1)):
            return
        kept = KeptInStream(self._context, self._projection(rises), use)
        try:
            is_suspect = kept.could_run_out and self._keeps_a_longer_epoch(number)
        except OutOfTime:
            yield kept.warning()
            raise
        if is_suspect and (cause := kept.follow(self._plan, number)):
            yield cause

    def _keeps_a_longer_epoch(self, number: int) -> bool:
        """Rule out a loop that keeps only its last few batches."""
        answer = self._stretch(number)
        if not (answer and answer.script and (use := answer.script.loaders.get(number))):
            return True
        is_whole = not use.cut_to and not answer.symptom  # so the real peak has been survived
        is_bounded = 0 < use.kept_in_pass.batches < BOUNDED_SHARE * (use.cut_to or 0)
        return not (is_whole or is_bounded)

    def _trends(self, growth: Growth) -> Iterator[tuple[LoaderUse, Trend]]:
        """Yield what the readers hold, for each loader that is read where the growth is."""
        for number, use in self._report.loaders.items():
            reader = Owner.OTHER_WORKERS if use.settings.num_workers else Owner.TRAINER
            is_there = reader is growth.owner and (number or reader is Owner.TRAINER)
            if is_there and (found := trend(censuses_in(self._notes, number))):
                yield use, found

    def _levels_off(self, use: LoaderUse, found: Trend) -> bool:
        """Whether only bounded holders grow, and they fit when they are full."""
        if found.unbounded or not found.is_explained_by_bounds:
            return False
        readers = max(1, use.settings.num_workers) * self._seen.setup.job.ranks_per_node
        full_bytes = found.coming_gap_bytes + sum(one.full_bytes for one in found.bounded)
        limit_bytes = self._seen.setup.limits.host_bytes or math.inf
        return self._readings[0].usage.peak_bytes + readers * full_bytes < limit_bytes

    def _leak(self, growth: Growth) -> Iterator[Cause]:
        for use, found in self._trends(growth) if growth.resource is not DEVICE_MEMORY else ():
            if growth.resource is HOST_MEMORY and self._levels_off(use, found):
                return
            filling = found.keeper_of_files if growth.resource.is_count else found.culprit
            growth = replace(growth, filling=growth.filling or filling)
        cut = [number for number, use in self._report.loaders.items() if use.cut_to]
        cut = [number for number in cut if number or growth.owner is not Owner.OTHER_WORKERS]
        if not self._causes([Rise(growth, max(map(self._scale, cut), default=1))]):
            return  # harmless, whatever it follows
        try:
            yield from self._causes(self._real_rise(growth, cut[:_MAX_STRETCHED_LOADERS]))
        except OutOfTime:
            yield from map(unconfirmed, self._causes([Rise(growth, times=1)]))
            raise

    def _real_rise(self, growth: Growth, numbers: list[int]) -> list[Rise]:
        """Find out whether it follows the epochs, or the batches of one of these loaders."""
        for number in numbers:
            answer, use = self._stretch(number), self._report.loaders[number]
            longer = _mean_rise(answer.readings, growth.field) if answer else None
            if longer is None or not (answer and answer.script and number in answer.script.loaders):
                is_judged = any(one.field == growth.field for one in self._in_long_epoch)
                return [] if is_judged else [Rise(growth, times=1)]
            if longer < _GONE_SHARE * growth.rate:  # a cache, which the long epoch has judged
                return []
            stretched, cut_to = answer.script.loaders[number], use.cut_to or 1
            batches = stretched.cut_to or stretched.batches or 1
            if longer > growth.rate * (1 + batches / cut_to) / 2:
                per_batch = replace(growth, rate=longer / batches, per=Per.BATCH, loader=use)
                return [Rise(per_batch, cut_to * self._scale(number))]
        return [Rise(growth, times=1)]

    def _note_what_is_emptied(self) -> None:
        """What grew in the one long epoch, and not from epoch to epoch, is freed at their ends."""
        step_samples = (self._seen.settings.batch_size or 1) * self._seen.setup.job.ranks_per_node
        times = {Per.READ: self._report.epoch_steps * step_samples, Per.EPOCH: 1}
        for growth in self._in_long_epoch:
            rise = _mean_rise(self._readings, growth.field)
            expected = growth.rate * times.get(growth.per, 0)
            is_leak = growth.per in times and growth.owner is not Owner.WORKERS
            if is_leak and rise is not None and rise < _GONE_SHARE * expected:
                (self.emptied if growth.per is Per.READ else self.explained).add(growth.field)
                self.freed_each_epoch.add(growth.resource.code)


def _is_out_of_memory(symptom: Symptom | None) -> bool:
    raised = symptom.raised.text if isinstance(symptom, RankError) else ""
    return isinstance(symptom, OverMemory) or bool(exhausted_resource(raised))


def _mean_rise(readings: Sequence[Reading], field: str) -> float | None:
    """Return the rise for each epoch after the first, if enough have ended to tell."""
    rows = [row for row in readings if row.epoch]
    if len(rows) < 2:
        return None
    first, last = rows[1] if len(rows) > 2 else rows[0], rows[-1]
    return rise_of(first, last, field) / (last.epoch - first.epoch)
