"""What must have been seen before settings may be called safe."""

import math

from autotune.core.answers import Setup
from autotune.core.units import exact_duration
from autotune.stages.rehearsal.result import RehearsalResult
from autotune.tune.batch_sizes import allowed_sizes
from autotune.wire.settings import Settings

_ROUND_S = 60


def _unraised_size(setup: Setup) -> int | None:
    """A dataset without a batch size of its own has none that could be raised."""
    if own := setup.own_batch_size:
        return own
    return min(allowed_sizes(setup), default=None) if setup.workload.script else None


def lacks_worst_batch(setup: Setup, pick: Settings, result: RehearsalResult) -> bool:
    size = _unraised_size(setup)
    return bool(size and (pick.batch_size or 0) > size and result.lacks_worst_batch)


def no_worst_batch_note(setup: Setup, pick: Settings, budget_s: float | None) -> str:
    ways = f"Pass --batch-size {_unraised_size(setup)} to stay at that size"
    if budget_s:
        budget = exact_duration(_ROUND_S * math.ceil(budget_s / _ROUND_S))
        ways += f", or --budget {budget} to read a whole epoch"
    return (
        f"Batch {pick.batch_size} was fastest, but batches vary in shape, and the largest could "
        f"be neither found nor built. {ways}."
    )


def unknown_accumulation_note(setup: Setup, pick: Settings) -> str | None:
    script, own = setup.workload.script, setup.own_batch_size
    if not (script and own) or script.accumulation or pick.batch_size == own:
        return None
    return (
        "The script's optimizer steps were too far apart to count their batches, so batch "
        f"{pick.batch_size} could change how many samples each has. Give a larger --budget, of "
        "which a quarter goes to counting them, or drop --batch-size."
    )
