"""Warnings about how a training loop uses its loaders."""

from collections.abc import Collection

from autotune.core.finding import Cause, Origin, loader_name
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

_MIN_RESTARTS, _HABIT_SHARE = 4, 0.5


def loader_restarts(use: LoaderUse, steps: int, is_tuned: bool) -> Cause | None:
    is_habit = use.lone_passes >= max(
        _MIN_RESTARTS, _HABIT_SHARE * use.passes, _HABIT_SHARE * steps
    )
    if not (is_habit and use.settings.num_workers):
        return None
    cost = "resets" if use.settings.persistent_workers else "starts and stops"
    return Cause(
        "loader-restarts",
        f"The loop restarts {loader_name(use)} for each batch, which {cost} its workers and "
        "throws away what they prefetched.",
        "Call iter(loader) once, outside the loop, and again only when it runs out.",
        severity="warning",
        location=use.iterated_at,
        origin=Origin.SENDING if is_tuned else Origin.TRAINER,
    )


def settings_differ(
    own: Settings,
    checked: Settings,
    stated: Collection[str],
    location: str,
    accumulations: tuple[int, int],
) -> Cause | None:
    """``accumulations`` are the script's and the file's."""
    has_workers = own.num_workers and checked.num_workers
    about_workers = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "in_order")
    names = [name for name in stated if has_workers or name not in about_workers]
    pairs = {name: (getattr(own, name), getattr(checked, name)) for name in names}
    pairs["gradient_accumulation"] = accumulations
    if not (differing := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}):
        return None
    built, filed = (
        ", ".join(f"{n}={pair[side]}" for n, pair in differing.items()) for side in (0, 1)
    )
    return Cause(
        "settings-differ",
        f"The script builds its loader with {built}, and the file says {filed}. Only the file's "
        "settings were checked.",
        "Give the script those settings, or pass them through placeholders in job.command.",
        severity="warning",
        location=location,
    )
