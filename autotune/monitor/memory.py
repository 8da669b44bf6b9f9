"""The memory and descriptors of a process tree."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from autotune.core.finding import OverMemory
from autotune.core.resources import Usage
from autotune.core.units import GIB
from autotune.monitor.limits import free_bytes
from autotune.monitor.processes import WORKER_NAME, named_shm_files, tree_pids
from autotune.monitor.system import system
from autotune.monitor.system.portable import Pages, Resident
from autotune.wire.heartbeat import ProcessState

_EXACT_CPU_SHARE = 0.003  # of one core, that exact readings may take, unless the limit is near
_CULPRIT_SHARE = 0.25  # of the limit: a read that adds this much is named as the cause
_MAX_LIBRARY_BYTES = GIB


class TreeMemory:
    """Reads a process tree's usage. Exact readings are slow, so cheap ones fill the gaps."""

    def __init__(self, root_pid: int, helper_pids: Collection[int], limit_bytes: int) -> None:
        self._root_pid, self._helper_pids, self._limit_bytes = root_pid, helper_pids, limit_bytes
        self._library_bytes = 0
        self._heaps: dict[int, int] = {}
        self._private_heaps: dict[int, int] = {}  # what each frees if it ends
        self._next_exact_at = self._next_shm_at = 0.0
        self._first_heaps: dict[int, int] = {}
        self._helper_heaps: dict[int, tuple[int, int]] = {}  # the first and the latest
        # Where shared pages would count once in each process, go by what was free at the start.
        self._room_bytes = None
        if system.hides_sharing():
            heaps = (heap for heap, _ in _residents(tree_pids(root_pid)).values())
            self._room_bytes = free_bytes() + max(heaps)
        self.pinned_bytes = self.queued_bytes = 0  # as the ranks have told them
        self.latest = self.peak = Usage()

    def count_libraries(self) -> None:
        """Count the files mapped so far as libraries. The kernel can drop data mapped later."""
        pids = tree_pids(self._root_pid)
        # Count them in full: their PSS would shrink whenever another program also loads torch.
        mapped_bytes = max(map(system.mapped_file_bytes, pids), default=0)
        self._library_bytes = min(mapped_bytes, _MAX_LIBRARY_BYTES)

    def read(self, processes: Sequence[ProcessState]) -> Usage:
        started = time.monotonic()
        pids = tree_pids(self._root_pid)
        memory, cheap = {pid: system.pages(pid) for pid in pids}, _residents(pids)
        trainers, workers = _pids_by_role([one for one in processes if one.pid in memory])

        def total(field: str, among: Collection[int] = pids) -> int:
            return sum(getattr(memory.get(pid) or Pages(), field) for pid in among)

        heap_bytes = total("heap_share_bytes") - total("private_bytes", self._helper_pids)
        shm_bytes, shm_is_unread = _shm_bytes(pids)
        queued_bytes = max(shm_bytes, self.queued_bytes) if shm_is_unread else shm_bytes
        # Take the larger, not the sum: pinned memory and mapped batches are shared pages too.
        shared_bytes = max(total("shm_share_bytes"), queued_bytes + self.pinned_bytes)
        trainer_bytes = total("heap_bytes", trainers)
        others = set(pids) - {*trainers, *workers, *self._helper_pids}
        helpers = [pid for pid in others if system.name(pid) != WORKER_NAME]
        heaps = {pid: total("heap_bytes", [pid]) for pid in helpers}
        first = {pid: heap for pid, (heap, _) in self._helper_heaps.items()}
        self._helper_heaps = {pid: (first.get(pid, heap), heap) for pid, heap in heaps.items()}
        worker_bytes = heap_bytes - trainer_bytes - total("private_bytes", helpers)
        worker_bytes = max(0, worker_bytes) if workers else 0
        if self._room_bytes:
            largest = max(heap for heap, _ in cheap.values())
            heap_bytes = min(heap_bytes, max(largest, self._room_bytes - free_bytes() - shm_bytes))
            # Free memory moves with other programs, so look for leaks in each worker's own rise.
            self._first_heaps = {pid: self._first_heaps.get(pid, cheap[pid][0]) for pid in workers}
            worker_bytes = sum(max(0, cheap[pid][0] - n) for pid, n in self._first_heaps.items())
        of_other_loaders = [one.pid for one in processes if one.worker is not None and one.loader]
        self.latest = Usage(
            host_bytes=heap_bytes + shared_bytes + self._library_bytes,
            spike_bytes=_spike_bytes(cheap, trainers, workers),
            shm_bytes=shm_bytes,
            trainer_bytes=trainer_bytes,
            worker_bytes=worker_bytes,
            worker_mapped_bytes=total("heap_bytes", workers),
            helper_bytes=sum(heaps.values()),
            other_worker_bytes=total("heap_bytes", of_other_loaders),
            host_is_unread=None in memory.values(),
            shm_is_unread=shm_is_unread,
        )
        self.latest = _with_files(self.latest, trainers, workers)
        self._heaps = {pid: heap for pid, (heap, _) in cheap.items()}
        self._private_heaps = {
            pid: min(total("private_bytes", [pid]), total("heap_share_bytes", [pid]))
            for pid in workers
        }
        self._next_exact_at = started + (time.monotonic() - started) / _EXACT_CPU_SHARE
        self.peak = self.peak.highest(self.latest)
        return self.latest

    def growing_helper(self) -> int | None:
        """Return the helper process that has grown most, or the newest."""
        rises = {pid: latest - first for pid, (first, latest) in self._helper_heaps.items()}
        return max(rises, key=lambda pid: (rises[pid], pid), default=None)

    def _growth(
        self, processes: Sequence[ProcessState]
    ) -> tuple[dict[int, Resident], dict[int, int]]:
        """Return cheap readings, and what each heap has gained since the last exact one."""
        cheap = _residents({*self._heaps, *(one.pid for one in processes)})
        trainers = _pids_by_role(processes)[0]
        inherited = max((self._heaps.get(pid, 0) for pid in trainers), default=0)
        heaps = {pid: heap for pid, (heap, _) in cheap.items() if heap}
        before, new = dict(self._heaps), heaps.keys() - self._heaps.keys()
        commands = set(map(system.command, trainers)) if new else set()
        for pid in new:  # only a fork of a trainer, which has its command, shares its heap
            before[pid] = min(heaps[pid], inherited) if system.command(pid) in commands else 0
        ended = {pid: -n for pid, n in self._private_heaps.items() if pid not in heaps}
        return cheap, ended | {pid: heap - before[pid] for pid, heap in heaps.items()}

    def _read_shm(self) -> None:
        """Exact readings can be minutes apart, which is enough to fill a small /dev/shm."""
        started, pids = time.monotonic(), tree_pids(self._root_pid)
        shm_bytes, is_unread = _shm_bytes(pids)
        self.latest = replace(self.latest, shm_bytes=shm_bytes, shm_is_unread=is_unread)
        self._next_shm_at = started + (time.monotonic() - started) / _EXACT_CPU_SHARE

    def estimate(self, processes: Sequence[ProcessState]) -> Usage:
        """Return the last exact reading, brought up to date by cheap ones."""
        trainers, workers = _pids_by_role(processes)
        if time.monotonic() >= self._next_exact_at or not self._heaps.keys() >= set(trainers):
            self.read(processes)
        elif time.monotonic() >= self._next_shm_at:
            self._read_shm()
        cheap, growth = self._growth(processes)
        return replace(
            _with_files(self.latest, trainers, workers),
            host_bytes=self.latest.host_bytes + sum(growth.values()),
            spike_bytes=0,
            trainer_bytes=sum(cheap[pid][0] for pid in trainers),
            workers=sum(bool(cheap[pid][0]) for pid in workers),
        )

    def own_bytes(self, processes: Sequence[ProcessState]) -> dict[int, int]:
        """Return what each living worker would free by ending."""
        cheap, growth = self._growth(processes)
        workers = (pid for pid in _pids_by_role(processes)[1] if cheap[pid][0])
        return {pid: self._private_heaps.get(pid, 0) + growth[pid] for pid in workers}

    def read_exactly_next(self) -> None:
        self._next_exact_at = 0.0

    def over_limit(self, processes: Sequence[ProcessState]) -> OverMemory | None:
        """Poll memory, and say if it is or has been over the limit."""
        cheap, growth = self._growth(processes)
        trainers, workers = _pids_by_role(processes)
        spike_bytes = _spike_bytes(cheap, trainers, workers)
        estimate = self.latest.host_bytes + sum(growth.values()) + spike_bytes
        if estimate > self._limit_bytes or time.monotonic() >= self._next_exact_at:
            self.read(processes)
        elif spike_bytes > self.latest.spike_bytes:  # its process may be gone by the next reading
            self.peak = self.peak.highest(Usage(host_bytes=estimate))
        if self.peak.peak_bytes <= self._limit_bytes:
            return None
        large_bytes = _CULPRIT_SHARE * self._limit_bytes
        culprits = (p for p in processes if p.loading and growth.get(p.pid, 0) > large_bytes)
        held_bytes = Counter[int]()
        for process in processes:
            held_bytes[process.rank] += sum(cheap[process.pid])
        heaviest = max(held_bytes, key=held_bytes.__getitem__, default=0)
        return OverMemory(self.peak.peak_bytes, self._limit_bytes, next(culprits, None), heaviest)


