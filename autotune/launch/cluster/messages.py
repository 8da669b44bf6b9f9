"""What node 0 and the other nodes say to each other."""

from dataclasses import dataclass
from typing import Any

from autotune.core.usage import Host
from autotune.launch.network.destinations import NodeAddresses
from autotune.wire.messages import Briefing
from autotune.wire.settings import Settings

OWN_TO_EACH_NODE = {"node_rank", "rdzv_endpoint", "max_memory", "budget", "allow_write", "command"}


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
