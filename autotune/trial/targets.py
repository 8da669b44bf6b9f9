"""Turning TARGET into a loader."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune.errors import UsageError
from autotune.job import Job
from autotune.trial.source import Source
from autotune.trial.user_code import blamed_on_user, build, call, resolve


def load_source(job: Job) -> Source:
    assert job.target is not None
    target = build(job.target, job.args, "TARGET", "--arg")
    collate = _collate(job.collate) if job.collate else None
    with blamed_on_user(f"Preparing {job.target}"):
        if hasattr(target, "train_dataloader"):
            target = _training_loader(target, job.target)
        if isinstance(target, DataLoader):
            target.collate_fn = collate or target.collate_fn
            return Source(target, is_own=True, splits_among_ranks=job.ranks > 1)
        _require_dataset(target, job.target)
        loader = DataLoader(target, collate_fn=collate)
        return Source(loader, is_own=False, splits_among_ranks=job.ranks > 1)


def _collate(spec: str) -> Any:
    found = resolve(spec, "--collate")
    if inspect.isclass(found) or (inspect.isfunction(found) and not _takes_arguments(found)):
        found = call(found, {}, spec, "a factory that sets")
    if not callable(found):
        raise UsageError(
            f"--collate {spec} cannot be called.", "Name a function that takes a list of samples."
        )
    return found


def _takes_arguments(function: Any) -> bool:
    return bool(inspect.signature(function).parameters)


def _training_loader(data_module: Any, name: str) -> DataLoader[Any]:
    """Call a Lightning data module's hooks, in the order that its Trainer does."""
    if hasattr(data_module, "prepare_data"):
        data_module.prepare_data()
    if hasattr(data_module, "setup"):
        data_module.setup("fit")
    loader = data_module.train_dataloader()
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"{name}.train_dataloader() returned a {type(loader).__name__}, not one DataLoader.",
            "Name a function that returns the loader to tune.",
        )
    return loader


def _require_dataset(target: Any, name: str) -> None:
    if isinstance(target, IterableDataset):
        return
    kind = type(target).__name__
    if isinstance(target, dict) and 0 not in target:
        keys = ", ".join(map(str, list(target)[:5]))
        raise UsageError(
            f"{name} is a {kind} with the keys {keys}, not one dataset.",
            "Name a function that returns the training split.",
        )
    if hasattr(target, "__getitem__") and hasattr(target, "__len__"):
        if not isinstance(target, str):
            return
    elif isinstance(target, Iterator) or hasattr(target, "__iter__"):
        raise UsageError(
            f"{name} is a {kind}, which a DataLoader cannot read.",
            "Make it a subclass of torch.utils.data.IterableDataset.",
        )
    raise UsageError(
        f"{name} is a {kind}, not a dataset.",
        "Name an object with __len__ and __getitem__, an IterableDataset or a DataLoader.",
    )
