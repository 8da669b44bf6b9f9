"""Workers whose CPU affinity leaves them fewer cores than the job has."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from autotune.core.answers import Setup
from autotune.core.finding import Cause, Origin
from autotune.core.record import SeenWorker
from autotune.core.resources import ProcessCpus, Reading
from autotune.core.units import counted
from autotune.wire.settings import Settings

_ENOUGH_SHARE = 0.75  # of the cores that they could use: a few may be kept for the trainer
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY")
_UNBOUND_VALUES = ("", "false", "none", "disabled")
_RESET = "call os.sched_setaffinity(0, cpus) in worker_init_fn, with all the job's CPUs."


@dataclass(frozen=True)
class Confinement:
    """Some workers together have only ``cpus``."""

    workers: int
    cpus: frozenset[int]
    job_cpus: int
    is_inherited: bool  # from their trainers
    rank: int | None  # if only one rank's are confined
    loader: int


def confinement(processes: Sequence[ProcessCpus], host_cpus: float) -> Confinement | None:
    """Return the case with most workers to a core, if there is any."""
    found = _confinements([one for one in processes if one.cpus], host_cpus)
    return max(found, key=lambda one: one.workers / len(one.cpus), default=None)


def _confinements(processes: Sequence[ProcessCpus], host_cpus: float) -> Iterator[Confinement]:
    trainers = {one.rank: one for one in processes if one.worker is None}
    job_cpus = min([math.floor(host_cpus), *(n.job_cpus for n in trainers.values() if n.job_cpus)])
    # Loaders that one line builds have one number, but their workers do not work at once.
    distinct = {(one.loader, one.rank, one.worker): one for one in processes}.values()
    workers = sorted((one for one in distinct if one.worker is not None), key=_loader_and_rank)
    for loader, of_loader in groupby(workers, lambda one: one.loader):
        by_rank = {rank: list(group) for rank, group in groupby(of_loader, lambda one: one.rank)}
        groups: dict[int | None, list[ProcessCpus]] = {}
        if len(by_rank) > 1:
            groups[None] = [one for group in by_rank.values() for one in group]
        # A rank that is bound to a NUMA node is meant to be, unless all ranks crowd onto one.
        groups |= {n: its for n, its in by_rank.items() if not its[0].fills_a_numa_node}
        for rank, group in groups.items():
            cpus = frozenset(cpu for one in group for cpu in one.cpus or ())
            share = job_cpus * len({one.rank for one in group}) // max(1, len(trainers))
            if len(cpus) < _ENOUGH_SHARE * min(len(group), share):
                is_inherited = all(_is_inherited(one, trainers.get(one.rank)) for one in group)
                named = rank if len(trainers) > 1 else None
                yield Confinement(len(group), cpus, job_cpus, is_inherited, named, loader)


def _loader_and_rank(process: ProcessCpus) -> tuple[int, int]:
    return process.loader, process.rank


def _is_inherited(worker: ProcessCpus, trainer: ProcessCpus | None) -> bool:
    return bool(trainer and trainer.cpus == worker.cpus)


def cpu_list(cpus: Sequence[int] | frozenset[int]) -> str:
    """Return them as taskset writes them, such as 0-3,8."""
    runs = groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{one[0]}-{one[-1]}" if one[1:] else str(one[0]) for one in spans)


def confined(found: Confinement, setup: Setup) -> Cause:
    whose = "" if found.rank is None else f" of rank {found.rank}"
    whose += " of another loader" if found.loader else ""
    what = (
        f"The {found.workers} workers{whose} share {counted(len(found.cpus), 'core')}, of the "
        f"job's {found.job_cpus}: their CPU affinity allows only CPU {cpu_list(found.cpus)}."
    )
    location = None
    if not found.is_inherited:
        what += " It was set in the worker, by worker_init_fn or by code that the dataset runs."
        advice = f"Give each worker a core of its own, or remove that call. Or else {_RESET}"
        if setup.workloads and not found.loader:
            location = setup.workload.worker_init_location
    elif variables := " and ".join(_binding_variables()):
        what += f" They inherit it from the trainer, which OpenMP binds if {variables} is set."
        advice = f"Unset {variables}, or {_RESET}"
    else:
        what += " They inherit it from the trainer, where an import or the script has set it."
        advice = (
            "Look for os.sched_setaffinity, for OMP_PROC_BIND, KMP_AFFINITY or GOMP_CPU_AFFINITY, "
            f"or for the import after which os.sched_getaffinity(0) shrinks. Or {_RESET}"
        )
    return Cause(
        "oversubscription",
        what,
        advice,
        severity="warning",
        origin=Origin.WORKERS,
        location=location,
        rank=found.rank,
    )


def _binding_variables() -> list[str]:
    values = {name: os.environ.get(name, "").lower() for name in _BINDING_VARIABLES}
    return [name for name, value in values.items() if value not in _UNBOUND_VALUES]


class CpuLog:
    """What the workers of all trials had, or those of a real run."""

    def __init__(self) -> None:
        self._workers: dict[Settings | None, list[ProcessCpus]] = {}  # of the tuned loader
        self.confinement: Confinement | None = None

    def add(self, settings: Settings | None, readings: Sequence[Reading], setup: Setup) -> None:
        for processes in (reading.cpus for reading in readings):
            workers = [one for one in processes if one.worker is not None and not one.loader]
            if len(workers) >= len(self._workers.get(settings, ())):
                self._workers[settings] = workers
            found, known = confinement(processes, setup.host.cpus), self.confinement
            if found and (not known or found.workers > known.workers):
                self.confinement = found

    def workers(self, settings: Settings | None) -> list[SeenWorker] | None:
        return [
            SeenWorker(
                rank=one.rank,
                worker=one.worker or 0,
                cpus=cpu_list(one.cpus) if one.cpus else None,
                threads=one.threads,
            )
            for one in self._workers.get(settings, ())
        ] or None

    def cause(self, setup: Setup) -> Cause | None:
        return confined(self.confinement, setup) if self.confinement else None
