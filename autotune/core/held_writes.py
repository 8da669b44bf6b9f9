"""A write that the guard has stopped."""

from autotune.core.errors import GuardRefused
from autotune.core.finding import Finding, make_finding


class WriteHeldBack(GuardRefused):
    def __init__(self, message: str, remedy: str, location: str | None = None) -> None:
        super().__init__(f"{message} That is at {location}." if location else message, remedy)
        self.location = location


def as_warning(refused: GuardRefused) -> Finding:
    """For a job that has its answer all the same."""
    location = refused.location if isinstance(refused, WriteHeldBack) else None
    known = {"severity": "warning", "location": location}
    return make_finding("held-back", refused.message, refused.remedy, **known)
