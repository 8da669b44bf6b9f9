"""A script's last stage: tuning its other loaders, and letting its own loop judge the gain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from autotune.core.answers import TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime
from autotune.core.finding import Cause
from autotune.core.resources import RESOURCES
from autotune.core.sameness import Doubt, Keep
from autotune.findings.worker_proof import doubts_of
from autotune.stages.context import Context
from autotune.stages.rehearsal.rehearse import Rehearsal
from autotune.stages.rehearsal.result import RehearsalResult
from autotune.stages.search.own_loop import Difference, JobSettings, OwnLoop
from autotune.tune.epoch_time import EpochTime, RealRun, scaled
from autotune.tune.loader_cost import RankHost
from autotune.tune.other_loaders import OtherSpace, Room, as_wishes
from autotune.tune.space import HEADROOM
from autotune.wire.applying import LoaderMark
from autotune.wire.settings import Settings

if TYPE_CHECKING:  # it imports Optuna, which `check` does without
    from autotune.stages.search.race import Race

_WORTH_A_CHANGE = 0.015  # of an epoch for another loader, and of the training for the tuned one
_REFINEMENTS, _REHEARSALS = 2, 4


@dataclass
class Verdict:
    """Without ``loop``, nothing was timed, and ``why_not`` says why."""

    after: JobSettings
    rehearsal: RehearsalResult
    rehearsed: EpochTime | None = None
    loop: OwnLoop | None = None
    before: JobSettings | None = None  # the user's own, if they can run
    spaces: dict[LoaderMark, OtherSpace] = field(default_factory=dict)
    room: Room = field(default_factory=Room)
    why_not: str | None = None
    failure: Cause | None = None  # of the pick, with the other loaders as the script has them
    gains: bool = True  # the tuned loader's settings do, or else they are needed


class WholeJob:
    def __init__(self, context: Context, race: Race) -> None:
        self._context, self._race = context, race
        self._loop: OwnLoop | None = None
        self._spaces: dict[LoaderMark, OtherSpace] = {}
        self._room = Room()

    def judge(self, pick: Settings, rehearsal: Rehearsal, result: RehearsalResult) -> Verdict:
        """``result`` is that of the ``rehearsal``, which the pick has passed."""
        script, plain = result.script, Verdict(JobSettings(pick), result)
        first = script and scaled(script.times, script.loads, self._run(result), is_timed=False)
        if not (script and first):
            return plain
        plain.rehearsed = first
        burst_batches = self._race.space.model.burst_batches(pick)
        self._loop = self._loop or OwnLoop(
            self._context, script.plan, first, self._run(result), burst_batches
        )
        self._room = _room(self._context, result)
        self._context.log.begin("whole job")
        plain.why_not = "that would have taken too much of the time"
        try:
            with self._context.budget.reserving(0.0):
                return self._tuned(plain, rehearsal)
        except TrialFailed as failed:
            plain.why_not = f"it failed with {failed.cause.code} in longer epochs"
            plain.failure = failed.cause
        except GuardRefused:
            plain.why_not = "it was held back"
        return plain

    def _run(self, result: RehearsalResult) -> RealRun:
        model, job = self._race.space.model, self._context.setup.job
        host = RankHost(model.cpus, lambda one: model.start_s(one) - model.samples.first_read_s)
        epochs = result.script.epochs if result.script else job.epochs
        return RealRun(host, epochs, job.steps_per_epoch, self._race.trials.seen_epoch_samples)

    def _tuned(self, plain: Verdict, rehearsal: Rehearsal) -> Verdict:
        assert self._loop and plain.rehearsed
        loop, pick = self._loop, plain.after.training
        own = self._own_settings(pick, plain.rehearsed)
        before = own or JobSettings(pick)
        for _ in range(_REHEARSALS):
            after = self._confirmed(before, self._proposed(before, pick))
            verdict = Verdict(after, plain.rehearsal, plain.rehearsed, loop, own, self._spaces)
            verdict.room, verdict.gains = self._room, self._has_gained(before, after)
            if not (after.others and verdict.gains):
                return verdict
            others = [as_wishes(self._spaces[mark].times, its) for mark, its in after.others]
            verdict.rehearsal = rehearsal.with_other_loaders(tuple(others))
            if not (cause := self._new_fault(plain.rehearsal, verdict.rehearsal)):
                return verdict
            if cause.is_about_a_sample:  # more workers have only read further
                raise TrialFailed(cause)
            self._narrow(after, cause)
        loop.once(plain.after)
        return replace(verdict, after=plain.after, rehearsal=plain.rehearsal)

    def _own_settings(self, pick: Settings, rehearsed: EpochTime) -> JobSettings | None:
        """Time them, or else the pick, and find out what workers would do to the other loaders."""
        assert self._loop
        race, loop, least_s = self._race, self._loop, _WORTH_A_CHANGE * rehearsed.total_s
        awaited = [one.times for one in rehearsed.loaders[1:] if one.wait_s > least_s]
        marks = [one.mark for one in awaited if one.mark not in self._spaces]
        own: JobSettings | None = JobSettings(baseline := race.baseline(pick))
        if not (own and race.can_run(baseline) and loop.can_time(own)):
            own = None
        first = own or JobSettings(pick)
        if loop.timed(first) and not marks:
            return own
        try:
            timed = loop.measure(first, marks)
        except TrialFailed as failed:
            if first.training == pick or (
                failed.cause.is_about_a_sample and failed.cause.other_loader
            ):
                raise
            own, timed = None, loop.measure(JobSettings(pick), marks)
        for cost in filter(None, map(timed.of, marks)):
            doubts, method = tuple(doubts_of(cost.times.proof)), pick.multiprocessing_context
            self._spaces[cost.times.mark] = OtherSpace(cost.times, race.space.model, method, doubts)
        return own

    def _proposed(self, before: JobSettings, pick: Settings) -> JobSettings:
        """Predict from the script's own settings, and again from what more workers then cost."""
        assert self._loop
        loop = self._loop
        best = JobSettings(pick, tuple(self._best(loop.once(before))))
        for _ in range(_REHEARSALS):
            try:
                loop.once(best)
                break
            except TrialFailed as failed:
                if not best.others or failed.cause.is_about_a_sample:
                    raise
                self._narrow(best, failed.cause)
                best = JobSettings(pick, tuple(self._best(loop.once(before))))
        for _ in range(_REFINEMENTS):
            timed = loop.once(best)
            further = self._further(best, timed)
            try:
                if further == best or loop.once(further).total_s >= timed.total_s:
                    break
            except OutOfTime:
                break
            except TrialFailed as failed:
                if failed.cause.is_about_a_sample:
                    raise
                break
            best = further
        return best

    def _best(self, timed: EpochTime) -> Iterator[tuple[LoaderMark, Settings]]:
        """They share the memory that is left, and the most awaited one comes first."""
        room, costs = self._room, filter(None, map(timed.of, self._spaces))
        for cost in sorted(costs, key=lambda one: -one.wait_s):
            space, fed_s = self._spaces[cost.times.mark], timed.total_s - cost.wait_s
            if (best := space.best(cost, fed_s, room)) != space.times.own:
                room = room.less(space.needs(best))
                yield cost.times.mark, best

    def _further(self, settings: JobSettings, timed: EpochTime) -> JobSettings:
        """Give more workers to a loader that is still awaited, if they are predicted to help."""
        given, predicted = dict(settings.others), dict(self._best(timed))
        for mark, now in given.items():
            cost, more = timed.of(mark), predicted.get(mark, now)
            if not cost or more.num_workers <= now.num_workers:
                continue
            saved_s = min(cost.wait_s, cost.predicted_wait_s(now)) - cost.predicted_wait_s(more)
            if saved_s > _WORTH_A_CHANGE * timed.total_s:
                given[mark] = more
        return replace(settings, others=tuple(given.items()))

    def _savings(
        self, before: JobSettings, after: JobSettings
    ) -> dict[LoaderMark, tuple[Difference, float]]:
        """Return what each changed loader saves, and the least that is worth a change."""
        assert self._loop
        loop, timed = self._loop, self._loop.once(after)
        least_s = {mark: _WORTH_A_CHANGE * timed.total_s for mark, _ in after.others}
        if self._may_go_back(before, after):
            least_s[timed.loaders[0].times.mark] = _WORTH_A_CHANGE * timed.training_s
        return {
            mark: (loop.difference(before, after, partial(EpochTime.time_with_s, mark=mark)), least)
            for mark, least in least_s.items()
        }

    def _has_gained(self, before: JobSettings, after: JobSettings) -> bool:
        """Whether the tuned loader's settings have, or else are needed."""
        assert self._loop
        if not self._may_go_back(before, after):
            return True
        mark = self._loop.once(after).loaders[0].times.mark
        saving, least_s = self._savings(before, after)[mark]
        return saving.exceeds(least_s)

    def _may_go_back(self, before: JobSettings, after: JobSettings) -> bool:
        """No short epoch can gain from a cache that persistent workers keep."""
        space, own = self._race.space, before.training
        is_free = own == space.own and space.allows(own) and not space.kept_cache
        return is_free and own != after.training

    def _confirmed(self, before: JobSettings, after: JobSettings) -> JobSettings:
        """Return the settings without those of other loaders that gained nothing."""
        assert self._loop
        while after != before:

            def is_undecided(after: JobSettings = after) -> bool:
                savings = self._savings(before, after).values()
                return any(saving.is_near(least_s) for saving, least_s in savings)

            self._loop.alternate(before, after, is_undecided)
            savings = self._savings(before, after)
            idle = [m for m, _ in after.others if not savings[m][0].exceeds(savings[m][1])]
            if not idle:
                break
            after = after.without(idle)
        return after

    def _new_fault(self, before: RehearsalResult, after: RehearsalResult) -> Cause | None:
        assert before.script
        known = {(one.code, one.severity) for one in before.findings}
        for one in after.findings:
            if one.severity != "info" and (one.code, one.severity) not in known:
                return one
        if not after.script:
            return Cause("script-error", "The script's own epochs did not run.", "")
        if after.script.peak.peak_bytes - before.script.peak.peak_bytes > self._room.host_bytes:
            what = "Beside the training loader's workers, they would not fit in host memory."
            return Cause("host-memory", what, "")
        return None

    def _narrow(self, failed: JobSettings, cause: Cause) -> None:
        """Take fewer workers where a resource ran out. Otherwise give up one change at a time."""
        at_fault = cause.other_loader and cause.other_loader.location
        spaces = [(self._spaces[mark], settings) for mark, settings in failed.others]
        named = [one for one in spaces if one[0].times.location == at_fault]
        reason = f"that failed a rehearsal with {cause.code}"
        for space, settings in named or spaces:
            keep = Keep.WORKER_COUNT
            if settings.persistent_workers > space.times.own.persistent_workers:
                keep = Keep.NO_PERSISTENCE
            if cause.code in RESOURCES and settings.num_workers > 1:
                space = replace(space, max_workers=settings.num_workers // 2)
            else:
                space = replace(space, doubts=(Doubt(keep, reason, cause), *space.doubts))
            self._spaces[space.times.mark] = space


def _room(context: Context, result: RehearsalResult) -> Room:
    limits, projected = context.setup.limits, (size for _, size in result.projected_host_bytes)
    used = Room(max([result.peak.peak_bytes, *projected]), result.peak.shm_bytes)
    return Room(limits.host_bytes or math.inf, HEADROOM * (limits.shm_bytes or math.inf)).less(used)
