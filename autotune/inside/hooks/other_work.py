"""Launchers and ranks are the job. A program that a trainer starts for other work is not.

A process that has built a loader says so in a variable, which all that it starts inherit.
"""

import json
import multiprocessing
import os
import sys
from pathlib import PurePath
from typing import NamedTuple

from torch import distributed

from autotune.inside.hooks.patches import is_being_spawned
from autotune.wire.real_run import TRAINER_VARIABLE

# The script, module or code that this Python was started with.
_WORD = next(iter(sys.orig_argv[-len(sys.argv) :]), "")
_PROGRAM = PurePath(_WORD).name.removesuffix(".__main__")[:256]


class _Trainer(NamedTuple):
    pid: int
    has_stepped: bool
    program: str
    rank: str
    launch: str | None  # of torchrun


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def _this_process(has_stepped: bool) -> _Trainer:
    rank = "/".join(os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK"))
    launch = os.environ.get("TORCHELASTIC_ERROR_FILE")  # its run id is often the default one
    return _Trainer(os.getpid(), has_stepped, _PROGRAM, rank, launch)


def _announced() -> _Trainer | None:
    text = os.environ.get(TRAINER_VARIABLE)
    return _Trainer(*json.loads(text)) if text else None


def _is_of_multiprocessing() -> bool:
    return is_being_spawned() or multiprocessing.parent_process() is not None


def announce_trainer(has_stepped: bool) -> None:
    known = _announced()
    if known and known.pid == os.getpid() and known.has_stepped >= has_stepped:
        return
    if not is_a_trainers_helper():
        os.environ[TRAINER_VARIABLE] = json.dumps(_this_process(has_stepped))


def is_other_program() -> bool:
    """Whether a trainer has started this Python as neither a worker nor one of its ranks."""
    trainer, own = _announced(), _this_process(False)
    if not trainer or trainer.pid == own.pid or _is_of_multiprocessing():  # the second after exec
        return False
    is_same_program, is_other_rank = trainer.program == own.program, trainer.rank != own.rank
    if not trainer.has_stepped:
        return not (is_same_program or is_other_rank)
    # Lightning starts its ranks in fit(), which may follow a first stage on one device.
    return not (is_same_program and is_other_rank and trainer.launch == own.launch)


def is_a_trainers_helper() -> bool:
    """Whether multiprocessing has started this, amid training, and not as a rank."""
    trainer = _announced()
    is_amid_training = bool(trainer and trainer.has_stepped and trainer.pid != os.getpid())
    return is_amid_training and _is_of_multiprocessing() and not is_distributed()
