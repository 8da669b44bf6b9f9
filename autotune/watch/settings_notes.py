"""What `run` says about the settings that it has, or has not, given to a script's loader."""

from collections.abc import Iterator
from typing import Any

from autotune.core.config import LoaderEntry
from autotune.core.finding import Cause, Finding, loader_words
from autotune.core.run_plan import WatchPlan, is_for_speed_only
from autotune.wire.applying import Why
from autotune.wire.real_run import Applied

_IN_THE_SCRIPT = "Set it in the script, or take it out of the file."
_ON_PURPOSE = {
    Why.NOT_TUNED: "tuning changed no such setting. To apply one, list it under `changed`",
    Why.OWN_VALUE: "your own value has changed since tuning, and it wins",
    Why.NO_PLACEHOLDER: "tuning went through your flags. Pass {placeholders} to them again",
    Why.UNSURE: "that could change the data, and the file may be for another loader. If it is for "
    "this one, set job.loader to {location}",
    Why.OTHER_BATCH_SIZE: "that goes with the file's batch size",
    Why.OTHER_WORKERS: "that goes with the file's number of workers",
    Why.RESUMED_STREAM: "the stream seems to resume at a position that depends on the number of "
    "workers, and no record of an earlier run shows this one. If the checkpoint was written with "
    "it, give it to the script itself",
    Why.RESUMED: "the loader resumes from a state that was saved with the script's own settings",
}
_CANNOT_TAKE_EFFECT = {
    Why.OWN_BATCHES: ("this loader forms its own batches", _IN_THE_SCRIPT),
    Why.ACCUMULATION: (
        "it goes with gradient accumulation, which only the script can do",
        "Give the script both the file's batch size and its gradient_accumulation.",
    ),
    Why.NO_ACCELERATOR: ("there is no accelerator to pin memory for", _IN_THE_SCRIPT),
    Why.OVERRIDDEN: ("the script or its framework gives the loader another value", _IN_THE_SCRIPT),
}


def _wished(note: Applied, plan: WatchPlan) -> dict[str, Any]:
    if note.other is None:
        return plan.wishes.settings
    return plan.config.other_loaders[note.other].dataloader


def lines_for(note: Applied, plan: WatchPlan) -> Iterator[str]:
    """Yield what the loader runs with, and what was left out on purpose."""
    yield " ".join([_settings_text(note), *_effects_on_the_data(note)])
    for why, reason in _ON_PURPOSE.items():
        if names := [name for name, its in note.left_out.items() if its is why]:
            values = ", ".join(f"{name}={_wished(note, plan)[name]}" for name in names)
            braced = " ".join(f"{{{name}}}" for name in names)
            text = reason.format(placeholders=braced, location=note.location)
            yield f"Left out {values}: {text}."


def _settings_text(note: Applied) -> str:
    before, after = note.before, note.after
    names = after.dataloader() | before.dataloader()
    shown = []
    for name in names:
        value, was = getattr(after, name), getattr(before, name)
        if value != was:
            shown.append(f"{name}={value} (was {was})")
        elif value is not None:
            shown.append(f"{name}={value}")
    guess = ", taken to be the training loader," if note.is_guessed else ""
    return f"The loader built at {note.location}{guess} runs with {', '.join(shown)}."


def _effects_on_the_data(note: Applied) -> Iterator[str]:
    before, after = note.before, note.after
    # An iterator draws its workers' seed when it is made, and the shuffle comes after that.
    names = ["batch_size", "drop_last", "persistent_workers"]
    if note.is_stream:
        names.append("num_workers")
    changed = [name for name in names if getattr(before, name) != getattr(after, name)]
    if before.in_order and not after.in_order:
        yield "With in_order=False, the order of batches differs from run to run."
    elif changed:
        yield f"For a given seed, {' and '.join(changed)} can change the order of the samples."
    if before.num_workers != after.num_workers and not note.is_stream:
        yield "num_workers changes which random augmentations a seed gives."


def warnings_for(note: Applied, plan: WatchPlan) -> Iterator[Finding]:
    for name, why in note.left_out.items():
        if why in _CANNOT_TAKE_EFFECT:
            reason, remedy = _CANNOT_TAKE_EFFECT[why]
            message = f"{name}={_wished(note, plan)[name]} does not take effect: {reason}."
            yield _warning(message, remedy, note.location)
    if plan.accumulation > 1 and "batch_size" in note.left_out:
        message = (
            f"The command got gradient_accumulation={plan.accumulation}, which goes with the "
            f"file's batch size, but the loader's is {note.after.batch_size}."
        )
        remedy = "Pass {batch_size} too, or write your own accumulation."
        yield _warning(message, remedy, note.location)


def lines_for_env(plan: WatchPlan) -> Iterator[str]:
    """Show the values only of variables that cannot be secrets."""
    if plan.env:
        yield " ".join(
            f"{name}={value} is set." if is_for_speed_only(name) else f"{name} is set."
            for name, value in plan.env.items()
        )
    for name, why in plan.env_left_out.items():
        if why is Why.OWN_VALUE:
            yield f"Left out the file's {name}: {_ON_PURPOSE[why]}."
    if unsure := [name for name, why in plan.env_left_out.items() if why is Why.UNSURE]:
        yield (
            f"Left out the file's {', '.join(unsure)}: that could change the data, and the file "
            "may be for another job. If it is for this one, set job.loader to FILE:LINE."
        )


def is_as_measured(note: Applied, plan: WatchPlan, ranks: int) -> bool:
    """Whether the file's rate was measured on this loader, with these settings and a step."""
    job = plan.config.job
    if note.left_out or plan.env_left_out or ranks != job.ranks:
        return False
    if job.target:
        return bool(job.model) and (not note.is_guessed or job.target.endswith(f":{note.dataset}"))
    return not (note.is_guessed and plan.config.tuned_loader)


def unrecognised(location: str) -> Finding:
    message = (
        "The script trains on a loader that was not recognised as the tuned one. It keeps the "
        "script's own settings."
    )
    remedy = "Run `dltune profile -- COMMAND` again, or set job.loader to that FILE:LINE."
    return _warning(message, remedy, location)


def other_not_found(other: LoaderEntry) -> str:
    return (
        f"The settings for {loader_words(other.role, other.location)} were not applied: the run "
        "did not use it, or its line has changed. If so, run `dltune profile -- COMMAND` again."
    )


def never_applied() -> Finding:
    return _warning(
        "The settings were not applied: the tuned loader was not found.",
        "It must be a torch DataLoader, in a Python on this host that does not run with -I, -E "
        "or -S. If the script has changed, run `dltune profile -- COMMAND` again.",
        None,
    )


def _warning(message: str, remedy: str, location: str | None) -> Finding:
    return Cause(
        "settings-differ", message, remedy, severity="warning", location=location
    ).finding()
