"""WebDataset: resampled shards, and the epoch length that ``with_epoch`` sets for each worker."""

from typing import Any


def samples_per_worker(dataset: Any) -> int | None:
    count = getattr(dataset, "nsamples", 0) if hasattr(dataset, "with_epoch") else 0
    return count if count > 0 else None


def resamples(dataset: Any) -> bool:
    """Whether each worker draws its shards with replacement."""
    stages = getattr(dataset, "pipeline", ()) if hasattr(dataset, "with_epoch") else ()
    return any(type(stage).__name__.startswith("ResampledShard") for stage in stages)


def first_stage(pipeline: Any) -> Any:
    """Return what a pipeline reads from. In a WebLoader, that is a torch DataLoader."""
    stages = getattr(pipeline, "pipeline", ()) if hasattr(pipeline, "with_epoch") else ()
    return next(iter(stages), None)


def forms_batches(dataset: Any) -> bool:
    """Whether the last of its stages that groups or ungroups samples is ``batched``."""
    stages = getattr(dataset, "pipeline", ()) if hasattr(dataset, "with_epoch") else ()
    names = [getattr(getattr(stage, "f", None), "__name__", "") for stage in stages]
    return [name for name in names if name in ("_batched", "_unbatched")][-1:] == ["_batched"]
