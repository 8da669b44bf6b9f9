"""A reason claims only what was measured."""

import re

import pytest

from autotune.core.job import Job
from autotune.core.record import Limits
from autotune.tune.cost_model import CostModel
from autotune.tune.estimates import Estimate, Measurement
from autotune.tune.reasons import Reasons
from autotune.tune.space import Space
from autotune.wire.replies import SampleCosts, StepCost
from autotune.wire.settings import Settings

IMAGES = SampleCosts(100, 0.004, 0.0004, 0.1, 0.0, None, 600_000, 2)
STEPS = (StepCost(64, 0.0064, 0.001), StepCost(128, 0.0128, 0.001))
MODEL = CostModel(IMAGES, STEPS, cpus=64, epoch_samples=1_000_000, can_pin=True)
SPACE = Space(Job(), MODEL, Limits(), Settings(None), (64, 128))
PICK = Settings(64).but(num_workers=4)
RIVALS = {
    "batch_size": PICK.but(batch_size=128),
    "num_workers": PICK.but(num_workers=8, prefetch_factor=4),
    "pin_memory": PICK.but(pin_memory=True),
    "prefetch_factor": PICK.but(prefetch_factor=8),
}


def reasons(pick, *rivals):
    return Reasons(
        SPACE, pick, Estimate(1000, 0.01), [Measurement(pick, 1000), *rivals], None
    ).all()


@pytest.mark.parametrize("knob", RIVALS)
@pytest.mark.parametrize(
    ("rate", "says"), [(1005, "measured no faster"), (800, "20% slower"), (1300, "30% faster")]
)
def test_a_comparison_is_made_only_with_a_trial_of_that_knob(knob, rate, says):
    found = reasons(PICK, Measurement(RIVALS[knob], rate))

    reason = found.pop(knob)
    assert says in reason and "predicted" not in reason
    assert all(", predicted" in other and "measured" not in other for other in found.values())


@pytest.mark.parametrize(
    ("pick", "knob"),
    [
        (PICK.but(num_workers=0), "num_workers"),
        *((RIVALS[k], k) for k in ("pin_memory", "prefetch_factor")),
    ],
)
def test_a_pick_that_met_no_rival_claims_no_gain(pick, knob):
    assert "not tried, predicted" in reasons(pick)[knob]


def test_more_workers_that_should_have_helped_are_not_said_to_gain_nothing():
    assert re.fullmatch(
        r"more workers: not tried, predicted \d+% faster", reasons(PICK)["num_workers"]
    )


@pytest.mark.parametrize(("error", "is_doubted"), [(0.01, False), (0.1, True)])
def test_a_difference_within_the_noise_is_said_to_be(error, is_doubted):
    found = reasons(PICK, Measurement(RIVALS["pin_memory"], 920, error))

    assert ("within the noise" in found["pin_memory"]) == is_doubted


def test_a_replayed_rate_is_not_called_measured():
    found = reasons(PICK, Measurement(RIVALS["num_workers"], 800, 0.01, is_replayed=True))

    assert found["num_workers"] == "more workers: tried, and predicted 20% slower"


@pytest.mark.parametrize(
    ("persists", "restart_share", "says"),
    [
        (False, None, "not tried, predicted"),
        (False, 0.001, "measured under 0.5%"),
        (True, 0.01, "measured to save 10 s an epoch"),
    ],
)
def test_persistence_is_explained_by_the_measured_cost_of_a_restart(persists, restart_share, says):
    twin = Measurement(PICK.but(persistent_workers=True), 1000, restart_share=restart_share)
    pick, measured = PICK.but(persistent_workers=persists), [twin] if restart_share else []

    found = Reasons(SPACE, pick, Estimate(1000, 0.01), measured, None).all()

    assert says in found["persistent_workers"]
