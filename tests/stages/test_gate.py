"""What `check` decides, on the fake Runner."""

import math

import pytest
from fake_runner import check
from world import World

from autotune.core.units import MIB
from autotune.stages.check import Gate
from autotune.wire.settings import Settings

RESTARTING = Settings(32).but(num_workers=8)
PERSISTENT = RESTARTING.but(persistent_workers=True)


def found(record):
    return [(finding.code, finding.severity) for finding in record.findings]


@pytest.mark.parametrize("world", [World(), World(shards=8), World(uses_set_epoch=True)])
def test_a_healthy_job_passes_within_its_allowance(world):
    record = check(world, RESTARTING)

    assert (record.status, record.findings) == ("ok", [])
    assert record.coverage.epoch_starts >= 3 and record.coverage.samples_compared
    assert record.duration_s < 55


def test_coverage_says_how_little_of_a_large_dataset_was_read():
    world = World(samples=1_000_000)

    usual, full = check(world, PERSISTENT), check(world, PERSISTENT, Gate(full=True), budget="2h")

    assert usual.coverage.share == usual.coverage.samples_read / 1_000_000 < 0.1
    assert (full.coverage.share, full.coverage.samples_read) == (1, 1_000_000)


@pytest.mark.parametrize(
    ("settings", "epochs", "severity", "epoch"),
    [
        (PERSISTENT, 100, "error", 16),
        (PERSISTENT, 15, "warning", 16),
        (RESTARTING, 100, "warning", None),
    ],
)
def test_a_leak_is_an_error_only_if_the_planned_run_reaches_the_limit(
    settings, epochs, severity, epoch
):
    """An epoch leaks 3.9 GiB, and 61.8 GiB are free."""
    record = check(World(samples=4000, leak_bytes=MIB), settings, epochs=epochs)

    assert found(record) == [("growth", severity)]
    assert record.findings[0].epoch == epoch
    assert "even one that was read before" in record.findings[0].message


@pytest.mark.parametrize(("cached", "is_doubted"), [(math.inf, True), (2_000, False)])
def test_a_cache_that_fits_is_not_taken_for_proven_while_it_grows(cached, is_doubted):
    world = World(samples=100_000, cache_bytes=20_000, cache_samples=cached, cpu_s=0.003)

    record = check(world, PERSISTENT)

    assert record.findings == []
    assert any("as a cache does" in one for one in record.skipped_checks) == is_doubted


@pytest.mark.parametrize(("cached", "expected"), [(math.inf, [("growth", "error")]), (66_000, [])])
def test_a_cache_is_read_further_to_see_whether_it_levels_off(cached, expected):
    world = World(samples=10_000_000, cache_bytes=20_000, cache_samples=cached, cpu_s=0.003)

    record = check(world, RESTARTING)

    assert record.coverage.samples_read < cached  # so it was still growing at first
    assert found(record) == expected
    assert all("for each new sample, like a cache" in one.message for one in record.findings)


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [({"fragment_bytes": 6000}, []), ({"leak_bytes": 6000}, [("growth", "error")])],
)
def test_a_full_caches_fragments_level_off_and_a_leak_as_slow_does_not(repeats, expected):
    cache = {"cache_bytes": 20_000, "cache_samples": 66_000}
    world = World(samples=10_000_000, cpu_s=0.003, **cache, **repeats)

    record = check(world, PERSISTENT)

    assert found(record) == expected
    assert all("even one that was read before" in one.message for one in record.findings)


@pytest.mark.parametrize(("speedup", "status"), [(1.1, "ok"), (2.0, "unsafe")])
def test_a_slowdown_fails_only_beyond_what_is_allowed(speedup, status):
    recorded = {"samples_per_s": speedup * World().samples_per_s(PERSISTENT)}

    record = check(World(), PERSISTENT, Gate(max_slowdown=0.2), recorded)

    assert record.status == status
    assert len([trial for trial in record.trials if trial.stage == "measure"]) == (
        1 if status == "ok" else 3
    )


@pytest.mark.parametrize(("strict", "exit_code"), [(False, 0), (True, 1)])
def test_a_warning_fails_only_under_strict(strict, exit_code):
    record = check(World(thread_pool_slowdown=3.0), PERSISTENT, Gate(strict=strict))
    assert (found(record), record.exit_code) == ([("oversubscription", "warning")], exit_code)


def test_erratic_thread_pools_are_measured_again_until_the_loss_is_sure():
    def trials_and_findings(batch_spread):
        world = World(thread_pool_slowdown=2.0, batch_spread=batch_spread, cpu_s=0.008, seed=1)
        record = check(world, PERSISTENT.but(num_workers=2))
        return sum(trial.stage == "measure" for trial in record.trials), found(record)

    assert trials_and_findings(0.5) == (4, [("oversubscription", "warning")])
    assert trials_and_findings(0.05) == (2, [("oversubscription", "warning")])


def test_a_full_device_is_a_warning():
    assert found(check(World(device_capacity=34), PERSISTENT)) == [("device-memory", "warning")]


def test_a_budget_that_ends_first_is_inconclusive_and_still_names_the_machine():
    record = check(World(), PERSISTENT, budget="3s")
    assert (record.exit_code, record.machine.usable_cpus) == (3, 64)


@pytest.mark.parametrize(("max_steps", "severity"), [(10_000, "warning"), (30_000, "error")])
def test_max_steps_is_the_horizon_of_a_leak(max_steps, severity):
    """An epoch has 3,125 steps, and memory runs out after about 20,000."""
    record = check(World(leak_bytes=100_000), PERSISTENT, max_steps=max_steps)

    assert found(record) == [("growth", severity)]
    assert f"epoch 7, by step 21,875 of {max_steps:,} planned" in record.findings[0].message


def test_max_steps_gives_a_stream_without_an_end_its_length():
    world = World(shards=8, samples=10**9, leak_bytes=100_000)

    assert found(check(world, RESTARTING, max_steps=30_000)) == [("growth", "error")]
    assert found(check(world, RESTARTING, max_steps=3_000)) == []


@pytest.mark.parametrize(
    ("settings", "epochs", "severity"),
    [
        (PERSISTENT, 100, "error"),
        (Settings(32), 100, "error"),
        (RESTARTING, 100, "warning"),
        (PERSISTENT, 1, "warning"),
    ],
)
def test_a_mutation_is_an_error_only_if_a_later_epoch_would_meet_it(settings, epochs, severity):
    record = check(World(mutates=True), settings, epochs=epochs)

    assert found(record) == [("dataset-mutated", severity)]


def test_the_epoch_of_a_fault_is_never_the_rehearsals_own_count():
    record = check(World(leak_bytes=40 * MIB), PERSISTENT)

    assert {(one.code, one.epoch) for one in record.findings} <= {
        ("host-memory", None),
        ("growth", 1),
    }
    assert record.status == "unsafe"
