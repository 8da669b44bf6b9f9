"""The watcher's own work: finding trainers, saying what was applied, and keeping the record."""

import os
from dataclasses import replace

import pytest

from autotune.core.config import Config
from autotune.watch.log import RunLog
from autotune.wire.applying import Why
from autotune.wire.real_run import Applied, Unrecognised
from autotune.wire.settings import Settings

FILE = Config(dataloader={"batch_size": 16, "num_workers": 4, "pin_memory": True})
APPLIED = Applied("train.py:30", "Rows", Settings(16), Settings(16, 4, True).but(), {})


def test_what_every_rank_has_applied_is_said_once_and_recorded(run):
    left_out = {"batch_size": Why.OWN_VALUE, "pin_memory": Why.NO_ACCELERATOR}
    note = replace(APPLIED, before=Settings(8), after=Settings(8, 4).but(), left_out=left_out)
    for rank in (0, 1):
        run.trainer(rank, ranks=2).note(note)

    record = run.watch(iter([1]), config=FILE)

    applied, left = run.lines
    assert "train.py:30 runs with batch_size=8, num_workers=4 (was 0)" in applied
    assert left.startswith("Left out batch_size=16: your own value")
    assert ["pin_memory=True does not take" in one.message for one in record.findings] == [True]
    assert (record.baseline["num_workers"], record.dataloader["num_workers"]) == (0, 4)
    assert (record.loader_location, record.notes) == ("train.py:30", run.lines)


@pytest.mark.parametrize(
    ("changes", "is_stream", "says"),
    [
        ({"batch_size": 8}, False, "batch_size can change the order"),
        ({"num_workers": 2}, True, "num_workers can change the order"),
        ({"num_workers": 2}, False, "num_workers changes which random augmentations"),
        ({"in_order": False}, False, "differs from run to run"),
        ({"pin_memory": True}, False, None),
    ],
)
def test_a_setting_that_changes_what_a_seed_gives_is_named(run, changes, is_stream, says):
    run.trainer().note(replace(APPLIED, after=Settings(16).but(**changes), is_stream=is_stream))

    (line,) = run.watch(iter([1]), config=FILE).notes

    assert says in line if says else line.endswith("persistent_workers=False.")


@pytest.mark.parametrize(("command", "warnings"), [("a {gradient_accumulation}", 1), ("a", 0)])
def test_accumulation_without_its_batch_size_is_a_warning(run, command, warnings):
    run.trainer().note(replace(APPLIED, left_out={"batch_size": Why.OWN_VALUE}))

    config = FILE.model_copy(update={"gradient_accumulation": 4})

    assert len(run.watch(iter([1]), config=config, command=command).findings) == warnings


@pytest.mark.parametrize(("has_stepped", "location"), [(True, "train.py:30"), (False, "b.py:1")])
def test_the_record_keeps_the_settings_of_the_first_process_that_trains(run, has_stepped, location):
    first, second = run.trainer(0, ranks=2), run.trainer(1, ranks=2)
    first.counters.has_stepped = has_stepped
    first.note(APPLIED)
    second.note(replace(APPLIED, location="b.py:1"))

    assert run.watch(iter([1]), config=FILE).loader_location == location


@pytest.mark.parametrize(
    ("config", "note", "seconds", "alarms_at"),
    [
        (FILE, None, 130, [121]),
        (FILE, None, 5, [5]),
        (FILE, Unrecognised("other.py:3"), 130, [0.5]),
        (FILE, APPLIED, 130, []),
        (Config(), None, 130, []),
    ],
    ids=["after two minutes", "at the end", "another loader", "applied", "no file"],
)
def test_settings_that_reach_no_loader_get_one_warning(run, config, note, seconds, alarms_at):
    loader = run.trainer().loader()
    for _ in range(2 if note else 0):
        loader.trainer.note(note)

    run.watch(loader.train(seconds), config=config)

    assert run.alarms == [(at_s, "settings-differ", "warning") for at_s in alarms_at]


def test_only_variables_that_cannot_be_secrets_are_shown_with_their_values(run):
    config = Config(env={"OMP_NUM_THREADS": "1", "DATA": "/private"}, job={"loader": "train.py:3"})

    assert run.watch(iter(()), config=config).notes == ["OMP_NUM_THREADS=1 is set. DATA is set."]


def test_trainers_that_the_command_did_not_start_are_left_alone(run):
    for rank in (0, 1):
        loader = run.trainer(rank, ranks=2).loader()
        loader.stick()
        run.strangers.add(loader.trainer.process.pid)

    def script():
        yield 10
        run.strangers.clear()

    record = run.watch(script(), "stop", FILE, hang_timeout=2)

    assert len(run.lines) == 1 and "not watched" in run.lines[0] and record.findings == []
    assert record.skipped_checks == [
        "everything: neither a torch DataLoader nor a training step has been seen"
    ]


def test_hooks_that_had_no_room_for_their_files_are_named(run):
    (run.folder / "heartbeats-0-1-0").touch()

    record = run.watch(iter([1]), config=FILE)

    assert "no room in the temporary folder" in record.notes[0] and record.findings == []


def test_the_record_is_saved_at_once_for_news_and_otherwise_ever_less_often(run):
    loader = run.trainer().loader()

    def script():
        yield from loader.train(5)
        loader.note_error()
        yield from loader.train(395)

    run.watch(script())

    times_s = [at_s for at_s, _ in run.saved]
    assert times_s[:5] == [0.5, 2.5, 4.5, 5.5, 7.5] and times_s[-2] - times_s[-3] == 30
    assert [one.run.is_running for _, one in run.saved[-2:]] == [True, False]


def test_an_error_of_its_own_is_said_once_and_the_watching_goes_on(run):
    run.trainer().loader().stick()
    run.usage = None

    run.watch(iter([5]), hang_timeout=3)

    assert run.lines == ["The watcher had an error (AttributeError), and may miss something."]
    assert run.alarms == [(3.5, "hang", "error")]
    run.told.clear()


def test_files_of_processes_that_have_gone_are_removed(run):
    loader, gone = run.trainer(0, ranks=2).loader(), run.trainer(1, ranks=2)
    gone.exit()
    live, old, new = (loader.file.stack_path(pid) for pid in (loader.workers[0].pid, 1, 2))
    for path in (live, old, new):
        path.touch()
    for path in (live, old):
        os.utime(path, (0, 0))

    def script():
        yield 1
        assert (live.exists(), old.exists(), new.exists()) == (True, False, True)
        assert loader.trainer.files.paths() and not gone.files.paths()

    assert run.watch(script()).run.exit_status == 0


def test_the_log_tells_entries_apart_by_their_keys_and_keeps_few():
    log = RunLog((told := []).append)

    for key in ("a", "a", "b"):
        log.note("The same words.", key)
    for number in range(100):
        log.note(str(number))

    kept = list(log.notes.values())
    assert len(told) == 102 and kept[:3] == ["The same words.", "The same words.", "0"]
    assert (len(kept), kept[-1]) == (41, "99")
