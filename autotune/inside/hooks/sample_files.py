"""The file that a sample comes from, where that can be seen without reading it."""

import contextlib
import os
import traceback
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

_MAX_FIELDS, _MAX_PATH_CHARACTERS = 16, 1024


def file_in_error(error: BaseException) -> str | None:
    """Return the file that the error names, or those that the innermost call with any held."""
    if isinstance(named := getattr(error, "filename", None), str | os.PathLike):
        return os.fspath(named)
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        held = (getattr(v, "filename", v) if _is_picture(v) else v for v in frame.f_locals.values())
        if files := dict.fromkeys(filter(None, map(_existing, held))):
            return " or ".join(islice(files, 2))
    return None


def _is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def listed_file(dataset: Any, index: int) -> str | None:
    """Return the file that one of the dataset's lists gives for this index."""
    with contextlib.suppress(Exception):
        if isinstance(dataset, Subset):
            return listed_file(dataset.dataset, int(dataset.indices[index]))
        if isinstance(dataset, ConcatDataset):
            part = bisect_right(dataset.cumulative_sizes, index)
            return listed_file(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        attributes = list(vars(dataset).values())
        roots = ["", *(one for one in attributes if isinstance(one, str | os.PathLike))]
        names = (name for one in attributes for name in _row(one, index, len(dataset)))
        return next(filter(None, (_existing(name, root) for name in names for root in roots)), None)
    return None


def _row(table: Any, index: int, length: int) -> Iterator[Any]:
    is_pandas = type(table).__module__.startswith("pandas")
    if (is_pandas or isinstance(table, list | tuple) or _is_text_array(table)) and len(
        table
    ) == length:
        row = table.iloc[index] if is_pandas else table[index]
        row = row.values() if isinstance(row, Mapping) else row
        is_one = isinstance(row, str | os.PathLike) or not hasattr(row, "__len__")
        yield from [row] if is_one else islice(row, _MAX_FIELDS)


def _is_text_array(table: Any) -> bool:
    return isinstance(table, np.ndarray) and table.ndim > 0 and table.dtype.kind in "UO"


def _existing(name: Any, root: Any = "") -> str | None:
    if not isinstance(name, str | os.PathLike):
        return None
    with contextlib.suppress(OSError, ValueError, TypeError):
        path = Path(root, name)
        if len(str(path)) < _MAX_PATH_CHARACTERS and path.suffix != ".py" and path.is_file():
            return str(path)
    return None
