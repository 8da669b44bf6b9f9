"""The Trainer of a framework, found on the stack of the script that it is running."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from autotune.frameworks import huggingface, lightning


def _running_trainers() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if any("Trainer" in kind.__name__ for kind in type(owner).__mro__):
            yield owner


def stop_uploads() -> None:
    for trainer in _running_trainers():
        huggingface.stop_uploads(trainer)


def hasten(batches: int) -> None:
    """Bring a validation or a checkpoint that is far off into each pass of so many batches."""
    for trainer in _running_trainers():
        huggingface.hasten(trainer, batches)
        lightning.hasten(trainer, batches)
