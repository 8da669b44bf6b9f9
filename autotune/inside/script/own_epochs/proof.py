"""Reading another loader's samples in new processes, to learn whether workers would change them."""

import contextlib
from dataclasses import replace

from torch.utils.data import IterableDataset

from autotune.inside.checks.new_workers import first_keys, read_in_new_workers
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.loader.copied_objects import copied_bytes
from autotune.inside.loader.trial_tracer import seeded
from autotune.wire.delivery import LISTING_ROLES, ReadInNewWorkers, WorkerRead, WorkerRole
from autotune.wire.heartbeat import Heartbeat
from autotune.wire.settings import Settings
from autotune.wire.times import WorkerProof

_READS, _STREAM_READS, _READ_S, _TIMEOUT_S = 32, 256, 0.2, 60.0
_AT_ONCE = 3


def worker_proof(loader: TorchLoader, settings: Settings, heartbeat: Heartbeat) -> WorkerProof:
    """Call this before the trainer has read from it. ``settings`` say how workers are started."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    keys = []
    with seeded(0), contextlib.suppress(Exception):  # a sampler may work only within its loader
        keys = [] if is_stream else first_keys(loader, _READS)
    count = _STREAM_READS if is_stream else len(keys)

    def read(*roles: WorkerRole) -> list[WorkerRead | None]:
        at_once = replace(settings, num_workers=_AT_ONCE)
        request = ReadInNewWorkers(at_once, roles, count, _READ_S, _TIMEOUT_S)
        return read_in_new_workers(loader, keys, request, heartbeat)

    in_worker, again, in_trainer = read(WorkerRole(), WorkerRole(), WorkerRole(num_workers=0))
    proof = WorkerProof(in_worker, again, in_trainer, copied_bytes=copied_bytes(loader.dataset))
    if is_stream:
        proof = replace(proof, shares=tuple(read(WorkerRole(0, 2), WorkerRole(1, 2))))
        if in_worker and in_worker.code.has_own_generator:
            return replace(proof, listings=tuple(tuple(read(*roles)) for roles in LISTING_ROLES))
        return proof
    if in_worker and in_worker.changes:
        return replace(proof, backwards=read(WorkerRole(backwards=len(in_worker.samples)))[0])
    return proof
