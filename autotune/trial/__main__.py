"""Pays for the imports once, then starts a fresh process for each session of trials.

This process never runs user code, a tensor operation or CUDA, so forking it is safe.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from autotune.job import Job
from autotune.protocol import Exited, Launch
from autotune.trial.link import connect

_ACCELERATOR_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")
_REAP_INTERVAL_S = 0.02


def _preload(job: Job) -> None:
    import_module("autotune.trial.builtin")
    # Only torch itself is known to leave a GPU driver untouched, and so usable after a fork.
    if not job.model or any(Path(node).exists() for node in _ACCELERATOR_NODES):
        return
    import_module("torch._dynamo")  # the first optimizer imports it
    if ":" not in job.model:
        with contextlib.suppress(Exception):  # the rank reports it, with the remedy
            import_module("torchvision")


def _run_rank(launch: Launch, rank: int) -> NoReturn:
    import numpy
    import torch

    from autotune.trial.builtin import train

    random.seed()
    numpy.random.seed()
    torch.default_generator.seed()
    status = 0
    try:
        train(launch, rank)
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    # The user's clean-up runs, but the slow teardown of torch and stray threads is skipped.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _fork_rank(control: Connection, launch: Launch, rank: int) -> int:
    pid = os.fork()
    if pid == 0:
        control.close()
        _run_rank(launch, rank)
    return pid


def main() -> None:
    control = connect(rank=None)
    _preload(control.recv())
    running: set[int] = set()
    while True:
        if control.poll(_REAP_INTERVAL_S):
            launch = control.recv()
            if sys.platform != "linux":
                _run_rank(launch, 0)
            running.add(_fork_rank(control, launch, 0))
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                running.remove(pid)
                control.send(Exited(pid, os.waitstatus_to_exitcode(status)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main()
