"""The epochs that every rehearsal runs: many short ones, then a long one of unread samples."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from autotune.core.answers import Answer, RequestCutShort, Setup, TrialFailed
from autotune.core.finding import Cause
from autotune.core.job import is_live
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import bad_sample, pickle_remedy
from autotune.findings.growth import POINTS_FOR_A_TREND
from autotune.findings.stalls import uneven_streams
from autotune.findings.state_changes import used_up
from autotune.stages.context import Context
from autotune.stages.rehearsal.data import NOTED_EPOCHS, NOTED_SAMPLES, noted_epoch
from autotune.stages.rehearsal.epochs import (
    PAUSES,
    EpochRunner,
    Observations,
    Provisional,
    Results,
    Skipped,
    Unless,
)
from autotune.stages.rehearsal.growth import leak_allowed_bytes
from autotune.wire.heartbeat import Mode
from autotune.wire.replies import EpochReport, Fingerprint
from autotune.wire.requests import (
    DistinctSamples,
    MirroredEpoch,
    Order,
    RunEpoch,
    ShortEpoch,
    Thinning,
    TryPickling,
    UnreadBatches,
)
from autotune.wire.script_epochs import is_worth_starting
from autotune.wire.settings import Settings

_MIN_EPOCH_STARTS = 3
_TREND_OVERRUN = 4  # how many times their share epoch starts may take, to show a trend
_READ_EVERY = 8  # epochs, after the first few: reading memory can take longer than an epoch
_BUDGET_SHARE = 0.75  # of what is left, at most
_STEP_SHARE = 0.3  # of the epoch's time
_MORE_READS = 2  # in a thinned batch than in a short epoch's, since copies take time from reading
_STRAGGLING_SHARE, _MIN_BATCHES_TO_STRAGGLE = 0.25, 8


def check_pickling(context: Context, settings: Settings) -> Results:
    if (problem := context.runner.run(TryPickling()).reply) is None:
        return
    job = context.setup.job
    must_pickle = settings.num_workers and not context.setup.forks(settings)
    if is_live(job.target) and "__main__" in problem and not must_pickle:
        yield Skipped("spawned workers, which need importable classes")
        return
    cause = Cause(
        "not-picklable",
        "Workers cannot start under spawn or forkserver, the defaults on Windows, macOS and "
        f"Python 3.14, because of {problem.rstrip('.')}.",
        pickle_remedy(job, problem),
    )
    if must_pickle:
        raise TrialFailed(cause)
    yield cause.but(severity="info")


def declared_batches(setup: Setup, settings: Settings) -> list[int]:
    """Return what each rank declares, as there may be no time to read that far."""
    size = settings.batch_size or 1
    rounded = math.floor if settings.drop_last else math.ceil
    return [
        rounded(one.length / size) if one.length else one.batches or 0 for one in setup.workloads
    ]


def check_evenness(seen: Observations, batches: Sequence[int]) -> Results:
    """Only a script's own loop can cope with ranks that have unequal numbers of batches."""
    steps = seen.setup.job.steps_per_epoch
    batches = [min(one, steps or one) for one in batches]
    if seen.batches_by_rank or min(batches) == max(batches):
        return
    cause = uneven_streams(batches, Circumstances(seen.setup, epoch=1))
    if not seen.setup.workload.script:
        raise TrialFailed(cause)
    seen.batches_by_rank = tuple(batches)
    yield Provisional(cause, Unless.LOOP_COPES)


def start_remaining_epochs(epochs: EpochRunner, max_s: float) -> None:
    """Start the workers as often as the run will, with one read in each."""
    seen, began_s = epochs.seen, epochs.elapsed_s
    settings, remaining = seen.settings, range(seen.epoch_starts + 1, seen.setup.job.epochs + 1)
    order = ShortEpoch(settings.num_workers, Thinning(reads=1))
    epochs.context.log.doing("starting the workers of the remaining epochs")
    for done, epoch in enumerate(remaining):
        if not is_worth_starting(done, len(remaining), epochs.elapsed_s - began_s, max_s):
            return
        epochs.start_only(RunEpoch(settings, epoch, order, without_steps=True))


