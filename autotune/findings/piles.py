"""Loaders that a script builds or starts again and again, while the old ones' workers live on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from autotune.core.finding import Cause, Origin, loader_name
from autotune.findings.projection import Projection
from autotune.wire.memory_notes import LiveWorkers, MemoryNote
from autotune.wire.script_epochs import LoaderUse

_MIN_COUNTS, _SHOWN_EPOCHS = 4, 3


@dataclass(frozen=True)
class Pile:
    counts: Sequence[LiveWorkers]  # of one loader, by epoch

    @property
    def loader(self) -> int:
        return self.counts[0].loader

    def cause(self, use: LoaderUse, projection: Projection, ran_out: bool) -> Cause:
        """``projection`` has a rise for each resource that the workers take."""
        cause = Cause("growth", self._sentence(use), self._advice(use), severity="warning")
        if first := min(projection.rises, key=projection.time_to_limit, default=None):
            grown = projection.cause(first, advice=cause.advice)
            cause = grown.but(what=f"{cause.what} {grown.what}")
        severity = "error" if ran_out else cause.severity
        return cause.but(severity=severity, origin=Origin.TRAINER, location=use.location)

    def _sentence(self, use: LoaderUse) -> str:
        shown = dict.fromkeys([*self.counts[:_SHOWN_EPOCHS], self.counts[-1]])
        counts = ", ".join(f"{one.count} after epoch {one.epoch}" for one in shown)
        text = f"The workers of {loader_name(use)} pile up. Alive were {counts}."
        holder = self.counts[-1].holder
        return f"{text} `{holder}` keeps the old ones alive." if holder else text

    def _advice(self, use: LoaderUse) -> str:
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
        numbers = [one.count for one in own]
        if piles_up(numbers) or (ran_out and len(own) > 1 and _rises(numbers)):
            yield Pile(own)


def piles_up(counts: Sequence[int]) -> bool:
    """Whether each third of these counts of workers has a higher peak. They rise in steps."""
    if len(counts) < _MIN_COUNTS:
        return False
    edges = [part * len(counts) // 3 for part in range(4)]
    return _rises([max(counts[start:end]) for start, end in pairwise(edges)])


def _rises(numbers: Sequence[int]) -> bool:
    return all(before < after for before, after in pairwise(numbers))
