"""Forecasts, from the recorded readings of a run."""

import random

import pytest

from autotune.core.record import Limits
from autotune.core.resources import Usage
from autotune.core.units import GIB, MIB
from autotune.watch.forecast import MAX_POINTS, Moment, Timeline, forecasts

EPOCH_S, LIMITS = 1200, Limits(host_bytes=20 * GIB)


def follow(gib_at, epochs, planned=None):
    """Return the epoch of the first forecast, and the last forecast. Each reading has noise."""
    timeline, chance, first, last = Timeline(), random.Random(0), None, None
    for time_s in range(10, epochs * EPOCH_S, 10):
        epoch = time_s / EPOCH_S
        heap_bytes = int(gib_at(epoch) * GIB + chance.uniform(0, 60 * MIB))
        timeline.add(Moment(time_s, epoch, usage=Usage(heap_bytes, trainer_bytes=heap_bytes)))
        if time_s % 70 == 0 and (found := list(forecasts(timeline.moments, LIMITS, planned))):
            first, last = first or epoch, found[0].finding
    assert len(timeline.moments) <= MAX_POINTS
    return first, last


@pytest.mark.parametrize(
    ("gib_at", "epochs", "told_by", "fatal_epochs"),
    [
        (lambda e: 3.5 + e, 8, 3.5, (17,)),
        (lambda e: 1.5 + e + 2 * (e % 1), 10, 8, (16, 17, 18)),
        (lambda e: 4 + max(0, e - 30) / 2, 42, 39, range(60, 66)),
        (lambda e: 2 + 20 * e, 1, 0.4, (1,)),
    ],
    ids=["leak", "under a sawtooth", "begins late", "within the first epoch"],
)
def test_a_leak_is_forecast_early(gib_at, epochs, told_by, fatal_epochs):
    first, last = follow(gib_at, epochs)

    assert first < told_by and last.epoch in fatal_epochs and "in the trainer" in last.message


@pytest.mark.parametrize(
    ("workers_at", "is_named"),
    [(lambda e: 4 * int(1 + e), True), (lambda e: 4 + 4 * (e % 1 > 0.8), False)],
)
def test_workers_that_pile_up_are_named_in_the_forecast(workers_at, is_named):
    epochs = [tenth / 10 for tenth in range(80)]
    usages = [Usage(int((4 + e) * GIB), workers=workers_at(e)) for e in epochs]
    moments = [Moment(e * EPOCH_S, e, usage=one) for e, one in zip(epochs, usages, strict=True)]

    (found,) = forecasts(moments, LIMITS, None)

    assert ("Live workers have risen from 8 to 32" in found.finding.message) == is_named


@pytest.mark.parametrize(
    "gib_at",
    [
        lambda e: 4,
        lambda e: 4 + 12 * (e % 1),
        lambda e: 4 + 12 * min(e, 1),
        lambda e: 4 + min(60 * e, 3),
        lambda e: 4 + 5 * (e > 7),
        lambda e: 4 + 8 * (e % 5 > 4.8),
    ],
    ids=["flat", "freed each epoch", "cache", "quick cache", "one jump", "rare validation"],
)
def test_what_levels_off_is_not(gib_at):
    assert follow(gib_at, 30) == (None, None)


def test_a_limit_beyond_the_planned_epochs_is_not():
    assert follow(lambda e: 3.5 + e, 8, planned=12) == (None, None)
