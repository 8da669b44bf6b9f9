"""Checking that workers deliver the same data as reads without them."""

import math
from collections.abc import Iterator
from itertools import compress, zip_longest

from autotune.core.finding import Cause, Origin
from autotune.core.sameness import Doubt, Keep
from autotune.findings import state_changes, wrong_data
from autotune.findings.deliveries import repeated_order
from autotune.findings.source_lines import line_that_makes
from autotune.stages.context import Context
from autotune.stages.rehearsal.epochs import Observations, Provisional, Results, Skipped, Unless
from autotune.stages.rehearsal.worker_state import WorkerStateCheck
from autotune.wire.delivery import StateChange, TrySetEpoch
from autotune.wire.heartbeat import Mode
from autotune.wire.replies import Fingerprint
from autotune.wire.requests import CountStream, MirroredEpoch, ReadWithoutWorkers, RunEpoch
from autotune.wire.settings import Settings

_Prints = list[Fingerprint]
_Reads = list[tuple[int, bool]]  # each an index, and whether it is seeded
NOTED_EPOCHS = 2
_MIRRORED_SAMPLES, _SEEDED_SAMPLES = 32, 64  # per worker
_MAX_REFERENCE_READS = 160
_EXTRA_READS = 4
SHARDING_REMEDY = (
    "Split the stream in __iter__ by get_worker_info().id and num_workers, "
    "or use at most one worker."
)
_GENERATOR_REMEDY = (
    "A generator kept on the dataset is copied to every worker. Use torch's, NumPy's or Python's "
    "global one, or seed yours from get_worker_info().seed."
)
_INIT_REMEDY = (
    "worker_init_fn gives a worker the same seed each time it starts. Seed from "
    "torch.initial_seed() there, which differs by worker and epoch."
)
_PERSISTING_REMEDY = " Or set persistent_workers: true, so that it runs only once."
_RESEEDING_REMEDY = "Something seeds the global generators alike each time. Seed only once."
GROWING_EPOCH = "more workers would make this dataset's epoch longer"
NOTED_SAMPLES = 10_000
_BUDGET_SHARE = 0.4  # of what is left, at most
_LEFT_OVER_SHARE = 0.01  # of an epoch, for such things as what packing leaves in each worker
_MORE_EPOCHS = 4  # to count the different samples of a stream that draws with replacement
_OUTGROWN = 1.5  # times the samples that there are
SHUFFLING_REMEDY = (
    "If each worker shuffles and then takes its share, shuffle with one seed for all workers, "
    "or take the share first. Or use at most one worker."
)


def noted_epoch(settings: Settings, epoch: int, max_s: float) -> RunEpoch:
    """Return an epoch in which all workers read the same samples, then each its own, seeded."""
    size = settings.batch_size or _MIRRORED_SAMPLES // 4
    mirrored_rounds = math.ceil(_MIRRORED_SAMPLES / size)
    batches = math.ceil(_SEEDED_SAMPLES / size) * (settings.num_workers or 1)
    order = MirroredEpoch(batches, mirrored_rounds, noted_reads=_MIRRORED_SAMPLES)
    return RunEpoch(settings, epoch, order, max_s, mode=Mode.FINGERPRINT, overrun_s=2 * max_s)


def _named(fields: list[str]) -> str:
    return ", ".join(f"sample{field}" for field in fields[:3])


