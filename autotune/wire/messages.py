"""The messages that start processes, and those between a node and its coordinator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.wire.applying import Sought
from autotune.wire.replies import ScriptFacts
from autotune.wire.script_epochs import RunScript

ADDRESS_VARIABLE, LAUNCH_VARIABLE = "DLTUNE_ADDRESS", "DLTUNE_LAUNCH"
DRIVER_VARIABLE = "DLTUNE_DRIVER"  # the module that the start-up hook installs in a script
GUARDS_VARIABLE = "DLTUNE_GUARDS"  # the modules that it installs in every Python, at once
BEGAN_FILE = "began"  # made in a launch's folder once the job has set itself up
FED_FILE = "fed"  # made there once any rank of a script has stepped on a loader's batch


@dataclass(frozen=True)
class Hello:
    pid: int
    rank: int | None  # None for the fork server and the coordinator
    ranks_on_node: int = 1


@dataclass(frozen=True)
class Briefing:
    """What a launch must know before it first touches a loader."""

    facts: ScriptFacts | None = None  # from an earlier launch
    whole_run: RunScript | None = None
    assumed: dict[str, Any] | None = None  # as in the job, once a launch has found it
    live_objects: Path | None = None  # the file that holds those passed from Python
    sought: Sought | None = None  # how `run` would tell the loader that the file is for
    only_watches: bool = False  # so a script's loaders keep their samplers and their lengths


@dataclass(frozen=True)
class Launch:
    job: dict[str, Any]  # as in a config file
    folder: Path
    import_paths: tuple[str, ...]  # the caller's, so that a trial can import the same modules
    serial: int = 0  # keeps one launch's rendezvous apart from the next
    briefing: Briefing = Briefing()


@dataclass(frozen=True)
class Exited:
    pid: int
    status: int  # negative for a signal


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    node: int
    nodes: int
    join_s: float


@dataclass(frozen=True)
class Joined:
    """Every node has joined."""


@dataclass(frozen=True)
class NodeMessage:
    node: int  # the receiver when it is sent, and the sender when it is received
    content: bytes


@dataclass(frozen=True)
class NodeTrouble:
    message: str
    remedy: str
