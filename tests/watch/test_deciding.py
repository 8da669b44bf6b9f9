"""What a file asks of `run`, and what a loader gets of that."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from running import SAMPLES

from autotune.core import run_plan
from autotune.core.answers import Setup
from autotune.core.config import Config, load
from autotune.core.job import Job
from autotune.stages.search import own_words
from autotune.watch import settings_notes
from autotune.wire.applying import Candidate, Why, decide
from autotune.wire.real_run import Applied
from autotune.wire.settings import Handle, Settings

MARK = {"dataset": "Rows", "built_by": ["main:0"], "shuffles": True}
FILE = {"batch_size": 16, "num_workers": 4, "persistent_workers": True, "prefetch_factor": 4}
TUNED_FROM = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}
TUNED = Config(dataloader=FILE, changed=list(TUNED_FROM), tuned_from=TUNED_FROM, tuned_loader=MARK)


def plan_of(config):
    return run_plan.WatchPlan(SimpleNamespace(job=Job()), config, "report")


def decided(config, own, command=(), **rest):
    wishes = run_plan.wishes_of(config, list(command))
    return decide(wishes, Candidate(own.but(), **{"is_sure": True} | rest))


@pytest.mark.parametrize(
    ("own", "expected", "reasons"),
    [
        (Settings(16), Settings(**FILE), {}),
        (
            Settings(64, drop_last=True),
            Settings(64, 4, False, True, 4, drop_last=True),
            {"batch_size": Why.NOT_TUNED},
        ),
        (Settings(16, 2), Settings(16, 2, False, True, 4), {"num_workers": Why.OWN_VALUE}),
        (
            Settings(16, 9),
            Settings(16, 9, False, True, 2),
            {"num_workers": Why.OWN_VALUE, "prefetch_factor": Why.OTHER_WORKERS},
        ),
    ],
)
def test_a_setting_applies_while_the_script_has_the_value_it_was_tuned_from(own, expected, reasons):
    assert decided(TUNED, own) == (expected, reasons)


def test_what_goes_with_the_files_workers_or_batch_size_stays_out_with_them():
    tuned_from = {"batch_size": 8, "drop_last": False, "num_workers": 2, "persistent_workers": True}
    file = {"batch_size": 16, "drop_last": True, "num_workers": 0, "persistent_workers": False}
    config = Config(dataloader=file, changed=list(tuned_from), tuned_from=tuned_from)
    own = Settings(32, 3, persistent_workers=True).but()

    assert decided(config, own)[0] == own
    assert decided(config, own.but(batch_size=8, num_workers=2))[0] == Settings(**file)


def test_a_change_back_to_a_default_that_the_file_omits_is_applied():
    config = Config(dataloader={"num_workers": 2}, changed=["multiprocessing_context"])

    chosen, _ = decided(config, Settings(8, 2, multiprocessing_context="spawn"))

    assert chosen.multiprocessing_context is None


@pytest.mark.parametrize(
    ("sample", "is_known", "expected"),
    [
        ("0114c29.script.yaml", True, Settings(64, 4, False, True, 4)),
        ("0114c29.target.yaml", False, Settings(64, 2, False, False, 2)),
        ("version-1.yaml", False, Settings(64, 3, False, False, 4)),
    ],
)
def test_older_files_apply(sample, is_known, expected):
    config = load(SAMPLES / sample)

    assert run_plan.names_its_loader(config) == is_known
    assert decided(config, Settings(64, 1), is_sure=is_known)[0] == expected


def test_a_loader_that_is_not_known_for_sure_keeps_its_data():
    risky = {"drop_last": True, "in_order": False, "multiprocessing_context": "spawn"}
    config = Config(dataloader=FILE | risky | {"pin_memory": True})
    own = Settings(8, 2)

    indexed, _ = decided(config, own, is_sure=False)
    stream, _ = decided(config, own, is_sure=False, reads_depend_on_workers=True)

    assert (indexed, stream) == (Settings(8, 4, True, False, 4), Settings(8, 2, True, False, 4))
    assert decided(config, own)[0] == Settings(**config.dataloader)


@pytest.mark.parametrize(
    ("under_run", "expected"),
    [
        (Candidate(Settings(16), is_sure=True), Settings(**FILE)),
        (Candidate(Settings(16), is_sure=False), Settings(16, 4, False, False, 4)),
        (Candidate(Settings(16), is_sure=False, reads_depend_on_process=True), Settings(16)),
        (None, Settings(16)),
    ],
)
def test_check_can_tell_what_run_would_apply(under_run, expected):
    script = SimpleNamespace(under_run=under_run)

    assert run_plan.settings_under_run(TUNED, Settings(16), script) == expected


def test_a_flag_in_place_of_a_placeholder_wins():
    job = Job(command=["python", "train.py", "-w", "{num_workers}"])
    config = Config(dataloader={"batch_size": 16, "num_workers": 4}, job=job, tuned_loader=MARK)

    chosen, reasons = decided(config, Settings(64, 1))

    assert chosen == Settings(64, 1).but()
    assert reasons == {"batch_size": Why.NOT_TUNED, "num_workers": Why.NO_PLACEHOLDER}
    assert decided(config, Settings(16, 4), job.command)[1] == {}


@pytest.mark.parametrize(
    ("blocks", "own", "applied"),
    [
        ({}, "8", {"OMP_NUM_THREADS"}),
        (
            {"job": {"target": "data:Rows", "loader": "train.py:3"}},
            None,
            {"OMP_NUM_THREADS", "DATA"},
        ),
        ({"tuned_loader": MARK, "tuned_from": {}}, None, {"OMP_NUM_THREADS", "DATA"}),
        ({"tuned_loader": MARK, "tuned_from": {}}, "8", {"DATA"}),
        ({"tuned_from": {"OMP_NUM_THREADS": "8"}}, "8", {"OMP_NUM_THREADS"}),
    ],
)
def test_variables_follow_the_same_rules(monkeypatch, blocks, own, applied):
    config = Config(env={"OMP_NUM_THREADS": "1", "DATA": "/other"}, **blocks)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if own:
        monkeypatch.setenv("OMP_NUM_THREADS", own)

    plan = plan_of(config)

    assert plan.env.keys() == applied
    assert plan.env_left_out.keys() == config.env.keys() - applied


def test_every_change_is_stored_with_the_value_that_it_replaces(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    pick = Settings(8, 2, persistent_workers=True).but()
    handles = [Handle("num_workers", "flag", ("-w",))]
    workload = SimpleNamespace(
        own_settings=Settings(8), handles=handles, forced_persistence=None, script=None
    )
    context = SimpleNamespace(
        setup=Setup(Job(command=["python", "train.py"]), None, (workload,)),
        log=SimpleNamespace(doing=print),
        runner=SimpleNamespace(settings_under=lambda _: pick),  # its workers always persist
    )

    words = own_words.of_pick(context, pick.with_env({"OMP_NUM_THREADS": "1"}), False)

    before = {one.setting: one.before for one in words.changes}
    assert before == {"num_workers": 0, "persistent_workers": False, "OMP_NUM_THREADS": "8"}


def test_the_rate_is_compared_only_with_what_was_measured():
    note = Applied("train.py:3", "Rows", Settings(16), Settings(**FILE), {})
    guessed, other = (
        replace(note, is_guessed=True),
        replace(note, left_out={"drop_last": Why.UNSURE}),
    )

    def is_compared(note, config):
        return settings_notes.is_as_measured(note, plan_of(config), ranks=1)

    def for_target(name):
        return Config(job=Job(target=name, model="resnet50"))

    assert is_compared(note, TUNED) and is_compared(guessed, for_target("data:Rows"))
    assert not (is_compared(other, TUNED) or is_compared(guessed, TUNED))
    assert not is_compared(guessed, for_target("images:ImageNet"))
