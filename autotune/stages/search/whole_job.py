"""A script's last stage: tuning its other loaders, and letting its own loop judge the gain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from autotune.core.answers import TrialFailed
from autotune.core.errors import GuardRefused
from autotune.core.finding import Cause
from autotune.stages.context import Context
from autotune.stages.rehearsal.rehearse import Rehearsal
from autotune.stages.rehearsal.result import RehearsalCutShort, RehearsalResult
from autotune.stages.search.other_settings import WORTH_A_CHANGE, OtherSettings
from autotune.stages.search.own_loop import Difference, JobSettings, OwnLoop, loop_after
from autotune.tune.cost_model import CostModel
from autotune.tune.epoch_time import EpochTime
from autotune.tune.estimates import Estimate
from autotune.tune.other_loaders import OtherSpace, Room, as_wishes
from autotune.tune.space import HEADROOM
from autotune.wire.applying import LoaderMark
from autotune.wire.settings import Settings

_ATTEMPTS = 4


class Search(Protocol):
    """The search for the tuned loader's settings."""

    @property
    def model(self) -> CostModel: ...

    @property
    def stream_samples(self) -> int | None:
        """Those of an epoch, if a trial has met its end."""

    def baseline(self, pick: Settings) -> Settings: ...

    def can_run(self, settings: Settings) -> bool: ...

    def may_keep(self, own: Settings) -> bool:
        """Whether these are the user's own, and may stay if others gain nothing."""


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
    unexplained: Sequence[Cause] = ()  # failures with other settings, which may not be theirs
    gains: bool = True  # the tuned loader's settings do, or else they are needed

    @property
    def rate(self) -> Estimate | None:
        return self.loop.rate(self.after) if self.loop else None

    @property
    def fault(self) -> Cause | None:
        """The failure, unless shortening the epochs could have caused it."""
        is_doubtful = self.failure and self.failure.code in ("script-error", "model-error")
        return None if is_doubtful else self.failure


class WholeJob:
    def __init__(self, context: Context, search: Search, loop: OwnLoop | None = None) -> None:
        self._context, self._search = context, search
        self._others = OtherSettings(loop) if loop else None

    def judge(self, pick: Settings, rehearsal: Rehearsal, result: RehearsalResult) -> Verdict:
        """``result`` is that of the ``rehearsal``, which the pick has passed."""
        context, search = self._context, self._search
        plain = Verdict(JobSettings(pick), result)
        if not (loop := loop_after(context, result, search.model, search.stream_samples)):
            return plain
        self._others, first = self._others or OtherSettings(loop), loop.rehearsed
        plain.rehearsed, plain.unexplained = first, self._others.unexplained
        context.log.begin("whole job")
        plain.why_not = "that would have taken too much of the time"
        try:
            with context.budget.reserving(0.0):
                return _Judge(search, self._others, rehearsal, room_left(context, result)).of(plain)
        except TrialFailed as failed:
            plain.why_not = f"it failed with {failed.cause.code} in longer epochs"
            plain.failure = failed.cause
        except GuardRefused:
            plain.why_not = "it was held back"
        return plain


class _Judge:
    """Judges one pick for the tuned loader, which has left ``room`` for the others."""

    def __init__(
        self, search: Search, others: OtherSettings, rehearsal: Rehearsal, room: Room
    ) -> None:
        self._search, self._others = search, others
        self._rehearsal, self._room = rehearsal, room
        self._loop = others.loop

    def of(self, plain: Verdict) -> Verdict:
        """Raises ``TrialFailed`` only for the pick, with the script's own other loaders."""
        loop, pick = self._loop, plain.after.training
        baseline = JobSettings(self._search.baseline(pick))
        can_run = self._search.can_run(baseline.training) and loop.can_time(baseline)
        timed = replace(plain, loop=loop, spaces=self._others.spaces, room=self._room, why_not=None)
        timed.before = baseline if can_run else None
        for _ in range(_ATTEMPTS):
            try:
                if verdict := self._attempt(timed):
                    return verdict
            except TrialFailed as failed:
                assert loop.last_tried
                if loop.last_tried.others:
                    self._others.narrow(loop.last_tried, failed.cause)
                elif loop.last_tried == plain.after:
                    raise
                else:
                    timed.before = None
        loop.once(plain.after)
        return timed

    def _attempt(self, timed: Verdict) -> Verdict | None:
        """Return None if the other loaders' settings have failed their rehearsal."""
        others, before, pick = self._others, timed.before or timed.after, timed.after.training
        others.find_spaces(before, self._search.model, pick.multiprocessing_context)
        after = self._confirmed(before, others.proposed(before, pick, self._room))
        verdict = replace(timed, after=after, gains=self._has_gained(before, after))
        if not (after.others and verdict.gains):
            return verdict
        wishes = tuple(as_wishes(others.spaces[mark].times, its) for mark, its in after.others)
        try:
            verdict.rehearsal = self._rehearsal.with_other_loaders(wishes)
        except RehearsalCutShort as cut:
            if cause := new_finding(timed.rehearsal, cut.result):
                others.narrow(after, cause)
            raise
        cause = new_finding(timed.rehearsal, verdict.rehearsal)
        if cause := cause or self._lack_of_room(timed.rehearsal, verdict.rehearsal):
            others.narrow(after, cause)
        return None if cause else verdict

    def _savings(
        self, before: JobSettings, after: JobSettings
    ) -> dict[LoaderMark, tuple[Difference, float]]:
        """Return what each changed loader saves, and the least that is worth a change."""
        loop, timed = self._loop, self._loop.once(after)
        least_s = {mark: WORTH_A_CHANGE * timed.total_s for mark, _ in after.others}
        if self._may_go_back(before, after):
            least_s[timed.loaders[0].times.mark] = WORTH_A_CHANGE * timed.training_s
        return {
            mark: (loop.difference(before, after, partial(EpochTime.time_with_s, mark=mark)), least)
            for mark, least in least_s.items()
        }

    def _has_gained(self, before: JobSettings, after: JobSettings) -> bool:
        """Whether the tuned loader's settings have, or else are needed."""
        if not self._may_go_back(before, after):
            return True
        mark = self._loop.once(after).loaders[0].times.mark
        saving, least_s = self._savings(before, after)[mark]
        return saving.exceeds(least_s)

    def _may_go_back(self, before: JobSettings, after: JobSettings) -> bool:
        return self._search.may_keep(before.training) and before != replace(after, others=())

    def _confirmed(self, before: JobSettings, after: JobSettings) -> JobSettings:
        """Return the settings without those of other loaders that gained nothing."""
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

    def _lack_of_room(self, before: RehearsalResult, after: RehearsalResult) -> Cause | None:
        if not (before.script and after.script):
            return Cause("script-error", "The script's own epochs did not run.", "")
        if after.script.peak.peak_bytes - before.script.peak.peak_bytes > self._room.host_bytes:
            what = "Beside the training loader's workers, they would not fit in host memory."
            return Cause("host-memory", what, "")
        return None


def new_finding(before: RehearsalResult, after: RehearsalResult) -> Cause | None:
    known = {(one.code, one.severity) for one in before.findings}
    problems = (one for one in after.findings if one.severity != "info")
    return next((one for one in problems if (one.code, one.severity) not in known), None)


def room_left(context: Context, result: RehearsalResult) -> Room:
    limits, projected = context.setup.limits, (size for _, size in result.projected_host_bytes)
    used = Room(max([result.peak.peak_bytes, *projected]), result.peak.shm_bytes)
    return Room(limits.host_bytes or math.inf, HEADROOM * (limits.shm_bytes or math.inf)).less(used)
