"""Loaders that a script builds or starts again and again, while the old ones' workers live on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from autotune.core.finding import loader_name
from autotune.findings.growth import steady_slope
from autotune.wire.memory_notes import LiveWorkers, MemoryNote
from autotune.wire.script_epochs import LoaderUse

_MIN_WORKERS, _SHOWN_EPOCHS = 3, 3


@dataclass(frozen=True)
class Pile:
    counts: Sequence[LiveWorkers]  # of one loader, by epoch

    @property
    def loader(self) -> int:
        return self.counts[0].loader

    def sentence(self, use: LoaderUse) -> str:
        shown = dict.fromkeys([*self.counts[:_SHOWN_EPOCHS], self.counts[-1]])
        counts = ", ".join(f"{one.count} after epoch {one.epoch}" for one in shown)
        text = f"The workers of {loader_name(use)} pile up. Alive were {counts}."
        holder = self.counts[-1].holder
        return f"{text} `{holder}` keeps the old ones alive." if holder else text

    def advice(self, use: LoaderUse) -> str:
        if use.settings.persistent_workers:
            return (
                "Build that loader once and reuse it, or set persistent_workers=False: persistent "
                "workers live for as long as anything refers to their loader."
            )
        return "Drop each iterator when it is done with: an unfinished one keeps its workers."


def piles(notes: Sequence[MemoryNote], ran_out: bool) -> Iterator[Pile]:
    """If the script ``ran_out`` of something, fewer epochs are enough to tell."""
    counts = [note for note in notes if isinstance(note, LiveWorkers)]
    for loader in dict.fromkeys(one.loader for one in counts):
        own = [one for one in counts if one.loader == loader]
        always_rose = len(own) > 1 and all(a.count < b.count for a, b in pairwise(own))
        if steady_slope([(one.epoch, one.count) for one in own], _MIN_WORKERS) or (
            ran_out and always_rose
        ):
            yield Pile(own)
