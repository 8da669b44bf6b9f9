"""What tells a script's loader from its others, also after the script has been edited."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderMark:
    dataset: str  # its class
    built_by: tuple[str, ...]  # the innermost calls, each as FILE:FUNCTION:CHECKSUM of its line
    shuffles: bool
    place: int = 0  # among the loaders that those same lines build


@dataclass(frozen=True)
class Sought:
    """What is known of the tuned loader. With nothing, it has to be guessed."""

    mark: LoaderMark | None = None
    location: str | None = None  # if the user has stated it
    scripts: tuple[str, ...] = ()  # the tuned command's files, for a mark that names none