def check_second_epoch(epochs: EpochRunner) -> Results:
    """A stream that has been read to its end must begin again."""
    seen = epochs.seen
    is_kept = not (seen.setup.workload.can_replay or seen.settings.restarts_workers)
    if not (is_kept and seen.saw_whole_epoch and seen.setup.job.epochs > 1):
        return
    request = RunEpoch(seen.settings, epochs.next_epoch, ShortEpoch(1), without_steps=True)
    if not epochs.start_only(request).batches:
        seen.is_used_up = True
        yield Provisional(used_up(), Unless.LOOP_RENEWS_IT)


def start_epochs(epochs: EpochRunner, share_s: float) -> list[list[Fingerprint]]:
    """Run short epochs for about ``share_s``. Return the fingerprints of the first few."""
    context, settings, job, noted = epochs.context, epochs.seen.settings, epochs.seen.setup.job, []
    if settings.num_workers or (job.ranks > 1 and context.setup.workload.splits_itself):
        for epoch in range(1, min(NOTED_EPOCHS, job.epochs) + 1):
            context.log.doing(f"epoch {epoch}")
            request = noted_epoch(settings, epoch, min(share_s / 2, context.pace.max_comparison_s))
            noted.append(epochs.run_thinned(request).fingerprints)
        if context.setup.workload.can_replay and not any(one.seeded for one in noted[0]):
            # Reads are so slow that time ran out before those that can be compared.
            request = RunEpoch(settings, 1, MirroredEpoch(settings.num_workers, 0, 0))
            noted[0] += epochs.run_thinned(replace(request, mode=Mode.FINGERPRINT)).fingerprints
    order = ShortEpoch(max(1, settings.num_workers))
    while not epochs.seen.readings or _wants_another(epochs, share_s):
        epoch = epochs.next_epoch
        context.log.doing(f"epoch {epoch}")
        is_read = len(epochs.seen.readings) < PAUSES or epoch % _READ_EVERY == 0
        epochs.run_thinned(RunEpoch(settings, epoch, order, pauses=int(is_read)))
    return noted


def _wants_another(epochs: EpochRunner, share_s: float) -> bool:
    seen = epochs.seen
    readings, settings, host = seen.readings, seen.settings, seen.setup.host
    if seen.epoch_starts >= seen.setup.job.epochs - 1:  # the last one is the long epoch
        return False
    if seen.epoch_starts < _MIN_EPOCH_STARTS:
        return True
    first, last = readings[0].usage, readings[-1].usage
    elapsed_s = epochs.elapsed_s - epochs.longest_wait_s
    rise_bytes = last.host_bytes - first.host_bytes
    has_trend = len(readings) >= POINTS_FOR_A_TREND
    if not has_trend and (settings.persistent_workers or not settings.num_workers):
        has_room = last.peak_bytes + rise_bytes / max(1, len(readings) - 1) < host.allowed_bytes
        return has_room and elapsed_s < _TREND_OVERRUN * share_s
    many_files = last.files - first.files > (host.open_files or math.inf) / 4
    much_memory = rise_bytes > leak_allowed_bytes(seen.setup.limits, first.peak_bytes) / 2
    return elapsed_s < share_s and not (has_trend and (many_files or much_memory))


