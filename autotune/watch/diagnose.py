"""`dltune diagnose`: observe a running job until it is seen to advance, or for the hang timeout."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from autotune.core.answers import Answer, Setup
from autotune.core.finding import Cause, Death, Stall, Symptom
from autotune.core.job import Job
from autotune.core.record import Limits, Measured, Record, SeenProcess
from autotune.core.units import format_duration
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import diagnose
from autotune.findings.stalls import ranks_wait
from autotune.monitor.limits import read_host
from autotune.monitor.memory import TreeMemory
from autotune.monitor.stalls import is_bystander, spinning_or_blocked
from autotune.monitor.system import system
from autotune.watch.job_reader import JobReader, Snapshot, roles_of
from autotune.wire.frames import format_stack, user_location
from autotune.wire.heartbeat import Phase, ProcessState

_LEAST_CPU_S, _BUSY_SHARE = 0.03, 0.01  # a process that uses less of either is idle
_IDLE_WAKES, _IDLE_WAKES_PER_S = 3, 0.6  # a loader that waits wakes every 5 s
DEFAULT_WATCH_S = 10.0
_INTERVAL_S, _MIN_SNAPSHOTS = 0.7, 5
_UPGRADE_PY_SPY = "py-spy could not read this Python. Try: pip install --upgrade py-spy"


def diagnose_job(pid: int, max_s: float) -> Record:
    reader, started = JobReader(), time.monotonic()
    roles, ranks = _observe(pid, reader, max_s)
    is_advancing, host = _is_advancing(ranks), read_host(None)
    setup = Setup(Job(nproc_per_node=len(ranks)), host)
    causes = [] if is_advancing else _causes(ranks, Circumstances(setup))
    usage = TreeMemory(pid, (), host.total_bytes).read(roles)
    span_s, skipped = time.monotonic() - started, usage.not_checked()
    if reader.why_no_stacks or not any(one.trainer.last.frames for one in ranks):
        skipped.insert(0, f"lines and samples: {reader.why_no_stacks or _UPGRADE_PY_SPY}")
    span = format_duration(span_s)
    note = f"It was observed for {span}. If a batch takes longer, raise --hang-timeout."
    if is_advancing:
        note = "A trainer is working. An endless loop outside the loader looks the same."
    return Record(
        command="diagnose",
        status="ok" if is_advancing else "unsafe",
        machine=setup.machine,
        measured=Measured(**replace(usage, spike_bytes=0).figures()),
        limits=Limits(
            host_bytes=host.total_bytes,
            shm_bytes=host.shm_total_bytes,
            open_files=system.descriptor_limit(roles[0].pid),
        ),
        findings=[cause.finding() for cause in causes],
        processes=[_described(one, r) for r in ranks for one in (r.trainer, *r.workers)],
        skipped_checks=skipped,
        notes=[note],
        duration_s=round(span_s, 1),
    )


def _observe(pid: int, reader: JobReader, max_s: float) -> tuple[list[ProcessState], list[Rank]]:
    """Return the job's processes as they were last seen, and what each rank did."""
    snapshots: dict[int, list[Snapshot]] = defaultdict(list)
    started, rounds = time.monotonic(), 0
    while True:
        roles, rounds, by_rank = roles_of(pid), rounds + 1, defaultdict(list)
        has_enough = rounds >= _MIN_SNAPSHOTS
        is_last = has_enough and time.monotonic() - started >= max_s
        for one in roles:  # a worker's stack matters only at the end, and there may be many
            snapshots[one.pid].append(reader.snapshot(one, one.worker is None or is_last))
            # Leave out the first, since a job that has just hung still empties its queues.
            since_first = snapshots[one.pid][1:] or snapshots[one.pid]
            span_s = time.monotonic() - started - _INTERVAL_S
            by_rank[one.rank].append(Observed(since_first, span_s))
        ranks = [Rank(*observed) for observed in by_rank.values()]
        if is_last or (has_enough and _is_advancing(ranks)):
            return roles, ranks
        time.sleep(_INTERVAL_S)


