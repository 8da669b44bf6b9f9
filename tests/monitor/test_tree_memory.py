"""Readings of a real process between the exact ones."""

import os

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
