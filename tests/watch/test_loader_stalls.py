"""When a loader's stall is reported, and what --on-stall does. The watcher polls every 0.5 s."""

import pytest
from scripted_run import IN_DEBUGGER, IN_GET_DATA, IN_SCRIPT

from autotune.wire.heartbeat import Phase
from autotune.wire.real_run import GaveUp, Replaced, Unsent

FEEDER_ERROR = """Traceback (most recent call last):
  File "/env/multiprocessing/queues.py", line 244, in _feed
TypeError: cannot pickle '_thread.lock' object
"""


def stuck(loader, seconds=40, **how):
    loader.deliver()
    loader.stick(**how)
    yield seconds


@pytest.mark.parametrize(
    ("how", "at_s", "says"),
    [
        ({}, 30.5, "Worker 1 is blocked while reading sample 41"),
        ({"cpu_share": 0.1}, 30.5, "Worker 1 is blocked"),
        ({"cpu_share": 0.2}, 30.5, "Worker 1 is spinning"),
        ({"cpu_share": 0.1, "is_runnable": True}, 30.5, "Worker 1 is spinning"),
        ({"cpu_share": 0.001, "is_runnable": True}, 30.5, "Worker 1 is blocked"),
        ({"is_deadlocked": True}, 3.0, "a deadlock"),
        ({"is_reading_input": True}, 30.5, "Worker 1 is waiting for input"),
        ({"worker": None}, 30.5, "The trainer is blocked while reading sample 41"),
    ],
    ids=[
        "blocked",
        "retrying",
        "spinning",
        "crowded out",
        "just woken",
        "deadlocked",
        "prompt",
        "no workers",
    ],
)
def test_a_stuck_read_is_named_once_and_left_alone(run, how, at_s, says):
    loader = run.trainer().loader(0 if "worker" in how else 2)

    def script():
        yield from stuck(loader, 70, **how)
        loader.trainer.exit()

    record = run.watch(script())

    (finding,) = record.findings
    assert run.alarms == [(at_s, "hang", "error")] and says in finding.message
    assert (finding.epoch, finding.index, finding.location) == (12, 41, "/job/data.py:17")
    assert "training loader built at train.py:30" in finding.message
    assert (record.status, run.stopped_at, run.ended_workers) == ("unsafe", None, [])


@pytest.mark.parametrize(
    ("seconds", "how"),
    [(30, {}), (100, {"is_awaited": False}), (100, {"frames": IN_DEBUGGER})],
    ids=["just under the timeout", "nobody waits for it", "in a debugger"],
)
def test_these_are_no_stall(run, seconds, how):
    loader = run.trainer().loader()

    def script():
        yield from stuck(loader, seconds, **how)
        yield from loader.train(2)

    record = run.watch(script(), "stop")

    assert (record.status, run.told, run.stopped_at) == ("ok", [], None)


@pytest.mark.parametrize(("cpu_share", "state"), [(0.2, "spinning"), (0.1, "blocked")])
def test_a_short_timeout_tells_spinning_by_the_same_share_of_a_core(run, cpu_share, state):
    script = stuck(run.trainer().loader(), 3, cpu_share=cpu_share)

    assert f"is {state}" in run.watch(script, hang_timeout=2).findings[0].message


def test_a_slow_batch_whose_reads_advance_is_no_stall(run):
    loader = run.trainer().loader()

    def script():
        for index in range(5):
            loader.stick(index=index)
            yield 2

    assert run.watch(script(), hang_timeout=3).findings == []


def test_a_stopped_worker_is_blamed_for_the_one_that_waits_for_its_lock(run):
    loader = run.trainer().loader()
    loader.workers[0].is_stopped = True

    (finding,) = run.watch(stuck(loader)).findings

    assert "Worker 0 is stopped" in finding.message and run.stacks_read_at == []


@pytest.mark.parametrize(("waited_s", "timeout_s"), [(2, 30), (5, 50), (45, 450), (1200, 600)])
def test_the_timeout_is_ten_times_the_longest_wait_up_to_ten_minutes(run, waited_s, timeout_s):
    loader, run.poll_s = run.trainer().loader(), 2.5 if waited_s > 2 else 2

    def script():
        yield from stuck(loader, waited_s)
        loader.deliver()
        yield 10
        yield from stuck(loader, timeout_s + 10)

    run.watch(script())

    assert run.alarms[-1][0] == waited_s + 10 + run.poll_s + timeout_s


def test_a_given_timeout_does_not_adapt(run):
    loader = run.trainer().loader()

    def script():
        yield from stuck(loader, 4)
        yield from stuck(loader, 10)

    run.watch(script(), hang_timeout=5)

    assert run.alarms == [(9.5, "hang", "error")]


@pytest.mark.parametrize(
    ("has_delivered", "options", "at_s"),
    [(False, {}, 1802.5), (True, {}, 32.5), (False, {"hang_timeout": 10}, 12.5)],
)
def test_a_stream_gets_the_time_of_a_start_up_to_fill_its_buffer(run, has_delivered, options, at_s):
    loader, run.poll_s = run.trainer().loader(is_stream=True), 2.5

    def script():
        loader.deliver(int(has_delivered))
        loader.stick()
        yield at_s

    run.watch(script(), **options)

    assert run.alarms == [(at_s, "hang", "error")]


