"""The summary says no more than was measured."""

import pytest

from autotune import Record
from autotune.report import wording

FASTER = {"samples_per_s": 200, "baseline_samples_per_s": 100, "ceiling_samples_per_s": 700}


def facts(**fields):
    return dict(wording.facts(Record(status="ok", dataloader={"num_workers": 2}, **fields)))


@pytest.mark.parametrize(("steps", "is_safe"), [(0, True), (2, False), (40, True)])
def test_a_verdict_on_few_steps_says_so(steps, is_safe):
    verdict = wording.verdict(Record(status="ok", coverage={"steps": steps}))
    assert ("Safe" in verdict, "only 2 steps" in verdict) == (is_safe, not is_safe)


@pytest.mark.parametrize(("job", "span"), [({}, "an epoch"), ({"epochs": 10}, "over 10 epochs")])
def test_time_is_saved_only_over_epochs_that_were_planned(job, span):
    assert span in facts(measured=FASTER, epoch_samples=1000, job=job)["Saves"]


def test_the_model_is_never_the_bottleneck_at_a_small_share_of_its_ceiling():
    for wait_share in (0.0, 0.7):
        text = facts(measured=FASTER | {"data_wait_share": wait_share})["Bottleneck"]
        assert text.startswith("the model") != ("29%" in text)


def test_nothing_was_faster_only_if_something_else_was_timed():
    own = {"measured": FASTER, "baseline": {"num_workers": 2}}
    rival = {"stage": "search", "dataloader": {}, "outcome": "ok", "samples_per_s": 1}
    assert facts(**own)["Speed"].endswith("nothing else was timed")
    assert facts(**own, trials=[rival])["Speed"].endswith("nothing was clearly faster")


def test_a_run_on_the_cpu_cannot_be_taken_for_one_on_a_gpu():
    assert facts(machine={"device": "Xeon", "device_type": "cpu"})["Device"] == "the CPU (Xeon)"
