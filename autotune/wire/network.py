"""What the user's processes and the network guard tell each other."""

import functools
import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Literal

from autotune.wire.frames import Frame

GUARD_VARIABLE = "DLTUNE_NETWORK"  # holds a GuardAddress
ORIGIN_VARIABLE = "DLTUNE_STARTED_BY"  # holds an Origin, in a program that Python has started
# Where the kernel filters connections: the number of the `connect` system call.
CONNECT_VARIABLE = "DLTUNE_CONNECT"
# As a spare argument of that call, it says that Python will judge what is sent on this socket.
JUDGED_IN_PYTHON = 0x646C7475
HELD_BACK = "Held back by dltune"  # in every error that the guard causes in Python
_STACK_SIGNALS_FROM = 6  # past SIGRTMIN

Reason = Literal["writes", "consumes", "may consume", "unreadable"]


def stack_signal(of_all_threads: bool) -> int:
    """Return the signal on which a Python process writes its stack for the guard, on Linux."""
    import signal

    return signal.SIGRTMIN + _STACK_SIGNALS_FROM + of_all_threads


@dataclass(frozen=True)
class GuardAddress:
    address: str
    key: str  # without which the guard answers nobody
    stacks_file: str

    @classmethod
    def of_this_process(cls) -> "GuardAddress":
        return cls(**json.loads(os.environ[GUARD_VARIABLE]))

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    def connect(self, question: str, content: object) -> Any:
        """Return a connection on which the guard will answer."""
        from multiprocessing.connection import Client

        connection = Client(self.address)
        connection.send_bytes(json.dumps([self.key, question, content]).encode())
        return connection


@dataclass(frozen=True)
class Origin:
    """The code on whose behalf something is sent."""

    reader: Literal["map-style", "stream"] | None = None  # if it is a dataset's
    frames: tuple[Frame, ...] = ()  # outermost first
    holds_up_the_job: bool = False  # a main thread is itself the sender

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Origin":
        frames = tuple(Frame(**row) for row in data["frames"])
        return cls(data["reader"], frames, data["holds_up_the_job"])

    @staticmethod
    @functools.lru_cache(maxsize=64)  # a dataset may start a program for each sample
    def from_text(text: str) -> "Origin":
        return Origin.from_data(json.loads(text)) if text else Origin()

    def to_text(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Place:
    host: str  # a name, an address, or the path of a Unix socket
    port: int = 0  # for a Unix socket

    def __str__(self) -> str:
        if not self.port:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Attempt:
    """Traffic that is held back, unless it goes to an allowed host or stays within the job."""

    target: Place  # as the user knows it
    peer: Place  # the address at the other end, which may be a proxy's
    what: str  # such as "PUT /checkpoints/last.pt", or "curl"
    reason: Reason
    origin: Origin
    needs_no_reply: bool = False  # the sender was told of a success, and expects no more

    @property
    def is_request(self) -> bool:
        """Whether it was read as HTTP."""
        return self.what.partition(" ")[0].isupper()

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Attempt":
        origin = Origin.from_data(data["origin"])
        target, peer = Place(**data["target"]), Place(**data["peer"])
        return cls(target, peer, data["what"], data["reason"], origin, data["needs_no_reply"])
