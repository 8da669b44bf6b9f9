"""Recognising a loader's setting among a program's options, by its name and its value."""

import re
from dataclasses import dataclass

from autotune.wire.settings import Settings

_PATTERNS = {
    "num_workers": r"workers?(_per_\w+|_count)?$|^j$|^nw$",
    "batch_size": r"batch_?size(_per_\w+)?$|^(b|bs|batch)$",
    "pin_memory": r"(^|_)pin(_?mem(ory)?)?$",
    "prefetch_factor": r"prefetch(_factor)?$",
    "drop_last": r"drop_last$",
}
_FOR_SOMETHING_ELSE = re.compile(
    r"(?<![a-z])(val|valid\w*|eval\w*|test|predict|preprocess\w*)(?![a-z])"
)


@dataclass(frozen=True)
class Options:
    """Judges options against the settings that the training loader really has."""

    own: Settings
    ranks: int = 1

    def setting(self, name: str) -> str | None:
        name = name.lower().replace("-", "_")
        if _FOR_SOMETHING_ELSE.search(name):
            return None
        last = name.rpartition(".")[2]
        if "persistent" in last:
            return "persistent_workers"
        return next((one for one, pattern in _PATTERNS.items() if re.search(pattern, last)), None)

    def scale(self, setting: str, value: object) -> int | None:
        """Return how many ranks share this value, or None if the loader did not get it."""
        own = getattr(self.own, setting)
        is_unused = not self.own.num_workers and setting in (
            "prefetch_factor",
            "persistent_workers",
        )
        if value == own or value is None or is_unused:
            return 1
        return self.ranks if type(own) is int and value == own * self.ranks else None
