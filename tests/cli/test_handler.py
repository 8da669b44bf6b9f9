"""The one handler of errors and signals."""

import os
import signal

import psutil
import pytest
from running import Run, wait_until


@pytest.mark.parametrize("command", [("report",), ("export", "--format", "env"), ("check",)])
def test_ctrl_c_says_no_more_than_that_it_stopped(tmp_path, command):
    os.mkfifo(tmp_path / "input")
    run = Run(tmp_path, *command, "input")

    with (tmp_path / "input").open("w"):  # which returns once the command has opened it too
        # Let it start reading: Python misses a signal that comes just before a blocking call.
        wait_until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_SLEEPING)
        run.process.send_signal(signal.SIGINT)
        result = run.finish()

    assert (result.status, result.stderr) == (130, "Stopped.\n")


def test_a_broken_pipe_of_our_own_is_not_taken_for_a_verdict(tmp_path):
    code = """
import errno
from autotune.cli import commands, main
def load_record(path):
    raise BrokenPipeError(errno.EPIPE, "Broken pipe")
commands.load_record = load_record
main()
"""
    result = Run(tmp_path, code, "report", "any.json", program=["-c"]).finish()

    assert result.status == 2 and "Broken pipe" in result.stderr, result
