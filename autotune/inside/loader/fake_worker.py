"""Faking get_worker_info(), to see how a dataset behaves in a worker without starting one."""

import contextlib
import time
from bisect import bisect_left
from typing import Any

from torch.utils.data._utils import worker as worker_state

from autotune.inside.hooks.settings import TorchLoader

_PRETENDED_WORKERS = 256
_ATTEMPTS = 2


def _pose_as(worker: int, workers: int, dataset: Any) -> None:
    worker_state._worker_info = worker_state.WorkerInfo(
        id=worker, num_workers=workers, seed=worker, dataset=dataset
    )


def pose_as_only_worker(loader: TorchLoader) -> None:
    _pose_as(0, 1, loader.dataset)
    if loader.worker_init_fn:
        loader.worker_init_fn(0)


def stop_posing() -> None:
    worker_state._worker_info = None


def _has_work_for(dataset: Any, worker: int, workers: int) -> bool:
    _pose_as(worker, workers, dataset)
    try:
        # Some streams, such as WebDataset, raise if there are more workers than shards.
        # Ask twice, so that a passing error is not taken for that.
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Exception):
                return any(True for _ in dataset)
        return False
    finally:
        stop_posing()


def count_shards(dataset: Any, max_s: float) -> int | None:
    """Count the fake workers that get a sample. None means plenty, or no way to tell."""
    declared = getattr(dataset, "n_shards", None)
    if isinstance(declared, int) and declared > 0:
        return declared
    deadline = time.perf_counter() + max_s
    accepts_many = _has_work_for(dataset, 0, _PRETENDED_WORKERS)

    def is_idle(worker: int) -> bool:
        if time.perf_counter() > deadline:
            raise TimeoutError
        workers = _PRETENDED_WORKERS if accepts_many else worker + 1
        return not _has_work_for(dataset, worker, workers)

    try:
        # Try low numbers first: a stream that reads and discards other workers' samples is slow.
        idle = next((n for n in (3, 15, 63, _PRETENDED_WORKERS - 1) if is_idle(n)), 0)
        return bisect_left(range(idle), True, key=is_idle) or None
    except TimeoutError:
        return None
