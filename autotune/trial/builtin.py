"""The training script that runs an importable target under the observer."""

from __future__ import annotations

import sys
from pathlib import Path

from autotune.errors import UsageError
from autotune.protocol import Launch, Refused
from autotune.trial.device import open_device
from autotune.trial.link import Link
from autotune.trial.models import load_model
from autotune.trial.observer import Observer
from autotune.trial.rig import Rig
from autotune.trial.targets import load_source
from autotune.trial.trainer import Trainer


def train(launch: Launch, rank: int) -> None:
    job, link = launch.job, Link(launch.folder, rank)
    sys.path.insert(0, str(Path.cwd()))
    sys.path += [path for path in launch.import_paths if path not in sys.path]
    try:
        # The model comes first: a misspelt name should not wait for a slow dataset.
        model = load_model(job)
        device = open_device(job.device)
        source = load_source(job)
        trainer = Trainer(job, model, device)
    except UsageError as error:
        link.send(Refused(error.message, error.remedy, error.user_traceback))
        link.receive()
        return
    rig = Rig(job, link, source, device)
    observer = Observer(rig, has_step=model is not None)
    for batch in observer.batches():
        try:
            trainer.step(batch, rig.accumulation)
        except (Exception, SystemExit) as error:
            trainer.forget_gradients()
            rig.step_error = error