class DataCheck:
    """``epochs`` holds the fingerprints that the workers noted, for each epoch."""

    def __init__(
        self, context: Context, settings: Settings, epochs: list[_Prints], read_s: float
    ) -> None:
        self._runner, self._workload = context.runner, context.setup.workload
        self._settings, self._read_s, self._pace = settings, read_s, context.pace
        self._all_ranks = epochs[0]
        self._first, *later = ([one for one in prints if one.rank == 0] for prints in epochs)
        self._second = later[0] if later else []
        self._can_replay = self._workload.can_replay
        self.samples_compared = 0  # once the check is complete
        self.changes_with_epoch = False  # the data, after set_epoch
        self.wrong_fields: frozenset[str] = frozenset()

    def run(self, state: WorkerStateCheck | None) -> Results:
        """``state`` is what workers were seen to change in their copies of the dataset."""
        self._state = state
        by_set_epoch = self._changes_by_set_epoch()
        self._reference = self._read(self._reads_to_repeat(), epoch=1)
        self._reads = [(one.index or 0, one.seeded) for one in self._reference]
        # Read them again backwards, to rule out fields that depend on the order of reads.
        self._again = self._read(self._reads[::-1] if self._can_replay else self._reads)
        self._stable = wrong_data.reproduced_fields(self._reference, self._again)
        self._compared = wrong_data.compared_count(
            self._first, self._reference, seeded_only=self._can_replay
        )
        stale = list(self._stale_epoch(by_set_epoch))
        yield from stale
        if self._workload.resamples:
            yield Skipped("whether workers draw alike: they draw with replacement")
        else:
            splits_itself = self._workload.splits_itself
            wrong = list(self._duplicated_stream() if splits_itself else self._corrupt_reads())
            yield from wrong
            if state and state.counters:
                yield from self._repeated_order(state)
            elif not (wrong or stale):
                yield from self._repeated_randomness()
        self.samples_compared = self._compared

    def _reads_to_repeat(self) -> _Reads:
        in_order = sorted(self._first, key=lambda one: one.position)
        reads = list(dict.fromkeys((p.index, p.seeded) for p in in_order if p.index is not None))
        if not self._can_replay:
            return reads
        mirrored = [read for read in reads if not read[1]][:_MIRRORED_SAMPLES]
        seeded = [read for read in reads if read[1]]
        # Alternate them, so that there are some of each if time runs out.
        mixed = [read for pair in zip_longest(seeded, mirrored) for read in pair if read]
        return mixed[:_MAX_REFERENCE_READS]

    def _read(self, reads: _Reads, epoch: int | None = None, max_s: float | None = None) -> _Prints:
        max_s = max_s or self._read_s * (2 if epoch is None else 1)  # so a repeat reads as many
        return self._runner.run(ReadWithoutWorkers(tuple(reads), max_s, epoch)).reply

    def _corrupt_reads(self) -> Results:
        fields, delivered = self._stable, self._first
        if not self._workload.has_set_epoch:
            delivered = delivered + self._second
        if not self._settings.num_workers or not self._mismatches(delivered, fields):
            return
        # Rule out rare augmentations by more reads, and those seeded per worker by one worker.
        for _ in range(_EXTRA_READS):
            fields &= wrong_data.reproduced_fields(self._reference, self._read(self._reads, 1))
        alone = self._settings.but(num_workers=1, persistent_workers=False)
        order = noted_epoch(self._settings, 1, self._read_s).order
        request = RunEpoch(alone, 1, order, mode=Mode.FINGERPRINT, without_steps=True)
        solo = self._runner.run(request)
        in_any_worker = {f for f in fields if self._mismatches(solo.fingerprints, {f})}
        yield from self._other_in_workers(solo.fingerprints, in_any_worker)
        fields -= in_any_worker
        if self._settings.num_workers > 1 and (wrong := self._mismatches(delivered, fields)):
            culprits = sorted(field for field in fields if self._mismatches(wrong, {field}))
            self.wrong_fields = frozenset(culprits)
            yield Cause(
                "wrong-data",
                f"Workers delivered other data than a run without them, in {len(wrong)} reads of "
                f"{self._compared} samples compared ({_named(culprits)}).",
                "The workers probably share one open file, connection or cursor. Open it inside "
                "each worker, on first use, or use at most one worker.",
                index=wrong[0].index,
            )

    def _other_in_workers(self, solo: _Prints, fields: set[str]) -> Results:
        """Where all workers agree with each other and not with the trainer, chance is ruled out."""
        if not (agreed := sorted(fields & wrong_data.reproduced_fields(self._first, solo))):
            return
        yield Doubt(
            Keep.READER_KIND, f"workers give other values than the trainer in {_named(agreed)}"
        )
        if not (
            self._workload.worker_init_location
            or (self._state and self._state.code.asks_for_worker)
        ):
            yield Cause(
                "wrong-data",
                f"Workers deliver other values than a run without them, in {_named(agreed)}.",
                "Keep all that a sample depends on in the dataset. Spawned workers lack whatever "
                "is set under `if __name__ == '__main__'`, and none has the trainer's threads.",
                severity="warning",
            )

    def _mismatches(self, delivered: _Prints, fields: set[str]) -> _Prints:
        return wrong_data.mismatches(delivered, self._reference, fields)

    def _duplicated_stream(self) -> Iterator[Cause]:
        if readers := wrong_data.duplicating_readers(self._all_ranks, self._reference, self._again):
            (rank, worker), (other_rank, other_worker) = readers
            if rank == other_rank:
                yield Cause(
                    "wrong-data",
                    f"Workers {worker} and {other_worker} yield the same samples, so an epoch "
                    "holds them more than once.",
                    SHARDING_REMEDY,
                )
            else:
                yield Cause(
                    "wrong-data",
                    f"Ranks {rank} and {other_rank} yield the same samples of the stream.",
                    "Split the stream in __iter__ by torch.distributed.get_rank(), then by worker.",
                    origin=Origin.TRAINER,
                )

    def _changes_by_set_epoch(self) -> list[StateChange]:
        if not (
            self._workload.has_set_epoch and self._settings.persistent_workers and self._second
        ):
            return []
        return state_changes.could_matter(self._runner.run(TrySetEpoch()).reply)

    def _stale_epoch(self, changes: list[StateChange]) -> Results:
        """We call set_epoch in the loop's place. A library's change counts if samples show it."""
        is_in_a_script = self._workload.script and not self._can_replay
        if not (changes or (is_in_a_script and self._workload.has_set_epoch)):
            return
        sure = [one for one in changes if one.is_surely_a_setting]
        if not sure:
            next_epoch = self._read(self._reads, epoch=2)
            changed = wrong_data.changed_fields(self._reference, next_epoch, self._stable)
            self.changes_with_epoch = bool(changed)
        if sure or (changes and self.changes_with_epoch):
            cause = state_changes.stale_after_set_epoch(sure or changes)
            yield Provisional(cause, Unless.LOOP_IS_SEEN)

    def _repeated_order(self, state: WorkerStateCheck) -> Results:
        """A count that is kept may move only at the stream's end, which a short epoch lacks."""
        first, second, counter = self._first, self._second, state.epoch_counter
        fields = wrong_data.varying_fields(first)
        if (
            counter
            and self._settings.restarts_workers
            and fields
            and set(wrong_data.repeated_across_epochs(first, second, fields)) == fields
        ):
            cause = repeated_order("the loader", lacks_set_epoch=False, counter=counter)
            yield Provisional(cause, Unless.LOOP_IS_SEEN)

    def _repeated_randomness(self) -> Results:
        reference, again, reads, max_s = self._reference, self._again, self._reads, None
        if self._can_replay and wrong_data.hints_at_randomness(reference, again):
            mirrored = [one for one in self._reads_to_repeat() if not one[1]]
            reads, max_s = mirrored[: _MIRRORED_SAMPLES // 2], self._pace.randomness_s
            reference, again = self._read(reads, None, max_s), self._read(reads[::-1], None, max_s)
        random = wrong_data.random_fields(reference, again)
        # Rule out mixing with the last sample, and a cache that differs from the first read.
        if random and self._can_replay:
            random &= wrong_data.random_fields(*(self._read(reads, None, max_s) for _ in range(2)))
        if not self._can_replay:
            random -= wrong_data.constant_in_each_worker(self._first, random)
        by_workers = wrong_data.repeated_across_workers(self._first, random)
        by_epochs = wrong_data.repeated_across_epochs(self._first, self._second, random)
        if by_workers or by_epochs:
            who = " and ".join(compress(["workers", "epochs"], [by_workers, by_epochs]))
            # What a seed reproduces comes from the global generators, which torch seeds well.
            is_global = set(by_workers or by_epochs) <= self._stable
            init = is_global and self._workload.worker_init_location
            remedy = _RESEEDING_REMEDY if is_global else _GENERATOR_REMEDY
            if init:
                remedy = _INIT_REMEDY if by_workers else _INIT_REMEDY + _PERSISTING_REMEDY
            what = f"{who} repeat the same random values in {_named(by_workers or by_epochs)}"
            location = init or None
            if generators := self._state.generators if self._state and not is_global else []:
                what += f", which come from {state_changes.named(generators)}"
                location = line_that_makes(generators[0])
            cause = Cause(
                "repeated-randomness", f"All {what}.", remedy, severity="warning", location=location
            )
            yield cause
            if by_workers:
                yield Doubt(Keep.SINGLE_READER, what, cause)
            if by_epochs:
                yield Doubt(Keep.NO_RESTARTS, what, cause)


class StreamCheck:
    """``noted`` holds the fingerprints of the long epoch, whose number is ``epoch``."""

    def __init__(self, context: Context, seen: Observations, epoch: int, noted: _Prints) -> None:
        self._context, self._seen, self._epoch, self._noted = context, seen, epoch, noted
        self._workers = seen.settings.num_workers
        self.is_possible = bool(seen.long_epoch and seen.saw_whole_epoch and not seen.is_used_up)
        self.is_done = False

    def run(self, allowance_s: float) -> Results:
        seen, pace = self._seen, self._context.pace
        if seen.long_epoch and self.is_possible:
            is_suspect = wrong_data.workers_overlap(self._noted)
            max_s = max(allowance_s, pace.suspect_stream_s if is_suspect else pace.whole_stream_s)
            max_s = min(max_s, _BUDGET_SHARE * self._context.budget.left_s)
            expected, alone = self._read(max_s)
            if expected is not None:
                self.is_done = True
                yield from self._compare(seen.long_epoch.reads, expected, alone, 2 * max_s)
                return
            if is_suspect and not seen.setup.workload.resamples:
                yield Doubt(Keep.READER_COUNT, "some samples came from more than one worker")
        yield Skipped("the stream's length with and without workers: it is too long (check --full)")
        if (each := seen.setup.workload.samples_per_worker) and self._workers > 1:
            yield _growing_epoch(each, self._workers)

    def _read(self, max_s: float) -> tuple[int | None, _Prints]:
        """Return the length of an epoch without workers, if it ends in time, and its samples."""
        answer = self._context.runner.run(CountStream(max_s, self._epoch, NOTED_SAMPLES))
        return answer.reply, answer.fingerprints

    def _compare(self, delivered: int, expected: int, alone: _Prints, max_s: float) -> Results:
        noted, resamples = self._noted, self._seen.setup.workload.resamples
        # A stream that makes its own batches ends with a short one in each worker.
        slack = 0 if self._seen.settings.batch_size else self._workers
        is_miscounted = abs(delivered - expected) > max(slack, _LEFT_OVER_SHARE * expected)
        if not (is_miscounted or wrong_data.lost_to_repeats(noted, [alone])):
            return
        length, again = self._read(max_s)
        if length != expected:
            self.is_done = False  # its length is random
            return
        is_per_worker = is_miscounted and abs(delivered - expected * self._workers) <= slack
        if is_per_worker and (resamples or wrong_data.draws_anew(alone, again)):
            more = [self._read(max_s)[1] for _ in range(_MORE_EPOCHS)]
            if (population := wrong_data.population([noted, alone, again, *more])) or resamples:
                yield _growing_epoch(expected, self._workers, population)
                yield Doubt(Keep.READER_COUNT, GROWING_EPOCH)
                return
        if is_miscounted:
            verb = "duplicate" if delivered > expected else "drop"
            what = f"Workers {verb} samples: {delivered:,} an epoch, not {expected:,}."
            yield Cause("wrong-data", what, SHARDING_REMEDY)
        elif not resamples and (lost := wrong_data.lost_to_repeats(noted, [alone, again])):
            what = f"Workers repeat some samples, and leave out {lost:,} of {expected:,}."
            yield Cause("wrong-data", what, SHUFFLING_REMEDY)


def _growing_epoch(each: int, workers: int, population: int | None = None) -> Cause:
    """A fixed number of draws by each worker is wrong only if the epoch outgrows the data."""
    is_wrong = population and each * workers > _OUTGROWN * population
    source = f", from a stream of about {population:,}" if population else ""
    return Cause(
        "wrong-data",
        f"An epoch grows with the workers: each yields {each:,} items, as with_epoch() counts in "
        f"each, so {workers} make {each * workers:,}{source}.",
        "Give with_epoch() the epoch's length divided by the number of workers, or end the epoch "
        "on the loader.",
        severity="error" if is_wrong else "info",
    )
