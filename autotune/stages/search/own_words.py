"""The chosen settings as the script's own flags or code."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from autotune.core import commands, placeholders
from autotune.core.answers import Setup, TrialFailed
from autotune.core.commands import ACCUMULATION
from autotune.core.errors import OutOfTime, UsageError
from autotune.core.record import Change
from autotune.core.run_plan import is_for_speed_only
from autotune.stages.context import Context
from autotune.wire.replies import Workload
from autotune.wire.settings import DEFAULT_PREFETCH, Handle, Settings

_NAMES = [one.name for one in fields(Settings) if one.name != "env"]


@dataclass(frozen=True)
class OwnWords:
    """The changes as the script's own flags or code. A flag is tried before it is named."""

    changes: list[Change] | None = None  # None where the user has no settings of their own
    command: list[str] | None = None  # if it gives every setting
    skipped_checks: list[str] = field(default_factory=list)
    run_command: list[str] | None = None  # if only its flags can give the batch size


def of_pick(context: Context, pick: Settings, has_other_loaders: bool) -> OwnWords:
    """A batch size that goes with another accumulation is changed with it, or not at all."""
    setup, size = context.setup, pick.batch_size
    own, command, flags = setup.workload.own_settings, setup.job.script_command, setup.batch_flags
    if not own or placeholders.knobs(setup.job.command):
        return OwnWords()
    if not (size and command) or setup.accumulation(size) == setup.own_accumulation:
        return _of_loader(context, own, pick, command, has_other_loaders)
    if flags:
        sized = flags.rewritten(command, size)
        words = _of_loader(context, own.but(batch_size=size), pick, sized, has_other_loaders)
        words = replace(words, run_command=sized)
    else:
        unsized = pick.but(batch_size=own.batch_size)
        words = replace(_of_loader(context, own, unsized, command, has_other_loaders), command=None)
    return replace(words, changes=[*_of_batch(setup, pick, size), *(words.changes or ())])


def _of_batch(setup: Setup, pick: Settings, size: int) -> Iterator[Change]:
    workload, command, flags = setup.workload, setup.job.script_command, setup.batch_flags
    accumulation, found = setup.accumulation(size), workload.handles
    if size != setup.own_batch_size:
        ways = (_handle(workload, "batch_size", pick, in_code) for in_code in (False, True))
        way = flags.batch_size if flags else next(filter(None, ways), None)
        words = commands.text(way, size, command) if way else None
        yield Change(setting="batch_size", before=setup.own_batch_size, after=size, words=words)
    in_code = (one for one in found if (one.setting, one.form) == (ACCUMULATION, "code"))
    if way := flags.accumulation if flags else next(in_code, None):
        words = commands.text(way, accumulation, command)
    elif flags:
        words = f"{ACCUMULATION}={accumulation}, which follows"
    else:
        place = workload.script.optimizer_at if workload.script else None
        words = place and f"{ACCUMULATION}={accumulation}, for the optimizer step at {place}"
    yield Change(
        setting=ACCUMULATION, before=setup.own_accumulation, after=accumulation, words=words
    )


def _of_loader(
    context: Context, own: Settings, pick: Settings, command: list[str], has_other_loaders: bool
) -> OwnWords:
    workload = context.setup.workload
    wanted = dict(_differences(workload, own, pick))
    flags = {name: found for name in wanted if (found := _handle(workload, name, pick, False))}
    rewritten = command
    for name, handle in flags.items():
        rewritten = commands.rewritten(rewritten, handle, wanted[name])
    seen = _settings_under(context, rewritten) if flags else None
    if not seen:
        seen, flags = own, {}
    else:  # a flag may have changed a setting that was to stay
        wanted |= dict(_differences(workload, seen, pick))
    changes = []
    for name, value in wanted.items():
        is_done = getattr(seen, name) == value
        way = flags.get(name) if is_done else _handle(workload, name, pick, True)
        text = commands.text(way, value, command) if way else None
        if is_done and not way:  # `run` passes no flag, so it has to set this too
            text = f"{name}={value!r}, which follows"
        changes.append(Change(setting=name, before=getattr(own, name), after=value, words=text))
    changes += _replaced_variables(pick, os.environ)
    is_complete = bool(command) and all(getattr(seen, name) == wanted[name] for name in wanted)
    skipped = []
    if flags and is_complete and has_other_loaders:
        skipped.append("the script's other loaders under these flags, which may reach them too")
    return OwnWords(changes, rewritten if is_complete else None, skipped)


def _replaced_variables(pick: Settings, environ: Mapping[str, str]) -> Iterator[Change]:
    for name, value in pick.env:
        if is_for_speed_only(name) and (before := environ.get(name, value)) != value:
            yield Change(setting=name, before=before, after=value, words=f"{name}={value}")


def _differences(workload: Workload, own: Settings, pick: Settings) -> Iterator[tuple[str, Any]]:
    """Leave out what torch derives from the number of workers, unless the user has stated it."""
    stated = {one.setting for one in workload.handles if one.is_stated}
    for name in _NAMES:
        before, after = getattr(own, name), getattr(pick, name)
        is_forced = name == "persistent_workers" and workload.forced_persistence is not None
        if name == "prefetch_factor" and (after is None or before is None):
            is_forced = after == DEFAULT_PREFETCH or (after is None and name not in stated)
        if before != after and not (is_forced and (after or name not in stated)):
            yield name, after


def _handle(workload: Workload, name: str, pick: Settings, in_code: bool) -> Handle | None:
    value = getattr(pick, name)
    usable = (
        one
        for one in workload.handles
        if one.setting == name and (one.form == "code") == in_code
        if one.most is None or value <= one.most
    )
    return next(usable, None)


def _settings_under(context: Context, command: list[str]) -> Settings | None:
    job = context.setup.job
    if job.nnodes == 1 and not job.is_started_by_run:  # other nodes have commands of their own
        context.log.doing("trying the script's own flags")
        with contextlib.suppress(TrialFailed, UsageError, OutOfTime):
            return context.runner.settings_under(command)
    return None