class Observed:
    """What one process did over ``span_s``, by its snapshots."""

    def __init__(self, snapshots: Sequence[Snapshot], span_s: float) -> None:
        first, now, with_stacks = snapshots[0], snapshots[-1], [s for s in snapshots if s.frames]
        self.last = with_stacks[-1] if with_stacks else now
        self.span_s, self.dead_workers = span_s, now.dead_workers
        cpu_s, reads = now.cpu_s - first.cpu_s, [one.fetching for one in with_stacks]
        wakes_often = now.sleeps - first.sleeps > _IDLE_WAKES + _IDLE_WAKES_PER_S * span_s
        is_active = wakes_often or cpu_s > max(_LEAST_CPU_S, _BUSY_SHARE * span_s)
        self.is_in_one_read = len(reads) > 1 and len(set(reads)) == 1 and reads[0] is not None
        self.is_working = is_active and not self.is_in_one_read
        calls = [[frame.function for frame in one.frames] for one in with_stacks]
        self.waits_for_a_batch = bool(calls) and all("_get_data" in one for one in calls)
        self.state = spinning_or_blocked(cpu_s, span_s, now.is_runnable)
        if now.is_stopped or now.is_reading_input:
            self.state = "stopped" if now.is_stopped else "waiting for input"
        elif all(one.is_deadlocked for one in snapshots):
            self.state = "deadlocked"
        awaits_request = "poll" in now.kernel_wait or not now.kernel_wait
        if calls:
            awaits_request = ("_worker_loop", "get") in pairwise(calls[-1])
        self.is_idle_worker = awaits_request and self.state == "blocked" and not is_active


class Rank:
    def __init__(self, trainer: Observed, *workers: Observed) -> None:
        self.trainer, self.workers = trainer, workers
        is_blocked = trainer.state == "blocked" and not trainer.is_working
        may_wait = is_blocked and (trainer.waits_for_a_batch or not trainer.last.frames)
        # Streams may read for long, so workers that are busy count too.
        awaited = [one for one in workers if may_wait and not one.is_idle_worker]
        self.held_up_by = sorted(awaited, key=lambda one: one.state == "blocked")
        is_starved = trainer.waits_for_a_batch and not trainer.is_working
        self.has_stuck_loader = bool(awaited) or trainer.is_in_one_read or is_starved


def _is_advancing(ranks: Sequence[Rank]) -> bool:
    """A rank that waits for another may well spin, so one stuck loader outweighs all movement."""
    is_stuck = any(one.has_stuck_loader or one.trainer.state == "stopped" for one in ranks)
    return not is_stuck and any(one.trainer.is_working for one in ranks)


def _causes(ranks: Sequence[Rank], when: Circumstances) -> list[Cause]:
    """Return why a job does not advance: dead workers, then stuck loaders, then trainers."""
    deaths = [
        Death(ProcessState(number, len(rank.workers), pid, Phase.UNKNOWN), status, ())
        for number, rank in enumerate(ranks)
        for pid, status in rank.trainer.dead_workers.items()
        if status
    ]
    stalls = _stalls(ranks)
    culprits = [one for one in stalls if len(ranks) == 1 or not is_bystander(one)]
    if stalls and not (deaths or culprits):
        return [ranks_wait(stalls, [], None, when)]
    symptoms: list[Symptom] = [*deaths, *culprits]
    return [diagnose(Answer([], symptom=one), when) for one in symptoms]


def _stalls(ranks: Sequence[Rank]) -> list[Stall]:
    found = []
    for rank in sorted(ranks, key=lambda one: not one.has_stuck_loader):
        culprit = next(iter(rank.held_up_by), rank.trainer)
        last = culprit.last
        phase = Phase.WAITING if culprit.waits_for_a_batch else Phase.UNKNOWN
        phase = Phase.READING if last.fetching else phase
        process = replace(last.process, phase=phase, index=last.index)
        if not culprit.is_working or culprit is not rank.trainer:
            found.append(Stall(process, culprit.state, culprit.span_s, last.frames))
    return found


def _described(one: Observed, rank: Rank) -> SeenProcess:
    last, is_trainer = one.last, one is rank.trainer
    is_idle = not is_trainer and one.is_idle_worker
    waits_for = rank.held_up_by if is_trainer else []
    state: str = "working" if one.is_working else one.state
    if waits_for or (one.waits_for_a_batch and not one.is_working):
        state = "waiting for a batch"
    elif is_idle:
        state, waits_for = "idle", [rank.trainer]
    elif not (last.frames or one.is_working) and last.kernel_wait:
        state += f" in {last.kernel_wait}"
    return SeenProcess(
        pid=last.process.pid,
        role="trainer" if is_trainer else "worker",
        state=state,
        waits_for=[other.last.process.pid for other in waits_for],
        location=None if is_idle else user_location(last.frames),
        index=last.index,
        stack=format_stack(last.frames) or None,
        heap_bytes=last.heap_bytes,
        open_files=last.open_files,
        threads=last.threads,
    )
