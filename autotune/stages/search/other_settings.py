"""Proposing settings for a script's other loaders, from timings of its own loop."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause
from autotune.findings.worker_proof import doubts_of
from autotune.stages.search.own_loop import JobSettings, OwnLoop
from autotune.tune.cost_model import CostModel
from autotune.tune.epoch_time import EpochTime
from autotune.tune.other_loaders import OtherSpace, Room
from autotune.wire.applying import LoaderMark
from autotune.wire.settings import Settings

WORTH_A_CHANGE = 0.015  # of an epoch for another loader, and of the training for the tuned one
_REFINEMENTS = 2


class OtherSettings:
    """What it learns of each loader outlasts a change of the tuned loader's settings."""

    def __init__(self, loop: OwnLoop) -> None:
        self.loop = loop
        self.spaces: dict[LoaderMark, OtherSpace] = {}
        self.unexplained: list[Cause] = []  # samples that failed, and could not be read again

    def find_spaces(self, before: JobSettings, model: CostModel, start_method: str | None) -> None:
        """Find out, for each loader that is awaited, what workers would do to its data."""
        rehearsed = self.loop.rehearsed
        least_s = WORTH_A_CHANGE * rehearsed.total_s
        awaited = [one.times.mark for one in rehearsed.loaders[1:] if one.wait_s > least_s]
        if not (marks := [mark for mark in awaited if mark not in self.spaces]):
            return
        for cost in filter(None, map(self.loop.measure(before, marks).of, marks)):
            doubts = tuple(doubts_of(cost.times.proof))
            self.spaces[cost.times.mark] = OtherSpace(cost.times, model, start_method, doubts)

    def proposed(self, before: JobSettings, pick: Settings, room: Room) -> JobSettings:
        """Predict from the script's own settings, and again from what more workers then cost."""
        loop = self.loop
        best = JobSettings(pick, tuple(self._best(loop.once(before), room)))
        for _ in range(_REFINEMENTS):
            timed = loop.once(best)
            further = self._further(best, timed, room)
            if further == best or not loop.can_time(further):
                break
            if loop.once(further).total_s >= timed.total_s:
                break
            best = further
        return best

    def _best(self, timed: EpochTime, room: Room) -> Iterator[tuple[LoaderMark, Settings]]:
        """They share the memory that is left, and the most awaited one comes first."""
        for cost in sorted(filter(None, map(timed.of, self.spaces)), key=lambda one: -one.wait_s):
            space, fed_s = self.spaces[cost.times.mark], timed.total_s - cost.wait_s
            if (best := space.best(cost, fed_s, room)) != space.times.own:
                room = room.less(space.needs(best))
                yield cost.times.mark, best

    def _further(self, settings: JobSettings, timed: EpochTime, room: Room) -> JobSettings:
        """Give more workers to a loader that is still awaited, if they are predicted to help."""
        given, predicted = dict(settings.others), dict(self._best(timed, room))
        for mark, now in given.items():
            cost, more = timed.of(mark), predicted.get(mark, now)
            if not cost or more.num_workers <= now.num_workers:
                continue
            saved_s = min(cost.wait_s, cost.predicted_wait_s(now)) - cost.predicted_wait_s(more)
            if saved_s > WORTH_A_CHANGE * timed.total_s:
                given[mark] = more
        return replace(settings, others=tuple(given.items()))

    def narrow(self, failed: JobSettings, cause: Cause) -> None:
        at_fault = cause.other_loader and cause.other_loader.location
        spaces = [(self.spaces[mark], settings) for mark, settings in failed.others]
        named = [one for one in spaces if one[0].times.location == at_fault]
        for space, settings in named or spaces:
            self._require_sound(failed.training, space.times.mark, cause)
            self.spaces[space.times.mark] = space.after(cause, settings)

    def _require_sound(self, pick: Settings, mark: LoaderMark, cause: Cause) -> None:
        """Raise if a sample also fails with the script's own settings, which read less far."""
        cost = self.loop.rehearsed.of(mark)
        if not (cost and cause.other_loader and cause.names_a_sample and cause.index is not None):
            return
        try:
            self.loop.read_as_far(pick, cost, cause.index)
        except OutOfTime:
            if all(one.index != cause.index for one in self.unexplained):
                self.unexplained.append(cause)
