"""Loading the objects that were passed from Python, such as those of a notebook."""

import linecache
import pickle
from pathlib import Path

from autotune.core.errors import blamed_on_user
from autotune.inside.builtin.user_code import live_objects


def load_live_objects(path: Path) -> None:
    remedy = "Define what it needs in the notebook or in an importable module."
    with blamed_on_user("Copying your objects to a trial", remedy), path.open("rb") as file:
        linecache.cache.update(pickle.load(file))  # the source of cells, which no file holds
        live_objects.update(pickle.load(file))
