"""A rank's connection to the supervisor."""

import contextlib
import multiprocessing
import os
import warnings
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from autotune.inside.hooks.heartbeat import start_heartbeat
from autotune.wire.heartbeat import HeartbeatFile
from autotune.wire.messages import ADDRESS_VARIABLE, Hello
from autotune.wire.replies import Pause


def connect(rank: int | None, ranks_on_node: int = 1) -> Connection:
    connection: Connection = Client(os.environ[ADDRESS_VARIABLE])
    connection.send(Hello(os.getpid(), rank, ranks_on_node))
    return connection


class Link:
    def __init__(self, folder: Path, rank: int, ranks_on_node: int) -> None:
        self.heartbeats = HeartbeatFile(folder, rank)
        self.heartbeat = start_heartbeat(self.heartbeats, worker=None)
        self._connection = connect(rank, ranks_on_node)
        self.pid = os.getpid()
        if hasattr(os, "register_at_fork"):
            # Close it in workers: one that kept it open would hide this process's death.
            os.register_at_fork(after_in_child=self._connection.close)
        # Use our folder for multiprocessing's files, since a killed trial cannot remove its own.
        multiprocessing.current_process()._config["tempdir"] = str(folder)  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):
            # Make the trial the kernel's first choice, should it have to kill for memory.
            Path("/proc/self/oom_score_adj").write_text("800")
        warnings.filterwarnings("ignore", message="This DataLoader will create")

    def send(self, message: object) -> None:
        self._connection.send(message)

    def pause(self, pause: Pause) -> None:
        """Wait while the supervisor reads this rank's memory and descriptors."""
        # Not active_children(), which would collect a dead worker's status before torch does.
        children = multiprocessing.process._children  # type: ignore[attr-defined]
        self.send(replace(pause, children={child.pid: child.name for child in children}))
        self.receive()
        self.heartbeat.progress += 1

    def receive(self) -> Any:
        """Return the next message, or None once the supervisor has no more."""
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            return None
