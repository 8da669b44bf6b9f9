"""What tells the tuned loader from a script's others, and which settings it gets under `run`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from autotune.wire.settings import DEFAULT_PREFETCH, Settings

_BATCHING = ("batch_size", "drop_last")
_OF_WORKERS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")


@dataclass(frozen=True)
class LoaderMark:
    """It outlasts edits elsewhere in the script."""

    dataset: str  # its class
    built_by: tuple[str, ...]  # the innermost calls, each as FILE:FUNCTION:CHECKSUM of its line
    shuffles: bool
    place: int = 0  # among the loaders that those same lines build

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> LoaderMark:
        return cls(**{**fields, "built_by": tuple(fields["built_by"])})


@dataclass(frozen=True)
class OtherLoader:
    """Settings for a loader besides the tuned one, such as that of the validation."""

    mark: LoaderMark
    wishes: Wishes


@dataclass(frozen=True)
class Sought:
    """What is known of the tuned loader. With nothing, it has to be guessed."""

    mark: LoaderMark | None = None
    location: str | None = None  # if the user has stated it
    scripts: tuple[str, ...] = ()  # the tuned command's files, for a mark that names none
    others: tuple[OtherLoader, ...] = ()


class Why(Enum):
    """Why a loader does not have the file's value."""

    NOT_TUNED = auto()  # tuning left it as the script had it
    OWN_VALUE = auto()  # the script no longer has the value that it was tuned from
    NO_PLACEHOLDER = auto()  # it was tuned through one, which this command lacks
    UNSURE = auto()  # it could change the data of a loader that may not be the tuned one
    OTHER_BATCH_SIZE = auto()
    OTHER_WORKERS = auto()
    RESUMED = auto()
    RESUMED_STREAM = auto()
    OWN_BATCHES = auto()
    ACCUMULATION = auto()
    NO_ACCELERATOR = auto()
    OVERRIDDEN = auto()


@dataclass(frozen=True)
class Wishes:
    """What the file and the command ask for."""

    settings: dict[str, Any] = field(default_factory=dict)
    changed: list[str] | None = None  # None is all of them
    tuned_from: dict[str, Any] = field(default_factory=dict)
    tuned_by_placeholder: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)  # by this command's placeholders
    lacks_accumulation: bool = False  # which the batch size was chosen with
    accumulation: int = 1  # a script may fetch so many batches before its first step
    last_run_workers: int | None = None  # by the record of the last `run`

    @property
    def changes_anything(self) -> bool:
        return any(not self.rules_out(name) for name in self.settings)

    def rules_out(self, name: str) -> Why | None:
        """Say why no loader gets this setting from the hooks."""
        if name in self.passed:
            return Why.OVERRIDDEN
        if name in self.tuned_by_placeholder:
            return Why.NO_PLACEHOLDER
        return Why.NOT_TUNED if self.changed is not None and name not in self.changed else None


@dataclass(frozen=True)
class Candidate:
    """A loader that is taken for the tuned one."""

    own: Settings
    is_sure: bool
    reads_depend_on_workers: bool = False  # on their number, as a stream's do
    reads_depend_on_process: bool = False  # on whether there are any
    edited: tuple[str, ...] = ()  # by the script, after it built the loader
    is_resumed: bool = False  # from a state that was saved with its own settings
    resumes_a_stream: bool = False  # in mid-epoch, at a position that depends on the workers


def decide(wishes: Wishes, loader: Candidate) -> tuple[Settings, dict[str, Why]]:
    """Return the loader's settings, and the reason for each that is not the file's."""
    wanted = wishes.settings
    reasons = {name: why for name in wanted if (why := _why_not(name, wishes, loader))}
    chosen = loader.own.but(**{n: value for n, value in wanted.items() if n not in reasons})
    for name in wanted.keys() - reasons.keys():
        if why := _why_not_with(chosen, name, wanted):
            reasons[name] = why
    chosen = loader.own.but(**{n: value for n, value in wanted.items() if n not in reasons})
    return chosen, {n: reasons[n] for n in wanted if getattr(chosen, n) != wanted[n]}


def _why_not(name: str, wishes: Wishes, loader: Candidate) -> Why | None:
    if name in _BATCHING and not loader.own.batch_size:
        return wishes.rules_out(name) or Why.OWN_BATCHES
    if why := wishes.rules_out(name):
        return why
    if loader.is_resumed and name != "pin_memory":
        return Why.RESUMED
    if name in wishes.tuned_from:
        is_new_count = name == "num_workers" and wishes.settings[name] != wishes.last_run_workers
        if is_new_count and loader.resumes_a_stream:
            return Why.RESUMED_STREAM
        if not _is_same(name, getattr(loader.own, name), wishes.tuned_from[name]):
            return Why.OWN_VALUE
    elif name in loader.edited:
        return Why.OWN_VALUE
    if name == "batch_size" and wishes.lacks_accumulation:
        return Why.ACCUMULATION
    if not (loader.is_sure or _cannot_change_the_data(name, wishes.settings[name], loader)):
        return Why.UNSURE
    return None


def _is_same(name: str, one: Any, other: Any) -> bool:
    if name == "prefetch_factor":  # torch fills it in where there are workers
        return bool((one or DEFAULT_PREFETCH) == (other or DEFAULT_PREFETCH))
    return bool(one == other)


def _cannot_change_the_data(name: str, value: Any, loader: Candidate) -> bool:
    """Workers that persist, or that are spawned, see another state of the dataset."""
    if name != "num_workers":
        return name in ("pin_memory", "prefetch_factor") or (name, value) == ("in_order", True)
    if bool(value) == bool(loader.own.num_workers):
        return not loader.reads_depend_on_workers
    is_bound = loader.reads_depend_on_workers or loader.reads_depend_on_process
    return not (is_bound or loader.own.persistent_workers)


def _why_not_with(chosen: Settings, name: str, wanted: Mapping[str, Any]) -> Why | None:
    """Some settings were chosen for the file's batch size, or for its number of workers."""
    if name == "drop_last" and chosen.batch_size != wanted.get("batch_size", chosen.batch_size):
        return Why.OTHER_BATCH_SIZE
    workers = wanted.get("num_workers", chosen.num_workers)
    if name in _OF_WORKERS and not (workers and chosen.num_workers):
        return Why.OTHER_WORKERS
    if name == "prefetch_factor" and chosen.num_workers > workers:  # longer queues than rehearsed
        return Why.OTHER_WORKERS if wanted[name] > DEFAULT_PREFETCH else None
    return None
