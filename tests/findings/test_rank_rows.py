"""What the ranks' rows of the delivery ledger are taken to mean."""

import random
from array import array
from dataclasses import replace

import pytest

from autotune.findings.deliveries import Deliveries
from autotune.findings.ranks import unequal_epoch, unequal_steps
from autotune.wire.delivery import DataParallel, Delivery, Draws, StepCount
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

SAMPLES, NOTED = 2_000_000, 50_000
TRAINING = LoaderUse("train.py:3", Settings(16), trains=True)
VALIDATION = LoaderUse("train.py:4", Settings(16), trains=False)
TOGETHER = DataParallel((0, 1), joins=False, first_input={}, first_input_samples=16)


def row(rank, drawn, total=SAMPLES // 2, use=TRAINING, may_overlap=False, **changes):
    draws = Draws(array("I", drawn).tobytes(), total, SAMPLES, may_overlap)
    batches = tuple({"[1]": hash(tuple(drawn[n : n + 16]))} for n in range(0, 64, 16))
    first = {"first_samples": tuple(drawn[:64]), "first_batches": batches}
    made = Delivery(rank, int(not use.trains), use, 1, 1, draws=draws, parallel=TOGETHER, **first)
    return replace(made, **changes)


def shuffled(seed, rank=0):
    return random.Random(seed).sample(range(SAMPLES), 2 * NOTED)[rank::2]


def verdicts(*rows):
    return [(one.severity, one.what) for one in Deliveries(rows).among_ranks()]


def test_an_overlap_is_measured_from_a_small_part_of_a_large_epoch():
    ((severity, what),) = verdicts(row(0, shuffled(0)), row(1, shuffled(1, 1)))

    estimate = int(what.partition("about ")[2].split()[0].replace(",", ""))
    assert severity == "error" and estimate == pytest.approx(SAMPLES / 4, rel=0.1)


def test_ranks_that_each_read_everything_in_their_own_order_get_a_warning():
    rows = (row(rank, shuffled(rank), total=SAMPLES) for rank in (0, 1))

    assert [severity for severity, _ in verdicts(*rows)] == ["warning"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["error"]),
        ({"parallel": None}, ["warning"]),
        ({"parallel": replace(TOGETHER, ranks=(0, 2))}, []),
        ({"repeats_samples": True}, []),
    ],
    ids=["data parallel", "unknown", "parts of one model", "repeated augmentation"],
)
def test_the_same_batches_are_a_fault_only_of_ranks_that_average_their_gradients(changes, expected):
    rows = (row(rank, shuffled(0), **changes) for rank in (0, 1))

    assert [severity for severity, _ in verdicts(*rows)] == expected


def with_replacement(seed):
    return random.Random(seed).choices(range(SAMPLES), k=NOTED)


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: row(rank, shuffled(0, rank)),
        lambda rank: row(rank, with_replacement(rank)),
        lambda rank: row(rank, shuffled(rank), may_overlap=True),
        lambda rank: row(rank, shuffled(rank), total=NOTED),
    ],
    ids=["shares", "with replacement", "by weight", "a few at random"],
)
def test_healthy_draws_stay_quiet(make):
    assert verdicts(make(0), make(1)) == []


@pytest.mark.parametrize(("of_rank", "leaks"), [(1, True), (0, False), (None, False)])
def test_validation_leaks_only_into_another_ranks_training(of_rank, leaks):
    shares = [list(range(rank, 8000, 2)) for rank in (0, 1)]
    held_out = list(range(9000, 9500)) if of_rank is None else shares[of_rank][:500]
    rows = [row(rank, share, total=4000) for rank, share in enumerate(shares)]

    found = verdicts(*rows, row(0, held_out, total=500, use=VALIDATION))

    assert ["Rank 1 trains on about 500 of the 500" in what for _, what in found] == [True] * leaks


@pytest.mark.parametrize(
    ("behind", "ahead", "words"),
    [
        ((66, 65), (66, 66), "skipped"),
        ((110, 107), (109, 108), "skipped"),
        ((40, 40), (41, 41), "ran out"),
        ((40, 80), (41, 81), "ran out"),
        ((40, 10), (44, 11), "ran out"),
    ],
)
def test_a_rank_that_skips_is_told_from_one_that_runs_out(behind, ahead, words):
    cause = unequal_steps([StepCount(0, *ahead), StepCount(1, *behind)])

    assert cause.rank == 1 and f"Rank 1 {words}" in cause.what
    assert f"made {behind[1]} steps on {behind[0]} batches" in cause.what


@pytest.mark.parametrize(
    ("steps", "joins", "is_found"), [(11, False, True), (11, True, False), (12, False, False)]
)
def test_unequal_steps_in_an_epoch_are_healthy_under_join(steps, joins, is_found):
    done = {"is_complete": True, "batches": 12, "parallel": replace(TOGETHER, joins=joins)}
    rows = [row(0, [0], synced_steps=12, **done), row(1, [1], synced_steps=steps, **done)]

    assert bool(unequal_epoch(rows)) == is_found
