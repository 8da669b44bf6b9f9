"""A worker's death shows twice: its batch fails to arrive, and then torch's SIGCHLD handler raises.

The first says nothing of the worker, and the second can strike while the first is being reported.
"""

import time
import traceback
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data._utils import signal_handling

from autotune.inside.hooks.patches import around

_DYING_S, _POLL_S = 2.0, 0.005


def await_death(error: BaseException, workers: Collection[Any]) -> None:
    """If this is a broken connection to a worker, give the worker time to finish dying."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if workers and isinstance(error, EOFError | OSError) and "multiprocessing.queues" in modules:
        deadline = time.monotonic() + _DYING_S
        while not any(one.exitcode for one in workers) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class WorkerDeaths:
    """Of a trial's process. While ``are_held``, torch does not raise for them."""

    def __init__(self) -> None:
        self.workers: WeakSet[Any] = WeakSet()
        self.are_held = False

    def install(self) -> None:
        around(signal_handling, "_error_if_any_worker_fails", self._on_child_exit)

    def _on_child_exit(self, own: Callable[[], None]) -> None:
        if not self.are_held:
            own()

    def release(self) -> None:
        """Raise for a death that was held, and let torch raise for later ones."""
        self.are_held = False
        torch._C._error_if_any_worker_fails()

    def statuses_after(self, error: BaseException) -> dict[int, int]:
        """Return the exit statuses by process id."""
        await_death(error, self.workers)
        return {one.pid: one.exitcode for one in self.workers if one.exitcode is not None}


deaths = WorkerDeaths()
