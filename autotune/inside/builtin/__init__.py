"""The training loop for `module:object` targets."""

from autotune.wire.messages import Launch


def start_rank(local_rank: int, launch: Launch) -> None:
    """Import torch only now: the process that spawns a rank has no use for it."""
    from autotune.inside.builtin.loop import run_rank

    run_rank(local_rank, launch)
