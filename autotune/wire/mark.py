"""What tells a script's loader from its others, also after the script has been edited."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderMark:
    dataset: str  # its class
    built_by: tuple[str, ...]  # the innermost calls, each a function and a checksum of its line
    shuffles: bool
    place: int = 0  # among the loaders that those same lines build
