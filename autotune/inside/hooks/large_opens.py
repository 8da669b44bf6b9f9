"""No longer needed: inside/files/ gives a large file read-only."""

from pathlib import Path


def announce_large_opens(folder: Path) -> None:
    """Do nothing."""
