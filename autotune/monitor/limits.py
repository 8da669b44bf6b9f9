"""What this machine, container or job allows."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from autotune.core.units import MIB
from autotune.core.usage import Host, Scheduler
from autotune.monitor import procfs
from autotune.monitor.cgroups import Cgroups

SHM = Path("/dev/shm")
_USABLE_SHARE = 0.9


def read_host(
    max_memory_bytes: int | None,
    cgroups: Cgroups = Cgroups(),  # noqa: B008  (frozen)
    environ: Mapping[str, str] = os.environ,
) -> Host:
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    slurm_cpus = _whole(environ, "SLURM_CPUS_PER_TASK")
    cpus = min(affinity, slurm_cpus or affinity, *cgroups.cpu_quotas())
    memory = psutil.virtual_memory()
    limits = [(memory.total, memory.available), *cgroups.memory()]
    if slurm_bytes := _slurm_memory_bytes(environ, slurm_cpus):
        limits.append((slurm_bytes, slurm_bytes))
    usable_bytes = min(free for _, free in limits)
    shm = shutil.disk_usage(SHM) if SHM.is_dir() else None
    return Host(
        cpus=cpus,
        total_bytes=min(total for total, _ in limits),
        allowed_bytes=min(max_memory_bytes or usable_bytes, int(usable_bytes * _USABLE_SHARE)),
        shm_total_bytes=shm.total if shm and shm.total else None,
        shm_free_bytes=shm.free if shm and shm.total else None,
        open_files=_open_file_limit(),
        scheduler=_scheduler(environ, cgroups.root),
    )


def _scheduler(environ: Mapping[str, str], root: Path) -> Scheduler | None:
    if "SLURM_JOB_ID" in environ or "SLURM_CPUS_PER_TASK" in environ:
        return "slurm"
    if "KUBERNETES_SERVICE_HOST" in environ:
        return "kubernetes"
    marks = (root / ".dockerenv", root / "run/.containerenv")  # Podman takes Docker's flags
    return "docker" if any(map(os.path.exists, marks)) else None


def free_bytes(cgroups: Cgroups = Cgroups()) -> int:  # noqa: B008  (frozen)
    return min([psutil.virtual_memory().available, *(free for _, free in cgroups.memory())])


def _whole(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _slurm_memory_bytes(environ: Mapping[str, str], cpus_per_task: int | None) -> int:
    """Return Slurm's memory limit, which it states in MiB, or 0 for the whole node."""
    cpus = cpus_per_task or _whole(environ, "SLURM_CPUS_ON_NODE") or 1
    per_cpu_mib = _whole(environ, "SLURM_MEM_PER_CPU") or 0
    return (_whole(environ, "SLURM_MEM_PER_NODE") or per_cpu_mib * cpus) * MIB


def _open_file_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft_limit if soft_limit > 0 else None


def missing_guards(platform: str = sys.platform) -> list[str]:
    """Name each check that this operating system cannot support."""
    if platform == "linux":
        sandboxed = [
            "memory spikes and copy-on-read: this /proc does not split shared pages, so host "
            "memory is estimated from the fall in free memory",
            "early deadlock detection: with this /proc, a hang is found only by its timeout",
        ]
        return sandboxed if procfs.hides_sharing() else []
    missing = [
        "container and /dev/shm limits: this system has no cgroups or /dev/shm",
        "memory spikes and copy-on-read: without /proc, memory is polled and shared pages recount",
        "early deadlock detection: without /proc, a hang is found only by its timeout",
        "thread oversubscription: without /proc, native thread pools cannot be seen",
        "clean-up of processes that detach themselves: this system has no subreaper",
    ]
    if platform == "win32":
        missing.append("the stack of a hung process, and descriptor limits: Windows has neither")
    return missing
