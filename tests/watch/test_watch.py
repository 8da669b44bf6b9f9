"""Real processes that hang, die, leak or only pause: the hooks and the watcher together.

The watcher's rules are tested on scripted heartbeats, in the files beside this one.
"""

import os
import signal
import sys
import time
from statistics import median

import pytest
from real_runs import TWO_RANKS, epochs, findings, record, script, start, wait_for_epoch, watched
from running import FEW_DESCRIPTORS, ROOT, SMALL_SHM, Run, dltune, in_process, source_at, wait_until

STOP = "--on-stall stop --hang-timeout 3s"
EVERY_ROW, SLOW = pytest.mark.faults, pytest.mark.slow
HEALTHY = pytest.mark.healthy


def row(arguments, code, says, index=41, has_line=True, marks=EVERY_ROW):
    return pytest.param(arguments, code, says, index, has_line, id=arguments, marks=marks)


@pytest.mark.parametrize(
    ("arguments", "code", "says", "index", "has_line"),
    [
        row("sleep", "hang", "blocked", marks=()),
        row("sleep --workers 0", "hang", "The trainer"),
        row("sleep --stream", "hang", "of its stream", index=20),
        row("sleep --stateful", "hang", "Worker"),
        row("spin --persistent", "hang", "spinning", has_line=False),
        row("deadlock", "hang", "blocked"),
        row("freeze", "hang", "stopped", has_line=False),
        row("unsendable", "hang", "cannot pickle", index=None, has_line=False, marks=SLOW),
        row("step", "hang", "training step", index=None),
        row("segfault", "worker-death", "SIGSEGV", marks=()),
        row("segfault --persistent --forkserver", "worker-death", "SIGSEGV"),
        row("exit", "worker-death", "status 0"),
        row("hard-exit", "worker-death", "status 0", has_line=False),
        row("kill --persistent", "worker-death", "At the last reading", has_line=False),
    ],
)
def test_it_is_explained_and_stopped(tmp_path, arguments, code, says, index, has_line):
    result = watched(tmp_path, STOP, f"{arguments} --step-s 0.02")

    assert result.status == 124 and findings(tmp_path) == [(code, "error")], result
    (finding,) = record(tmp_path)["findings"]
    assert (finding["epoch"], finding.get("index")) == (12, index), result
    assert says in finding["message"] and finding["message"] in result.stderr
    assert not has_line or f"culprit: {arguments.split()[0]}" in source_at(finding["location"])


@EVERY_ROW
@pytest.mark.parametrize(
    "dataset",
    [
        *(f"faults:{name}" for name in ("LockHeldAtFork", "OpenMPAfterFork", "UnpicklableSample")),
        *(f"faults:{name}" for name in ("EndlessRetry", "DecoderSegfault", "ExitOnBadSample")),
        *(f"variations:DeadlocksAroundFork {hook}" for hook in ("after_in_child", "before")),
        *(f"variations:{name}" for name in ("SleepsForever", "HardExit")),
        *("faults:LockHeldFromThirdEpoch", "variations:SegfaultAfterLoggedError"),
    ],
)
def test_each_hang_and_death_of_the_lab_is_explained_in_its_epoch(tmp_path, dataset):
    command = [sys.executable, ROOT / "tests" / "scripts" / "faulty_later.py", *dataset.split()]

    result = Run(tmp_path, "run", *STOP.split(), "--", *command).finish(15)

    (finding,) = record(tmp_path)["findings"]
    assert result.status == 124 and finding["code"] in ("hang", "worker-death"), result
    assert finding["epoch"] == int((tmp_path / "epoch").read_text().split()[0]) >= 12, result


@SLOW
def test_stopping_spawned_workers_leaves_no_semaphore(tmp_path):
    then_list = [*SMALL_SHM, "sh", "-c", '"$@"; echo "exit $?, left: $(ls /dev/shm)"', "-"]

    result = watched(tmp_path, STOP, "sleep --spawn --persistent", prefix=then_list)

    assert result.stdout.splitlines()[-1] == "exit 124, left: ", result.stdout
    (finding,) = record(tmp_path)["findings"]
    assert (finding["code"], finding["epoch"], finding["index"]) == ("hang", 12, 41)
    assert "Worker" in finding["message"] and "culprit: sleep" in source_at(finding["location"])


@SLOW
def test_a_deadlock_is_proven_though_a_thread_of_ours_waits_beside_it(tmp_path):
    result = watched(tmp_path, "--on-stall stop --hang-timeout 1h", "deadlock --at 1")

    assert result.status == 124 and findings(tmp_path) == [("hang", "error")], result


@EVERY_ROW
def test_a_kill_near_the_memory_limit_is_explained_from_the_last_readings(tmp_path):
    result = watched(tmp_path, "--max-memory 200M", "kill --workers 0 --step-s 0.03")

    assert result.status == -9 and findings(tmp_path)[-1] == ("host-memory", "error"), result
    assert "At the last reading the run held" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "status"),
    [
        pytest.param("raise", "sample-error", 1, marks=SLOW),
        pytest.param("segfault --workers 0", "worker-death", -11, marks=EVERY_ROW),
    ],
)
def test_a_run_that_fails_by_itself_keeps_its_status(tmp_path, arguments, code, status):
    result = watched(tmp_path, "", arguments, prefix=["prlimit", "--core=0"])

    assert result.status == status and findings(tmp_path) == [(code, "error")], result
    finding = record(tmp_path)["findings"][0]
    assert (finding["epoch"], finding["index"]) == (12, 41)
    assert "culprit" in source_at(finding["location"])


