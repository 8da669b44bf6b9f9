"""Readings of a real process between the exact ones."""

import os
import subprocess
import sys

import pytest
import torch

from autotune.core.units import GIB, MIB
from autotune.monitor.memory import TreeMemory
from autotune.wire.heartbeat import ProcessState


@pytest.mark.parametrize("is_shared", [True, False])
def test_shared_memory_shows_before_the_next_exact_reading(is_shared):
    memory, trainer = TreeMemory(os.getpid(), (), 8 * GIB), [ProcessState(0, None, os.getpid())]
    before = memory.estimate(trainer)

    kept = torch.ones(32 * MIB, dtype=torch.uint8)
    if is_shared:
        kept.share_memory_()

    assert (memory.estimate(trainer).shm_bytes - before.shm_bytes > 16 * MIB) == is_shared


@pytest.mark.parametrize("ends", [True, False])
def test_a_worker_that_has_ended_is_not_added_to_its_successor(monkeypatch, ends):
    monkeypatch.setattr("autotune.monitor.memory._EXACT_CPU_SHARE", 1e-9)
    command = [sys.executable, "-c", "kept = b'1' * (200 << 20); print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        processes = [ProcessState(0, None, os.getpid()), ProcessState(0, 0, worker.pid)]
        memory = TreeMemory(os.getpid(), (), 8 * GIB)
        before = memory.read(processes)
        if ends:
            worker.communicate(b"\n")

        assert (before.host_bytes - memory.estimate(processes).host_bytes > 150 * MIB) == ends
