"""What the censuses of one epoch show: which container grows, and whether that has a bound."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from autotune.core.finding import Cause
from autotune.core.units import MIB, format_size
from autotune.wire.memory_notes import Census, Holder, MemoryNote

_LATE_SHARE = 0.3  # of a process's reads, over which a holder must have stopped growing
_UNEXPLAINED_SHARE, _DRIFT_BYTES = 0.25, MIB  # of the heap's rise, that estimates may miss
_NAMED_SHARE, _BLAMED_SHARE = 0.2, 0.1  # of the heap's rise, and of memory that has run out
_GAPS_BLAMED_SHARE, _MANY_ENTRIES = 0.3, 16
_MIN_RISES, _RISES_FOR_EACH_FALL = 3, 5  # from one census to the next
# A cache that drops entries leaves gaps in the heap. They level off at up to 55% of its size.
_GAP_SHARE, _SETTLED_GAP_SHARE = 0.6, 0.03
_SMALLER_BUFFER = (
    "Make the buffer smaller, or shuffle before decoding, so that it holds encoded samples. Or use "
    "fewer workers: each fills its own."
)
_NO_GAPS = (
    "Set the environment variable MALLOC_MMAP_THRESHOLD_=1048576, so that large blocks go back to "
    "the system when they are freed."
)


@dataclass(frozen=True)
class Filling:
    """A holder that has grown in one process."""

    holder: Holder  # as it last was
    size_bytes: float
    bytes_per_read: float  # of late
    is_full: bool

    @property
    def is_bounded(self) -> bool:
        return self.is_full or bool(self.holder.capacity)

    @property
    def full_bytes(self) -> float:
        if self.is_full or not self.holder.capacity:
            return self.size_bytes
        return self.size_bytes * self.holder.capacity / self.holder.entries

    @property
    def reads_to_full(self) -> float:
        return 0.0 if self.is_full else (self.full_bytes - self.size_bytes) / self.bytes_per_read

    @property
    def sentence(self) -> str:
        holder = self.holder
        entries = f"{holder.entries:,}"
        if holder.capacity and not self.is_full:
            entries += f" of up to {holder.capacity:,}"
        each = format_size(self.size_bytes / holder.entries)
        text = f"{_name(holder)} held {entries} entries of about {each} in one process"
        if holder.capacity and not self.is_full:
            return f"{text}, and is predicted to take {format_size(self.full_bytes)} when full."
        return f"{text}."

    @property
    def advice(self) -> str:
        if self.holder.shuffles:
            return _SMALLER_BUFFER
        bound = "Give it a lower bound" if self.is_bounded else "Bound it or empty it"
        return f"{bound}, or use fewer workers: each fills its own."


def _name(holder: Holder) -> str:
    return f"The shuffle buffer {holder.name}" if holder.shuffles else holder.name


@dataclass(frozen=True)
class Trend:
    """The end of an epoch, in the process whose heap then rose most."""

    fillings: tuple[Filling, ...]  # the fastest first, and then the largest
    live_bytes_per_read: float  # the heap's rise without its gaps
    late_gap_bytes: float  # that have been added
    reads: int  # over which these were taken
    gap_bytes: float  # added since the process's first census

    @property
    def bounded(self) -> list[Filling]:
        return [one for one in self.fillings if one.is_bounded]

    @property
    def unbounded(self) -> list[Filling]:
        return [one for one in self.fillings if not one.is_bounded]

    @property
    def is_explained_by_bounds(self) -> bool:
        """Whether the rise is that of bounded holders, of their gaps, and of no unknown leak."""
        held_bytes = sum(one.size_bytes for one in self.bounded)
        if held_bytes < max(_DRIFT_BYTES, _NAMED_SHARE * self.bytes_per_read * self.reads):
            return False
        unknown = self.live_bytes_per_read - sum(one.bytes_per_read for one in self.fillings)
        have_settled = self.late_gap_bytes < _SETTLED_GAP_SHARE * held_bytes
        has_few_gaps = have_settled or self.gap_bytes <= held_bytes
        is_known = unknown <= _UNEXPLAINED_SHARE * self.live_bytes_per_read
        return has_few_gaps and (is_known or unknown * self.reads < _DRIFT_BYTES)

    @property
    def bytes_per_read(self) -> float:
        return self.live_bytes_per_read + self.late_gap_bytes / self.reads

    @property
    def coming_gap_bytes(self) -> float:
        """The most that the bounded holders may yet add in gaps."""
        full_bytes = sum(one.full_bytes for one in self.bounded)
        are_full = all(one.is_full and not one.bytes_per_read for one in self.bounded)
        if are_full and self.late_gap_bytes < _SETTLED_GAP_SHARE * full_bytes:
            return 0.0
        return max(0.0, _GAP_SHARE * full_bytes - self.gap_bytes)

    @property
    def culprit(self) -> Filling | None:
        """The holder that accounts for the heap's rise, if one does."""
        least = max(1.0, _NAMED_SHARE * self.live_bytes_per_read)
        return next((one for one in self.fillings if one.bytes_per_read >= least), None)

    @property
    def keeper_of_files(self) -> Filling | None:
        return next((one for one in self.unbounded if one.holder.has_open_files), None)


def censuses_in(notes: Iterable[MemoryNote], loader: int | None = None) -> list[Census]:
    found = (note for note in notes if isinstance(note, Census))
    return [census for census in found if loader in (None, census.loader)]


