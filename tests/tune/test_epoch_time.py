"""Scaling a script's shortened epochs to real ones."""

from dataclasses import replace

import pytest
from timed_script import BATCH, TRAINING, VALIDATION, Loader

from autotune.tune.epoch_time import RealRun, scaled, shares
from autotune.tune.loader_cost import RankHost
from autotune.wire.settings import Settings
from autotune.wire.times import ScriptTimes, TimedPass

RUN = RealRun(RankHost(cpus=16, start_s=lambda settings: 0.01 * settings.num_workers), epochs=10**6)
TRAIN, VAL = Loader(batches=1000, load_s=0.0, work_s=0.1), Loader(batches=50, load_s=0.2, work_s=0)


def epoch_of(*loaders, run=RUN, is_timed=True, loads=(), **more):
    return scaled(ScriptTimes(loaders, **more), loads, run, is_timed)


def trained(limit=10):
    return TRAIN.times(TRAINING, TRAIN.own, limit)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 8])
@pytest.mark.parametrize(("is_timed", "limit"), [(True, 60), (False, 3)])
def test_a_short_pass_gives_the_time_of_a_whole_one(count, is_timed, limit):
    loader, settings = Loader(batches=5000, open_s=2.0), Settings(BATCH).but(num_workers=count)

    times = loader.times(TRAINING, settings, limit)
    epoch = epoch_of(times, is_timed=is_timed, loads=loader.loads(0))

    assert epoch.total_s == pytest.approx(loader.real_s(settings), rel=0.02)
    assert epoch.is_predicted == bool(count and not is_timed)


@pytest.mark.parametrize("limit", [26, 31, 36, 45])
def test_bursts_are_counted_whole_wherever_the_pass_is_cut(limit):
    waits_s = tuple(0.0 if number % 12 else 2.4 for number in range(limit))
    one = TimedPass(waits_s, (0.08,) * limit, (0.08,) * limit, real_batches=1200)

    epoch = epoch_of(replace(trained(limit), passes=(one, one)))

    assert epoch.total_s == pytest.approx(100 * 2.4 + 1200 * 0.08, rel=0.01)


@pytest.mark.parametrize("phase", range(12))
def test_a_buffer_that_outlives_the_pass_has_its_bursts_anywhere_in_it(phase):
    waits_s = tuple(2.4 if number % 12 == phase else 0.0 for number in range(30))
    one = TimedPass(waits_s, (0.08,) * 30, (0.08,) * 30, real_batches=48)

    epoch = epoch_of(replace(trained(30), passes=(one, one)))

    assert epoch.total_s == pytest.approx(4 * 2.4 + 48 * 0.08, rel=0.01)
    assert epoch.relative_error <= 0.05


@pytest.mark.parametrize(
    ("seen", "interval", "passes"),
    [
        ({}, None, 1),
        ({"passes_per_epoch": 0.2}, None, 0.2),  # every fifth epoch
        ({"passes_per_epoch": 2, "is_mid_epoch": True}, None, 200),  # every fifth step
        ({"passes_per_epoch": 4, "is_mid_epoch": True}, 0, 4),  # a Trainer's share of an epoch
        ({}, 250, 4),  # a Trainer's steps, which were brought forward
    ],
)
def test_validation_counts_as_often_as_the_real_run_has_it(seen, interval, passes):
    validation = replace(VAL.times(VALIDATION, VAL.own, 4), **seen)

    epoch = epoch_of(trained(), validation, validation_interval=interval, other_s=3.0)

    assert epoch.parts_s() == pytest.approx([100, 0, 0, passes * 10, 3])


def test_a_loop_with_a_fixed_number_of_steps_is_not_scaled_up():
    endless = replace(trained(), passes_per_epoch=5, batches_per_epoch=50)

    assert epoch_of(endless).total_s == pytest.approx(5.0)
    assert epoch_of(trained(), run=replace(RUN, steps_per_epoch=200)).total_s == pytest.approx(20)


def test_what_only_the_first_pass_costs_is_spread_over_the_run():
    opening = replace(VAL, open_s=30.0).times(VALIDATION, VAL.own, 4)

    epoch = epoch_of(trained(), opening, run=replace(RUN, epochs=10))

    assert epoch.parts_s()[3] == pytest.approx(10 + 3)


def test_no_shares_are_claimed_for_a_loader_in_a_thread():
    assert shares([epoch_of(trained())]).step == 1
    assert shares([epoch_of(replace(trained(), is_in_thread=True))]) is None
