"""A script's own epochs: the plan by which they are shortened, and the report on them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.wire.applying import LoaderMark, OtherLoader
from autotune.wire.requests import Request
from autotune.wire.settings import Settings

if TYPE_CHECKING:
    from autotune.wire.times import ScriptTimes

_STARTS_TO_JUDGE_BY_S = 1.0


def is_worth_starting(done: int, planned: int, elapsed_s: float, max_s: float) -> bool:
    """Whether to go on starting epochs: not if that is on course to take longer than allowed."""
    if elapsed_s < min(_STARTS_TO_JUDGE_BY_S, max_s) or not done:
        return True
    return elapsed_s / done * planned <= max_s


@dataclass(frozen=True)
class Kept:
    """What a script still holds of the batches that a loader has delivered."""

    delivered: int = 0
    batches: int = 0
    size_bytes: int = 0
    shared_bytes: int = 0
    files: int = 0


@dataclass(frozen=True)
class KeptResults:
    """What an evaluation keeps for each batch, until its pass ends."""

    host_bytes: int
    device_bytes: int
    is_sure: bool  # the pass was long enough to tell that from batches of unequal size
    is_joined: bool = False  # into one array, which copies them
    is_by_trainer: bool = False  # Hugging Face's
    batches_on_device: int | None = None  # at most, before they are moved to the host


@dataclass(frozen=True)
class LoaderUse:
    """What a script has done with one loader. A pass is one ``iter(loader)``."""

    location: str
    settings: Settings
    trains: bool
    can_replay: bool = True
    batches: int | None = None  # in a real pass
    cut_to: int | None = None  # batches, if its passes were shortened
    passes: int = 0
    lone_passes: int = 0  # that were left after their first batch
    delivered: int = 0
    iterated_at: str | None = None
    is_behind_a_generator: bool = False  # a method of the user's, which hands its batches on
    is_mid_epoch: bool = False  # it ran while the training loader had batches to come
    is_unreached: bool = False  # the script had not used it when the time was up
    samples_read: int = 0
    is_read_whole: bool = False
    kept_by_epoch: tuple[Kept, ...] = ()  # once each had ended
    kept_in_pass: Kept = Kept()  # at the last batch of its first shortened pass
    holder: str | None = None  # the variable that holds them
    kept_at: str | None = None
    kept_results: KeptResults | None = None


@dataclass(frozen=True)
class ScriptReport:
    loaders: dict[int, LoaderUse]  # by number; the tuned one is 0
    epochs_ended: int = 0
    steps: int = 0
    epoch_steps: float = 0.0  # in those that have ended
    has_ended: bool = False  # by itself, or at the end of the planned run
    lacked_disk: bool = False
    is_at_exit: bool = False  # it has ended by itself
    is_waited_for: bool = False  # even so, by a rank that is in a step
    counts_epochs: bool = False  # its loop has a variable for them
    epoch_starts: int = 0  # up to which every loader's workers were started
    device_bytes: int | None = None
    optimizer_stepped: bool = False
    times: "ScriptTimes | None" = None


@dataclass(frozen=True)
class RunScript(Request[ScriptReport | None]):
    """Launch the script anew, and let it run its epochs. Only each node's first rank reports."""

    settings: Settings
    max_s: float
    max_epochs: int
    batches: int | None  # in a pass over a training loader; None leaves it whole
    other_batches: int | None
    survey_s: float = 0.0  # to read each other loader beyond those
    reads_others_whole: bool = False  # in the script's first pass over each
    keeps_length: bool = False  # len(loader) stays true, and passes only end early
    stretched: tuple[int, int] | None = None  # a loader, and the batches in its passes
    replays: bool = False  # every pass reads the samples of the first
    extra_batches: tuple[int, ...] = ()  # by rank, where some ranks' real epochs are longer
    comparing_s: float = 0.0  # for new workers to read samples, whenever a dataset has changed
    starting_s: float = 0.0  # afterwards, to start workers as often as the rest of the run would
    others: tuple[OtherLoader, ...] = ()  # and their settings
    proves: tuple[LoaderMark, ...] = ()  # other loaders, whose samples new workers are to compare
    is_timed: bool = False  # so nothing is inspected, which would disturb the loop
    batches_by_loader: tuple[tuple[LoaderMark, int], ...] = ()  # in place of other_batches
    # In a control, which only watches: it ends once it has both so many steps and whole epochs.
    until: tuple[int, int] | None = None
