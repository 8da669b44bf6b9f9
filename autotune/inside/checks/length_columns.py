"""Finding the longest samples without reading them all, from a list that the dataset keeps."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from autotune.inside import lengths
from autotune.inside.driver.driver import Driver
from autotune.inside.hooks.settings import length_of
from autotune.inside.loader.base import END
from autotune.wire.replies import Lengths
from autotune.wire.requests import LookUpLengths

Column = Callable[[int], float]  # a number for each index, which may rise with the length

_MIN_READS, _MAX_READS = 16, 200
_MIN_CORRELATION = 0.95
# A column may rank the longest only roughly, as characters do tokens.
_MIN_CANDIDATES, _MAX_CANDIDATES, _CANDIDATES_S = 24, 1000, 5.0
_ROUNDING = 1.02
_MAX_DEPTH = 3
_SCAN_S = 10.0


def look_up_lengths(driver: Driver, request: LookUpLengths) -> Lengths:
    driver.read_here()
    loader, deadline = driver.loader, time.perf_counter() + request.max_s
    read, seen = loader.sample_reader(driver.tracer), dict[Any, dict[str, int]]()
    for index in islice(loader.indices(), _MAX_READS):
        if (sample := read(index)) is END:
            break
        seen[index] = lengths.of_sample(sample)
        if time.perf_counter() > deadline and len(seen) >= _MIN_READS:
            break
    if not loader.can_replay:
        return lengths.tabulate(list(seen.values()), ())
    count, name, is_rough = length_of(loader.dataset) or 0, None, False
    if found := _best_column(loader.dataset, count, lengths.tabulate([*seen.values()], [*seen])):
        # A sampler with a list of indices, as of a training split, never draws the others.
        drawn = getattr(loader.template.sampler, "indices", range(count))
        if ranked := _largest(found[1], drawn, driver):
            name, is_rough = found[0], not _read_longest(ranked, read, seen)
    table = lengths.tabulate([*seen.values()], [*seen])
    return dataclasses.replace(table, column=name, is_rough=is_rough)


def _most_varying(table: Lengths) -> str:
    return max(table.by_axis, key=lambda axis: np.ptp(table.by_axis[axis]), default="")


def _read_longest(
    ranked: dict[int, float], read: Callable[[int], Any], seen: dict[Any, dict[str, int]]
) -> bool:
    """Add samples to ``seen``, from the top. Return whether the rest are too far down to matter."""
    axis = _most_varying(lengths.tabulate([*seen.values()], ()))
    deadline, found, ratios = time.perf_counter() + _CANDIDATES_S, list[int](), list[float]()
    for index, value in ranked.items():
        if len(found) >= _MIN_CANDIDATES:
            # Allow an unread sample to stray twice as far from the list as any that was read.
            plausible = value * max(ratios) ** 2 / max(1e-9, statistics.median(ratios))
            if plausible <= _ROUNDING * max(found) or min(found) == max(found):
                return True
            if time.perf_counter() > deadline:
                return False
        seen[index] = lengths.of_sample(read(index))
        found.append(seen[index].get(axis, 0))
        ratios.append(found[-1] / value if value > 0 else 0.0)
    return len(ranked) < _MAX_CANDIDATES


def _best_column(dataset: Any, count: int, sample: Lengths) -> tuple[str, Column] | None:
    """Return the column that ranks the samples as their most varying axis does, if one does."""
    seen = sample.by_axis.get(_most_varying(sample), [])
    if len(set(seen)) < _MIN_READS // 2:
        return None
    best, found = _MIN_CORRELATION, None
    for name, column in _columns(dataset, count, "dataset", _MAX_DEPTH):
        with contextlib.suppress(Exception):  # most attributes are not what they look like
            values = [column(index or 0) for index in sample.indices]
            agreement = np.corrcoef(_ranks(values), _ranks(seen))[0, 1] if np.ptp(values) else 0
            if agreement > best:
                best, found = agreement, (name, column)
    return found


def _ranks(values: list[Any]) -> Any:
    return np.searchsorted(np.sort(values), values)


def _columns(holder: Any, count: int, name: str, depth: int) -> Iterator[tuple[str, Column]]:
    """Yield every way to get one number for each sample out of what the dataset holds."""
    if isinstance(holder, Subset):
        inner: Any = holder.dataset
        for found, column in _columns(inner, len(inner), name, depth):
            yield found, _through(column, holder.indices)
        return
    if (table := _arrow_rows(holder)) is not None and len(holder) == count:
        yield from _from_arrow(*table, name)
        return
    for suffix, value in _parts(holder):
        with contextlib.suppress(Exception):
            rows = getattr(value, "iloc", value)  # pandas indexes by label otherwise
            if isinstance(value, list | tuple) or getattr(value, "shape", None):
                if len(value) == count:
                    yield from _from_rows(rows, name + suffix)
                if not hasattr(value, "columns"):
                    continue
            if depth:
                yield from _columns(value, count, name + suffix, depth - 1)


def _arrow_rows(holder: Any) -> tuple[Any, Any] | None:
    """Return the table of a Hugging Face Dataset, and the rows that it has selected, if any."""
    if not any(kind.__module__ == "datasets.arrow_dataset" for kind in type(holder).__mro__):
        return None
    selected = holder._indices
    return holder.data, None if selected is None else selected.column(0).to_numpy()


def _from_arrow(table: Any, selected: Any, name: str) -> Iterator[tuple[str, Column]]:
    """Arrow keeps where each row begins, so no row has to be read."""
    import pyarrow.compute as compute  # type: ignore[import-untyped]  # the dataset has brought it

    measures = (compute.list_value_length, compute.binary_length, _as_numbers)
    for key in table.column_names:
        for measure in measures:
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                values = np.asarray(measure(table.column(key)), dtype=float)
                yield f"{name}[{key!r}]", _Listed(values if selected is None else values[selected])
                break


def _as_numbers(column: Any) -> Any:
    return column.cast("double")


@dataclasses.dataclass
class _Listed:
    """A column whose values are all at hand."""

    values: np.ndarray

    def __call__(self, index: int) -> float:
        return float(self.values[index])


def _through(column: Column, indices: Any) -> Column:
    if isinstance(column, _Listed):
        return _Listed(column.values[np.asarray(indices)])
    return lambda index: column(int(indices[index]))


def _parts(holder: Any) -> list[tuple[str, Any]]:
    if hasattr(holder, "iloc") or (isinstance(holder, Mapping) and len(holder) <= 64):
        return [(f"[{key!r}]", value) for key, value in holder.items()]
    is_code = callable(holder) or isinstance(holder, type(np))
    return [] if is_code else [(f".{k}", v) for k, v in getattr(holder, "__dict__", {}).items()]


def _from_rows(rows: Any, name: str) -> Iterator[tuple[str, Column]]:
    first = rows[0]
    fields: list[Callable[[int], Any]] = [rows.__getitem__]
    if isinstance(first, Mapping | tuple) and len(first) <= 64:
        keys = first if isinstance(first, Mapping) else range(len(first))
        fields += [_field(rows, key) for key in keys]
    for field in fields:
        value = field(0)
        if isinstance(value, Real) or getattr(value, "ndim", 1) == 0:
            yield name, _applied(float, field)
        elif isinstance(value, str | Path) and len(str(value)) < 255 and Path(value).is_file():
            yield f"the sizes of the files in {name}", _applied(_file_bytes, field)
        elif isinstance(value, Sized):
            yield name, _applied(len, field)


def _field(rows: Any, key: Any) -> Callable[[int], Any]:
    return lambda index: rows[index][key]


def _applied(measure: Callable[[Any], float], field: Callable[[int], Any]) -> Column:
    return lambda index: measure(field(index))


def _file_bytes(path: str | Path) -> int:
    return Path(path).stat().st_size


def _largest(column: Column, indices: Sequence[int], driver: Driver) -> dict[int, float]:
    """Return the column's largest values by index, falling, or none if it is too slow to read."""
    if isinstance(column, _Listed):
        return _top(column.values[np.asarray(indices)], indices)
    values, started = np.zeros(len(indices)), time.perf_counter()
    for done, index in enumerate(indices):
        with contextlib.suppress(OSError, TypeError, ValueError, LookupError):
            values[done] = column(int(index))
        if done and done % 4096 == 0:
            driver.link.heartbeat.progress += 1
            if (time.perf_counter() - started) * len(indices) / done > _SCAN_S:
                return {}
    return _top(values, indices)


def _top(values: np.ndarray, indices: Sequence[int]) -> dict[int, float]:
    places = np.argsort(-np.nan_to_num(values))[:_MAX_CANDIDATES]
    return {int(indices[place]): float(values[place]) for place in places}
