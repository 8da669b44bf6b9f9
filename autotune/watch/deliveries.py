"""What the delivery ledger of a real run shows. It is all a warning: the run goes on."""

from collections.abc import Iterator

from autotune.core.finding import Cause
from autotune.findings import state_changes
from autotune.findings.deliveries import Deliveries
from autotune.findings.source_lines import line_that_changes
from autotune.watch.log import RunLog
from autotune.wire.delivery import Delivery, How, StateChange
from autotune.wire.real_run import Undone


class RunDeliveries:
    def __init__(self, log: RunLog) -> None:
        self._log, self._rows = log, Deliveries()

    def add(self, row: Delivery) -> None:
        self._rows.add(row)
        for cause in (*self._rows.among_ranks(), *self._rows.among_epochs(), *_stale_workers(row)):
            self._log.add(cause.but(severity="warning").finding(), (cause.code, cause.location))

    def add_undone(self, note: Undone) -> None:
        changed = state_changes.with_line(note.change, by_reading=False)
        text = (
            f"The loop changed {changed} before epoch {note.epoch}. Persistent workers would not "
            "see that, so they are restarted after every such change."
        )
        if note.is_in_mid_epoch:
            when = "now" if note.is_at_once else "from the next epoch on"
            text = (
                f"The loop changed {changed} during epoch {note.epoch}. Workers do not see that, "
                f"so the loader has none {when}, as in your script."
            )
        self._log.note(text, (Undone, note.is_in_mid_epoch))


def _is_the_users(change: StateChange) -> bool:
    """No sample is read to confirm it, so their own code must use it or have changed it."""
    is_set = change.how in (How.NUMBER, How.VALUE) and line_that_changes(change, by_reading=False)
    return change.is_surely_a_setting or bool(is_set)


def _stale_workers(row: Delivery) -> Iterator[Cause]:
    if changes := list(filter(_is_the_users, state_changes.could_matter(row.changed_before))):
        yield state_changes.stale_workers(changes, row)