def test_that_time_does_not_hide_a_later_hang_for_hours(run):
    loader, run.poll_s = run.trainer().loader(is_stream=True), 2.5

    def script():
        loader.stick()
        yield 1200
        yield from stuck(loader, 610)

    run.watch(script())

    assert run.alarms == [(1802.5, "hang", "error")]


@pytest.mark.parametrize(
    ("is_restart", "cpu_share", "at_s"), [(False, 0, 120.5), (True, 0, 2.5), (True, 0.5, 120.5)]
)
def test_workers_get_longer_to_start_unless_they_did_before_and_now_idle(
    run, is_restart, cpu_share, at_s
):
    loader = run.trainer().loader()
    loader.instructions.starts = int(is_restart)

    def script():
        loader.start_workers(1, Phase.STARTING)
        loader.workers[0].cpu_share = cpu_share
        loader.wait()
        yield at_s

    (finding,) = run.watch(script(), hang_timeout=2).findings

    assert run.alarms == [(at_s, "hang", "error")]
    assert ("persistent_workers" in finding.remedy) == is_restart


@pytest.mark.parametrize("is_deadlocked", [True, False])
def test_only_a_deadlock_at_a_new_workers_first_read_is_blamed_on_the_restart(run, is_deadlocked):
    loader = run.trainer().loader()

    def script():
        loader.start_workers()
        loader.stick(is_deadlocked=is_deadlocked)
        yield 4

    (finding,) = run.watch(script(), hang_timeout=3).findings

    assert finding.index == (None if is_deadlocked else 41)


def test_a_batch_that_could_not_be_sent_needs_no_timeout(run):
    loader = run.trainer().loader()

    def script():
        loader.note(Unsent(FEEDER_ERROR))
        loader.wait()
        yield 5

    (finding,) = run.watch(script()).findings

    assert run.alarms == [(2.5, "hang", "error")] and "cannot pickle" in finding.message


@pytest.mark.parametrize("ends_the_run", [False, True])
def test_a_stall_that_ends_by_itself_becomes_a_warning(run, ends_the_run):
    loader = run.trainer().loader()

    def script():
        yield from stuck(loader, 10)
        loader.deliver()
        yield 0 if ends_the_run else 2

    record = run.watch(script(), hang_timeout=3)

    (finding,) = record.findings
    assert run.alarms == [(3.5, "hang", "error")]
    assert (record.status, finding.severity) == ("ok", "warning")
    assert finding.message.count("It went on by itself after") == 1
    assert len(run.lines) == 1 and run.lines[0].startswith("The hang in epoch 12 is over.")


def test_each_loader_ends_only_its_own_stall(run):
    trainer = run.trainer()
    first, second = trainer.loader(), trainer.loader()

    def script():
        yield from stuck(first, 5)
        yield from stuck(second, 5)
        first.deliver()
        yield 1

    record = run.watch(script(), hang_timeout=3)

    assert [one.severity for one in record.findings] == ["warning", "error"]


def test_a_stall_that_is_interrupted_stays_an_error_whatever_ends_later(run):
    loader = run.trainer().loader(0)

    def script():
        yield from stuck(loader, 5, worker=None)
        loader.heartbeat.phase = Phase.IDLE  # as after a KeyboardInterrupt
        yield 1
        yield from stuck(loader, 5, worker=None, is_writing_output=True)
        yield from loader.train(1)

    record = run.watch(script(), hang_timeout=3)

    assert [one.severity for one in record.findings] == ["error", "warning"] and not run.lines


@pytest.mark.parametrize("watcher_too", [True, False])
def test_time_spent_suspended_does_not_count(run, watcher_too):
    loader = run.trainer().loader()

    def script():
        yield from stuck(loader, 2)
        run.poll_s, run.process.is_stopped = 20 if watcher_too else None, not watcher_too
        yield 20
        run.poll_s, run.process.is_stopped = None, False
        yield 10

    run.watch(script(), hang_timeout=5)

    assert run.alarms == [(27.5, "hang", "error")]


def test_stop_saves_the_record_and_then_stops_the_run(run):
    record = run.watch(stuck(run.trainer().loader()), "stop", hang_timeout=3)

    assert (run.stopped_at, record.status, record.run.exit_status) == (3.5, "unsafe", -15)
    assert run.lines == ["Stopping the run, as --on-stall stop asks."]
    assert run.saved[-2][1].run.is_running and run.saved[-2][1].findings == record.findings


@pytest.mark.parametrize("on_stall", ["stop", "recover"])
def test_a_worker_that_is_blocked_on_its_output_is_only_a_warning(run, on_stall):
    loader = run.trainer().loader(can_recover=True)

    (finding,) = run.watch(stuck(loader, is_writing_output=True), on_stall).findings

    assert "blocked on its output" in finding.message and finding.severity == "warning"
    assert (run.stopped_at, run.ended_workers) == (None, [])


