"""Sending objects that were passed from Python to the trials, which get copies of them."""

import contextlib
import copy
import linecache
import marshal
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from autotune.core.errors import UsageError
from autotune.core.job import Job, is_live, live_spec

_KEYS = ("target", "model", "step", "collate", "transform")
Objects = Mapping[str, Any]  # by their key in the job


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # keep its file name, by which findings give a line
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def split(
    options: Mapping[str, Any], variables: Mapping[str, Any]
) -> tuple[dict[str, Any], Objects]:
    """Return the options with a name in place of each object, and the objects."""
    objects = {k: options[k] for k in _KEYS if not isinstance(options.get(k), str | None)}
    names = {id(value): name for name, value in variables.items() if not name.startswith("_")}
    defaults = {"target": "dataset"}
    specs = {k: live_spec(names.get(id(one), defaults.get(k, k))) for k, one in objects.items()}
    return {**options, **specs}, objects


@contextlib.contextmanager
def stored(job: Job, objects: Objects) -> Iterator[Path | None]:
    """Yield a file that holds the objects, if there are any."""
    for key in _KEYS:
        if is_live(getattr(job, key)) and key not in objects:
            raise UsageError(
                f"job.{key} was an object in Python, so it cannot be imported.",
                f"Pass it again, as in autotune.check({key}=...), or give --{key} module:object.",
            )
    if objects and job.nnodes > 1:
        raise UsageError("Live objects stay on one node.", "Name them as module:object.")
    if not objects:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="dltune-live-") as folder:
        path = Path(folder, "objects")
        _write(path, objects)
        yield path


def _write(path: Path, objects: Objects) -> None:
    cells = {name: one for name, one in linecache.cache.items() if one[1:2] == (None,)}
    try:
        with path.open("wb") as file:
            pickle.dump(cells, file)
            _Pickler(file).dump({key: _unstarted(one) for key, one in objects.items()})
    except OSError as error:
        message = f"Cannot write a copy of your objects to {path.parent.parent}: {error}."
        raise UsageError(message, "Free some space there, or set TMPDIR.") from None
    except Exception as error:
        raise UsageError(
            f"Your objects cannot be copied to the trials' processes: {error}.",
            "Open files, locks and connections on first use, or pass a function that builds it.",
        ) from None


def _unstarted(value: Any) -> Any:
    """Leave out the workers that a persistent DataLoader has running."""
    if getattr(value, "__dict__", {}).get("_iterator") is None:
        return value
    twin = copy.copy(value)
    vars(twin)["_iterator"] = None
    return twin
