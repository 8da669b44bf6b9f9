"""The batch that needs most memory, as the job's own collate function makes it."""

import math
import re
from collections.abc import Mapping
from itertools import chain, cycle, islice
from typing import Any

from autotune.inside import batches, lengths
from autotune.inside.driver.costs import ReadyBatches, SamplePool, compiled_unless
from autotune.inside.driver.driver import Driver, Steps
from autotune.inside.hooks.identities import nested_samplers
from autotune.wire.requests import CollateLonger, StepOnLongest

_GROUPS_BY_LENGTH = re.compile("length|bucket|sort", re.IGNORECASE)
_LONGER, _PAST_ANY_PADDING, _MAX_STRETCHED_BYTES = 4, 4096, 64 << 20


def _long_samples(
    driver: Driver, pool: SamplePool, indices: tuple[int, ...], wanted: Mapping[str, int]
) -> tuple[Any, list[Any]]:
    """Return one that is stretched to the lengths which none reaches, and the real ones."""
    driver.read_here()
    real = [driver.tracer.read_one(index) for index in indices] or pool.usual_samples()[:1]
    measured = [lengths.of_sample(sample) for sample in real]
    unreached = {
        axis: length
        for axis, length in wanted.items()
        if all(one.get(axis, 0) < length for one in measured)
    }
    return lengths.stretched(real[0], unreached), real


def _worst_batch(driver: Driver, pool: SamplePool, request: StepOnLongest) -> Any:
    """Padding needs one long sample. Where samples are packed into one row, their sum counts."""
    size, copies = request.batch_size or 1, request.copies
    longest, real = _long_samples(driver, pool, request.indices[:size], dict(request.lengths))
    samplers = nested_samplers(driver.loader.template._index_sampler)
    if any(_GROUPS_BY_LENGTH.search(type(one).__name__) for one in samplers):
        copies = size
    samples = chain([longest], real[1:], real[:1] * (copies - 1), cycle(pool.usual_samples(size)))
    return pool.collated(list(islice(samples, size)))


def step_on_longest(driver: Driver, pool: SamplePool, request: StepOnLongest) -> Steps[int | None]:
    size, worst = request.batch_size, _worst_batch(driver, pool, request)
    # Two in a row meet the gradients of an earlier batch. The rest only lead up to the optimizer.
    rest = max(0, driver.batches_per_step(size) - 2) if driver.script else 0
    usual = [pool.ready_batch(size)] * rest if rest else []
    with compiled_unless(request.eager):
        yield from ReadyBatches(driver, [worst, worst, *usual], size).warm_up()
    return driver.peak_bytes()


def is_cut_by_collate(driver: Driver, pool: SamplePool, request: CollateLonger) -> bool:
    wanted = dict(request.lengths)
    longer = {axis: _LONGER * length + _PAST_ANY_PADDING for axis, length in wanted.items()}
    sample, _ = _long_samples(driver, pool, request.indices[:1], wanted)
    by_field: dict[str, float] = {}
    for axis, length in wanted.items():
        field = axis.rpartition(":")[0]
        by_field[field] = by_field.get(field, 1.0) * longer[axis] / max(1, length)
    if batches.size_bytes(sample) * max(by_field.values(), default=math.inf) > _MAX_STRETCHED_BYTES:
        return False
    pairs = [
        batches.copy_to_collate([one, one]) for one in (sample, lengths.stretched(sample, longer))
    ]
    try:
        shapes = [lengths.shapes(driver.loader.collate_fn(pair)) for pair in pairs]
    except Exception:  # it is no sample of the user's
        return False
    return bool(shapes[0]) and shapes[0] == shapes[1]