def test_a_worker_that_is_being_shut_down_gets_torchs_own_time(run):
    loader = run.trainer().loader()
    loader.instructions.is_closing = True

    run.watch(stuck(loader, 60))

    assert run.alarms == [(30.5 + 2 * 10, "hang", "error")]


def test_recover_ends_such_a_worker_and_reports_nothing(run):
    loader = run.trainer().loader(can_recover=True)
    loader.instructions.is_closing = True

    record = run.watch(stuck(loader, 4), "recover", hang_timeout=3)

    assert (run.ended_workers, record.findings) == ([loader.workers[1].pid], [])


def test_recover_ends_the_stuck_worker_and_reports_its_replacement(run):
    loader = run.trainer().loader(can_recover=True)
    victim = loader.workers[1].pid

    def script():
        yield from stuck(loader, 4)
        loader.note_death(-9)
        loader.start_workers()
        loader.trainer.note(Replaced(workers=2, batches=4, epoch=12))
        yield from loader.train(5)

    record = run.watch(script(), "recover", hang_timeout=3)

    assert run.alarms == [(3.5, "hang", "warning"), (4.5, "recovered", "warning")]
    assert (
        "Replaced 2 workers, and requested the 4 missing batches again"
        in record.findings[1].message
    )
    assert (record.status, run.stopped_at, run.ended_workers) == ("ok", None, [victim])
    assert run.lost_pids == [victim]


def test_recover_ends_the_first_worker_if_a_batch_is_lost_and_none_is_busy(run):
    loader = run.trainer().loader(can_recover=True)

    def script():
        loader.wait()
        yield 4

    run.watch(script(), "recover", hang_timeout=3)

    assert (run.ended_workers, run.stopped_at) == ([loader.workers[0].pid], None)


@pytest.mark.parametrize(
    ("options", "worker", "reason"),
    [
        ({"is_stream": True}, 1, "a stream cannot be asked again"),
        ({"workers": 0}, None, "the loader has no workers to replace"),
        ({}, 1, "the loader has an iterator of its own"),
    ],
)
def test_recover_stops_where_new_workers_cannot_help(run, options, worker, reason):
    loader = run.trainer().loader(**options)

    (finding,) = run.watch(stuck(loader, worker=worker), "recover", hang_timeout=3).findings

    assert finding.severity == "error" and reason in finding.message
    assert (run.stopped_at, run.ended_workers) == (3.5, [])


def test_recover_stops_if_the_trainer_is_stuck_in_its_sampler(run):
    loader = run.trainer().loader(can_recover=True)

    def script():
        loader.wait()
        run.process.frames = IN_SCRIPT
        yield 10

    (finding,) = run.watch(script(), "recover", hang_timeout=3).findings

    assert "the trainer itself is stuck" in finding.message and run.stopped_at == 3.5


def test_recover_stops_if_the_trainer_never_replaces_the_workers(run):
    loader = run.trainer().loader(can_recover=True)

    record = run.watch(stuck(loader), "recover", hang_timeout=3)

    assert run.process.frames == IN_GET_DATA
    assert run.alarms == [(3.5, "hang", "warning"), (4 + 3 + 6, "hang", "error")]
    assert "has not replaced them" in record.findings[1].message and run.stopped_at == 13


def test_when_the_trainer_gives_up_the_last_fault_becomes_the_error(run):
    loader = run.trainer().loader(can_recover=True)

    def script():
        yield from stuck(loader, 4)
        loader.note_death(-9)
        loader.trainer.note(GaveUp("the same batch has failed again"))
        yield 5

    (finding,) = run.watch(script(), "recover", hang_timeout=3).findings

    assert run.alarms == [(3.5, "hang", "warning"), (4.5, "hang", "error")]
    assert finding.message.endswith("It cannot be recovered: the same batch has failed again.")
    assert (finding.index, run.stopped_at) == (41, 4.5)


def on_two_ranks(run, **options):
    trainer = run.trainer(ranks=2)
    trainer.counters.collective_timeout_s = 100
    return trainer.loader(**options)


def test_after_a_slow_read_a_hang_is_still_named_before_the_other_ranks_give_up(run):
    def script(loader):
        loader.deliver()
        loader.stick()
        yield 25
        loader.deliver()
        yield 1
        loader.stick()
        yield 60

    run.watch(script(on_two_ranks(run)))

    ((at_s, code, severity),) = run.alarms
    assert (code, severity) == ("hang", "error") and 26 + 40 <= at_s < 26 + 45


@pytest.mark.parametrize(("seconds", "alarms"), [(70, []), (90, [("hang", "warning")])])
def test_a_wait_that_the_user_allows_is_named_before_they_give_up(run, seconds, alarms):
    def script(loader):
        loader.deliver()
        loader.stick()
        yield seconds

    run.watch(script(on_two_ranks(run)), "stop", hang_timeout=500)

    assert [alarm[1:] for alarm in run.alarms] == alarms and run.stopped_at is None