class LongEpoch:
    """With ``full``, it reads on after a bad sample, so as to list them all."""

    def __init__(self, epochs: EpochRunner, full: bool) -> None:
        self._context, self._epochs, self._full = epochs.context, epochs, full
        self._settings, self._workload = epochs.seen.settings, epochs.seen.setup.workload
        self._skips_bad_samples = full and self._workload.can_replay
        self.number = 0
        self.fingerprints: list[Fingerprint] = []  # of a stream that workers split

    def can_skip(self, cause: Cause) -> bool:
        return self._skips_bad_samples and cause.is_about_a_sample

    def order(self) -> UnreadBatches | DistinctSamples:
        """Thin it too, unless shapes vary: a batch of fewer samples would then be smaller."""
        workload, size = self._workload, self._settings.batch_size
        if self._full and workload.population:
            return DistinctSamples()
        if not workload.has_length:
            batches = self._context.setup.job.steps_per_epoch
        elif workload.length and size:
            batches = math.ceil(workload.length / size)
        else:
            batches = workload.batches
        reads, may_thin = self._epochs.reads_per_batch, not self._epochs.seen.shapes_vary
        if self._full or not (may_thin and batches and reads and workload.length):
            return UnreadBatches(batches)
        reads = min(_MORE_READS * reads, size or reads)
        whole = min(batches, max(1, self._settings.num_workers))
        left = max(0, workload.length - whole * (size or 1))
        return UnreadBatches(whole + math.ceil(left / reads), reads_per_batch=reads)

    def run(self, allowance_s: float) -> Results:
        self._context.log.doing("reading every sample" if self._full else "reading samples")
        request = self._request(allowance_s)
        while request.order.batches != 0:
            try:
                answer = self._epochs.run_long_epoch(request)
            except RequestCutShort as cut:
                yield from self._bad_samples(cut.so_far)
                raise
            except TrialFailed as failed:
                yield from self._bad_samples(failed.so_far)
                if not (rest := self._rest(request.order, failed)):
                    self._epochs.add_readings(failed.so_far, is_new=True)  # growth may explain it
                    raise
                yield failed.cause
                request = replace(request, order=rest)
            else:
                self.number, self.fingerprints = request.epoch, answer.fingerprints
                noted = {tuple(one.fields.items()) for one in answer.fingerprints if not one.rank}
                self._epochs.seen.distinct_samples = len(noted)
                yield from self._bad_samples(answer)
                yield from _straggler(answer.replies)
                if any(one.outlasting_batches for one in answer.replies):
                    batches = [one.batches + one.outlasting_batches for one in answer.replies]
                    yield from check_evenness(self._epochs.seen, batches)
                return

    def _request(self, allowance_s: float) -> RunEpoch:
        order, workers = self.order(), self._settings.num_workers
        mode = Mode.TOLERANT if self._skips_bad_samples else Mode.PLAIN
        if self._workload.splits_itself and workers > 1 and isinstance(order, UnreadBatches):
            # Fingerprint a stream's samples, in case it is short enough to compare whole.
            order, mode = replace(order, noted_reads=2 * NOTED_SAMPLES // workers), Mode.FINGERPRINT
        latest_s = _BUDGET_SHARE * self._context.budget.left_s
        max_s = latest_s if self._full else min(allowance_s, latest_s)
        request = self._epochs.long_request(order, max_s, _STEP_SHARE)
        return replace(request, mode=mode, overrun_s=min(max_s, latest_s - max_s))

    def _rest(self, order: Order, failed: TrialFailed) -> Order | None:
        """Return the rest of the epoch after a sample that killed or hung a process, if any."""
        index, done = failed.cause.index, failed.so_far.delivered_batches
        assert isinstance(order, UnreadBatches | DistinctSamples)
        if not self.can_skip(failed.cause) or index is None or index in order.skip:
            return None
        if isinstance(order, DistinctSamples):
            return DistinctSamples(order.skip | {index})
        start = order.start + done * (self._settings.batch_size or 1)
        return UnreadBatches(order.batches and order.batches - done, start, order.skip | {index})

    def _bad_samples(self, answer: Answer[Any]) -> Iterator[Cause]:
        if self._skips_bad_samples:
            when = Circumstances(self._context.setup, self._settings, epoch=1)
            yield from (bad_sample(note, when) for note in answer.bad_samples if not note.odd_label)


def _straggler(by_rank: Sequence[EpochReport]) -> Iterator[Cause]:
    """Name the rank whose data comes late, and so holds up all the others."""
    if len(by_rank) < 2 or by_rank[0].batches < _MIN_BATCHES_TO_STRAGGLE:
        return
    waits = [report.wait_share for report in by_rank]
    rank = waits.index(max(waits))
    usual = statistics.median(waits[:rank] + waits[rank + 1 :])
    if waits[rank] >= max(usual + _STRAGGLING_SHARE, 2 * usual):
        yield Cause(
            "straggler",
            f"Rank {rank} waits for its data {waits[rank]:.0%} of the time, and the others "
            f"{usual:.0%}. The slowest rank sets the pace of all.",
            "Look at that rank's storage, its cores and the size of its samples.",
            severity="warning",
            rank=rank,
        )
