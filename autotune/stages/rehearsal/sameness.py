"""Whether workers deliver what the trainer would, and which settings that is not shown for."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace

from autotune.core.answers import TrialFailed
from autotune.core.finding import errors_in
from autotune.core.sameness import Doubt, Keep
from autotune.stages.context import Context
from autotune.stages.rehearsal.data import GROWING_EPOCH, DataCheck, StreamCheck
from autotune.stages.rehearsal.epochs import Result, Results, Skipped, causes_in
from autotune.stages.rehearsal.shares import FIRST_READS, ShareCheck
from autotune.stages.rehearsal.worker_state import NewWorkers, WorkerStateCheck, resumed
from autotune.wire.delivery import WorkerRole, differ
from autotune.wire.replies import Fingerprint, Workload
from autotune.wire.settings import Settings


def known_doubts(workload: Workload) -> Iterator[Doubt]:
    """Yield those that need no rehearsal."""
    if workload.resumes_by:
        yield resumed(workload.resumes_by)
    if workload.script and workload.script.has_inner_loader:
        yield Doubt(Keep.READER_KIND, "the dataset reads from a loader of its own")
    if workload.own_settings and workload.samples_per_worker:
        yield Doubt(Keep.WORKER_COUNT, GROWING_EPOCH)


class SamenessCheck:
    """``noted`` holds the workers' fingerprints of two epochs. Workers took ``start_s`` to start.

    It must begin in a process that has read nothing, since it forks workers before it reads.
    """

    def __init__(
        self,
        context: Context,
        settings: Settings,
        noted: list[list[Fingerprint]],
        read_s: float,
        start_s: float,
    ) -> None:
        self._context, self._settings = context, settings
        self._workers = NewWorkers(context, settings, start_s)
        self.data = DataCheck(context, settings, noted, read_s)
        self.state: WorkerStateCheck | None = None

    def run(self, whole: StreamCheck | None = None, whole_s: float = math.inf) -> Results:
        """``whole`` compares a whole epoch of a stream, which proves more than any part of it."""
        of_shares: list[Result] = []
        if self._settings.num_workers:
            of_shares = yield from self._in_new_workers(is_short=bool(whole and whole.is_possible))
        self._context.log.doing("comparing with a run without workers")
        try:
            found = list(self.data.run(self.state))
            yield from found
            if errors_in(causes_in(found)):
                return
            if whole:
                yield from whole.run(whole_s)
        except TrialFailed as failed:
            reason = failed.cause.finding().message
            yield Skipped(f"comparing data: reading without workers failed. {reason}")
        is_indexed = self._context.setup.workload.can_replay
        if is_indexed and self._settings.num_workers and not self.data.samples_compared:
            yield from self._by_keys()
        if not (whole and whole.is_done):
            yield from of_shares

    def _by_keys(self) -> Results:
        """Where a sampler gives names or lists and not indices, new workers read the same ones."""
        roles = [WorkerRole(), WorkerRole(), WorkerRole(num_workers=0)]
        first, again, in_trainer = self._workers.read(roles)
        if not (first and again and in_trainer and first.samples):
            yield Skipped("comparing data: no sample was read both with and without workers")
            yield Doubt(Keep.READER_COUNT, "no sample could be compared with and without workers")
            return
        self.data.samples_compared = min(len(one.samples) for one in (first, again, in_trainer))
        if first.code.holds_open_file:
            yield Doubt(Keep.READER_COUNT, "the dataset holds an open file, which workers share")
        if differ(first, again, in_trainer):
            yield Doubt(Keep.READER_KIND, "its samples differ with and without workers")

    def _in_new_workers(self, is_short: bool) -> Generator[Result, None, list[Result]]:
        """Yield what workers change in the dataset, and return whether they share out a stream."""
        workload, count = self._context.setup.workload, self._settings.num_workers
        own_count = workload.own_settings.num_workers if workload.own_settings else 0
        self._context.log.doing("looking at what workers change in the dataset")
        has_shares = workload.splits_itself and max(count, own_count) > 1
        role = WorkerRole(0, max(2, count) if has_shares else count)
        if has_shares:
            first, second = self._workers.read([role, replace(role, id=1)], FIRST_READS)
        else:
            (first,) = self._workers.read([role])
        self.state = WorkerStateCheck(self._workers, role, first)
        yield from self.state.run()
        if not has_shares:
            return []
        return list(ShareCheck(self._workers, role, first, second).run(follows_up=not is_short))
