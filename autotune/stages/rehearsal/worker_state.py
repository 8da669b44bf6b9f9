"""What workers change in their own copies of the dataset, and whether the samples depend on it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.core.sameness import Doubt, Keep
from autotune.findings import reads, state_changes
from autotune.findings.state_changes import with_line
from autotune.stages.context import Context
from autotune.stages.rehearsal.epochs import Provisional, Results, Skipped, Unless
from autotune.wire.delivery import (
    How,
    ReadingCode,
    ReadInNewWorkers,
    StateChange,
    WorkerRead,
    WorkerRole,
    differ,
)
from autotune.wire.settings import Settings

_READS, _MAX_COUNTERS = 32, 4
_MIN_TIMEOUT_S, _TIMEOUT_FACTOR = 20.0, 4
_ASSUMED_SAMPLES = 1_000_000
_CACHE_SPEEDUP, _MIN_SAVED_S = 2.0, 0.0005  # for each sample
_CUT_SHARE = 0.6  # that is left of a list, at most, when it is split among workers


class NewWorkers:
    """Reads in new workers. ``start_s`` is how long the loader's own took to their first batch."""

    def __init__(self, context: Context, settings: Settings, start_s: float) -> None:
        self.context, self.settings = context, settings
        self._timeout_s = max(_MIN_TIMEOUT_S, _TIMEOUT_FACTOR * start_s)

    def read(
        self, roles: Sequence[WorkerRole], count: int = _READS, max_s: float | None = None
    ) -> list[WorkerRead | None]:
        max_s = max_s or self.context.pace.new_workers_s
        request = ReadInNewWorkers(
            self.settings, tuple(roles), count, max_s, self._timeout_s + max_s
        )
        return self.context.runner.run(request).reply


