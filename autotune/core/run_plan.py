"""What a config file asks of `run`: settings, the loader that they are for, and variables."""

import os
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Literal

from autotune.core import placeholders
from autotune.core.answers import Setup
from autotune.core.commands import ACCUMULATION
from autotune.core.config import Config, stated_settings
from autotune.core.errors import UsageError
from autotune.core.placeholders import passes_accumulation
from autotune.core.yaml_text import typed
from autotune.wire.applying import LoaderMark, OtherLoader, Sought, Why, Wishes, decide
from autotune.wire.replies import ScriptFacts
from autotune.wire.settings import Settings

OnStall = Literal["report", "stop", "recover"]
_OMITTED_AT_DEFAULT = ("multiprocessing_context", "drop_last", "in_order")
_FOR_SPEED_ONLY = re.compile(
    r"\w*_(NUM_THREADS|THREADS_NUM|MAX(IMUM)?_THREADS|ALLOC_CONF)|(OMP|KMP|MALLOC)_\w+"
    r"|TOKENIZERS_PARALLELISM"
)


def wishes_of(config: Config, command: list[str]) -> Wishes:
    back_to_default = (name for name in config.changed or () if name in _OMITTED_AT_DEFAULT)
    settings = {name: getattr(Settings(None), name) for name in back_to_default}
    by_placeholder = placeholders.knobs(config.job.command)
    is_by_placeholder = bool(by_placeholder and config.tuned_loader and config.changed is None)
    return Wishes(
        settings=settings | stated_settings(config),
        changed=[] if is_by_placeholder else config.changed,
        tuned_from=config.tuned_from or {},
        tuned_by_placeholder=sorted(by_placeholder) if is_by_placeholder else [],
        passed=sorted(placeholders.knobs(command)),
        lacks_accumulation=changes_accumulation(config) and not passes_accumulation(command),
        accumulation=config.gradient_accumulation or 1,
    )


def changes_accumulation(config: Config) -> bool:
    """Whether the file's batch size goes with an accumulation that is not the script's own."""
    if own := (config.tuned_from or {}).get(ACCUMULATION):
        return config.gradient_accumulation != own
    return bool(config.gradient_accumulation > 1 or config.job.effective_batch_size)


def sought_of(config: Config) -> Sought:
    mark = LoaderMark.of(config.tuned_loader.model_dump()) if config.tuned_loader else None
    names = (PurePath(word).name for word in config.job.command or ())
    scripts = tuple(name for name in names if name.endswith(".py"))
    return Sought(mark, config.job.loader, scripts, others_of(config))


def others_of(config: Config) -> tuple[OtherLoader, ...]:
    return tuple(
        OtherLoader(
            LoaderMark.of(one.tuned_loader.model_dump()),
            Wishes(stated_settings(one), tuned_from=one.tuned_from),
        )
        for one in config.other_loaders
    )


def settings_under_run(config: Config, own: Settings, script: ScriptFacts) -> Settings:
    """Return what `run` would give to the loader that a trial has found the script to train on."""
    if script.under_run is None:
        return own
    wishes = wishes_of(config, config.job.command or [])
    return decide(wishes, replace(script.under_run, own=own))[0]


def names_its_loader(config: Config) -> bool:
    return bool(config.tuned_loader or config.job.loader)


def is_for_speed_only(variable: str) -> bool:
    """Whether it only configures thread pools or allocators, and so cannot change the data."""
    return bool(_FOR_SPEED_ONLY.fullmatch(variable))


class WatchPlan:
    """What `run` was asked to do. ``config`` is empty if nothing is applied."""

    def __init__(
        self,
        setup: Setup,
        config: Config,
        on_stall: OnStall,
        last_run_workers: int | None = None,
        adapts: bool = False,
    ) -> None:
        self.setup, self.config, self.on_stall, self.adapts = setup, config, on_stall, adapts
        command = setup.job.command or []
        self.wishes = replace(wishes_of(config, command), last_run_workers=last_run_workers)
        self.accumulation = config.gradient_accumulation if passes_accumulation(command) else 1
        # Variables are decided from the file alone, since they are set before any loader exists.
        self.env: dict[str, str] = {}
        self.env_left_out: dict[str, Why] = {}
        for name, value in config.env.items():
            is_harmless = is_for_speed_only(name)
            if is_harmless and _is_set_since_tuning(name, os.environ.get(name, value), config):
                self.env_left_out[name] = Why.OWN_VALUE
            elif is_harmless or names_its_loader(config):
                self.env[name] = value
            elif os.environ.get(name) != value:
                self.env_left_out[name] = Why.UNSURE


def _is_set_since_tuning(name: str, own: str, config: Config) -> bool:
    if own == config.env[name] or config.tuned_from is None:
        return False
    return bool(typed(own) != config.tuned_from.get(name))


def filled(command: list[str], config: Config, ranks: int) -> list[str]:
    """Return the command with the file's values in its placeholders, or raise if it lacks one."""
    placeholders.refuse_misspelt(command)
    used = placeholders.used(command) & set(placeholders.NAMES)
    if "scratch" in used:
        message = "{scratch} would throw away what the real run writes."
        raise UsageError(message, "Give a real folder in its place.")
    if lacking := used - _placeholders_with_values(config):
        raise UsageError(
            f"The command has {{{min(lacking)}}}, but no applied file gives a value for it.",
            "Write a value in its place, or apply a file that has one (without --watch-only).",
        )
    _require_batch_size_with_accumulation(command, config)
    settings = Settings(None).but(**stated_settings(config))
    return placeholders.fill(command, settings, ranks, config.gradient_accumulation, "")


def _placeholders_with_values(config: Config) -> set[str]:
    stated = stated_settings(config)
    names = set(stated) | (config.model_fields_set & {"gradient_accumulation"})
    if "batch_size" in stated:  # a file that gives one and no accumulation means none
        names |= {"global_batch_size", "gradient_accumulation"}
    if stated.get("num_workers") == 0:  # without workers, these have only one value
        names |= {"prefetch_factor", "persistent_workers"}
    return names | (placeholders.used(config.job.command) & {"gradient_accumulation"})


def _require_batch_size_with_accumulation(command: list[str], config: Config) -> None:
    """One without the other changes the size of an optimizer step."""
    has_batch_size = "batch_size" in placeholders.knobs(command)
    is_own = config.gradient_accumulation == (config.tuned_from or {}).get(ACCUMULATION, 1)
    if is_own or has_batch_size == passes_accumulation(command):
        return
    message = f"The batch size goes with gradient_accumulation: {config.gradient_accumulation}."
    if has_batch_size:
        raise UsageError(message, "Pass {gradient_accumulation} through the script's own flag too.")
    if not names_its_loader(config):
        raise UsageError(
            message, "Pass {batch_size} too, or set job.loader to the loader's FILE:LINE."
        )