def _pids_by_role(processes: Sequence[ProcessState]) -> tuple[list[int], list[int]]:
    trainers = [one.pid for one in processes if one.worker is None]
    return trainers, [one.pid for one in processes if one.worker is not None]


def _spike_bytes(cheap: dict[int, Resident], trainers: list[int], workers: list[int]) -> int:
    """Return every trainer's spike plus the largest worker's, since these can coincide."""
    worst_worker = max((cheap[pid][1] for pid in workers), default=0)
    return sum(cheap[pid][1] for pid in trainers) + worst_worker


def _residents(pids: Collection[int]) -> dict[int, Resident]:
    """An unreadable process adds nothing here. The exact reading says that there is one."""
    return {pid: system.resident(pid) or Resident() for pid in pids}


def _with_files(usage: Usage, trainers: list[int], workers: list[int]) -> Usage:
    counts = {pid: system.descriptor_count(pid) for pid in (*trainers, *workers) if pid}
    return replace(
        usage,
        trainer_files=max((counts.get(pid) or 0 for pid in trainers), default=0),
        worker_files=max((counts.get(pid) or 0 for pid in workers), default=0),
        files_are_unread=None in counts.values(),
    )


def _shm_bytes(pids: Sequence[int]) -> tuple[int, bool]:
    """Add up open shared files, and say if some could not be read.

    Batches in flight show in no PSS and no directory listing.
    """
    open_files = [system.shared_files(pid) for pid in pids]
    sizes = {inode: size for shared in open_files for inode, size in (shared or {}).items()}
    for path in named_shm_files(pids, seen_by={*pids[1:2], *pids[-1:]}):
        with contextlib.suppress(OSError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values()), None in open_files
