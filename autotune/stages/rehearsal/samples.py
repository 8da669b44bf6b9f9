"""Checks of single samples: the longest, and those that change, give NaN or have odd labels."""

from collections.abc import Sequence

from autotune.core.answers import TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, errors_in
from autotune.core.resources import Usage
from autotune.findings.circumstances import Circumstances
from autotune.findings.deliveries import repeated_order
from autotune.findings.odd_samples import label_findings, mutated, non_finite, odd_labels_in
from autotune.stages.context import Context
from autotune.stages.longest import MEMORY_CODES, longest_of, look_up, step_on, with_cap
from autotune.stages.rehearsal.epochs import Observations, Results, Skipped, unconfirmed
from autotune.tune.lengths import Longest
from autotune.wire.replies import Mutation, NonFinite, OddLabel
from autotune.wire.requests import (
    CompareOrders,
    FindMutation,
    OneByOne,
    Order,
    RunEpoch,
    UnreadBatches,
)
from autotune.wire.settings import Settings

_SHARE_OF_BUDGET = 0.5
_SPOIL_LABELS = ("wrong-data", "dataset-mutated")


class SampleChecks:
    """``known_longest`` is the longest sample that the probe found, if it looked."""

    def __init__(self, context: Context, seen: Observations, known_longest: Longest | None) -> None:
        self._context, self._seen, self._known = context, seen, known_longest
        self._workload = seen.setup.workload
        self.longest: Longest | None = None
        self.survived: Longest | None = None
        self.peak, self.device_bytes = Usage(), 0  # in that step
        self.mutation: Mutation | None = None

    def check_longest(self) -> Results:
        """Step on the longest sample that the run will meet. A predicted failure is a warning."""
        if self._seen.shapes_vary and self._workload.has_step:
            self.longest = self._find_longest() if self._workload.forms_batches else self._known
        if not self.longest:
            return
        try:
            self._step(self.longest)
        except TrialFailed as failed:
            if not (self.longest.is_predicted and failed.cause.code in MEMORY_CODES):
                raise
            try:
                self._step(self.longest.as_seen())  # an error here replaces the warning
            except OutOfTime:
                yield unconfirmed(failed.cause)
                raise
            yield failed.cause.but(severity="warning")

    def _find_longest(self) -> Longest | None:
        longest = longest_of(self._context, self._seen.lengths)
        if longest and longest.basis == "all":
            return longest
        if self._known and (not longest or self._known.covers(longest)):
            return self._known
        return look_up(self._context, self._seen.lengths)

    def _step(self, longest: Longest) -> None:
        size = self._seen.settings.batch_size
        size = size and min(size, self._workload.length or size)
        self.survived, answer = step_on(self._context, longest, size)
        self.peak, self.device_bytes = answer.peak, max(filter(None, answer.replies), default=0)
        self.survived = with_cap(self._context, self.survived)

    def check_rereading(self) -> Results:
        """Look for samples that change when they are read, and a shuffle that never changes."""
        seen, workload, runner = self._seen, self._workload, self._context.runner
        if workload.can_replay:
            self.mutation = runner.run(FindMutation(self._context.pace.mutation_s)).reply
        if self.mutation:
            yield mutated(self.mutation, seen.settings, seen.setup.job.epochs)
        # A script shows by itself whether it calls set_epoch. A bare dataset has no order.
        has_own_order = workload.has_length and workload.own_settings and not workload.script
        if has_own_order and runner.run(CompareOrders()).reply:
            yield repeated_order("the loader", lacks_set_epoch=False)

    def check_loss(self, has_errors: bool) -> Results:
        """Follow up on a NaN that the epochs met. Unless one sample causes it, it is a warning."""
        doubt = next((report.doubt for report in self._seen.reports if report.doubt), None)
        when = Circumstances(self._seen.setup)
        if doubt and doubt.field is not None:
            sample = when.sample(doubt.index)
            yield Skipped(f"whether the loss survives the NaN or infinity in {sample}")
        elif doubt and not has_errors:
            cause = non_finite(doubt, when).but(epoch=1)
            try:
                yield self._blaming_a_sample(cause, doubt) or cause.but(severity="warning")
            except OutOfTime:
                yield unconfirmed(cause)
                raise

    def _blaming_a_sample(self, cause: Cause, doubt: NonFinite) -> Cause | None:
        """Step on each sample of the batch with fresh weights."""
        context, alone = self._context, self._seen.settings.but(num_workers=0)
        if not doubt.batch or doubt.is_first_step:
            return None
        context.log.doing("the loss was not finite: stepping on those samples, one by one")
        context.runner.stop()
        try:
            context.runner.run(RunEpoch(alone, 1, OneByOne(doubt.batch), context.pace.non_finite_s))
        except TrialFailed as again:
            if again.cause.code == "non-finite" and again.cause.batch:
                index = again.cause.batch[-1]
                return cause.but(index=index).with_remark(f"Sample {index} alone does that.")
        return None


