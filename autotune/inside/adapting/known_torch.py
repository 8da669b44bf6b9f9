"""Whether torch's iterator is the one whose insides `--adapt` knows, and how it starts a worker."""

import inspect
from typing import Any

from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator

_METHODS = ("_reset", "_next_data", "_try_put_index", "_process_data", "_get_data", "_try_get_data")
_NEEDED = {
    *("_task_info", "_send_idx", "_rcvd_idx", "_tasks_outstanding", "_next_index"),
    *("_workers", "_workers_status", "_index_queues", "_num_workers", "_prefetch_factor"),
}
_HARMLESS = {
    *("_workers_num_tasks", "_worker_queue_idx_cycle", "_mark_worker_as_unavailable"),
    *("_data_queue", "_timeout", "_pin_memory", "_pin_memory_thread", "_in_order"),
    *("_shutdown", "_shutdown_workers", "_persistent_workers", "_shared_seed", "_dataset_kind"),
    *("_utils", "_DatasetKind", "_ResumeIteration", "_IterableDatasetStopIteration"),
}
_FIELD_OF_ARGUMENT = {
    "dataset_kind": "_dataset_kind",
    "dataset": "_dataset",
    "data_queue": "_worker_result_queue",
    "done_event": "_workers_done_event",
    "auto_collation": "_auto_collation",
    "collate_fn": "_collate_fn",
    "drop_last": "_drop_last",
    "persistent_workers": "_persistent_workers",
    "shared_seed": "_shared_seed",
}
_OTHER_ARGUMENTS = {
    *("dataset_holder", "index_queue", "base_seed", "init_fn", "worker_id", "num_workers")
}


def is_known() -> bool:
    """Go by the private names that its code uses, since forks and nightlies have any version."""
    methods = (inspect.unwrap(getattr(WorkersIterator, name, len)) for name in _METHODS)
    codes = [getattr(method, "__code__", None) for method in methods]
    if None in codes:
        return False
    used = {name for code in codes if code for name in code.co_names if name.startswith("_")}
    takes_no_other = set(_parameters()) <= {*_FIELD_OF_ARGUMENT, *_OTHER_ARGUMENTS}
    return takes_no_other and _NEEDED <= used <= {*_NEEDED, *_HARMLESS, *_METHODS}


def _parameters() -> list[str]:
    return list(inspect.signature(worker._worker_loop).parameters)


def new_worker(context: Any, iterator: Any, **own_arguments: Any) -> Any:
    """Return a process, not yet started, that works for the iterator as its first ones do."""
    values = {name: getattr(iterator, field) for name, field in _FIELD_OF_ARGUMENT.items()}
    values |= {"dataset_holder": [iterator._dataset], **own_arguments}
    arguments = tuple(values[name] for name in _parameters())
    return context.Process(target=worker._worker_loop, args=arguments, daemon=True)
