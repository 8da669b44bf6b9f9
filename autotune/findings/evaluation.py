"""Whether the results that an evaluation keeps still fit at its real length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.core.answers import Setup
from autotune.core.finding import Cause, Origin, loader_name
from autotune.core.resources import DEVICE_MEMORY, HOST_MEMORY, Resource, Usage
from autotune.core.units import format_size
from autotune.wire.script_epochs import KeptResults, LoaderUse

_COPIES = 2  # as they are joined
_TRAINER_REMEDY = (
    "Give the Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, "
    "such as logits.argmax(-1), or set batch_eval_metrics=True."
)
_TO_THE_HOST = "eval_accumulation_steps moves them to host memory."
_REMEDY = (
    "Reduce each batch's results at once, as with argmax or a running sum, and keep only that."
)


@dataclass(frozen=True)
class KeptTotal:
    resource: Resource
    batch_bytes: int
    total_bytes: int  # on a node for the host, and on a rank for the device
    room_bytes: float  # beside what is held anyway

    def needs_more_than(self, share: float) -> bool:
        return _COPIES * self.total_bytes > share * self.room_bytes


def kept_totals(kept: KeptResults, batches: int, resting: Usage, setup: Setup) -> list[KeptTotal]:
    on_device = min(batches, kept.batches_on_device or batches)
    moved_bytes = kept.device_bytes if on_device < batches else 0
    host_bytes = max(kept.host_bytes, moved_bytes)
    amounts = (
        (HOST_MEMORY, host_bytes, batches * setup.job.ranks_per_node),
        (DEVICE_MEMORY, kept.device_bytes, on_device),
    )
    limits = setup.shown_limits
    return [
        KeptTotal(one, each, each * count, (one.limit(limits) or math.inf) - one.used(resting))
        for one, each, count in amounts
        if each
    ]


def too_much_kept(
    use: LoaderUse, kept: KeptResults, totals: list[KeptTotal], batches: int
) -> Iterator[Cause]:
    for one in totals:
        if not one.needs_more_than(1.0):
            continue
        total, room = format_size(one.total_bytes), format_size(max(0, int(one.room_bytes)))
        joining = "as they are joined" if kept.is_joined else "if they are joined"
        what = (
            f"The evaluation on {loader_name(use)} keeps {format_size(one.batch_bytes)} of each "
            f"batch's results. For its {batches:,} batches that is predicted to take {total} of "
            f"{one.resource.name}, and twice that {joining}, where {room} is left."
        )
        advice = _TRAINER_REMEDY if kept.is_by_trainer else _REMEDY
        if kept.is_by_trainer and one.resource is DEVICE_MEMORY:
            advice += f" {_TO_THE_HOST}"
        is_certain = kept.is_joined or one.total_bytes > one.room_bytes
        yield Cause(
            one.resource.code,
            what,
            advice,
            severity="error" if is_certain else "warning",
            origin=Origin.TRAINER,
            location=use.iterated_at,
        )
