"""A process that cannot be read is neither dead nor empty, whatever the system."""

import builtins
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from autotune.core.units import GIB, MIB
from autotune.monitor import memory, monitor, stalls
from autotune.monitor.monitor import Monitor
from autotune.monitor.stalls import Timeouts
from autotune.monitor.system.linux import Linux
from autotune.monitor.system.portable import System
from autotune.wire.heartbeat import HeartbeatFile, Phase, ProcessState


@pytest.fixture(params=[Linux, System])
def system(request, monkeypatch):
    for module in (memory, monitor, stalls):
        monkeypatch.setattr(module, "system", request.param())
    return monitor.system


@pytest.fixture
def worker():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        yield child
        child.kill()


def watching(folder, worker):
    heartbeats, found = HeartbeatFile(folder, 0), Monitor(os.getpid(), 64 * GIB, Timeouts(0.2))
    heartbeats.expect_workers(1)
    heartbeats.of(None).pid, heartbeats.of(None).phase = os.getpid(), Phase.WAITING
    heartbeats.of(0).pid, heartbeats.of(0).phase = worker.pid, Phase.READING
    found.add(heartbeats)
    return found


def refuse(monkeypatch, pid):
    """Do what a /proc does that hides a process's files, but lists its parent and its state."""
    own_open = builtins.open

    def guarded(path, *arguments, **options):
        if str(path).startswith(f"/proc/{pid}/") and not str(path).endswith("/stat"):
            raise PermissionError
        return own_open(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", guarded)


@pytest.mark.parametrize("is_refused", [True, False])
def test_memory_that_cannot_be_read_is_left_out(system, worker, tmp_path, monkeypatch, is_refused):
    watch = watching(tmp_path, worker)
    if is_refused:
        refuse(monkeypatch, worker.pid)

    usage = watch.usage()

    assert any("host memory" in one for one in usage.not_checked()) == is_refused
    peak_bytes = usage.figures()["peak_host_bytes"]
    assert peak_bytes is None if is_refused else peak_bytes > 10 * MIB


@pytest.mark.parametrize("error", [PermissionError, psutil.AccessDenied, OSError])
def test_only_a_worker_that_has_ended_is_dead(system, worker, tmp_path, monkeypatch, error):
    watch = watching(tmp_path, worker)

    def refused(*arguments, **options):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", refused if error is not psutil.AccessDenied else open)
        patch.setattr(psutil.Process, "status", refused)
        death = watch.dead_worker({})
    worker.kill()
    worker.wait()

    assert death is None
    assert watch.dead_worker({}).process.pid == worker.pid


def test_a_system_without_proc_names_what_it_lacks():
    assert any("cgroups" in guard for guard in System().missing_guards())


@pytest.mark.parametrize(("cpu_share", "is_stalled"), [(0.0, True), (0.05, False)])
def test_a_restarted_worker_that_imports_slowly_has_not_hung(monkeypatch, cpu_share, is_stalled):
    now = SimpleNamespace(s=0.0)
    slow = SimpleNamespace(cpu_s=lambda pid: cpu_share * now.s)
    slow.is_reading_input = slow.is_deadlocked = lambda pid: False
    monkeypatch.setattr(stalls, "system", slow)
    monkeypatch.setattr(stalls, "AwakeClock", lambda suspended_s: lambda: now.s)
    detector = stalls.StallDetector(Timeouts(30), str)
    processes = [ProcessState(0, 0, 7, Phase.STARTING, is_restarting=True)]

    found = [detector.stalled(processes) for now.s in range(100)]

    assert not any(found[:30]) and any(found) == is_stalled
