"""What a script's own epochs are taken to mean, with a Runner that answers from a function."""

import contextlib
from dataclasses import replace

import pytest
from fake_runner import context_for
from world import World

from autotune.core.answers import Answer, TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime
from autotune.core.finding import Cause, Death, Origin
from autotune.core.resources import Reading, Usage
from autotune.core.units import GIB, KIB, MIB
from autotune.findings.projection import Horizon
from autotune.stages.rehearsal.epochs import Observations, causes_in
from autotune.stages.rehearsal.result import Explanations, settle
from autotune.stages.rehearsal.script_epochs import ScriptEpochs
from autotune.wire.applying import LoaderMark
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import Phase, ProcessState
from autotune.wire.replies import RankError, ScriptFacts
from autotune.wire.script_epochs import Kept, LoaderUse, ScriptReport
from autotune.wire.settings import Settings

SETTINGS, REAL_BATCHES = Settings(32).but(num_workers=2), 3125
MARK = LoaderMark("Rows", (), shuffles=True)


def own_epochs(script, earlier=()):
    """Return the settled results, and the plans that were tried. The host has 64 GiB."""
    context, plans, results = context_for(World()).started(), [], []
    workload = replace(context.setup.workload, script=ScriptFacts("t.py:1", MARK, "", "cpu", 1))
    seen = Observations(replace(context.setup, workloads=(workload,)), SETTINGS, Horizon(100))
    context.runner.run = lambda plan: plans.append(plan) or script(plan)
    check = ScriptEpochs(context, seen, 10, 0, full=False, sameness=None)
    with contextlib.suppress(OutOfTime):
        results += check.run()
    freed = check.growth.freed_each_epoch if check.growth else ()
    known = Explanations(failed_after_an_epoch=True, freed_each_epoch=freed)
    return settle(earlier, results, known), plans


def answer(plan, per_epoch=0, per_step=0, kept=0, epochs=12):
    batches = plan.stretched[1] if plan.stretched else plan.batches
    in_pass = Kept(batches, min(kept, batches), min(kept, batches) * 40 * MIB)
    use = LoaderUse("t.py:1", SETTINGS, True, True, REAL_BATCHES, batches, epochs)
    use = replace(use, delivered=epochs * (batches or 0), kept_in_pass=in_pass)
    report = ScriptReport({0: use}, epochs, use.delivered, batches)
    heaps = [GIB + n * (per_epoch + per_step * batches) for n in range(epochs + 1)]
    rows = [Reading(Usage(heap, trainer_bytes=heap), epoch=n) for n, heap in enumerate(heaps)]
    return Answer([report], rows, script=report)


def verdicts(results):
    return [(one.code, one.severity, one.epoch) for one in causes_in(results)]


@pytest.mark.parametrize(
    ("growth", "expected"),
    [
        ({}, []),
        ({"per_epoch": 11 * MIB}, [("growth", "warning", 5865)]),
        ({"per_step": MIB}, [("growth", "error", 21)]),
        ({"per_epoch": 100 * KIB}, []),
    ],
)
def test_the_same_rise_is_projected_by_what_it_follows(growth, expected):
    assert verdicts(own_epochs(lambda plan: answer(plan, **growth))[0]) == expected


def test_a_rise_that_stops_on_repeated_samples_is_a_cache():
    results, _ = own_epochs(lambda plan: answer(plan, per_step=0 if plan.replays else MIB))

    assert causes_in(results) == []


@pytest.mark.parametrize(
    ("kept", "expected"), [(10**6, [("growth", "error", 1)]), (16, []), (2, [])]
)
def test_a_whole_pass_is_told_from_the_last_few_batches(kept, expected):
    assert verdicts(own_epochs(lambda plan: answer(plan, kept=kept))[0]) == expected


def raising(text, when):
    def script(plan):
        if not when(plan):
            return answer(plan)
        known = {"location": "t.py:9", "epoch": 1, "origin": Origin.TRAINER}
        error = RankError(0, Raised(text, ()), Phase.BETWEEN)
        cause = Cause(
            "script-error",
            "Our words, such as ValueError, decide nothing.",
            "",
            symptom=error,
            **known,
        )
        raise TrialFailed(cause, so_far=replace(answer(plan, epochs=0), steps=11, symptom=error))

    return script


@pytest.mark.parametrize(
    ("script", "errors", "launches"),
    [
        (raising("FileNotFoundError", bool), 1, 1),
        (raising("ValueError: bad metric", bool), 1, 2),
        (raising("ValueError: one class", lambda plan: plan.other_batches), 0, 2),
    ],
)
def test_only_an_error_that_short_epochs_could_cause_is_tried_again(script, errors, launches):
    results, plans = own_epochs(script)

    assert (verdicts(results), len(plans)) == ([("script-error", "error", 1)] * errors, launches)


def test_a_write_that_the_guard_refuses_is_no_fault_of_the_script():
    def refuse(plan):
        raise GuardRefused("The write guard stopped it.", "Use {scratch}.")

    (skipped, cause), _ = own_epochs(refuse)

    finding = cause.finding()
    assert (finding.code, finding.severity, finding.remedy) == (
        "held-back",
        "warning",
        "Use {scratch}.",
    )
    assert "held back" in skipped.what


@pytest.mark.parametrize(("code", "stands"), [("shared-memory", False), ("device-memory", True)])
def test_kept_batches_excuse_only_what_they_could_have_used_up(code, stands):
    def keeps_little(plan):
        result = answer(plan)
        use = replace(result.script.loaders[0], kept_in_pass=Kept(11, 11, KIB))
        report = replace(result.script, loaders={0: use})
        return replace(result, replies=[report], script=report)

    ran_out = Cause(code, "It ran out.", "")

    results, _ = own_epochs(keeps_little, earlier=[ran_out])

    assert causes_in(results) == ([ran_out] if stands else [])


@pytest.mark.parametrize(("failing", "severity"), [(0, "error"), (1, "warning")])
def test_only_a_fault_in_the_loader_that_was_not_reached_is_a_warning(failing, severity):
    def script(plan):
        so_far = answer(plan)
        unreached = LoaderUse("t.py:2", SETTINGS, False, is_unreached=True)
        report = replace(so_far.script, loaders=so_far.script.loaders | {1: unreached})
        death = Death(ProcessState(0, 0, 1, loader=failing), -11, ())
        so_far = replace(so_far, script=report, symptom=death, loader=1)
        raise TrialFailed(Cause("worker-death", "It died.", ""), so_far=so_far)

    assert [one.severity for one in causes_in(own_epochs(script)[0])] == [severity]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (raising("ValueError: bad metric", bool), ("script-error", "warning", 1)),
        (lambda plan: answer(plan, kept=10**6), ("growth", "warning", 1)),
        (lambda plan: answer(plan, per_epoch=GIB), ("growth", "warning", 64)),
    ],
    ids=["error", "kept batches", "leak"],
)
def test_what_the_first_run_showed_is_a_warning_if_the_budget_ends_in_the_second(script, expected):
    plans = []

    def once(plan):
        plans.append(plan)
        if len(plans) > 1:
            raise OutOfTime
        return script(plan)

    assert verdicts(own_epochs(once)[0]) == [expected]


def test_a_script_that_fails_as_it_starts_is_shown_its_loaders_real_length():
    def script(plan):
        if plan.keeps_length:
            return answer(plan)
        error = RankError(0, Raised("too few batches", ()), Phase.STARTING)
        raise TrialFailed(Cause("script-error", "It failed.", "", symptom=error))

    results, plans = own_epochs(script)

    assert (verdicts(results), [plan.keeps_length for plan in plans]) == ([], [False, True])
