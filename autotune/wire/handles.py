"""The user's own way to change a setting: their flag, their config key or their line."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Handle:
    """A flag takes a value, a switch takes none, and an assignment is a word ``name=value``."""

    setting: str
    form: Literal["flag", "switch", "assignment", "code"]
    names: tuple[str, ...]  # its spellings
    off_names: tuple[str, ...] = ()  # of a switch
    after: str = ""  # the flag that an assignment follows
    callee: str = ""  # that takes it, in code
    place: str = ""  # of the code
    scale: int = 1  # the ranks that share its value
    is_stated: bool = False  # so it must be taken out where it no longer applies
    most: int | None = None  # beyond which it has no effect
