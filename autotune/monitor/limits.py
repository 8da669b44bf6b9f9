"""What this machine, container or job allows."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.core.resources import Host, Scheduler
from autotune.core.units import MIB
from autotune.monitor.system import system

_UNLIMITED_BYTES = 1 << 60  # v1 writes a huge number for "no limit"
SHM = Path("/dev/shm")
_USABLE_SHARE = 0.9


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() and int(text) < _UNLIMITED_BYTES else None


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


@dataclass(frozen=True)
class Cgroups:
    """This process's control groups, v1 and v2."""

    root: Path = Path("/")

    def _folders(self, controller: str) -> Iterator[Path]:
        """Yield our group and its ancestors, since the tightest limit among them applies."""
        mount = self.root / "sys/fs/cgroup"
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                tops = [mount, mount / "unified"]
            elif controller in controllers.split(","):
                tops = [mount / controller, mount / controllers]
            else:
                continue
            # In a container the listed path may not exist, and the top is our own group.
            relative = Path(group.lstrip("/"))
            for top in dict.fromkeys(tops):
                yield from (top / part for part in (relative, *relative.parents))

    def memory(self) -> list[tuple[int, int]]:
        """Return each memory limit, and how many bytes under it are still free."""
        found = []
        for folder in self._folders("memory"):
            statistics = _counters(folder / "memory.stat")
            limits = [_number(folder / f"memory.{n}") for n in ("max", "high", "limit_in_bytes")]
            limits.append(statistics.get("hierarchical_memory_limit"))
            limit = min((n for n in limits if n and n < _UNLIMITED_BYTES), default=None)
            if limit:
                used = _number(folder / "memory.current")
                used = used or _number(folder / "memory.usage_in_bytes")
                # Count the page cache as free. These two counters leave out shared memory.
                names = ("inactive_file", "active_file")
                cached = sum(statistics.get(f"total_{n}", statistics.get(n, 0)) for n in names)
                found.append((limit, max(0, limit - max(0, (used or 0) - cached))))
        return found

    def cpu_quotas(self) -> list[float]:
        quotas = []
        for folder in self._folders("cpu"):
            quota, _, period = _read(folder / "cpu.max").strip().partition(" ")
            if quota.isdecimal() and period.isdecimal():
                quotas.append(int(quota) / int(period))
            quota_us = _number(folder / "cpu.cfs_quota_us")
            period_us = _number(folder / "cpu.cfs_period_us")
            if quota_us and period_us:
                quotas.append(quota_us / period_us)
        return quotas

    def oom_kills(self) -> int:
        """Return a count that rises whenever the kernel kills for memory."""
        files = [self.root / "proc/vmstat"]
        for folder in self._folders("memory"):
            files += [folder / "memory.events", folder / "memory.oom_control"]
        return sum(_counters(file).get("oom_kill", 0) for file in files)


def read_host(
    max_memory_bytes: int | None,
    cgroups: Cgroups = Cgroups(),
    environ: Mapping[str, str] = os.environ,
) -> Host:
    """Where srun has started several tasks on this node, each gets an equal share."""
    affinity, tasks = len(system.usable_cpus()), tasks_on_node(environ)
    slurm_cpus = _whole(environ, "SLURM_CPUS_PER_TASK")
    of_node = _whole(environ, "SLURM_CPUS_ON_NODE") or affinity
    own_share = max(1.0, of_node / tasks) if tasks > 1 else affinity
    cpus = min(affinity, slurm_cpus or own_share, *cgroups.cpu_quotas())
    limits = [system.host_memory(), *cgroups.memory()]
    if slurm_bytes := _slurm_memory_bytes(environ, slurm_cpus and slurm_cpus * tasks):
        limits.append((slurm_bytes, slurm_bytes))
    usable_bytes = min(free for _, free in limits) // tasks
    shm = shutil.disk_usage(SHM) if SHM.is_dir() else None
    return Host(
        cpus=cpus,
        total_bytes=min(total for total, _ in limits),
        allowed_bytes=min(max_memory_bytes or usable_bytes, int(usable_bytes * _USABLE_SHARE)),
        shm_total_bytes=shm.total if shm and shm.total else None,
        shm_free_bytes=shm.free // tasks if shm and shm.total else None,
        open_files=system.own_descriptor_limit(),
        scheduler=_scheduler(environ, cgroups.root),
    )


def _scheduler(environ: Mapping[str, str], root: Path) -> Scheduler | None:
    if "SLURM_JOB_ID" in environ or "SLURM_CPUS_PER_TASK" in environ:
        return "slurm"
    if "KUBERNETES_SERVICE_HOST" in environ:
        return "kubernetes"
    marks = (root / ".dockerenv", root / "run/.containerenv")  # Podman takes Docker's flags
    return "docker" if any(map(os.path.exists, marks)) else None


def free_bytes() -> int:
    return min([system.host_memory()[1], *(free for _, free in Cgroups().memory())])


def step_tasks(environ: Mapping[str, str]) -> int:
    """Return how many times srun has started this command. A batch script or a shell runs once."""
    if "SLURM_STEP_NUM_NODES" not in environ or "SLURM_PTY_PORT" in environ:
        return 1
    return _whole(environ, "SLURM_STEP_NUM_TASKS") or _whole(environ, "SLURM_NTASKS") or 1


def tasks_on_node(environ: Mapping[str, str]) -> int:
    return math.ceil(step_tasks(environ) / (_whole(environ, "SLURM_STEP_NUM_NODES") or 1))


def _whole(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _slurm_memory_bytes(environ: Mapping[str, str], tasks_cpus: int | None) -> int:
    """Return Slurm's memory limit, which it states in MiB, or 0 for the whole node."""
    cpus = tasks_cpus or _whole(environ, "SLURM_CPUS_ON_NODE") or 1
    per_cpu_mib = _whole(environ, "SLURM_MEM_PER_CPU") or 0
    return (_whole(environ, "SLURM_MEM_PER_NODE") or per_cpu_mib * cpus) * MIB
