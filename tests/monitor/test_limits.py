import os

import psutil
import pytest

from autotune.core.units import GIB, MIB
from autotune.monitor.limits import Cgroups, read_host


def cgroups(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return Cgroups(root)


def test_the_tightest_v2_ancestor_binds_and_page_cache_is_free(tmp_path):
    files = {
        "pod/memory.max": GIB,
        "pod/memory.current": 600 * MIB,
        "pod/memory.stat": f"inactive_file {400 * MIB}\nactive_file {100 * MIB}\nshmem 5",
        "pod/cpu.max": "50000 100000",
        "pod/job/memory.max": "max",
        "pod/job/cpu.max": "max 100000",
    }
    host = read_host(None, cgroups(tmp_path, "0::/pod/job", files), {})
    assert (host.cpus, host.total_bytes) == (0.5, GIB)
    assert host.allowed_bytes == int(0.9 * 924 * MIB)


def test_v1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.stat": f"hierarchical_memory_limit {GIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 75000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    membership = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"
    host = read_host(None, cgroups(tmp_path, membership, files), {})
    assert (host.cpus, host.total_bytes) == (0.75, GIB)


def test_unlimited_groups_leave_the_machine_itself(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory.max": "max"}
    host = read_host(None, cgroups(tmp_path, "1:cpu:/\n0::/", files), {})
    assert host.cpus == len(os.sched_getaffinity(0))
    assert host.total_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize("memory", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_slurm(tmp_path, memory):
    host = read_host(None, Cgroups(tmp_path), {"SLURM_CPUS_PER_TASK": "1", memory: "512"})
    assert (host.cpus, host.total_bytes) == (1, 512 * MIB)


def test_max_memory_cannot_exceed_what_there_is(tmp_path):
    groups = cgroups(tmp_path, "0::/", {"memory.max": GIB})
    assert read_host(100 * MIB, groups, {}).allowed_bytes == 100 * MIB
    assert read_host(100 * GIB, groups, {}).allowed_bytes == int(0.9 * GIB)


def test_oom_kills_are_counted(tmp_path):
    assert cgroups(tmp_path, "0::/", {"memory.events": "oom 9\noom_kill 3"}).oom_kills() == 3


@pytest.mark.parametrize(
    ("environ", "in_container", "scheduler"),
    [
        ({"SLURM_JOB_ID": "7"}, True, "slurm"),
        ({"KUBERNETES_SERVICE_HOST": "api"}, True, "kubernetes"),
        ({}, True, "docker"),
        ({}, False, None),
    ],
)
def test_the_scheduler(tmp_path, environ, in_container, scheduler):
    if in_container:
        (tmp_path / ".dockerenv").touch()
    assert read_host(None, Cgroups(tmp_path), environ).scheduler == scheduler


def test_tasks_on_one_node_share_what_slurm_gives_it(tmp_path):
    node = {"SLURM_MEM_PER_NODE": "800", "SLURM_CPUS_ON_NODE": "2", "SLURM_STEP_NUM_NODES": "2"}
    alone, shared = (
        read_host(None, cgroups(tmp_path, "0::/", {}), node | {"SLURM_STEP_NUM_TASKS": tasks})
        for tasks in ("2", "8")
    )

    assert (alone.allowed_bytes, shared.allowed_bytes) == (720 * MIB, 180 * MIB)
    assert shared.cpus == 1
