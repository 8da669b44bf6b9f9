"""A trainer that makes no progress outside its loaders: which pauses are hangs."""

import pytest
from scripted_run import IN_BARRIER, IN_CHECKPOINT, IN_COMPILER, IN_DEBUGGER, IN_SCRIPT, IN_STEP


def paused(loader, seconds, **facts):
    loader.deliver()
    loader.trainer.process.set(**facts)
    yield seconds


@pytest.mark.parametrize(
    ("facts", "at_s", "says"),
    [
        ({"frames": IN_STEP}, 30.5, "blocked in the training step"),
        ({"is_deadlocked": True}, 3.0, "a deadlock"),
    ],
)
def test_a_blocked_step_or_a_deadlock_is_one_hang(run, facts, at_s, says):
    (finding,) = run.watch(paused(run.trainer().loader(), 80, **facts)).findings

    assert run.alarms == [(at_s, "hang", "error")] and says in finding.message
    assert (finding.epoch, finding.location, run.stopped_at) == (12, "/job/train.py:40", None)


@pytest.mark.parametrize("on_stall", ["stop", "recover"])
def test_no_new_workers_would_end_it(run, on_stall):
    script = paused(run.trainer().loader(can_recover=True), 10, frames=IN_STEP)

    (finding,) = run.watch(script, on_stall, hang_timeout=3).findings

    assert (run.stopped_at, run.ended_workers) == (3.5, [])
    assert ("cannot be recovered: no loader" in finding.message) == (on_stall == "recover")


@pytest.mark.parametrize(
    "facts",
    [
        {"frames": IN_SCRIPT},
        {"frames": IN_COMPILER},
        {"frames": IN_STEP, "cpu_share": 1},
        {"frames": IN_STEP, "cpu_share": 0.05, "is_runnable": True},
        {"frames": IN_CHECKPOINT},
    ],
    ids=["saving", "compiling", "a long step", "one on a crowded host", "a sharded checkpoint"],
)
def test_other_pauses_are_not(run, facts):
    record = run.watch(paused(run.trainer().loader(), 120, **facts), "stop", hang_timeout=2)

    assert (record.status, run.told) == ("ok", [])


@pytest.mark.parametrize("facts", [{}, {"cpu_share": 1}], ids=["blocked", "computing"])
def test_after_sixty_timeouts_they_get_a_warning(run, facts):
    record = run.watch(paused(run.trainer().loader(), 160, **facts), "stop", hang_timeout=2)

    assert [alarm[1:] for alarm in run.alarms] == [("hang", "warning")]
    assert run.alarms[0][0] == (121.5 if facts else 121)
    assert "may only be slow" in record.findings[0].message and run.stopped_at is None


@pytest.mark.parametrize("facts", [{"frames": IN_DEBUGGER}, {"is_reading_input": True}])
def test_a_debugger_or_a_prompt_never_does(run, facts):
    record = run.watch(paused(run.trainer().loader(), 160, **facts), "stop", hang_timeout=2)

    assert record.findings == []


def test_nor_does_a_script_that_has_not_begun_to_train(run):
    run.trainer().loader()

    assert run.watch(iter([160]), hang_timeout=2).findings == []


@pytest.mark.parametrize(
    ("cpu_share", "read_at"), [(0, [10.5, 20.5, 30.5, 40.5, 50.5, 63]), (1, [])]
)
def test_a_paused_trainer_is_asked_for_its_stack_ever_less_often(run, cpu_share, read_at):
    run.watch(paused(run.trainer().loader(), 75, cpu_share=cpu_share), hang_timeout=10)

    assert run.stacks_read_at == read_at


def test_a_trainer_that_is_blocked_on_its_output_gets_one_warning(run):
    script = paused(run.trainer().loader(), 20, frames=IN_STEP, is_writing_output=True)

    (finding,) = run.watch(script, "stop", hang_timeout=3).findings

    assert run.alarms == [(3.5, "hang", "warning")] and run.stopped_at is None
    assert "blocked on its output" in finding.message


@pytest.mark.parametrize(("pause_s", "timeout_s"), [(10, 100), (20 * 60, 600)])
def test_a_long_pause_delays_a_blocked_step_by_at_most_ten_minutes(run, pause_s, timeout_s):
    loader, run.poll_s = run.trainer().loader(), 2.5

    def script():
        yield from paused(loader, pause_s)
        yield from paused(loader, timeout_s + 5, frames=IN_STEP)

    run.watch(script())

    assert run.alarms == [(pause_s + 2.5 + timeout_s, "hang", "error")]


def test_a_long_pause_does_not_delay_a_loaders_stall(run):
    loader, run.poll_s = run.trainer().loader(), 2.5

    def script():
        yield from paused(loader, 100)
        loader.deliver()
        loader.stick()
        yield 40

    run.watch(script())

    assert run.alarms == [(132.5, "hang", "error")]


def test_a_hang_is_still_told_only_once_when_the_log_is_full(run):
    loader = run.trainer().loader()

    def script():
        for _ in range(62):
            yield from paused(loader, 3, frames=IN_STEP)

    record = run.watch(script(), hang_timeout=1)

    assert (len(run.alarms), len(record.findings)) == (62, 61)


def two_ranks(run, frames, batches=(5, 5)):
    for rank in (0, 1):
        loader = run.trainer(rank, ranks=2).loader()
        loader.deliver(batches[rank])
        loader.trainer.process.frames = frames[rank]
    yield 20


@pytest.mark.parametrize(
    ("batches", "says", "rank"),
    [((5, 5), "Every rank waits for the others", 0), ((6, 5), "Rank 1 ran out of batches", 1)],
)
def test_ranks_that_all_wait_for_each_other_are_one_hang(run, batches, says, rank):
    (finding,) = run.watch(two_ranks(run, [IN_BARRIER] * 2, batches), hang_timeout=3).findings

    assert run.alarms == [(3.5, "hang", "error")]
    assert says in finding.message and finding.rank == rank


@pytest.mark.parametrize(
    "frames",
    [(IN_SCRIPT, IN_BARRIER), (IN_SCRIPT, IN_STEP), (IN_CHECKPOINT, IN_CHECKPOINT)],
    ids=["one saves", "the other waits in its next step", "both save"],
)
def test_ranks_that_wait_for_a_checkpoint_are_not(run, frames):
    assert run.watch(two_ranks(run, frames), "stop", hang_timeout=3).findings == []


def test_nor_are_ranks_that_may_wait_for_another_node(run):
    def script():
        for rank in (0, 1):
            run.trainer(rank, ranks=4).process.frames = IN_BARRIER
        yield 20

    assert run.watch(script(), "stop", hang_timeout=3).findings == []


def test_a_blocked_step_is_blamed_on_its_own_rank(run):
    (finding,) = run.watch(two_ranks(run, (IN_BARRIER, IN_STEP)), hang_timeout=3).findings

    assert finding.rank == 1 and "in the training step" in finding.message


def test_so_is_a_stuck_loader(run):
    def script():
        run.trainer(0, ranks=2).process.frames = IN_BARRIER
        run.trainer(1, ranks=2).loader().stick()
        yield 20

    (finding,) = run.watch(script(), hang_timeout=3).findings

    assert (finding.rank, finding.index) == (1, 41)
