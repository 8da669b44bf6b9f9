"""Lightning: its data modules, its step, and LightningCLI's names for the settings."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from autotune.core.commands import ACCUMULATION, Options
from autotune.core.errors import UsageError
from autotune.wire.settings import Handle

DATA_PREFIX = "data."  # followed by the data module's own argument, taken to be torch's name
ACCUMULATION_NAME = "trainer.accumulate_grad_batches"


def is_data_module(target: Any) -> bool:
    return hasattr(target, "train_dataloader")


def training_loader(data_module: Any, name: str, loader_class: type) -> Any:
    """Call a data module's hooks, in the order that Lightning's Trainer does."""
    if hasattr(data_module, "prepare_data"):
        data_module.prepare_data()
    if hasattr(data_module, "setup"):
        data_module.setup("fit")
    loader = data_module.train_dataloader()
    if not isinstance(loader, loader_class):
        raise UsageError(
            f"{name}.train_dataloader() returned a {type(loader).__name__}, not one DataLoader.",
            "Name a function that returns the loader to tune.",
        )
    return loader


def own_step(model: Any) -> Callable[[Any], Any] | None:
    """Return the model's ``training_step`` as a function of the batch, if it has one."""
    if not hasattr(model, "training_step"):
        return None
    warnings.filterwarnings("ignore", message="You are trying to `self.log")
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    return lambda batch: model.training_step(*(batch, 0)[: 1 + takes_index])


def validation_interval(trainer: Any) -> int | None:
    if not hasattr(trainer, "val_check_batch"):
        return None
    interval = trainer.val_check_interval
    return interval if isinstance(interval, int) else 0


def hasten(trainer: Any, batches: int, saves: bool) -> None:
    """If this is a Trainer, have it validate and save within this number of batches."""
    if not (hasattr(trainer, "val_check_batch") and hasattr(trainer, "checkpoint_callbacks")):
        return
    if batches < (trainer.val_check_batch or 0) < math.inf:
        trainer.val_check_batch = batches
    steps = max(1, batches // trainer.accumulate_grad_batches)
    for callback in trainer.checkpoint_callbacks if saves else ():
        if getattr(callback, "_every_n_train_steps", 0) > steps:
            callback._every_n_train_steps = steps


def handles(running: Iterable[Any], options: Options) -> Iterator[Handle]:
    """Yield the arguments of the data module, or of a module that builds its own loader."""
    running = list(running)
    trainer = next((one for one in running if _is_a(one, "Trainer")), None)
    if trainer is None:
        return
    owner, prefix = trainer.datamodule, DATA_PREFIX
    if owner is None:
        owner, prefix = trainer.lightning_module, "model."
    has_cli = any(_is_a(one, "LightningCLI") for one in running)
    if has_cli:
        yield Handle(ACCUMULATION, "flag", (f"--{ACCUMULATION_NAME}",), is_stated=True)
    yield Handle(ACCUMULATION, "code", ("accumulate_grad_batches",), callee="Trainer")
    for handle in data_module_handles(owner, options):
        if has_cli:
            yield replace(handle, form="flag", names=(f"--{prefix}{handle.names[0]}",))
        yield handle


def data_module_handles(module: Any, options: Options) -> Iterator[Handle]:
    for name in inspect.signature(type(module)).parameters:
        value = getattr(module, name, getattr(getattr(module, "hparams", None), name, None))
        if (setting := options.setting(name)) and (scale := options.scale(setting, value)):
            known: dict[str, Any] = {"scale": scale, "is_stated": value is not None}
            yield Handle(setting, "code", (name,), callee=type(module).__name__, **known)


def _is_a(value: Any, name: str) -> bool:
    return any(k.__name__ == name and "lightning" in k.__module__ for k in type(value).__mro__)
