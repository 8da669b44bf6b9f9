"""Giving the file's settings to the loader that is recognised, and reading them back."""

from dataclasses import asdict
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotune.inside.guest.skipping import accelerate_skips
from autotune.inside.hooks.ledger import LoaderState, Match
from autotune.inside.hooks.settings import TorchLoader, apply_settings, current_settings
from autotune.inside.hooks.walk import roots_of, state_of
from autotune.wire.applying import Candidate, Why, Wishes, decide
from autotune.wire.real_run import Applied
from autotune.wire.settings import Settings

_BATCHING = {"batch_size", "drop_last"}


def apply(
    wishes: Wishes, loader: TorchLoader, state: LoaderState, is_new: bool = False
) -> dict[str, Why]:
    """Give the loader what it may have of the file's settings. Return why not the others."""
    now, edited = current_settings(loader), take_in_edits(loader, state)
    # A framework's copy may go back to the script's own arguments. Other batches are derived.
    is_back = is_new and now.batch_size == state.own.batch_size
    wanted, reasons = decide(wishes, candidate(loader, state))
    state.given = wanted
    if edited & _BATCHING and not is_back:
        wanted = wanted.but(batch_size=now.batch_size, drop_last=now.drop_last)
    apply_settings(loader, wanted, bool(now.batch_size))
    return reasons


def apply_and_read_back(wishes: Wishes, loader: TorchLoader, state: LoaderState) -> Applied:
    """Call this as the loader is first iterated. Return what it then really has."""
    reasons = apply(wishes, loader, state)
    if not loader.num_workers:
        loader.timeout = 0  # which torch refuses without workers
    after = current_settings(loader)
    if state.given and not after.batch_size:  # a framework has wrapped its batch sampler
        after = after.but(batch_size=state.given.batch_size, drop_last=state.given.drop_last)
    if after.pin_memory and not torch.accelerator.is_available():
        after, reasons["pin_memory"] = after.but(pin_memory=False), Why.NO_ACCELERATOR
    differing = (name for name, value in wishes.settings.items() if getattr(after, name) != value)
    return Applied(
        state.site.location,
        state.site.dataset,
        state.own,
        after,
        {name: reasons.get(name, Why.OVERRIDDEN) for name in differing},
        is_stream=isinstance(loader.dataset, IterableDataset),
        is_guessed=state.match is Match.GUESSED,
        other=None if state.is_tuned else state.other,
    )


def restore(loader: TorchLoader, state: LoaderState) -> None:
    apply_settings(loader, state.own, bool(current_settings(loader).batch_size))
    state.given = None


def take_in_edits(loader: TorchLoader, state: LoaderState) -> set[str]:
    """Count what the script or its framework has since changed as its own. Return the names."""
    edits = _differences(state.given or state.own, current_settings(loader))
    state.own = state.own.but(**{name: edits[name] for name in edits.keys() - _BATCHING})
    return set(edits)


def _differences(before: Settings, after: Settings) -> dict[str, Any]:
    return {name: value for name, value in asdict(after).items() if value != getattr(before, name)}


def candidate(loader: TorchLoader, state: LoaderState) -> Candidate:
    is_sure = state.match is Match.SURE or state.other is not None
    return Candidate(
        state.own,
        is_sure,
        reads_depend_on_workers=isinstance(loader.dataset, IterableDataset),
        reads_depend_on_process=not is_sure and _is_bound_to_a_process(loader, state.own),
        edited=tuple(_differences(state.built, state.own)),
        is_resumed=_is_resumed_with_own_workers(loader, state),
        resumes_a_stream=_resumes_a_stream(loader, state),
    )


def _is_bound_to_a_process(loader: TorchLoader, own: Settings) -> bool:
    """Whether reads need a worker's set-up, or keep state that each worker would copy."""
    if own.num_workers:
        return loader.worker_init_fn is not None
    state = state_of(is_thorough=False, **roots_of(loader))
    return state.holds_what_forks_share or bool(state.counters())


def _resumes_a_stream(loader: TorchLoader, state: LoaderState) -> bool:
    """Whether it goes on in mid-epoch."""
    if not isinstance(loader.dataset, IterableDataset):
        return False
    if state.is_skipped or accelerate_skips():
        return True
    return bool(state_of(is_thorough=False, dataset=loader.dataset).saved_position())


def _is_resumed_with_own_workers(loader: TorchLoader, state: LoaderState) -> bool:
    """A StatefulDataLoader refuses a state that was saved with another number of workers."""
    if not ((saved := vars(loader).get("next_iter_state")) and state.given):
        return False
    workers = len(saved.get("_snapshot", {}).get("_worker_snapshots", ()))
    return workers == state.own.num_workers != state.given.num_workers
