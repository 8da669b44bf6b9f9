"""What the slower search decides from a script that it only watches, on the fake Runner."""

from dataclasses import replace

import pytest
from timed_script import BATCH, READ, Loader, Script, tune
from world import World

from autotune.core.units import GIB, MIB
from autotune.wire.delivery import How, StateChange
from autotune.wire.script_epochs import RunScript
from autotune.wire.settings import Settings
from autotune.wire.times import WorkerProof

ONE_WORKER = Settings(BATCH).but(num_workers=1)
FED = Loader(own=Settings(BATCH).but(num_workers=6, persistent_workers=True))
RELAUNCH = {"relaunch": True, "command": ["python", "train.py"]}
QUICK_VALIDATION = Loader(batches=8, load_s=0.0001)
UNTUNED = Script(Loader(own=ONE_WORKER), Loader(batches=64, work_s=0.012))


def test_few_launches_reach_the_best_settings_of_both_loaders():
    record, runner = tune(UNTUNED, **RELAUNCH)

    best_s = FED.real_s(FED.own) + UNTUNED.validation.real_s(FED.own.but(num_workers=9))
    assert record.status == "ok" and UNTUNED.real_s(record) <= 1.05 * best_s
    assert {type(one) for one in runner.requests} == {RunScript} and len(runner.requests) <= 10


def test_a_script_that_waits_for_nothing_is_left_alone():
    record, _ = tune(Script(FED, QUICK_VALIDATION), **RELAUNCH)

    assert (record.status, record.changes) == ("ok", [])
    assert record.dataloader == FED.own.dataloader()


def test_workers_that_could_change_the_data_are_only_offered():
    counting = replace(READ, changes=(StateChange("dataset.seen", How.NUMBER, True, True, 0, 8),))
    script = Script(UNTUNED.training, QUICK_VALIDATION, WorkerProof(counting, counting, READ))

    record, _ = tune(script, **RELAUNCH)

    assert record.dataloader["num_workers"] == 1
    assert [note for note in record.notes if "dataset.seen" in note and "--num-workers" in note]


@pytest.mark.parametrize("most", [2, 3])
def test_it_keeps_to_the_users_range(most):
    script = Script(UNTUNED.training, QUICK_VALIDATION)

    record, _ = tune(script, num_workers=f"0..{most}", **RELAUNCH)

    assert record.dataloader["num_workers"] == most


def test_both_loaders_share_one_memory_limit():
    script, world = replace(UNTUNED, worker_bytes=600 * MIB), World(host_bytes=4 * GIB)

    record, _ = tune(script, world=world, **RELAUNCH)

    assert 0 < record.other_loaders[0].dataloader["num_workers"] <= 5
