"""The {placeholders} that pass loader settings to a script's own flags."""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.core.errors import UsageError, suggest
from autotune.wire.settings import DEFAULT_PREFETCH, Settings

LOADER_KNOBS = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
NAMES = (*LOADER_KNOBS, "global_batch_size", "gradient_accumulation", "scratch")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w-]+)\}")


def used(command: Sequence[str] | None) -> set[str]:
    """Return every word in braces, including those that are not ours."""
    return {name for word in command or () for name in _PLACEHOLDER.findall(word)}


def refuse_misspelt(command: Sequence[str] | None) -> None:
    """Raise for a word in braces that is nearly a placeholder. Other words are the script's own."""
    for name in sorted(used(command) - set(NAMES)):
        if nearest := suggest(name, NAMES, "", cutoff=0.85):
            raise UsageError(f"{{{name}}} is not a placeholder.", nearest)


def knobs(command: Sequence[str] | None) -> set[str]:
    """Return the loader settings that the command takes through placeholders."""
    names = {name.removeprefix("global_") for name in used(command) if name in NAMES}
    return names & set(LOADER_KNOBS)


def passes_accumulation(command: Sequence[str] | None) -> bool:
    return "gradient_accumulation" in used(command)


def fill(
    command: Sequence[str], settings: Settings, ranks: int, accumulation: int, scratch: Path | str
) -> list[str]:
    values = {
        "batch_size": settings.batch_size,
        "global_batch_size": (settings.batch_size or 0) * ranks,
        "num_workers": settings.num_workers,
        "prefetch_factor": settings.prefetch_factor or DEFAULT_PREFETCH,
        "pin_memory": str(settings.pin_memory).lower(),
        "persistent_workers": str(settings.persistent_workers).lower(),
        "gradient_accumulation": accumulation,
        "scratch": scratch,
    }
    return [_PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), word) for word in command]


def frozen_knobs(command: Sequence[str] | None) -> frozenset[str]:
    """Return the settings that cannot change: those without a placeholder, if any has one."""
    passed = knobs(command)
    everything = {*LOADER_KNOBS, "multiprocessing_context", "drop_last", "in_order"}
    return frozenset(everything - passed if passed else ())
