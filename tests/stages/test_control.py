"""What a control makes of a script's failure, with a Runner that answers from a function."""

from dataclasses import replace

import pytest
from fake_runner import context_for
from world import World

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, Reach, Stall
from autotune.stages.control import Overruled, confirmed
from autotune.wire.applying import LoaderMark
from autotune.wire.heartbeat import ProcessState
from autotune.wire.replies import ScriptFacts
from autotune.wire.script_epochs import LoaderUse, RunScript, ScriptReport
from autotune.wire.settings import Settings

OWN, TRIED = Settings(32).but(num_workers=2), Settings(32).but(num_workers=8)
FACTS = ScriptFacts("t.py:1", LoaderMark("Rows", (), shuffles=True), "", "cpu", 1)
SHORT_EPOCHS = RunScript(OWN, 8.0, 100, 11, 4)
VALIDATION = LoaderUse("t.py:2", OWN, trains=False)


def failure(code="script-error", steps=3, epoch=0, settings=OWN, plan=None, **known):
    return Cause(code, "It failed.", "", reach=Reach(steps, epoch, settings, plan), **known)


def passes(plan):
    use = LoaderUse("t.py:1", plan.settings, trains=True, cut_to=plan.batches)
    return Answer([ScriptReport({0: use}, plan.until[1], plan.until[0], has_ended=True)])


def reads_all(plan):
    report = passes(plan).reply
    return Answer([replace(report, loaders={0: replace(report.loaders[0], is_read_whole=True)})])


def uses_both(plan):
    report = passes(plan).reply
    return Answer([replace(report, loaders=report.loaders | {1: VALIDATION})])


def is_too_slow(plan):
    return Answer([replace(passes(plan).reply, has_ended=False)])


def fails(plan):
    raise TrialFailed(failure())


def fails_with_many_workers(plan):
    return fails(plan) if plan.settings == TRIED else passes(plan)


def runs_out_of_time(plan):
    raise OutOfTime


def control(cause, script, plans=None, **workload):
    context, plans = context_for(World()).started(), [] if plans is None else plans
    seen = replace(context.setup.workload, script=FACTS, own_settings=OWN, **workload)
    context = replace(context, setup=replace(context.setup, workloads=(seen,)))
    context.runner.run = lambda plan: plans.append(plan) or script(plan)
    return confirmed(context, [cause])[0]


def test_a_failure_that_comes_back_stands_as_it_is():
    assert control(failure(), fails) == failure()


@pytest.mark.parametrize("script", [is_too_slow, runs_out_of_time])
def test_one_that_cannot_be_reached_again_stands_unconfirmed(script):
    found = control(failure(), script).finding()

    assert found.severity == "error" and "Unconfirmed" in found.message


def test_one_that_only_other_settings_meet_is_theirs():
    found = control(failure(settings=TRIED), fails_with_many_workers).finding()

    assert found.severity == "error" and f"with its own settings ({OWN})" in found.message


@pytest.mark.parametrize("settings", [OWN, TRIED, None])
def test_one_that_strikes_at_once_and_never_alone_is_ours(settings):
    with pytest.raises(Overruled) as overruled:
        control(failure(settings=settings), passes)

    assert overruled.value.warning is None


@pytest.mark.parametrize(
    "cause",
    [
        failure("hang", steps=500),
        failure("model-error", steps=7),
        failure("worker-death", epoch=12, restart_epoch=12),
        failure("hang", symptom=Stall(ProcessState(0, 0, 1), "deadlocked", 2.0, ())),
    ],
)
def test_one_that_may_be_a_race_stays_a_warning(cause):
    with pytest.raises(Overruled) as overruled:
        control(cause, passes)

    assert overruled.value.warning.severity == "warning"


@pytest.mark.parametrize(
    "cause",
    [
        failure("sample-error", index=7, needs_workers=False),
        failure("hang", index=7, settings=Settings(32)),
        failure("host-memory"),
        failure(severity="warning"),
    ],
)
def test_a_sample_that_fails_alone_needs_no_control_and_nor_does_a_resource(cause):
    plans = []

    assert (control(cause, passes, plans), plans) == (cause, [])


@pytest.mark.parametrize(
    ("cause", "workload", "batches", "other_batches", "until"),
    [
        (failure(steps=3), {}, None, None, (40, 0)),
        (failure(steps=100), {}, None, None, (202, 0)),
        (failure("hang", index=400), {}, None, None, (1, 1)),
        (failure("model-error", steps=100), {}, None, None, (1, 1)),
        (failure("sample-error", index=3199), {"can_replay": False}, None, None, (400, 0)),
        (failure("hang", epoch=12, index=0, restart_epoch=12), {}, 3, 1, (1, 12)),
        (failure(steps=33, epoch=3, plan=SHORT_EPOCHS), {}, 11, 4, (34, 3)),
        (
            failure("hang", 11, 1, plan=SHORT_EPOCHS, index=9, other_loader=VALIDATION),
            {},
            11,
            None,
            (12, 1),
        ),
    ],
)
def test_it_goes_as_far_and_reads_whole_epochs_for_a_sample(
    cause, workload, batches, other_batches, until
):
    plans = []

    control(cause, fails, plans, **workload)

    assert [(p.batches, p.other_batches, p.until) for p in plans] == [
        (batches, other_batches, until)
    ]


@pytest.mark.parametrize(
    ("cause", "workload"),
    [
        (failure("hang", index=400), {"population": 10**6}),
        (failure("hang", 11, 1, plan=SHORT_EPOCHS, other_loader=VALIDATION), {}),
    ],
)
def test_coming_as_far_proves_nothing_if_the_sample_or_the_loader_was_left_out(cause, workload):
    assert "Unconfirmed" in control(cause, passes, **workload).finding().message


@pytest.mark.parametrize(
    "cause",
    [
        failure("hang", index=400),
        failure("sample-error", 0, 1, plan=SHORT_EPOCHS, index=3000, other_loader=VALIDATION),
    ],
)
def test_nor_if_the_loop_has_not_read_that_loader_to_its_end(cause):
    assert "Unconfirmed" in control(cause, uses_both).finding().message


def test_a_sample_that_passes_in_a_whole_epoch_stays_a_warning():
    with pytest.raises(Overruled) as overruled:
        control(failure("hang", index=400), reads_all)

    assert overruled.value.warning.severity == "warning"
