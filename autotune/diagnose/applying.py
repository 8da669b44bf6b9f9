"""What `run` says about the settings that it has, or has not, given to a script's loader."""

from autotune.core.finding import Finding, make_finding
from autotune.wire.real_run import Applied, NotApplied

_NAME_IT = "Run `dltune profile -- COMMAND` again, or set job.loader to that FILE:LINE."


def applied_text(note: Applied) -> str:
    before, after = note.before.dataloader(), note.after.dataloader()
    shown = ", ".join(
        f"{name}={value}" + (f" (was {before.get(name)})" if value != before.get(name) else "")
        for name, value in after.items()
        if value is not None
    )
    guess = ", taken to be the training loader," * note.is_guessed
    return f"The loader built at {note.location}{guess} runs with {shown}.{_order_text(note)}"


def _order_text(note: Applied) -> str:
    before, after = note.before, note.after
    changed = [n for n in ("batch_size", "drop_last") if getattr(before, n) != getattr(after, n)]
    # An iterator draws its workers' seed when it is made, and the shuffle comes after that.
    changed += ["persistent_workers"] * (before.persistent_workers != after.persistent_workers)
    has_other_workers = before.num_workers != after.num_workers
    changed += ["num_workers"] * (has_other_workers and note.is_stream)
    text = ""
    if before.in_order and not after.in_order:
        text = " With in_order=False, the order of batches differs from run to run."
    elif changed:
        text = f" For a given seed, {' and '.join(changed)} can change the order of the samples."
    if has_other_workers and not note.is_stream:
        text += " num_workers changes which random augmentations a seed gives."
    return text


def not_applied(note: NotApplied, stated: object) -> Finding:
    message = f"{note.setting}={stated} does not take effect: {note.reason}."
    remedy = "Set it in the script, or take it out of the file."
    if "accumulation" in note.reason:
        remedy = "Pass {batch_size} and {gradient_accumulation} through the script's own flags."
    if note.setting is None:
        message = (
            "The script trains on a loader that was not recognised as the tuned one. It keeps the "
            "script's own settings."
        )
        remedy = _NAME_IT
    return _warning(message, remedy, note.location)


def never_applied() -> Finding:
    return _warning(
        "The settings were not applied: the tuned loader was not found.",
        "It must be a torch DataLoader, in a Python on this host that does not run with -I, -E "
        "or -S. If the script has changed, run `dltune profile -- COMMAND` again.",
        None,
    )


def _warning(message: str, remedy: str, location: str | None) -> Finding:
    return make_finding("settings-differ", message, remedy, severity="warning", location=location)
