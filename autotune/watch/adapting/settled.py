"""The settings that `--adapt` has settled on, in the shape of an answer of `profile`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from autotune.core.record import Change, Record, StoredLoader, StoredMark
from autotune.core.run_plan import WatchPlan
from autotune.watch.adapting.loaders import AdaptedLoader

ADAPTED_PATH = Path("dltune.adapted.yaml")


def _mark(loader: AdaptedLoader) -> StoredMark:
    return StoredMark(**asdict(loader.facts.mark))


def _workers(loader: AdaptedLoader) -> int:
    """A change that is still on trial, or still under way, does not count."""
    return min(loader.controller.settled_workers, loader.told_workers)


def _others(plan: WatchPlan, loaders: Sequence[AdaptedLoader]) -> list[StoredLoader]:
    others = [StoredLoader(**one.model_dump()) for one in plan.config.other_loaders]
    for loader in (one for one in loaders if _workers(one) != one.facts.workers):
        mark = _mark(loader)
        old = next((one for one in others if one.tuned_loader == mark), None)
        new = StoredLoader(
            role="training" if loader.use.trains else "validation",
            location=loader.use.location,
            tuned_loader=mark,
            dataloader=(old.dataloader if old else {}) | {"num_workers": _workers(loader)},
            tuned_from=(old.tuned_from if old else {})
            | {"num_workers": loader.facts.scripts_workers},
        )
        others = [*(one for one in others if one is not old), new]
    return others


def settled_record(plan: WatchPlan, loaders: Sequence[AdaptedLoader]) -> Record | None:
    """Return the applied file's settings with those numbers, or None without a training loader."""
    training = (one for one in loaders if one.use.trains)
    if not (main := min(training, key=lambda one: one.facts.loader, default=None)):
        return None
    config, workers, scripts_own = plan.config, _workers(main), main.facts.scripts_workers
    settings = main.use.settings.but(num_workers=workers, multiprocessing_context=None)
    tuned_from, changes = config.tuned_from or {}, None
    if config.changed is not None or not config.dataloader:
        changed = [name for name in config.changed or () if name != "num_workers"]
        changes = [Change(setting=name, before=tuned_from.get(name)) for name in changed]
        changes += [Change(setting="num_workers", before=scripts_own)] * (workers != scripts_own)
    reason = "where --adapt has settled" if workers != main.facts.workers else "as the run began"
    own_accumulation = tuned_from.get("gradient_accumulation")
    return Record(
        status="ok",
        dataloader=(config.dataloader or settings.dataloader()) | {"num_workers": workers},
        reasons={"num_workers": reason},
        gradient_accumulation=config.gradient_accumulation,
        baseline_gradient_accumulation=own_accumulation if type(own_accumulation) is int else None,
        env=config.env,
        typed_env=[name for name in config.env if name not in (config.tuned_env or ())],
        job=config.job if config.job.command or config.job.target else plan.setup.job,
        machine=plan.setup.machine,
        changes=changes,
        tuned_loader=config.tuned_loader or _mark(main),
        other_loaders=_others(plan, [one for one in loaders if one is not main]) or None,
    )