def trend(censuses: Sequence[Census], earlier: Sequence[Census] = ()) -> Trend | None:
    """``earlier`` are from other epochs, in which the same processes may have filled a holder."""
    trends = []
    for pid in dict.fromkeys(census.pid for census in censuses):
        series = [census for census in censuses if census.pid == pid]
        if series[-1].reads > series[0].reads:
            first = next((census for census in earlier if census.pid == pid), series[0])
            trends.append(_trend(series, first))
    return max(trends, key=lambda one: one.live_bytes_per_read * one.reads, default=None)


def _trend(series: Sequence[Census], first: Census) -> Trend:
    last = series[-1]
    late_reads = last.reads - _LATE_SHARE * (last.reads - series[0].reads)
    late = max(n for n, census in enumerate(series) if census.reads <= late_reads)
    reads, gap_bytes = last.reads - series[late].reads, last.gap_bytes - series[late].gap_bytes
    live_per_read = (last.heap_bytes - series[late].heap_bytes - gap_bytes) / reads
    found = (_filling(holder, series, late, first, live_per_read) for holder in last.holders)
    ranked = sorted(filter(None, found), key=lambda one: (-one.bytes_per_read, -one.size_bytes))
    all_gap_bytes = max(0, last.gap_bytes - first.gap_bytes)
    return Trend(tuple(ranked), live_per_read, max(0, gap_bytes), reads, all_gap_bytes)


def _same(holder: Holder, census: Census) -> Holder:
    """Return the holder as it was in that census, which leaves out small ones."""
    empty = replace(holder, entries=0, size_bytes=0)
    return next((one for one in census.holders if one.name == holder.name), empty)


def _filling(
    holder: Holder, series: Sequence[Census], late: int, first: Census, live_per_read: float
) -> Filling | None:
    states, reads = [_same(holder, one) for one in series], series[-1].reads - series[late].reads
    sizes = _sizes(states, has_changed=len({_same(holder, first).entries, holder.entries}) > 1)
    # A buffer may be emptied and filled in turn, so go by the most that it has held.
    rate = (max(sizes) - max(sizes[: late + 1])) / reads
    is_at_capacity = holder.entries >= (holder.capacity or holder.entries + 1)
    if rate > 0 and not is_at_capacity:
        if not (holder.capacity or _keeps_rising(holder, sizes)):
            return None  # such as the sample that is being read
        # Entries that share their memory have been counted several times.
        scale = min(1.0, live_per_read / rate) if live_per_read > 0 else 1.0
        return Filling(holder, scale * sizes[-1], scale * rate, is_full=False)
    has_filled = max(one.entries for one in states) > _same(holder, first).entries
    return Filling(holder, max(sizes), rate, True) if has_filled or is_at_capacity else None


def _keeps_rising(holder: Holder, sizes: Sequence[float]) -> bool:
    rises = sum(after > before for before, after in pairwise(sizes))
    falls = sum(after < before for before, after in pairwise(sizes))
    if rises == len(sizes) - 1 and holder.entries >= _MANY_ENTRIES and not holder.is_local:
        return True  # however few the censuses are
    return rises >= max(_MIN_RISES, _RISES_FOR_EACH_FALL * falls)


def _sizes(states: Sequence[Holder], has_changed: bool) -> list[float]:
    """Each census has weighed other entries, so pool them, unless the entries themselves grow."""
    each = [one.size_bytes / one.entries for one in states if one.entries]
    have_grown = len(each) > 2 and each == sorted(each) and each[-1] > 1.5 * each[0]
    if have_grown or not (has_changed or states[-1].capacity):
        return [one.size_bytes if have_grown else states[-1].size_bytes for one in states]
    return [one.entries * fmean(each) for one in states]


def naming_holder(
    cause: Cause, notes: Sequence[MemoryNote], readers: int, used_bytes: int
) -> Cause:
    """Add what held much of the memory that ran out, and what the readers would have needed."""
    censuses = censuses_in(notes)
    found = list(grown.fillings) if (grown := trend(censuses)) else []
    # What a single census shows in a running function was made there, and not inherited.
    held = (one for census in censuses[-1:] for one in census.holders if one.is_local)
    found += [Filling(one, one.size_bytes, 0.0, is_full=False) for one in held]
    least_bytes = _BLAMED_SHARE * used_bytes / readers
    if not (largest := next((one for one in found if one.size_bytes >= least_bytes), None)):
        return _naming_gaps(cause, censuses, _GAPS_BLAMED_SHARE * used_bytes / readers)
    if largest.holder.entries >= _MANY_ENTRIES:  # so no single sample is to blame
        cause = cause.but(index=None, advice=largest.advice, location=largest.holder.location)
    if largest.is_bounded:
        gap_bytes = grown.coming_gap_bytes if grown else 0
        coming_bytes = readers * (largest.full_bytes - largest.size_bytes + gap_bytes)
        cause = cause.but(used_bytes=int(used_bytes + coming_bytes), is_held_by_readers=True)
    return cause.with_remark(largest.sentence)


def _naming_gaps(cause: Cause, censuses: Sequence[Census], least_bytes: float) -> Cause:
    """glibc may never reuse the place of a large tensor, once a small one lies beside it."""
    gap_bytes = max((one.gap_bytes for one in censuses), default=0)
    if gap_bytes < least_bytes:
        return cause
    remark = f"In one process, {format_size(gap_bytes)} was freed but not reused (fragmentation)."
    return cause.but(index=None, advice=_NO_GAPS).with_remark(remark)
