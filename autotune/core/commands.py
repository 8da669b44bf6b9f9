"""Writing a setting's value through a handle, alone or into the user's command."""

from collections.abc import Sequence
from typing import Any

from autotune.wire.handles import Handle


def _spelling(names: Sequence[str], command: Sequence[str]) -> str:
    used = {word.partition("=")[0] for word in command}
    return next((name for name in names if name in used), names[0])


def _scaled(handle: Handle, value: Any) -> Any:
    return value * handle.scale if type(value) is int else value


def words(handle: Handle, value: Any, command: Sequence[str]) -> list[str]:
    """Return what the command needs. That is nothing, where a flag has only to be left out."""
    value = _scaled(handle, value)
    if handle.form == "switch":
        names = handle.names if value else handle.off_names
        return [_spelling(names, command)] if names else []
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if handle.form == "assignment":
        return [f"{handle.names[0]}={'null' if value is None and not handle.after else text}"]
    return [] if value is None else [_spelling(handle.names, command), text]


def text(handle: Handle, value: Any, command: Sequence[str]) -> str:
    """Return the change as the user would type it."""
    if handle.form != "code":
        dropped = f"leave out {_spelling((*handle.names, *handle.off_names), command)}"
        return " ".join(words(handle, value, command)) or dropped
    argument = f"{handle.names[0]}={_scaled(handle, value)!r}"
    return f"{handle.callee}({argument})" if handle.callee else f"{argument} in {handle.place}"


def rewritten(command: Sequence[str], handle: Handle, value: Any) -> list[str]:
    """Return the command with the new words in place of any old ones."""
    new, kept, place = words(handle, value, command), list[str](), None
    rest = list(command)
    while rest:
        name, equals, _ = (word := rest.pop(0)).partition("=")
        is_joined = handle.form == "flag" and word[:2] in handle.names and word[2:].isdecimal()
        if not (is_joined or name.lstrip("+") in (*handle.names, *handle.off_names)):
            kept.append(word)
            continue
        place = len(kept)
        if handle.form == "assignment":
            new = [name + new[0].removeprefix(handle.names[0])] if name.startswith("+") else new
        elif handle.form == "flag" and not (equals or is_joined) and rest and rest[0][:1] != "-":
            rest.pop(0)
    if place is None and handle.after:
        kept += [handle.after] * (handle.after not in kept)
        place = kept.index(handle.after) + 1
    place = len(kept) if place is None else place
    return [*kept[:place], *new, *kept[place:]]
