"""How the nodes find each other, and what they say through a coordinator that has torch."""

import contextlib
import dataclasses
import enum
import importlib
import io
import pickle
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune import wire
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.core.resources import Host
from autotune.launch.network.destinations import NodeAddresses
from autotune.launch.process_tree import ProcessTree
from autotune.monitor.limits import step_tasks, tasks_on_node
from autotune.wire.messages import Briefing, Joined, NodeMessage, NodeTrouble, Rendezvous
from autotune.wire.settings import Settings

OWN_TO_EACH_NODE = {"node_rank", "rdzv_endpoint", "max_memory", "budget", "allow_write", "command"}
_DEFAULT_JOIN_S = 120.0
_JOIN_SHARE = 0.5  # of the budget, at most
_POLL_S = 0.05
_FLUSH_S = 15.0
_DEFAULT_PORT = 29450  # not torchrun's, which a script's own launcher may be using
_PORTS_FOR_JOBS = 4000  # below it


@dataclass(frozen=True)
class Introduction:
    host: Host
    job: dict[str, Any]
    addresses: NodeAddresses


@dataclass(frozen=True)
class Peers:
    """The other nodes, whose traffic the network guard lets pass."""

    nodes: list[NodeAddresses]


@dataclass(frozen=True)
class Start:
    settings: Settings
    briefing: Briefing
    ranks_per_node: int | None


@dataclass(frozen=True)
class EndSession:
    pass


@dataclass(frozen=True)
class Finish:
    record_json: str


@dataclass(frozen=True)
class Numbered:
    """A request or its answer. The number tells a late answer from the current one."""

    number: int
    content: Any


class Interrupted(Exception):
    """A message from another node ends the current request."""


# A message may import nothing, and a node that runs no stages would not know all of their requests.
for _module in pkgutil.iter_modules(wire.__path__, f"{wire.__name__}."):
    importlib.import_module(_module.name)


class NodeLost(UsageError):
    """Another node never joined, or is gone."""


class _DataOnly(pickle.Unpickler):
    """Loads only dltune's own data classes, since messages come from the network."""

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.startswith("autotune.")
        found: Any = getattr(sys.modules.get(module), name, None) if is_ours else None
        is_class = isinstance(found, type) and found.__module__ == module
        if is_class and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not part of dltune's protocol")


class Relay:
    def __init__(self, job: Job) -> None:
        assert job.rdzv_endpoint and job.node_rank is not None
        host, _, port = job.rdzv_endpoint.rpartition(":")
        join_s = min(_DEFAULT_JOIN_S, _JOIN_SHARE * (job.budget or float("inf")))
        self._tree = ProcessTree()
        try:
            self._tree.start([sys.executable, "-m", "autotune.inside.coordinator"], {}, Path.cwd())
            while not (arrival := self._tree.next_arrival(_POLL_S)):
                if self._tree.exit_status() is not None:
                    raise self._stopped()
            self._coordinator = arrival[1]
            self._coordinator.send(Rendezvous(host, int(port), job.node_rank, job.nnodes, join_s))
            while not isinstance(self._next(_POLL_S), Joined):
                pass  # the coordinator bounds this wait
        except BaseException:
            self._tree.close()
            raise

    def _stopped(self) -> NodeLost:
        output = self._tree.output_since(0).strip()
        return NodeLost("The coordinator stopped.", "Check that torch.distributed works.", output)

    def _next(self, timeout_s: float) -> Any:
        try:
            message = self._coordinator.recv() if self._coordinator.poll(timeout_s) else None
        except (EOFError, OSError):
            raise self._stopped() from None
        if isinstance(message, NodeTrouble):
            raise NodeLost(message.message, message.remedy)
        return message

    def send(self, node: int, message: object) -> None:
        with contextlib.suppress(OSError):  # the next receive() says why
            self._coordinator.send(NodeMessage(node, pickle.dumps(message)))

    def receive(self, timeout_s: float = 0.0) -> tuple[int, Any] | None:
        """Return a sender and its message. A lost node raises ``UsageError``."""
        message = self._next(timeout_s)
        return message and (message.node, _DataOnly(io.BytesIO(message.content)).load())

    def close(self) -> None:
        """Leave once the other nodes have read what was sent."""
        try:
            self._coordinator.send(None)
            while self._coordinator.poll(_FLUSH_S):
                self._coordinator.recv()
        except (EOFError, OSError):
            pass
        finally:
            self._tree.close()


def _first_host(node_list: str) -> str:
    """Return the first name in Slurm's short form, such as gpu07 in gpu[07-09,12],cpu1."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def placed(job: Job, environ: Mapping[str, str]) -> Job:
    """Return the job with its node count, node rank and endpoint all known.

    Where srun starts a script once for each rank, each task takes part as a node of one rank.
    """
    nodes, tasks = job.nnodes, step_tasks(environ)
    # Use the step's counts, not the job's: only srun starts the command on every node.
    if "nnodes" not in job.model_fields_set and job.nproc_per_node:
        nodes = int(environ.get("SLURM_STEP_NUM_NODES") or 1)
    elif "nnodes" not in job.model_fields_set and job.command:
        nodes = tasks
    if nodes == 1:
        return job.model_copy(update={"node_rank": None, "rdzv_endpoint": None})
    share_nodes = nodes == tasks and tasks_on_node(environ) > 1
    own_number = environ.get("SLURM_PROCID" if share_nodes else "SLURM_NODEID")
    node_rank = own_number if job.node_rank is None else job.node_rank
    node_list = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", "")
    endpoint = job.rdzv_endpoint or environ.get("MASTER_ADDR") or _first_host(node_list)
    job_id = environ.get("SLURM_JOB_ID", "") if share_nodes else ""  # other jobs may be there too
    port = _DEFAULT_PORT - (int(job_id) % _PORTS_FOR_JOBS if job_id.isdecimal() else 0)
    if node_rank is None or not endpoint:
        raise UsageError(
            f"This job has {nodes} nodes, but this node's rank or node 0's address is not known.",
            "Pass --node-rank N and --rdzv-endpoint HOST:PORT on each node, or use srun.",
        )
    parts = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::(\d{1,5}))?", endpoint)
    if not parts or not 0 < int(parts[3] or port) < 2**16:
        raise UsageError(f"--rdzv-endpoint '{endpoint}' is not valid.", "Write HOST:PORT.")
    endpoint = f"{parts[1] or parts[2]}:{parts[3] or port}"
    return job.with_options({"nnodes": nodes, "node_rank": node_rank, "rdzv_endpoint": endpoint})
