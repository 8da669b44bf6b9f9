"""The network guard of one command on one node."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.core.job import Job
from autotune.launch.process_tree import ProcessTree

# Switch experiment trackers off, since the write guard cannot stop an upload.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "DVCLIVE_TEST": "1",
    "TRACKIO_SPACE_ID": "",
}


class NetworkGuard:
    def __init__(self, job: Job) -> None:
        self._job = job

    def start(
        self, tree: ProcessTree, command: Sequence[str], env: Mapping[str, str], folder: Path
    ) -> None:
        """Start the user's code, as ``tree.start`` does, under the guard."""
        database = {"MLFLOW_TRACKING_URI": f"sqlite:///{tree.scratch / 'mlflow.db'}"}
        tree.start(command, {**_TRACKERS_OFF, **database, **env}, folder)
