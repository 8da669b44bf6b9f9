"""What the delivery ledger shows of a script's own epochs."""

import math
from collections.abc import Callable, Iterator, Sequence

from autotune.core.finding import Cause, errors_in
from autotune.core.sameness import Doubt, Keep
from autotune.findings import ranks, state_changes
from autotune.findings.deliveries import Deliveries
from autotune.findings.state_changes import could_matter, with_line
from autotune.stages.rehearsal.epochs import Provisional, Results, Unless
from autotune.wire.delivery import Delivery, How, StateChange, differ
from autotune.wire.script_epochs import ScriptReport

_Missed = tuple[Delivery, list[StateChange], bool]  # with whether it was in mid-epoch
_SCALARS = (How.NUMBER, How.VALUE)


class ScriptDeliveries:
    def __init__(self, deliveries: Deliveries, report: ScriptReport | None, epochs: int) -> None:
        self._deliveries, self._report = deliveries, report
        self._tuned = next((rows for rows in deliveries.by_loader() if not rows[0].loader), [])
        has_exited = bool(report and report.is_at_exit)
        self._has_one_epoch = epochs == 1 or (has_exited and len(self._tuned) < 2)

    def _missed(self) -> Iterator[_Missed]:
        """Yield, for each loader, the changes that its workers have not seen, earliest first."""
        for rows in self._deliveries.by_loader():
            for row in (one for one in rows if one.workers):
                if changes := could_matter(row.changed_during):
                    yield row, changes, True
                if row.has_old_workers and (changes := could_matter(row.changed_before)):
                    yield row, changes, False

    def stale_workers(self, compare: Callable[[], Deliveries]) -> Results:
        """A change counts if the user's own reading code uses it, or else if samples show it.

        ``compare`` launches the script again, with new workers that read after each change.
        """
        told, compared = set[tuple[str, bool]](), None
        missed = list(self._missed())
        for is_sure in (True, False):
            for row, changes, is_in_mid_epoch in missed:
                name = (row.use.location, row.use.trains)
                sure = [one for one in changes if one.is_surely_a_setting]
                if name in told or (is_sure and not sure):
                    continue
                if not is_sure:
                    compared = compared or compare()
                    if not _alters_samples(compared, row):
                        continue
                told.add(name)
                yield from self._of_change(row, sure or changes, is_in_mid_epoch)

    def _of_change(
        self, row: Delivery, changes: list[StateChange], is_in_mid_epoch: bool
    ) -> Results:
        reason = f"the loop changes {with_line(changes[0], by_reading=False)}"
        if not is_in_mid_epoch:
            yield state_changes.stale_workers(changes, row)
            return
        restart = not self._has_one_epoch and not any(
            one.has_old_workers
            for one in self._deliveries.rows
            if one.use.location == row.use.location
        )
        if not row.loader:
            yield Doubt(Keep.READER_KIND, f"{reason} in the middle of an epoch")
        # A table that is filled in one epoch, for use in the next, is no fault.
        is_for_next_epoch = changes[0].how not in _SCALARS
        if restart and is_for_next_epoch:
            return
        if is_for_next_epoch and not self._has_one_epoch:
            yield state_changes.stale_workers(changes, row)
        else:
            yield state_changes.late_workers(changes, row, restart, self._has_one_epoch)

    def explaining(self, failure: Cause) -> Cause | None:
        """Return stale workers as the cause of a sample's error, as when the dataset has grown."""
        if failure.code != "sample-error":
            return None
        failed_in = failure.other_loader.location if failure.other_loader else None
        for row, changes, is_in_mid_epoch in self._missed():
            is_there = row.use.location == failed_in if row.loader else not failed_in
            if is_there and not is_in_mid_epoch and row.epoch == failure.epoch:
                cause = state_changes.stale_workers(changes, row)
                return cause.with_remark(failure.what).but(stack=failure.stack)
        return None

    def among_ranks(self, has_failed: bool) -> Iterator[Cause]:
        yield from self._deliveries.among_ranks()
        report = self._report
        if report and report.counts_epochs and not (report.is_at_exit or has_failed):
            epochs = (rows for rows in self._deliveries.by_iteration(trains=True) if len(rows) > 1)
            yield from [*filter(None, map(ranks.unequal_epoch, epochs))][:1]

    @property
    def has_shown_epochs(self) -> bool:
        """Whether it is known what the loop does between two epochs."""
        report = self._report
        use = report.loaders[0] if report else None
        # One iteration may span them all. Its state is compared at each power of two.
        spans_epochs = use and use.delivered >= 2 * (use.cut_to or use.batches or math.inf)
        return len(self._tuned) > 1 or self._has_one_epoch or bool(spans_epochs)

    @property
    def rebuilds_loader(self) -> bool:
        """Whether workers start anew in each epoch, even if they are meant to persist."""
        return any(row.workers and not row.has_old_workers for row in self._tuned[1:])

    def overrules(self, provisional: Provisional, found: Sequence[Cause]) -> bool:
        """Whether the script's own loop has shown that the stand-in's finding does not hold."""
        changed = {one.path for row in self._tuned for one in row.changed_before}
        match provisional.unless:
            case Unless.LOOP_COPES:
                has_hung = any(one.code == "hang" for one in errors_in(found))
                has_exited = bool(self._report and self._report.is_at_exit)
                return has_hung or has_exited or len(self._tuned) > 1
            case Unless.LOOP_SETS_IT:
                return provisional.path in changed or self._has_one_epoch
            case Unless.LOOP_RENEWS_IT:
                is_renewed = bool(changed) and not any(row.has_old_workers for row in self._tuned)
                is_told = any(one.code == provisional.cause.code for one in found)
                return is_renewed or is_told or self._has_one_epoch
        return self.has_shown_epochs


def _alters_samples(compared: Deliveries, of: Delivery) -> bool:
    rows = [
        row
        for row in compared.rows
        if (row.use.location, row.loader) == (of.use.location, of.loader)
    ]
    first, control, *later = [read for row in rows for read in row.new_reads] + [None, None]
    return any(differ(first, control, one) for one in later)
