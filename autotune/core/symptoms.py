"""Symptoms: what is seen to go wrong in a run, before its cause is named."""

from dataclasses import dataclass
from typing import Literal

from autotune.wire.frames import Frame
from autotune.wire.heartbeat import ProcessState
from autotune.wire.replies import BadSample, NonFinite, RankError

Stuck = Literal["deadlocked", "blocked", "spinning", "waiting for input", "dropped batch"]


@dataclass(frozen=True)
class Stall:
    process: ProcessState
    state: Stuck
    duration_s: float
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Death:
    process: ProcessState
    status: int | None  # negative for a signal
    frames: tuple[Frame, ...]
    by_oom_killer: bool = False


@dataclass(frozen=True)
class OverMemory:
    used_bytes: int
    limit_bytes: int
    process: ProcessState | None = None  # if one took much of the limit during a read
    heaviest_rank: int = 0


Symptom = Stall | Death | OverMemory | RankError | BadSample | NonFinite
