"""What a rank can say of its loader without reading from it."""

import platform
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotune.frameworks import webdataset
from autotune.inside.hooks.other_work import world_size
from autotune.inside.hooks.settings import TorchLoader, default_start_method
from autotune.inside.hooks.walk import state_of
from autotune.wire.frames import definition_of
from autotune.wire.replies import DeviceInfo, ScriptFacts, Workload


def of_process(device: DeviceInfo) -> Workload:
    return Workload(
        device=device,
        ranks=world_size(),
        default_start_method=default_start_method(),
        versions={"python": platform.python_version(), "torch": str(torch.__version__)},
    )


def of_loader(loader: TorchLoader, script: ScriptFacts | None) -> dict[str, Any]:
    """Return fields of a Workload."""
    dataset, own_init = loader.dataset, loader.worker_init_fn
    is_stream = isinstance(dataset, IterableDataset)
    return {
        "script": script,
        "can_replay": not is_stream,
        "splits_itself": is_stream,
        "has_set_epoch": hasattr(dataset, "set_epoch"),
        "resumes_by": _resumes_by(loader, script),
        "resamples": webdataset.resamples(dataset),
        "worker_init_location": definition_of(own_init) if own_init else None,
        "samples_per_worker": webdataset.samples_per_worker(dataset),
    }


def _resumes_by(loader: TorchLoader, script: ScriptFacts | None) -> str | None:
    """Return how the job goes on from a position that depends on the number of workers."""
    if script and script.has_saved_state:
        return "the loader has a saved state"
    if not isinstance(loader.dataset, IterableDataset):
        return None
    if script and script.skipped_batches:
        return "it skips the batches that it has trained on"
    position = state_of(is_thorough=False, dataset=loader.dataset).saved_position()
    return position and f"`{position}`"
