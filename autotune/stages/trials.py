"""Measuring one choice of settings."""

import statistics
from dataclasses import replace
from typing import NamedTuple

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import LoopNotHeld
from autotune.stages.context import Context
from autotune.tune import estimates
from autotune.tune.estimates import Measurement
from autotune.wire.replies import Timing
from autotune.wire.requests import Measure, ReplyT, Request, RunEpoch, TimedBatches
from autotune.wire.settings import Settings

_MAX_LOADS = 256


class Window(NamedTuple):
    min_s: float
    max_s: float


def empty_epoch(settings: Settings) -> LoopNotHeld:
    return LoopNotHeld(
        f"An epoch delivered no batch, with {settings}.",
        "Check that the dataset is not empty, that a stream can be read more than once, and that "
        "drop_last leaves a batch.",
    )


class Trials:
    """Measures settings, each time on unread samples. The first ``position`` have been read."""

    def __init__(self, context: Context, position: int = 0, warm_whole: bool = False) -> None:
        self._context, self._position, self._warm_whole = context, position, warm_whole
        self.seen_epoch_samples: int | None = None  # once an epoch of unknown length has ended

    def measure(
        self,
        settings: Settings,
        window: Window,
        prune_below: float = 0.0,
        from_cold: bool = False,
        burst_batches: float = 0.0,
    ) -> Measurement:
        """Raises ``TrialFailed`` only for a failure that no earlier trial can have caused."""
        log, budget = self._context.log, self._context.budget
        log.doing(str(settings))
        started_s, per_rank = budget.elapsed_s, prune_below / self._context.setup.job.ranks
        taken: list[Measurement] = []
        while True:
            began_s = budget.elapsed_s
            how = (self._warm_whole, from_cold, self.keeps_workers(settings))
            request = Measure(settings, self._position, *window, per_rank, *how)
            request = replace(request, burst_batches=burst_batches)
            try:
                measurement = self._measurement(request, self._run_with_retry(request))
            except TrialFailed as failed:
                log.add_trial(settings, failed.cause, None, budget.elapsed_s - started_s)
                raise
            taken.append(measurement)
            if not measurement.is_disturbed:
                self._context.retakes.was_quiet()
                break
            # Settings that are far slower than the best have lost, neighbour or not.
            has_lost = measurement.samples_per_s < prune_below / 2
            if has_lost or taken[1:] or not self._context.may_retake(budget.elapsed_s - began_s):
                break
            log.doing(f"{settings}, again")
        best = max(taken, key=lambda one: (not one.is_disturbed, one.samples_per_s))
        return replace(best, duration_s=budget.elapsed_s - started_s)

    def keeps_workers(self, settings: Settings) -> bool:
        """Whether a rerun that follows at once needs no new workers. Spawning takes seconds."""
        return settings.persistent_workers and not self._context.setup.forks(settings)

    def take_unread(self, samples: int) -> int:
        """Reserve samples that no trial has read, and return their position in the order."""
        self._position += samples
        return self._position - samples

    def scout(self, settings: Settings) -> float | None:
        """Return how long a sample takes while all the workers read, without making a batch."""
        self._context.log.doing(f"timing reads in {settings.num_workers} workers")
        start = self.take_unread(settings.num_workers * (settings.batch_size or 1))
        order = TimedBatches(start, settings.num_workers, self._context.pace.scouting_s)
        try:
            answer = self._run_with_retry(RunEpoch(settings, 1, order, without_steps=True))
        except TrialFailed as failed:
            self._context.log.add_trial(settings, failed.cause)
            raise
        # Take the median: a rare slow read delays one worker, and thrashing delays them all.
        times_s = [load.wall_s / load.samples for load in answer.loads]
        return statistics.median(times_s) if times_s else None

    def _run_with_retry(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        try:
            return self._context.runner.run(request)
        except TrialFailed as failed:
            if failed.in_fresh_process or failed.cause.is_about_a_sample:
                raise
        return self._context.runner.run(request)

    def _measurement(self, request: Measure, answer: Answer[Timing]) -> Measurement:
        setup, settings, timing = self._context.setup, request.settings, answer.reply
        self._context.odd_labels.add(settings, answer)
        self._context.cpus.add(settings, answer.readings, setup)
        if not (samples := timing.round_ends[-1][0]):
            raise empty_epoch(settings)
        read_batches = timing.batches + 2 * settings.queued_batches + 1
        self._position += read_batches * (settings.batch_size or 1)
        if timing.complete and not setup.workload.has_length:
            self.seen_epoch_samples = min(samples, self.seen_epoch_samples or samples)
        known = estimates.epoch_samples(setup.job, setup.workload, samples / timing.batches)
        epoch_samples = known or self.seen_epoch_samples or estimates.ASSUMED_EPOCH_SAMPLES
        by_rank = [estimates.from_timing(settings, one, epoch_samples) for one in answer.replies]
        restart_share, start_s = by_rank[0].restart_share, by_rank[0].start_s
        if request.from_cold:  # what the first batch took beyond its loading
            load_s = min((load.wall_s for load in answer.loads), default=0.0)
            start_s = max(0.0, timing.first_batch_s - load_s)
            restart_share += start_s * by_rank[0].samples_per_s / epoch_samples
        return replace(
            by_rank[0],
            restart_share=restart_share,
            start_s=start_s,
            kept_workers=request.keeps_workers,
            samples_per_s=sum(one.samples_per_s for one in by_rank),
            wait_share=max(one.wait_share for one in by_rank),
            starved_share=min(1.0, sum(one.starved_share for one in by_rank)),
            device_utilization=answer.device_utilization,
            worker_bytes=answer.readings[-1].usage.worker_bytes,
            loads=tuple(answer.loads[:: 1 + len(answer.loads) // _MAX_LOADS]),
            is_disturbed=answer.is_disturbed,
        )
