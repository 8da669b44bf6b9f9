"""Whether workers share out a stream that is too long to read whole."""

from dataclasses import replace
from typing import Literal

from autotune.core.finding import Cause
from autotune.core.sameness import Doubt, Keep
from autotune.findings.overlap import (
    MIN_SAMPLES,
    has_same_order,
    may_be_one_share,
    misshared_list,
    misshared_reason,
    overlap,
    reordered_ranges,
)
from autotune.stages.rehearsal.data import SHARDING_REMEDY, SHUFFLING_REMEDY
from autotune.stages.rehearsal.epochs import Results, Skipped
from autotune.stages.rehearsal.worker_state import NewWorkers
from autotune.wire.delivery import LISTING_ROLES, WorkerRead, WorkerRole

FIRST_READS = 256
_MANY_READS, _MOST = 4096, 0.5
_SEEDS = range(4)  # two may pick the same shard by chance
_CONTROLS, _CONTROL_READS = 2, 32
_FIRST_COUNT, _MORE, _FEWER, _MAX_COUNT, _MAX_ROUNDS = 256, 64, 8, 1 << 20, 5
_MUCH_SLOWER = 8  # times, as a stream is that reads and discards the other workers' samples
_Verdict = Literal["fixed", "random", "unknown"]


class ShareCheck:
    """``first`` and ``second`` are workers 0 and 1, with equal seeds.

    The shares are proved if they follow the workers' ids and their number, and not their seeds.
    """

    def __init__(
        self,
        workers: NewWorkers,
        role: WorkerRole,
        first: WorkerRead | None,
        second: WorkerRead | None,
    ) -> None:
        self._workers, self._role, self._first, self._second = workers, role, first, second
        self._workload, self._count = workers.context.setup.workload, workers.settings.num_workers

    def run(self, follows_up: bool) -> Results:
        first, second = self._first, self._second
        if self._workload.resamples or (
            first and first.code.is_endless and not first.asks_num_workers
        ):
            return  # each draws for itself, for as long as it is asked
        if not (first and second):
            yield from _unproved("a new worker could not read the stream")
        elif not (first.asks_num_workers or second.asks_num_workers):
            yield from self._unsplit(first, is_same=overlap(first, second))
        elif overlap(first, second) and not first.code.is_endless:
            if not (self._shrinks_with_more_workers() and self._has_seeded_order(first)):
                yield from _unproved("with equal seeds, workers yield the same samples")
        elif follows_up and not first.code.is_endless:
            yield from self._by_seed(first)

    def _unsplit(self, first: WorkerRead, is_same: bool) -> Results:
        reason = "the stream never asks how many workers there are"
        is_declared = bool(self._workload.length or self._workload.batches)
        if not (is_same and self._count > 1 and (is_declared or first.code.is_endless is False)):
            yield from _unproved(reason)
            return
        cause = Cause(
            "wrong-data",
            f"The stream does not split itself: each of the {self._count} workers goes through all "
            f"of it, so an epoch holds every sample {self._count} times.",
            SHARDING_REMEDY,
            severity="error" if is_declared else "warning",
            location=first.code.location,
        )
        yield cause
        yield Doubt(Keep.READER_COUNT, reason, cause)

    def _shrinks_with_more_workers(self) -> bool:
        """Workers may rightly draw their samples at random, if each draws only its part of them."""
        for count in (_FIRST_COUNT, _FIRST_COUNT * _MORE, _MAX_COUNT):
            (read,) = self._workers.read([WorkerRole(0, count)], FIRST_READS)
            if not read or read.has_ended or self._is_slower(read):
                return bool(read and read.has_ended)
        return False

    def _is_slower(self, read: WorkerRead) -> bool:
        assert self._first is not None
        return read.read_s > _MUCH_SLOWER * max(self._first.read_s, 1e-4)

    def _by_seed(self, first: WorkerRead) -> Results:
        """If each worker shuffles with its own seed before it takes its share, they overlap."""
        if first.code.has_own_generator and (results := list(self._of_shuffled_lists(first))):
            yield from results
            return
        verdict = self._under_other_seeds(first)
        if verdict == "random" and self._count > 1:
            yield Cause(
                "wrong-data",
                "A worker's share of the stream depends on its random seed, so workers repeat some "
                "samples and leave others out.",
                SHUFFLING_REMEDY,
                location=first.code.location,
            )
        elif verdict != "fixed":
            yield from _unproved("a worker's share seems to depend on its random seed")

    def _of_shuffled_lists(self, first: WorkerRead) -> Results:
        """No seed of ours reaches a generator of its own, so look at what that has shuffled."""
        listings = [self._workers.read(roles, 1) for roles in LISTING_ROLES]
        if name := misshared_list(listings):
            cause = Cause(
                "wrong-data",
                f"Each worker shuffles {name} in its own way. If it then takes its share, workers "
                "repeat some samples and leave others out.",
                SHUFFLING_REMEDY,
                severity="warning",
                location=first.code.location,
            )
            yield from [cause] if self._count > 1 else ()
            yield Doubt(Keep.READER_COUNT, misshared_reason(name), cause)
            return
        for length, name in reordered_ranges(listings).items():
            if self._is_shared_out_in(length):
                yield from _unproved(misshared_reason(name))

    def _is_shared_out_in(self, parts: int) -> bool:
        """Whether the stream has a share for so many workers, and none for one more."""
        roles = [WorkerRole(parts - 1, parts), WorkerRole(parts, parts + 1)]
        last, spare = self._workers.read(roles, 1)
        return bool(last and last.samples) and not (spare and spare.samples)

    def _has_seeded_order(self, first: WorkerRead) -> bool:
        """A library may shuffle with a generator that it has seeded from the clock."""
        controls = self._workers.read([self._role] * _CONTROLS, _CONTROL_READS)
        return all(one and has_same_order(first, one) for one in controls)

    def _under_other_seeds(self, first: WorkerRead) -> _Verdict:
        if not self._has_seeded_order(first):
            return self._of_one_short_share(follows_our_seeds=False)
        if not first.draws_as_it_opens:
            return "fixed"
        roles = [replace(self._role, seed=seed) for seed in _SEEDS]
        control, *others = self._workers.read(roles, FIRST_READS)
        # Where the same seed does not give the same samples either, there is no way to tell.
        if not (control and overlap(first, control)):
            return "fixed"
        if all(one and overlap(first, one, _MOST) for one in others):
            return "fixed"
        return self._of_one_short_share(follows_our_seeds=not first.code.has_own_generator)

    def _of_one_short_share(self, follows_our_seeds: bool) -> _Verdict:
        """Pretend to have so many workers that one share is short enough to read several times."""
        count, max_s, too_many = _FIRST_COUNT, None, _MAX_COUNT + 1
        for _ in range(_MAX_ROUNDS):
            roles = [WorkerRole(0, count, seed) for seed in _SEEDS]
            reads = list(filter(None, self._workers.read(roles, _MANY_READS, max_s)))
            if len(reads) < len(roles) or any(map(_is_too_short, reads)):
                count, too_many = max(self._role.num_workers, count // _FEWER), count
                continue
            first, *others = reads
            if not (apart := [one for one in others if not overlap(first, one)]):
                return "fixed"
            if all(one.has_ended for one in reads):
                if follows_our_seeds:  # any other generator could augment in another way each time
                    return "random"
                return "fixed" if all(may_be_one_share(first, one) for one in apart) else "unknown"
            if count * _MORE < too_many and not self._is_slower(first):
                count *= _MORE
            elif max_s:
                break
            else:
                max_s = self._workers.context.pace.one_share_s
        return "unknown"


def _is_too_short(read: WorkerRead) -> bool:
    return read.has_ended and len(read.samples) <= MIN_SAMPLES


def _unproved(reason: str) -> Results:
    yield Skipped(f"whether workers share out the stream: {reason} (check --full)")
    yield Doubt(Keep.READER_COUNT, reason)
