"""Settings that could change the data, where a rehearsal has not shown that they do not."""

from dataclasses import dataclass, field
from enum import Enum, auto

from autotune.core.finding import Cause
from autotune.wire.settings import Settings


class Keep(Enum):
    """What has to stay as the user had it."""

    WORKER_COUNT = auto()
    READER_COUNT = auto()  # one worker reads just as the trainer does
    READER_KIND = auto()  # the trainer itself, or workers
    LIFETIME = auto()  # a copy of the dataset lasts for one epoch, or for all
    # With these, the user's own settings may have the fault already, and others may avoid it.
    SINGLE_READER = auto()
    NO_RESTARTS = auto()
    NO_PERSISTENCE = auto()


@dataclass(frozen=True)
class Doubt:
    keep: Keep
    reason: str  # a clause, such as "the loop changes dataset.size (train.py:9)"
    cause: Cause | None = field(default=None, compare=False)  # what other settings were warned of

    def allows(self, settings: Settings, own: Settings) -> bool:
        new, old = _aspect(self.keep, settings), _aspect(self.keep, own)
        may_improve = self.keep in (Keep.SINGLE_READER, Keep.NO_RESTARTS, Keep.NO_PERSISTENCE)
        return new <= old if may_improve else new == old

    @property
    def setting(self) -> str:
        of_persistence = (Keep.LIFETIME, Keep.NO_RESTARTS, Keep.NO_PERSISTENCE)
        return "persistent_workers" if self.keep in of_persistence else "num_workers"


def _aspect(keep: Keep, settings: Settings) -> int:
    workers = settings.num_workers
    return {
        Keep.WORKER_COUNT: workers,
        Keep.READER_COUNT: max(1, workers),
        Keep.READER_KIND: workers > 0,
        Keep.LIFETIME: settings.restarts_workers,
        Keep.SINGLE_READER: workers > 1,
        Keep.NO_RESTARTS: settings.restarts_workers,
        Keep.NO_PERSISTENCE: settings.persistent_workers,
    }[keep]
