"""Several ranks: joining them, and keeping their decisions in step."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from autotune.core.errors import LoopNotHeld, headline
from autotune.core.job import Job
from autotune.inside.hooks.other_work import is_distributed
from autotune.wire.heartbeat import Heartbeat, Phase
from autotune.wire.messages import Launch

_NEVER = timedelta(days=7)  # no timeout of torch's: the supervisor finds a hang and its rank


class UnevenStreams(Exception):
    """This rank's stream ended while another's went on."""


def announce_rank(job: Job, rank: int, local_rank: int) -> None:
    """Set the variables that torchrun would."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job.ranks))
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(job.ranks_per_node))


def join_ranks(launch: Launch, rank: int, device: torch.device, heartbeat: Heartbeat) -> None:
    job = Job(**launch.job)
    heartbeat.phase = Phase.SYNCING
    store: distributed.Store
    if job.rdzv_endpoint and job.nnodes > 1:
        host, _, port = job.rdzv_endpoint.rpartition(":")
        shared = distributed.TCPStore(host, int(port), timeout=_NEVER)
        store = distributed.PrefixStore(f"launch-{launch.serial}", shared)
    else:
        store = distributed.FileStore(str(launch.folder / "rendezvous"), job.ranks)
        store.set_timeout(_NEVER)
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=job.ranks, timeout=_NEVER
    )
    heartbeat.phase = Phase.STARTING


class Ranks:
    """Puts decisions that depend on time to a vote, since every rank must take the same steps."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self.size = distributed.get_world_size() if is_distributed() else 1
        if self.size > 1:
            heartbeat.phase = Phase.SYNCING
            # Vote on the CPU, so that a vote never waits for the GPU.
            try:
                self._group: Any = distributed.new_group(backend="gloo", timeout=_NEVER)
            except RuntimeError as error:
                raise LoopNotHeld(
                    f"The ranks cannot reach each other through gloo: {headline(str(error))}.",
                    "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes.",
                ) from None

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        if self.size == 1:
            return list(flags)
        phase, self._heartbeat.phase = self._heartbeat.phase, Phase.SYNCING
        votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
        distributed.all_reduce(votes, group=self._group)
        self._heartbeat.phase = phase
        return [bool(count) for count in votes.tolist()]

    def differ(self, number: int) -> bool:
        """Whether the ranks give different numbers."""
        if self.size == 1:
            return False
        bounds = torch.tensor([number, -number], device="cpu")
        distributed.all_reduce(bounds, distributed.ReduceOp.MAX, self._group)
        return bool(bounds.sum())
