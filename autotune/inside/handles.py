"""Finding the user's own ways to change each setting, the likeliest first."""

import ast
import contextlib
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from autotune.core.commands import Options
from autotune.frameworks import (
    argparse,
    click,
    huggingface,
    hydra,
    lightning,
    mmengine,
    ultralytics,
)
from autotune.inside.driver.driver import Driver
from autotune.inside.hooks.ledger import LoaderState
from autotune.wire.frames import is_users_file, running_frames
from autotune.wire.settings import Handle, Settings


def script_handles(options: Options, location: str, parsed: argparse.Parsed) -> list[Handle]:
    """Call this from the training loop: a framework's trainer and config are on its stack."""
    running = [value for frame in running_frames() for value in frame.f_locals.values()]
    sources = (
        argparse.handles(parsed, options),
        click.handles(running, options),
        hydra.handles(running, options),
        mmengine.handles(running, argparse.has_flag(parsed, mmengine.OVERRIDE_FLAG)),
        ultralytics.handles(running, options.ranks),
        huggingface.handles(running),
        lightning.handles(running, options),
    )
    return _with_line(sources, location)


def other_loader_handles(state: LoaderState, parsed: argparse.Parsed) -> list[Handle]:
    """Name a flag only where the loader's own line passes it on as it is."""
    call, own, found = _call_at(state.site.location), state.own, list[Handle]()
    for keyword in call.keywords if call else ():
        if keyword.arg and hasattr(own, keyword.arg) and isinstance(keyword.value, ast.Attribute):
            value = getattr(own, keyword.arg)
            found += argparse.handles_of(parsed, keyword.value.attr, keyword.arg, value)
    return found


def target_handles(driver: Driver, built: Any, location: str | None) -> list[Handle]:
    options = Options(driver.loader.own_settings(), driver.ranks.size)
    is_data_module = lightning.is_data_module(built)
    sources = [lightning.data_module_handles(built, options)] if is_data_module else []
    return _with_line(sources, location) if location else []


def _with_line(sources: Iterable[Iterator[Handle]], location: str) -> list[Handle]:
    found: list[Handle] = []
    for source in sources:
        with contextlib.suppress(Exception):  # another version may be built otherwise
            found += source
    if not (call := _call_at(location)):
        return found
    passed = {keyword.arg: keyword.value for keyword in call.keywords}
    for name in (field.name for field in fields(Settings) if field.name != "env"):
        if name not in passed and not _builds_a_loader(call):
            continue
        is_absent = name not in passed and None not in passed and not call.args[1:]
        if is_absent or isinstance(passed.get(name), ast.Constant):  # so no option can reach it
            found = [one for one in found if one.setting != name]
        place = f"the loader at {location}"
        found.append(Handle(name, "code", (name,), place=place, is_stated=name in passed))
    return found


def _builds_a_loader(call: ast.Call) -> bool:
    return ast.unparse(call.func).endswith(("DataLoader", "WebLoader", "DataListLoader"))


def _call_at(location: str) -> ast.Call | None:
    file, _, line = location.rpartition(":")
    if not (line.isdecimal() and is_users_file(file)):
        return None
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Call) and node.lineno <= int(line) <= (node.end_lineno or 0):
                takes_workers = any(keyword.arg == "num_workers" for keyword in node.keywords)
                if takes_workers or _builds_a_loader(node):
                    return node
    return None
