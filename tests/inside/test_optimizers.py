"""Counting the batches in an optimizer step, for the ways in which loops are written."""

import pytest

from autotune.inside.driver.optimizers import OptimizerWatch

# `f` fetches a batch, `b` is a backward pass, and `s` an optimizer step.
LOOPS = {
    "plain": ("fbs" * 3, 1),
    "every fourth": ("fbfbfbfbs" * 2, 4),
    "the first too": ("fbs" + "fbfbfbfbs" * 2, 4),
    "fetched together": ("ffffbbbbs" * 2, 4),
    "one fetched ahead": ("f" + "fbfbfbs" * 2, 3),
    "a GAN": ("fbbsbs" * 3, 1),
    "a GAN that accumulates": ("fbbfbbss" * 2, 2),
    "a batch in parts": ("fbbbbs" * 3, 1),
    "two batches at once": ("ffbs" * 3, 1),
    "epochs of six": ("fbfbfbfbsfbfbs" * 2, 4),
}


def watched(loop):
    watch, fetched = OptimizerWatch(), 0
    watch.exists = True
    for event in loop:
        fetched += event == "f"
        if event == "b":
            watch.add_backward(fetched)
            fetched = 0
        if event == "s":
            watch._stepped()
    return watch


@pytest.mark.parametrize(("loop", "batches"), LOOPS.values(), ids=LOOPS)
def test_the_batches_in_a_step_are_counted(loop, batches):
    watch = watched(loop)

    assert (watch.is_counted, watch.accumulation) == (True, batches)


@pytest.mark.parametrize("loop", ["fbfbfb", "fbsfbfbfb"])
def test_nothing_is_known_before_a_usual_step(loop):
    watch = watched(loop)

    assert (watch.is_counted, watch.accumulation) == (False, None)
