"""What `profile` decides from a script's own loop, on the fake Runner."""

from dataclasses import replace

import pytest
from timed_script import BATCH, READ, Loader, Script, tune
from world import World

from autotune.core.units import GIB, MIB
from autotune.report import gains, wording
from autotune.wire.delivery import How, StateChange, WorkerRead
from autotune.wire.settings import Settings
from autotune.wire.times import WorkerProof


def workers(count, **more):
    return Settings(BATCH).but(num_workers=count, **more)


FED = Loader(own=workers(6, persistent_workers=True))
PLAIN = Script(FED, Loader(batches=64, work_s=0.012))
RESTARTING = Script(FED, Loader(batches=8, work_s=0.012, open_s=1.5, own=workers(4)))
UNTUNED = Script(Loader(own=workers(1)), PLAIN.validation)


def validation(record):
    return record.other_loaders[0].dataloader if record.other_loaders else None


@pytest.mark.parametrize("script", [PLAIN, RESTARTING, UNTUNED])
def test_the_whole_job_gains_as_much_as_is_claimed(script):
    record, _ = tune(script)

    best_s = FED.real_s(FED.own) + script.validation.real_s(workers(9, persistent_workers=True))
    assert script.real_s(record) <= 1.03 * best_s
    assert record.measured.gain == pytest.approx(script.own_s / script.real_s(record), rel=0.03)
    assert record.measured.epoch_s == pytest.approx(script.real_s(record), rel=0.03)
    step_share = 128 * 0.032 / script.own_s
    assert record.baseline_time_shares.step == pytest.approx(step_share, abs=0.02)


def test_the_users_settings_and_ours_take_turns():
    _, runner = tune(PLAIN)

    are_own = [not given.num_workers for _, given in runner.timed]
    assert are_own == [True, False, True, False]


def test_a_job_that_waits_for_nothing_is_timed_once_and_left_alone():
    record, runner = tune(Script(FED, Loader(batches=8, load_s=0.0001)))

    assert len(runner.timed) == 1 and not record.other_loaders and not record.measured.gain
    assert wording.verdict(record).startswith("Your settings need no change")


def test_a_gain_that_the_scripts_own_loop_does_not_show_is_no_change():
    seen = Loader(own=workers(1))
    script = Script(replace(seen, load_s=0.01), Loader(batches=8, load_s=0.0001))

    record, _ = tune(script, as_trials_see_it=seen)

    assert max(one.dataloader["num_workers"] for one in record.trials) > 1
    assert record.dataloader == seen.own.dataloader() and record.changes == []
    rehearsed = [one.dataloader for one in record.trials if one.stage == "rehearse"]
    assert rehearsed[-1] == record.dataloader


def test_a_launch_that_was_disturbed_does_not_decide():
    script = Script(FED, Loader(batches=16, load_s=0.02))

    record, _ = tune(script, slowness=lambda launch: 2.0 if launch == 1 else 1.0)

    assert validation(record)["num_workers"]
    assert record.measured.gain == pytest.approx(script.own_s / script.real_s(record), rel=0.03)


def test_both_loaders_share_one_memory_limit():
    script, world = replace(PLAIN, worker_bytes=600 * MIB), World(host_bytes=4 * GIB)

    record, _ = tune(script, world=world)

    assert 0 < validation(record)["num_workers"] <= 5
    assert [note for note in record.notes if "would not fit" in note]


@pytest.mark.parametrize(("copied_mib", "workers"), [(900, range(1, 4)), (1, range(6, 12))])
def test_room_is_left_for_what_workers_copy_of_a_large_dataset(copied_mib, workers):
    proof = WorkerProof(READ, READ, READ, copied_bytes=copied_mib * MIB)

    record, _ = tune(replace(PLAIN, proof=proof), world=World(host_bytes=4 * GIB))

    assert validation(record)["num_workers"] in workers


def test_workers_that_fail_are_given_up_for_fewer():
    record, _ = tune(replace(PLAIN, most_workers=3))

    assert record.status == "ok" and 0 < validation(record)["num_workers"] <= 3


@pytest.mark.parametrize("batch", [8, 40], ids=["by the script's settings", "only with workers"])
def test_a_bad_sample_that_only_a_timed_pass_reaches_is_not_safe(batch):
    record, _ = tune(replace(PLAIN, bad_batch=batch))

    assert record.status == "unsafe"
    assert [(one.code, one.index) for one in record.findings] == [("sample-error", BATCH * batch)]


def test_a_sample_that_fails_only_in_our_workers_is_not_blamed_on_the_script():
    record, _ = tune(replace(PLAIN, bad_batch=40, fails_only_in_workers=True))

    assert record.status == "ok" and not (record.other_loaders or record.findings)
    assert [note for note in record.notes if "sample-error" in note]


def test_a_sample_that_failed_and_could_not_be_read_again_is_a_warning():
    script = replace(PLAIN, bad_batch=40, fails_only_in_workers=True, has_time_to_reread=False)

    record, _ = tune(script)

    (finding,) = record.findings
    assert (finding.code, finding.severity, finding.index) == (
        "sample-error",
        "warning",
        BATCH * 40,
    )
    assert not record.other_loaders


LOGS = replace(READ, changes=(StateChange("dataset.names", How.GROWN),))
OPENS = replace(READ, changes=(StateChange("dataset.file", How.OPENED),))
OTHER = WorkerRead(tuple({"": -n} for n in range(8)), {})


@pytest.mark.parametrize(
    ("proof", "is_proved"),
    [
        (WorkerProof(OPENS, OPENS, OPENS, READ), True),
        (WorkerProof(READ, OTHER, READ), True),  # a random field
        (WorkerProof(LOGS, LOGS, LOGS, READ), False),
        (WorkerProof(READ, READ, OTHER), False),
        (WorkerProof(OPENS, OPENS, OPENS, OTHER), False),
        (WorkerProof(None, None, READ), False),
    ],
)
def test_a_loader_gets_workers_only_with_proof(proof, is_proved):
    record, _ = tune(replace(PLAIN, proof=proof))

    assert bool(validation(record)) == is_proved
    assert any(note.startswith("Not applied") for note in record.notes) != is_proved
    assert wording.bottleneck(record).startswith("the validation loader") != is_proved


def test_without_time_for_the_loop_nothing_is_claimed_of_the_whole_job():
    slow = Script(UNTUNED.training, Loader(load_s=30.0))

    record, runner = tune(slow)

    assert record.status == "ok" and not (runner.timed or record.other_loaders)
    assert "faster training" in gains.how_much_faster(record)
    assert record.measured.epoch_is_predicted and record.time_shares.validation_data > 0.9
    assert [one for one in record.skipped_checks if "own loop" in one]