class LabelCheck:
    """Judges the odd labels that trials met. A read without workers makes sure of their rows."""

    def __init__(self, context: Context, seen: Observations, full: bool) -> None:
        self._context, self._seen, self._full = context, seen, full
        self._alone = seen.settings.but(num_workers=0)
        self._trials = context.odd_labels.by_trial

    def run(self, earlier: Sequence[Cause], longest: Longest | None) -> Results:
        """``earlier`` is what the other checks have found, and ``longest`` what they stepped on."""
        setup, is_indexed = self._seen.setup, self._seen.setup.workload.can_replay
        is_explained = any(one.code in _SPOIL_LABELS for one in errors_in(earlier))
        if setup.job.assumed and setup.job.assumed.task and not is_explained:
            odd = self._in_rows(earlier, longest) if is_indexed else self._in_stream()
            yield from label_findings(odd, Circumstances(setup), self._full)

    def _in_rows(self, earlier: Sequence[Cause], longest: Longest | None) -> list[OddLabel]:
        # Workers with other settings may have garbled what they read.
        trials = ((s == self._seen.settings or not s.num_workers, odds) for s, odds in self._trials)
        met = [(odd, is_trusted) for is_trusted, odds in trials for odd in odds]
        sure = [odd for odd, is_trusted in met if is_trusted and odd.is_exact]
        unsure = [odd for odd, is_trusted in met if not (is_trusted and odd.is_exact)]
        suspects = [index for odd in unsure for index in odd.batch or [odd.index]]
        suspects += self._context.odd_labels.uncollated
        if longest:  # they were stepped on without going through the loader
            suspects += longest.indices
        named = {None, *(odd.index for odd in sure), *(one.index for one in earlier)}
        unnamed = tuple(index for index in dict.fromkeys(suspects) if index not in named)
        found, is_complete = self._read(self._alone, OneByOne(unnamed)) if unnamed else ([], True)
        rows = {odd.index for odd in sure + found}
        left = (odd for odd, is_trusted in met if is_trusted or not is_complete)
        unfound = (odd for odd in left if rows.isdisjoint(odd.batch or [odd.index]))
        return list({(odd.index, odd.batch): odd for odd in (*unfound, *found, *sure)}.values())

    def _in_stream(self) -> list[OddLabel]:
        """Positions differ from trial to trial, so take them from one read of the stream."""
        if not self._trials:
            return []
        reads = sorted((found for _, found in self._trials), key=len, reverse=True)
        if not all(odd.is_exact for odd in reads[0]):
            found, is_complete = self._read_stream()
            if is_complete and found:
                return found
            is_second_best = self._full and len(found) < len(reads[0])
            reads.insert(1 if is_second_best else 0, found)
        kept: list[OddLabel] = []
        for found in reads:
            values = {str(odd.value) for odd in kept}
            kept += [odd for odd in found if str(odd.value) not in values]
        return list(dict.fromkeys(kept))

    def _read_stream(self) -> tuple[list[OddLabel], bool]:
        setup, size = self._seen.setup, self._alone.batch_size
        steps = setup.job.steps_per_epoch
        if not (size and setup.workload.forms_batches):
            return self._read(self._alone, UnreadBatches(steps))
        return self._read(self._alone.but(batch_size=1), UnreadBatches(steps and steps * size))

    def _read(self, settings: Settings, order: Order) -> tuple[list[OddLabel], bool]:
        """Return the odd labels, and whether all the samples were read."""
        context = self._context
        if context.budget.left_s <= 0:
            return [], False
        context.log.doing("reading samples one by one, to check their labels")
        max_s = _SHARE_OF_BUDGET * context.budget.left_s
        max_s = max_s if self._full else min(max_s, context.pace.odd_labels_s)
        try:
            answer = context.runner.run(RunEpoch(settings, 1, order, max_s, without_steps=True))
        except (TrialFailed, OutOfTime):
            return [], False
        return odd_labels_in(answer), answer.reply.complete
