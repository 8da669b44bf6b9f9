"""Runs a command so that the kernel asks the network guard before it connects.

python -m autotune.launch.network.enter WORKING_FOLDER COMMAND...

Where the system does not allow that, the command runs with the guard's hooks in Python alone.
"""

import contextlib
import os
import signal
import sys
from multiprocessing.reduction import send_handle

from autotune.launch.network import seccomp
from autotune.wire.network import CONNECT_VARIABLE, GuardAddress


def _enter_filter(known: seccomp.Numbers) -> None:
    with GuardAddress.of_this_process().connect("filter", os.getpid()) as guard:
        if guard.recv_bytes() != b"yes":
            return
        with contextlib.suppress(OSError):
            listener = seccomp.install_filter(known)  # it is closed as the command starts
            send_handle(guard, listener, 0)
            os.environ[CONNECT_VARIABLE] = str(known.connect)


def main(folder: str, *command: str) -> None:
    if known := seccomp.numbers():
        _enter_filter(known)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has set to be ignored
        signal.signal(number, signal.SIG_DFL)
    os.chdir(folder)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
