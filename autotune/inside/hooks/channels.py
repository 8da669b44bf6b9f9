"""Lending heartbeats to each set of workers, until torch shuts them down."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from autotune.inside.hooks.identity import ByIdentity
from autotune.inside.hooks.patches import around
from autotune.wire.heartbeat import HeartbeatFile


def with_workers(iterator: Any) -> Any:
    """Return the iterator of torch's that has the workers, or None. PyG wraps it once more."""
    parts = (iterator, *getattr(iterator, "__dict__", {}).values())
    return next((one for one in parts if hasattr(one, "_workers")), None)


class Lender:
    def __init__(self, make: Callable[[], HeartbeatFile]) -> None:
        self.pid, self._make = os.getpid(), make
        self._free: list[HeartbeatFile] = []

    def spare(self) -> HeartbeatFile:
        """Return a channel that is free. It stays so until a Loan takes it."""
        if not self._free:
            self._free.append(self._make())
        return self._free[-1]

    def take(self, heartbeats: HeartbeatFile) -> None:
        if heartbeats in self._free:
            self._free.remove(heartbeats)

    def take_back(self, heartbeats: HeartbeatFile) -> None:
        if os.getpid() == self.pid and heartbeats not in self._free:
            heartbeats.expect_workers(0)
            heartbeats.instructions.is_closing = False
            self._free.append(heartbeats)


class Loan:
    """Holds a channel for as long as it lives."""

    def __init__(self, lender: Lender, heartbeats: HeartbeatFile) -> None:
        self.pid, self.heartbeats = lender.pid, heartbeats
        lender.take(heartbeats)
        weakref.finalize(self, lender.take_back, heartbeats).atexit = False

    def follow(self, iterator: Any) -> None:
        """Live until this iterator's workers are shut down."""
        loans[iterator] = self
        if type(iterator) not in _patched_kinds:
            _patched_kinds.add(type(iterator))
            around(type(iterator), "_shutdown_workers", _shut_down)

    def shut_down(self, own: Callable[[Any], None], iterator: Any) -> None:
        self.heartbeats.instructions.is_closing = True
        own(iterator)


loans = ByIdentity[Loan]()  # by iterator
_patched_kinds: set[type] = set()


def _shut_down(own: Callable[[Any], None], iterator: Any) -> None:
    loan = loans.pop(iterator) if loans else None  # None as Python exits
    if loan and loan.pid == os.getpid():
        loan.shut_down(own, iterator)
    else:
        own(iterator)
