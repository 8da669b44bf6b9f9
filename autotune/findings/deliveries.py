"""The rows of the delivery ledger, and the comparisons that a rehearsal and a real run share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from autotune.core.finding import Cause, loader_name
from autotune.findings import coverage, ranks, reads
from autotune.findings.source_lines import line_that_changes
from autotune.findings.state_changes import used_up
from autotune.wire.delivery import Delivery, StateChange, is_one_mixed_order


class Deliveries:
    """Keeps the last note of each row, and whatever only an earlier one had."""

    def __init__(self, notes: Iterable[Delivery] = ()) -> None:
        self._rows: dict[tuple[int, int, int], Delivery] = {}
        for note in notes:
            self.add(note)

    def add(self, note: Delivery) -> None:
        key = (note.loader, note.iteration, note.rank)
        earlier = self._rows.get(key, note)
        self._rows[key] = replace(note, draws=note.draws or earlier.draws)

    @property
    def rows(self) -> list[Delivery]:
        return [row for _, row in sorted(self._rows.items())]

    def by_loader(self) -> list[list[Delivery]]:
        """Return the rows of each loader of each rank, in the order of its iterations."""
        found = defaultdict(list)
        for row in self.rows:
            found[row.rank, row.loader].append(row)
        return list(found.values())

    def by_iteration(self, trains: bool) -> list[list[Delivery]]:
        """Return the ranks' rows of each iteration of each loader."""
        found: dict[object, dict[int, Delivery]] = defaultdict(dict)
        for row in self.rows:
            if row.use.trains == trains:
                found[row.use.location, row.iteration].setdefault(row.rank, row)
        return [[row for _, row in sorted(rows.items())] for rows in found.values()]

    def among_ranks(self) -> Iterator[Cause]:
        training = [rows for rows in self.by_iteration(trains=True) if len(rows) > 1]
        leaks = (
            ranks.leak_into_validation(rows, validation)
            for rows in training[:1]
            for validation in self.by_iteration(trains=False)
        )
        # A leak comes first: ranks with different splits also have shares that overlap.
        rules = (ranks.shared_samples, coverage.split_twice, reads.labels_by_rank)
        others = (rule(rows) for rule in rules for rows in training)
        yield from islice(filter(None, chain(leaks, others)), 1)

    def among_epochs(
        self, is_shuffled: bool = False, counter: StateChange | None = None, stream_samples: int = 0
    ) -> Iterator[Cause]:
        """The arguments are what else is known of the tuned loader."""
        for rows in self.by_loader():
            first = rows[0]
            if first.rank != min(row.rank for row in self._rows.values()):
                continue
            is_tuned = not first.loader
            is_meant_to_differ = first.is_shuffled or (is_tuned and (is_shuffled or counter))
            # A count that is kept may move only at the stream's end, which a short epoch lacks.
            is_kept = all(row.has_old_workers or not row.workers for row in rows[1:])
            may_differ_later = is_tuned and counter and is_kept and first.use.cut_to
            if first.use.trains and (undrawn := coverage.undrawn_samples(first)):
                yield undrawn
            known_samples = stream_samples if is_tuned and not counter else 0
            if _begin_alike(rows) and (early := coverage.restarts_early(rows, known_samples)):
                yield early
            elif is_meant_to_differ and not may_differ_later and _repeats_order(rows):
                is_set = len({row.sampler_epoch for row in rows if row.first_batches}) > 1
                lacks_call, name = first.has_set_epoch and not is_set, loader_name(first.use)
                cause = repeated_order(name, lacks_call, counter if is_tuned else None)
                yield cause.but(location=cause.location or first.use.iterated_at)
            empty = next((row for row in rows[1:] if row.is_complete and not row.batches), None)
            if empty and first.batches:
                yield used_up(first.use.location, empty.epoch)


def _begin_alike(rows: Sequence[Delivery]) -> bool:
    begun = [row for row in rows if row.first_batches]
    if len(begun) > 1 and begun[0].first_indices:
        return all(row.first_indices == begun[0].first_indices for row in begun)
    return len(begun) > 1 and all(ranks.have_same_batches(begun[0], row) for row in begun[1:])


def _repeats_order(rows: Sequence[Delivery]) -> bool:
    if indices := [row.first_indices for row in rows if row.first_indices]:
        return is_one_mixed_order(indices)
    return _begin_alike(rows)


def repeated_order(name: str, lacks_set_epoch: bool, counter: StateChange | None = None) -> Cause:
    what = f"Every epoch of {name} has the same order, though it is meant to shuffle."
    advice = "See that the shuffle's seed changes with the epoch, and that nothing sorts it again."
    if lacks_set_epoch:
        advice = "Call set_epoch(epoch) on the sampler, or on a stream, before each epoch's loop."
    cause = Cause("repeated-order", what, advice, severity="warning", epoch=2)
    if not counter:
        return cause
    return cause.but(
        what=f"Every epoch of {name} has the same order. It depends on `{counter.path}`, which "
        "each worker counts in its own copy, and which is lost when the epoch ends.",
        advice="Set persistent_workers: true, or set it from the loop before each epoch. Keep one "
        "seed for all workers if they shuffle before they take their shares.",
        location=line_that_changes(counter, by_reading=True),
    )