@EVERY_ROW
def test_a_stall_that_is_interrupted_stays_an_error(tmp_path):
    run = start(tmp_path, "--hang-timeout 2s", "sleep --at 2 --workers 0")
    wait_until(lambda: findings(tmp_path))

    run.process.send_signal(signal.SIGINT)

    assert run.finish(15).status and findings(tmp_path) == [("hang", "error")]


@SLOW
def test_by_default_a_stall_is_told_at_once_and_left_alone(tmp_path):
    run = start(tmp_path, "--hang-timeout 2s", "slow-once --pause-s 10 --at 13")

    wait_until(lambda: findings(tmp_path) == [("hang", "error")])
    report = in_process(tmp_path, "report", "dltune.run.json", "-o", "now.html")
    result = run.finish()

    assert (result.status, len(epochs(result))) == (0, 13)
    assert findings(tmp_path) == [("hang", "warning")]
    assert sum(one["data_wait_share"] > 0.9 for one in record(tmp_path)["run"]["timeline"]) >= 3
    assert report.status == 0 and "Memory over the run" in (tmp_path / "now.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        pytest.param("sleep --samples 128", "of rank", marks=EVERY_ROW),
        pytest.param("uneven --stream", "ran out of batches first", marks=SLOW),
    ],
)
def test_the_rank_at_fault_is_named(tmp_path, arguments, says):
    result = watched(tmp_path, STOP, arguments, TWO_RANKS)

    assert result.status == 124 and findings(tmp_path) == [("hang", "error")], result
    finding = record(tmp_path)["findings"][0]
    assert says in finding["message"] and finding["epoch"] == 12 and "rank" in finding


@EVERY_ROW
@HEALTHY
@pytest.mark.parametrize("launcher", [(), TWO_RANKS])
def test_a_slow_checkpoint_is_no_stall(tmp_path, launcher):
    result = watched(
        tmp_path, STOP, "checkpoint --pause-s 7 --persistent --at 2 --epochs 3", launcher
    )

    assert (result.status, findings(tmp_path)) == (0, []), result


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("debugger", marks=[EVERY_ROW, HEALTHY]),
        pytest.param("debugger-in-read --workers 0", marks=SLOW),
    ],
)
def test_a_debugger_is_no_stall(tmp_path, arguments):
    typist = '(until [ -e struck ]; do sleep 0.1; done; sleep 6; echo c) | "$@"'
    command = ["sh", "-c", typist, "-", *script(tmp_path, f"{arguments} --at 2 --epochs 3")]

    result = dltune(tmp_path, "run", *STOP.split(), "--", *command)

    assert "(Pdb)" in result.stdout and (result.status, findings(tmp_path)) == (0, []), result


@EVERY_ROW
@HEALTHY
def test_a_suspension_is_no_stall(tmp_path):
    run = start(tmp_path, STOP, "--epochs 8 --read-s 0.02", prefix=["setsid"])
    wait_for_epoch(tmp_path, 1)

    os.killpg(run.process.pid, signal.SIGSTOP)
    time.sleep(6)
    os.killpg(run.process.pid, signal.SIGCONT)

    assert (run.finish().status, findings(tmp_path)) == (0, [])


@pytest.mark.parametrize(
    ("fault", "options", "says"),
    [
        pytest.param("leak-files", "", "in the trainer", marks=SLOW),
        pytest.param(
            "leak-memory", "--max-memory 2G", "Host memory in the trainer", marks=EVERY_ROW
        ),
        pytest.param("leak-shm", "", "(/dev/shm) grows", marks=EVERY_ROW),
    ],
)
def test_a_limit_is_forecast_long_before(tmp_path, fault, options, says):
    arguments = f"{fault} --epochs 110 --step-s 0.1 --workers 0"
    prefix = SMALL_SHM if fault == "leak-shm" else FEW_DESCRIPTORS
    run = start(tmp_path, options, arguments, prefix=prefix)
    try:
        wait_until(lambda: findings(tmp_path))
    finally:
        run.process.terminate()
        run.finish()

    (finding,), stored = record(tmp_path)["findings"], record(tmp_path)
    assert finding["code"] == "growth" and says in finding["message"]
    assert stored["run"]["epoch"] < finding["epoch"] / 2
    if fault == "leak-files":  # one for each step. test_measurements.py has the exact forecast
        points = stored["run"]["timeline"]
        at_first = [one["open_files"] - round(8 * one["epoch"]) for one in points]
        assert median(at_first[:5]) == pytest.approx(median(at_first[-5:]), abs=1)
        assert stored["limits"]["open_files"] == 1024


@EVERY_ROW
@pytest.mark.parametrize(("pause", "side"), [("--read-s 0.02", "loader"), ("--step-s 0.1", "step")])
def test_a_rate_far_under_the_tuned_one_is_told_with_its_side(tmp_path, pause, side):
    text = "dataloader: {num_workers: 1}\nmeasured: {samples_per_s: 800, data_wait_share: 0.1}"
    (tmp_path / "dltune.yaml").write_text(text)
    run = start(tmp_path, "", f"--epochs 1000 {pause}")
    try:
        wait_until(lambda: findings(tmp_path))
    finally:
        run.process.terminate()

    assert f"The {side} has slowed" in run.finish(15).stderr


@SLOW
def test_a_trainer_that_is_blocked_on_its_output_is_named_and_never_stopped(tmp_path):
    command = [sys.executable, ROOT / "tests" / "scripts" / "cases" / "chatty.py"]
    run = Run(tmp_path, "run", *STOP.split(), "--", *command)
    try:
        wait_until(lambda: findings(tmp_path))
        (finding,) = record(tmp_path)["findings"]
    finally:
        result = run.finish(15)  # which reads the output at last

    assert "blocked on its output" in finding["message"] and "Esc" in finding["remedy"]
    assert "print(" in source_at(finding["location"])
    assert (result.status, findings(tmp_path)) == (0, [("hang", "warning")]), result
