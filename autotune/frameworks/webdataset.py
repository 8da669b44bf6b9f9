"""WebDataset: resampled shards, and the epoch length that ``with_epoch`` sets for each worker."""

from typing import Any


def samples_per_worker(dataset: Any) -> int | None:
    count = getattr(dataset, "nsamples", 0) if hasattr(dataset, "with_epoch") else 0
    return count if count > 0 else None


def resamples(dataset: Any) -> bool:
    """Whether each worker draws its shards with replacement."""
    stages = getattr(dataset, "pipeline", ()) if hasattr(dataset, "with_epoch") else ()
    return any(type(stage).__name__.startswith("ResampledShard") for stage in stages)
