"""One loader on all the ranks of this node: reading its meters, and telling it what to do."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from autotune.core.finding import loader_name
from autotune.monitor.system import system
from autotune.watch.adapting.controller import BatchTimes, Controller
from autotune.watch.adapting.room import LEAST_WORKER_BYTES, Cost, WorkerGrowth, queue_cost
from autotune.watch.trainers import TrainerReader
from autotune.wire.adapting import LoaderMeter, Metered
from autotune.wire.heartbeat import ProcessState
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import DEFAULT_PREFETCH

_WINDOW_S, _WINDOW_BATCHES, _WINDOW_ROUNDS = 0.9, 8, 2
_NOTICE_S, _DRAINED_BATCHES = 2.5, 4  # for each worker


class _Sums(NamedTuple):
    batches: int
    wait_ns: int
    work_ns: int
    trainer_cpu_ns: int
    loaded: int
    load_ns: int
    load_cpu_ns: int

    @classmethod
    def of(cls, meter: LoaderMeter) -> _Sums:
        workers = [(one.batches, one.load_ns, one.cpu_ns) for one in meter.by_worker if one.batches]
        loading = map(sum, zip((0, 0, 0), *workers, strict=True))
        return cls(meter.batches, meter.wait_ns, meter.work_ns, meter.trainer_cpu_ns, *loading)

    def since(self, earlier: _Sums) -> _Sums:
        return _Sums(*(now - then for now, then in zip(self, earlier, strict=True)))

    def window(self, meter: LoaderMeter) -> BatchTimes:
        per_batch_ns = 1e9 * self.batches
        wait_s, work_s = self.wait_ns / per_batch_ns, self.work_ns / per_batch_ns
        cpu_s = self.trainer_cpu_ns / per_batch_ns
        epoch_batches = meter.epoch_batches or meter.batches / max(1, meter.epochs)
        start_s = meter.epoch_start_ns / 1e9 / max(1, epoch_batches)
        if not (meter.workers and self.loaded):  # the trainer reads, and its CPU time has both
            return BatchTimes(
                wait_s, work_s, wait_s, min(wait_s, cpu_s), max(0, cpu_s - wait_s), start_s
            )
        load_s, load_cpu_s = (ns / 1e9 / self.loaded for ns in (self.load_ns, self.load_cpu_ns))
        return BatchTimes(wait_s, work_s, load_s, load_cpu_s, cpu_s, start_s)


class AdaptedLoader:
    """All ranks get the same number, since each step waits for the slowest."""

    def __init__(self, facts: Metered, trainer: TrainerReader, cpus: float) -> None:
        self.facts, self._uses = facts, trainer.loaders
        self.controller = Controller(facts.workers, cpus)
        self.meters: dict[TrainerReader, LoaderMeter] = {}
        self.told_workers = facts.workers  # as the user last heard
        self.why = ""  # of the change that is under way
        self.is_kept = self.has_been_renewed = False
        self.latest: BatchTimes | None = None
        self._starts: list[_Sums] = []
        self._is_warming_up = True
        self._first: dict[int, WorkerGrowth] = {}  # by PID
        self.rises: dict[int, WorkerGrowth] = {}
        self._gains_per_s = deque([0.0], maxlen=2)
        self._worker_bytes = self._new_worker_bytes = 0

    @property
    def use(self) -> LoaderUse:
        return self._uses[self.facts.loader]

    @property
    def name(self) -> str:
        return loader_name(self.use)

    def most(self, field: str) -> int:
        return max((int(getattr(one, field)) for one in self.meters.values()), default=0)

    def least(self, field: str) -> int:
        return min((int(getattr(one, field)) for one in self.meters.values()), default=0)

    def ask_for(self, workers: int) -> None:
        for meter in self.meters.values():
            meter.wanted_workers, meter.is_told = workers, True
        self.start_over()

    def has(self, workers: int) -> bool:
        return all(one.workers == workers for one in self.meters.values())

    def start_over(self) -> None:
        """The first window after a change still holds batches from before it."""
        self._starts, self._is_warming_up = [], True

    def next_window(self) -> BatchTimes | None:
        now = [_Sums.of(one) for one in self.meters.values()]
        if len(now) != len(self._starts):
            self._starts = now
            return None
        spans = [one.since(start) for one, start in zip(now, self._starts, strict=True)]
        meter, span = max(zip(self.meters.values(), spans, strict=True), key=lambda p: p[1].wait_ns)
        if self._is_warming_up:
            if span.batches >= max(1, meter.workers):
                self._starts, self._is_warming_up = now, False
            return None
        has_enough = span.batches >= max(_WINDOW_BATCHES, _WINDOW_ROUNDS * meter.workers)
        if not has_enough or span.wait_ns + span.work_ns < 1e9 * _WINDOW_S:
            return None
        self._starts, self.latest = now, span.window(meter)
        return self.latest

    def workers(self) -> Iterator[tuple[LoaderMeter, ProcessState]]:
        for trainer, meter in self.meters.items():
            for process in trainer.with_workers()[1:]:
                if process.loader == self.facts.loader and process.pid and not process.is_closing:
                    yield meter, process

    def weigh(self, own_bytes: dict[int, int], span_s: float) -> None:
        """Take in what each worker holds now, so long after the last time."""
        reading = (one.pid for _, one in self.workers() if one.reads and one.pid in own_bytes)
        now = {
            pid: WorkerGrowth(own_bytes[pid], system.descriptor_count(pid) or 0) for pid in reading
        }
        self._first = {pid: self._first.get(pid, held) for pid, held in now.items()}
        before, self.rises = self.rises, {}
        for pid, (host_bytes, files) in now.items():
            first = self._first[pid]
            self.rises[pid] = WorkerGrowth(host_bytes - first.host_bytes, files - first.files)
        if now:
            self._worker_bytes = max(one.host_bytes for one in now.values())
            self._new_worker_bytes = min(one.host_bytes for one in self._first.values())
        gains = (self.rises[pid].host_bytes - before[pid].host_bytes for pid in before.keys() & now)
        self._gains_per_s.append(max(0, sum(gains)) / max(span_s, 0.1))

    @property
    def coming_bytes(self) -> float:
        """What they will gain until an old one has left. One jump is no trend."""
        period_s = self.latest.period_s if self.latest else 0.0
        ahead_s = _NOTICE_S + _DRAINED_BATCHES * self.controller.workers * period_s
        return min(self._gains_per_s) * ahead_s

    @property
    def leaked_bytes(self) -> int:
        """What renewal will free, once it has come to that."""
        return sum(one.host_bytes for one in self.rises.values()) if self.has_been_renewed else 0

    @property
    def queue_cost(self) -> Cost:
        settings, batch = self.use.settings, (self.most("batch_bytes"), self.most("batch_tensors"))
        prefetch = settings.prefetch_factor or DEFAULT_PREFETCH
        return queue_cost(*batch, prefetch, settings.pin_memory, len(self.meters))

    @property
    def worker_cost(self) -> Cost:
        """Of one more on each rank. It will come to hold as much as the largest does now."""
        held_bytes = self._new_worker_bytes if self.has_been_renewed else self._worker_bytes
        held_bytes = max(LEAST_WORKER_BYTES, held_bytes, self.most("copied_bytes"))
        return self.queue_cost.plus(Cost(held_bytes), len(self.meters))

    @property
    def promised(self) -> Cost:
        """Return what it may yet take: full queues, and workers that are not running now."""
        running = min(self.controller.workers, len(self.rises) / max(1, len(self.meters)))
        to_come = Cost().plus(self.worker_cost, self.controller.workers - running)
        return to_come.plus(self.queue_cost, running)