class WorkerStateCheck:
    """``first`` is what a worker in that ``role`` has read."""

    def __init__(self, workers: NewWorkers, role: WorkerRole, first: WorkerRead | None) -> None:
        self._workers, self._role, self._first = workers, role, first
        self.code = first.code if first else ReadingCode()
        self._settings, self._setup = workers.settings, workers.context.setup
        self._is_stream = not self._setup.workload.can_replay
        self._loses_state = self._settings.restarts_workers and self._setup.job.epochs > 1
        self.counters: list[StateChange] = []  # on which the samples depend
        self.generators: list[StateChange] = []
        self.lost_cache: StateChange | None = None

    @property
    def epoch_counter(self) -> StateChange | None:
        """A stream's count of its own epochs, as opposed to its position."""
        counts = (one for one in self.counters if self._is_stream and one.after - one.before <= 1)
        return next(counts, None)

    def run(self) -> Results:
        if not (first := self._first):
            yield Skipped("what workers change in the dataset: a new worker could not read it")
            yield Doubt(Keep.LIFETIME, "what workers change in the dataset could not be checked")
            return
        yield from self._of_samples(first)
        self.generators = [one for one in first.changes if one.how is How.DRAWN]
        self.counters = self._counters_that_matter(first)
        for counter in self.counters[:1]:
            yield from self._of_counter(counter)
        if self._is_stream:
            yield from self._of_reopening(first)
            return
        if not self.counters:
            yield from self._of_buffer(first)
        if self._loses_state:
            yield from self._of_cache(first)

    def _of_samples(self, first: WorkerRead) -> Results:
        if first.idle_seed:
            yield reads.idle_seed(first.idle_seed)
        settings, workload, epochs = self._settings, self._setup.workload, self._setup.job.epochs
        is_shuffled = workload.shuffles or (workload.script and workload.script.mark.shuffles)
        if first.empty_batch and is_shuffled and workload.length and settings.batch_size:
            batching = workload.length, settings.batch_size, settings.drop_last
            yield from filter(None, [reads.empty_batch(first.empty_batch, *batching, epochs)])

    def _counters_that_matter(self, first: WorkerRead) -> list[StateChange]:
        """Give each the value that it has soon, and late in the run, and read the samples again."""
        moved = {one.path: one for one in first.changes if one.how is How.NUMBER}
        # Others may move later: at a stream's end, or when one of these reaches some value.
        assigned = first.code.counters if moved or self._is_stream else ()
        numbers = list(({one.path: one for one in assigned} | moved).values())
        if not (numbers and self._depends_on(first, numbers)):
            return []
        if len(numbers) == 1:
            return numbers
        numbers.sort(key=lambda one: (one.path not in moved, not one.is_read_by_user))
        return [one for one in numbers[:_MAX_COUNTERS] if self._depends_on(first, [one])] or numbers

    def _depends_on(self, first: WorkerRead, numbers: Sequence[StateChange]) -> bool:
        epochs, length = self._setup.job.epochs, self._setup.workload.length or _ASSUMED_SAMPLES

        def late(number: StateChange) -> int:
            counts_epochs = self._is_stream and number.after - number.before <= 1
            return epochs if counts_epochs else epochs * length

        soon = replace(self._role, advanced=tuple((one.path, 1) for one in numbers))
        at_the_end = replace(self._role, advanced=tuple((one.path, late(one)) for one in numbers))
        changed, control = self._workers.read([soon, self._role])
        if differ(first, control, changed):
            return True
        # A stream may skip to its position by reading, so that must stay small.
        if self._is_stream and any(late(one) > epochs for one in numbers):
            return False
        (changed,) = self._workers.read([at_the_end])
        return differ(first, control, changed)

    def _of_counter(self, counter: StateChange) -> Results:
        reason = f"reading changes {with_line(counter, by_reading=True)}, and samples depend on it"
        if self._is_stream:
            yield Doubt(Keep.LIFETIME, reason)
            if counter.before > 0 and counter is not self.epoch_counter:
                yield resumed(f"`{counter.path}`")
            return
        cause = state_changes.lost_counter(counter)
        is_lost = self._loses_state and counter.after != counter.before
        yield Doubt(Keep.READER_COUNT, reason)
        yield Doubt(Keep.LIFETIME, reason, cause if is_lost else None)
        if is_lost:
            yield Provisional(cause, Unless.LOOP_SETS_IT, counter.path)

    def _of_reopening(self, first: WorkerRead) -> Results:
        """A worker that persists opens the stream again, with whatever the last epoch has left."""
        later = {one.path: one for one in first.later_changes}
        for change in filter(_is_cut, first.changes):
            again = later.get(change.path)
            if self._settings.persistent_workers and again and _is_cut(again) and again.after:
                yield state_changes.shrinking_share(change, again)
        left = list(self._left_behind(first))
        if first.reopened is None or self.counters or not (left or first.code.holds_iterator):
            return
        (control,) = self._workers.read([self._role])
        reopened = WorkerRead(first.reopened, {})
        is_shorter = len(first.reopened) < min(1, len(first.samples))
        if is_shorter or differ(first, control, reopened) or any(map(_is_cut, left)):
            what = with_line(left[0], by_reading=True) if left else "an iterator that it holds"
            yield Doubt(Keep.LIFETIME, f"reading the stream changes {what} for the next epoch")

    def _left_behind(self, first: WorkerRead) -> Iterator[StateChange]:
        for one in first.changes:
            only_reorders = one.how is How.DRAWN or (one.how is How.EDITED and first.code.shuffles)
            if not only_reorders:
                yield one

    def _of_buffer(self, first: WorkerRead) -> Results:
        """A cache gives the same samples in any order of reading, and a buffer does not."""
        held = [one for one in first.changes if one.how in (How.GROWN, How.SHRUNK, How.EDITED)]
        if not held:
            return
        backwards = replace(self._role, backwards=len(first.samples))
        if differ(first, *self._workers.read([self._role, backwards])):
            what = with_line(held[0], by_reading=True)
            yield Doubt(Keep.READER_COUNT, f"samples depend on what earlier reads left in {what}")

    def _of_cache(self, first: WorkerRead) -> Results:
        filled = [one for one in first.changes if one.how in (How.GROWN, How.EDITED)]
        if not filled or first.reread_s is None or first.read_s - first.reread_s < _MIN_SAVED_S:
            return
        if (speedup := first.read_s / max(first.reread_s, 1e-6)) >= _CACHE_SPEEDUP:
            self.lost_cache = filled[0]
            yield state_changes.lost_cache(filled[0], speedup)


def _is_cut(change: StateChange) -> bool:
    return change.how is How.SHRUNK and change.after <= _CUT_SHARE * change.before + 0.5


def resumed(by: str) -> Doubt:
    reason = f"the job resumes in mid-epoch ({by}), and its position depends on the worker count"
    return Doubt(Keep.WORKER_COUNT, reason)
