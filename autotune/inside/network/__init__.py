"""The part of the network guard that runs in each of the user's Python processes."""

import sys


def install() -> None:
    """The start-up hook calls this before any of the user's code runs."""
    if " ".join(sys.orig_argv[1:3]).startswith("-m autotune.launch."):  # it only starts the job
        return
    from autotune.inside.network import origins, proactor, sockets, tls

    origins.install()
    sockets.install()
    tls.install()
    proactor.install()
