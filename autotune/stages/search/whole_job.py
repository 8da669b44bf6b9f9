"""A script's last stage: tuning its other loaders, and letting its own loop judge the gain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from autotune.core.answers import TrialFailed
from autotune.core.errors import GuardRefused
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
_REFINEMENTS, _ATTEMPTS = 2, 4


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

    @property
    def fault(self) -> Cause | None:
        """The failure, unless shortening the epochs could have caused it."""
        is_doubtful = self.failure and self.failure.code in ("script-error", "model-error")
        return None if is_doubtful else self.failure


class WholeJob:
    def __init__(self, context: Context, race: Race) -> None:
        self._context, self._race = context, race
        self._loop: OwnLoop | None = None
        self._spaces: dict[LoaderMark, OtherSpace] = {}
        self._rehearsed: EpochTime | None = None
        self._room = Room()

    def judge(self, pick: Settings, rehearsal: Rehearsal, result: RehearsalResult) -> Verdict:
        """``result`` is that of the ``rehearsal``, which the pick has passed."""
        script, plain = result.script, Verdict(JobSettings(pick), result)
        first = script and scaled(script.times, script.loads, self._run(result), is_timed=False)
        if not (script and first):
            return plain
        plain.rehearsed = self._rehearsed = first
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
        """Raises ``TrialFailed`` only for the pick, with the script's own other loaders."""
        assert self._loop
        loop, pick = self._loop, plain.after.training
        baseline = JobSettings(self._race.baseline(pick))
        can_run = self._race.can_run(baseline.training) and loop.can_time(baseline)
        timed = replace(plain, loop=loop, spaces=self._spaces, room=self._room, why_not=None)
        timed.before = baseline if can_run else None
        for _ in range(_ATTEMPTS):
            try:
                if verdict := self._attempt(timed, rehearsal):
                    return verdict
            except TrialFailed as failed:
                assert loop.last_tried
                if loop.last_tried.others:
                    self._narrow(loop.last_tried, failed.cause)
                elif loop.last_tried == plain.after:
                    raise
                else:
                    timed.before = None
        loop.once(plain.after)
        return timed

    def _attempt(self, timed: Verdict, rehearsal: Rehearsal) -> Verdict | None:
        """Return None if the other loaders' settings have failed their rehearsal."""
        before = timed.before or timed.after
        self._find_spaces(before, timed)
        after = self._confirmed(before, self._proposed(before, timed.after.training))
        verdict = replace(timed, after=after, gains=self._has_gained(before, after))
        if not (after.others and verdict.gains):
            return verdict
        others = [as_wishes(self._spaces[mark].times, its) for mark, its in after.others]
        verdict.rehearsal = rehearsal.with_other_loaders(tuple(others))
        if cause := self._new_fault(timed.rehearsal, verdict.rehearsal):
            self._narrow(after, cause)
        return None if cause else verdict

    def _find_spaces(self, before: JobSettings, timed: Verdict) -> None:
        """Find out, for each loader that is awaited, what workers would do to its data."""
        assert self._loop and timed.rehearsed
        least_s = _WORTH_A_CHANGE * timed.rehearsed.total_s
        awaited = [one.times.mark for one in timed.rehearsed.loaders[1:] if one.wait_s > least_s]
        if not (marks := [mark for mark in awaited if mark not in self._spaces]):
            return
        model, method = self._race.space.model, timed.after.training.multiprocessing_context
        for cost in filter(None, map(self._loop.measure(before, marks).of, marks)):
            doubts = tuple(doubts_of(cost.times.proof))
            self._spaces[cost.times.mark] = OtherSpace(cost.times, model, method, doubts)

    def _proposed(self, before: JobSettings, pick: Settings) -> JobSettings:
        """Predict from the script's own settings, and again from what more workers then cost."""
        assert self._loop
        loop = self._loop
        best = JobSettings(pick, tuple(self._best(loop.once(before))))
        for _ in range(_REFINEMENTS):
            timed = loop.once(best)
            further = self._further(best, timed)
            if further == best or not loop.can_time(further):
                break
            if loop.once(further).total_s >= timed.total_s:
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

    def _require_sound(self, pick: Settings, mark: LoaderMark, cause: Cause) -> None:
        """Raise if a sample also fails with the script's own settings, which read less far."""
        assert self._loop
        cost = self._rehearsed and self._rehearsed.of(mark)
        if cost and cause.other_loader and cause.names_a_sample and cause.index is not None:
            self._loop.read_as_far(pick, cost, cause.index)

    def _narrow(self, failed: JobSettings, cause: Cause) -> None:
        """Take fewer workers where a resource ran out. Otherwise give up one change at a time."""
        at_fault = cause.other_loader and cause.other_loader.location
        spaces = [(self._spaces[mark], settings) for mark, settings in failed.others]
        named = [one for one in spaces if one[0].times.location == at_fault]
        reason = f"that failed a rehearsal with {cause.code}"
        for space, settings in named or spaces:
            self._require_sound(failed.training, space.times.mark, cause)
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
