"""The CPUs and the threads that each trainer and worker really has."""

from collections.abc import Sequence

from autotune.core.resources import ProcessCpus
from autotune.monitor.system import system
from autotune.wire.heartbeat import Phase, ProcessState


def read_cpus(processes: Sequence[ProcessState]) -> tuple[ProcessCpus, ...]:
    """Leave out a loader's workers while any starts or ends: the rest could seem crowded."""
    workers = (one for one in processes if one.worker is not None)
    changing = {(one.rank, one.loader) for one in workers if not _is_settled(one)}
    return tuple(
        _read(one)
        for one in processes
        if one.worker is None or (one.rank, one.loader) not in changing
    )


def _is_settled(worker: ProcessState) -> bool:
    has_started = worker.pid and (worker.reads or worker.phase is Phase.IDLE)
    return bool(has_started) and not worker.is_closing and system.is_running(worker.pid)


def _read(process: ProcessState) -> ProcessCpus:
    cpus, threads = system.affinity(process.pid), system.thread_count(process.pid)
    return ProcessCpus(
        rank=process.rank,
        worker=process.worker,
        loader=process.loader,
        cpus=cpus,
        threads=threads or 0,
        job_cpus=process.job_cpus,
        fills_a_numa_node=bool(cpus) and any(one <= set(cpus or ()) for one in system.numa_nodes()),
    )
