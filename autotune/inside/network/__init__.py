"""The part of the network guard that runs in each of the user's Python processes."""

from autotune.inside.network import origins, proactor, sockets, tls


def install() -> None:
    """The start-up hook calls this before any of the user's code runs."""
    origins.install()
    sockets.install()
    tls.install()
    proactor.install()
