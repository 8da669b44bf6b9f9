"""Reading the affinity and the threads of other processes."""

import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from autotune.monitor import cpus
from autotune.monitor.system import system
from autotune.monitor.system.portable import SystemReader
from autotune.wire.heartbeat import Phase, ProcessState

TWO_THREADS = "import threading as t; t.Thread(target=input).start(); print(flush=True)"


@pytest.fixture
def worker():
    command = [sys.executable, "-S", "-c", TWO_THREADS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield ProcessState(0, 0, process.pid, Phase.READING, reads=1)
        process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems add threads of their own")
@pytest.mark.parametrize("reader", [system, SystemReader()], ids=["own", "portable"])
def test_a_workers_affinity_and_threads_are_read(worker, monkeypatch, reader):
    monkeypatch.setattr(cpus, "system", reader)
    last = system.usable_cpus()[-1]
    psutil.Process(worker.pid).cpu_affinity([last])

    (found,) = cpus.read_cpus([worker])

    assert (found.cpus, found.threads) == ((last,), 2)


def test_a_system_without_affinities_gives_none(worker, monkeypatch):
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    (found,) = cpus.read_cpus([worker])
    assert found.cpus is None and found.threads


def test_no_worker_of_a_loader_counts_while_one_is_starting(worker):
    starting = replace(worker, worker=1, phase=Phase.STARTING, reads=0)
    other = replace(worker, loader=1)

    assert [one.loader for one in cpus.read_cpus([worker, starting, other])] == [1]
