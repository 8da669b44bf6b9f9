"""Batch sizes where shapes vary, on the fake Runner. Each world's longest sample allows 60."""

import re
from dataclasses import replace

import pytest
from fake_runner import check, tune
from world import World

from autotune.report import wording
from autotune.wire.requests import LookUpLengths, StepOnLongest
from autotune.wire.settings import Settings

LOG_NORMAL, TRUNCATED = 0, 2


@pytest.mark.parametrize("power", [1, 2])
def test_listed_lengths_give_the_longest_exactly(power):
    world = World.with_lengths(LOG_NORMAL, lists_lengths=True, length_power=power)

    record = tune(world)

    assert 50 <= record.dataloader["batch_size"] <= 54
    assert record.coverage.longest_length == world.lengths.max()
    assert re.search(r"safe as far as rehearsed \([^)]*\)\.$", wording.verdict(record))
    assert "going by dataset.lengths" in wording.longest(record)


@pytest.mark.parametrize("reports_device_memory", [True, False])
def test_a_tail_that_cannot_be_bounded_is_predicted_and_named_beside_the_verdict(
    reports_device_memory,
):
    world = World.with_lengths(
        LOG_NORMAL, reports_device_memory=reports_device_memory, samples=12_000_000
    )

    record = tune(world)

    assert 25 <= record.dataloader["batch_size"] <= 60
    covered = record.coverage.longest_length
    assert f"Samples longer than {covered:,} are not ruled out" in wording.verdict(record)
    assert "predicted" in wording.longest(record)


@pytest.mark.parametrize(
    ("world", "says", "is_bounded"),
    [
        (World.with_lengths(TRUNCATED, samples=3_000_000), "cut off", False),
        (World.with_lengths(0, samples=5000), "all 5,000", True),
    ],
)
def test_a_cut_or_a_whole_read_costs_no_batch_size_and_only_the_read_is_proof(
    world, says, is_bounded
):
    record = tune(world)

    assert says in wording.longest(record) and 50 <= record.dataloader["batch_size"] <= 54
    assert ("not ruled out" not in wording.verdict(record)) == is_bounded


def test_fixed_shapes_are_never_stretched():
    asked = []

    record = tune(World(fixed_batch=None, launch_s=0.06, device_capacity=61), before=asked.append)

    assert record.dataloader["batch_size"] == 54 and wording.longest(record) is None
    assert not any(isinstance(request, LookUpLengths | StepOnLongest) for request in asked)


@pytest.mark.parametrize(
    ("size", "lists_lengths", "expected"),
    [(64, True, ["error"]), (64, False, ["warning"]), (16, True, []), (16, False, [])],
)
def test_check_fails_on_a_real_sample_and_warns_of_a_predicted_one(size, lists_lengths, expected):
    world = World.with_lengths(LOG_NORMAL, lists_lengths=lists_lengths, samples=3_000_000)

    record = check(world, Settings(size).but(num_workers=2))

    assert [finding.severity for finding in record.findings] == expected
    assert all(finding.code == "device-memory" for finding in record.findings)
    if expected == ["error"]:
        assert record.findings[0].index == world.lengths.argmax()


def test_shapes_that_first_vary_in_the_rehearsal_send_the_ladder_back_down():
    world = World.with_lengths(LOG_NORMAL, lists_lengths=True)

    record = tune(replace(world, seems_fixed=True))

    assert [trial.outcome for trial in record.trials].count("device-memory") == 1
    assert 50 <= record.dataloader["batch_size"] <= 54
