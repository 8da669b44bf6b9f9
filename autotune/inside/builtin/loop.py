"""The training loop for an importable target. The Driver feeds it as it would a script's."""

import atexit
import multiprocessing
import os
import random
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import numpy
import torch

from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.inside.builtin.models import load_model
from autotune.inside.builtin.step import Trainer
from autotune.inside.builtin.targets import load_target
from autotune.inside.driver.device import open_device
from autotune.inside.driver.driver import Driver
from autotune.inside.driver.ranks import announce_rank, join_ranks
from autotune.inside.driver.serve import serve
from autotune.inside.link import Link
from autotune.wire.messages import Launch


def run_rank(local_rank: int, launch: Launch) -> NoReturn:
    """Run one rank, first resetting what it has inherited from the fork server."""
    multiprocessing.set_start_method(None, force=True)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115  (multiprocessing has closed it)
    random.seed()
    numpy.random.seed()
    torch.default_generator.seed()
    status = 0
    try:
        _train(launch, local_rank)
    except BaseException:
        traceback.print_exc()
        status = 1
    # Run the user's exit handlers, but skip the slow teardown of torch and of stray threads.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _train(launch: Launch, local_rank: int) -> None:
    job = Job(**launch.job)
    rank = (job.node_rank or 0) * job.ranks_per_node + local_rank
    link = Link(launch.folder, rank, job.ranks_per_node)
    if job.ranks > 1:
        announce_rank(job, rank, local_rank)
    sys.path.insert(0, str(Path.cwd()))
    sys.path += [path for path in launch.import_paths if path not in sys.path]
    try:
        # Load the model first: a misspelt name should not wait for a slow dataset.
        model = load_model(job)
        device = open_device(job.device, local_rank)
        if job.ranks > 1:
            join_ranks(launch, rank, device.handle, link.heartbeat)
        loader = load_target(job, link.heartbeats)
        trainer = Trainer(job, model, device)
    except UsageError as error:
        link.send(error.as_reply())
        link.receive()
        return
    driver = Driver(job, link, loader, device, trains=trainer.trains)
    for batch in serve(driver, has_step=model is not None):
        try:
            driver.losses.add_loss(trainer.step(batch, driver.accumulation))
        except (Exception, SystemExit) as error:
            trainer.forget_gradients()
            driver.step_error = error
