"""The variables that keep experiment trackers to themselves during trials.

The guard would hold back what they send, but they need the server's real reply to go on.
"""

from pathlib import Path

_SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "DVCLIVE_TEST": "1",
    "DVC_STUDIO_OFFLINE": "1",
}
# These name something on a server. An empty value would count as a name too.
_REMOVED = ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")


def tracker_variables(scratch: Path) -> dict[str, str | None]:
    """None removes a variable."""
    database = {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}"}
    return {**_SWITCHED_OFF, **dict.fromkeys(_REMOVED), **database}
