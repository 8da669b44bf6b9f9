"""One choice of loader settings, and the user's own ways to change each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

DEFAULT_PREFETCH = 2


@dataclass(frozen=True)
class Settings:
    batch_size: int | None  # None where the loader does not form the batches
    num_workers: int = 0
    pin_memory: bool = False
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    multiprocessing_context: str | None = None  # None is Python's default
    drop_last: bool = False
    in_order: bool = True
    env: tuple[tuple[str, str], ...] = ()

    def but(self, **changes: Any) -> Settings:
        """Return a copy with changes, and with whatever else torch then requires."""
        new = replace(self, **changes)
        if new.num_workers:
            return replace(new, prefetch_factor=new.prefetch_factor or DEFAULT_PREFETCH)
        return replace(
            new, persistent_workers=False, prefetch_factor=None, multiprocessing_context=None
        )

    def with_env(self, env: Mapping[str, str]) -> Settings:
        return replace(self, env=tuple(sorted(env.items())))

    @property
    def restarts_workers(self) -> bool:
        return self.num_workers > 0 and not self.persistent_workers

    @property
    def queued_batches(self) -> int:
        return self.num_workers * (self.prefetch_factor or 0)

    def dataloader(self) -> dict[str, Any]:
        """Return keyword arguments for ``DataLoader``."""
        always = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
        when_needed = ("multiprocessing_context", "drop_last")
        return {
            **({"batch_size": self.batch_size} if self.batch_size else {}),
            **{name: getattr(self, name) for name in always},
            **{name: getattr(self, name) for name in when_needed if getattr(self, name)},
            **({} if self.in_order else {"in_order": False}),
        }

    def __str__(self) -> str:
        parts = (
            self.batch_size and f"batch {self.batch_size}",
            "1 worker" if self.num_workers == 1 else f"{self.num_workers or 'no'} workers",
            self.prefetch_factor and f"prefetch {self.prefetch_factor}",
            self.persistent_workers and "persistent",
            self.pin_memory and "pinned",
            self.multiprocessing_context,
            not self.in_order and "any order",
            any("THREADS" in name for name, _ in self.env) and "threads capped",
        )
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Handle:
    """A flag with a value, a switch without, a word ``name=value``, or a line of code."""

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
