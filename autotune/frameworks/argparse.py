"""argparse: which of a script's flags reach its loader."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

from autotune.core.commands import Options
from autotune.wire.settings import Handle

Parsed = list[tuple[argparse.Action, Any]]  # each flag with its value, the latest first


def record_parsers() -> Parsed:
    """Return a list that fills as the script parses its arguments."""
    parsed: Parsed = []
    own = argparse.ArgumentParser.parse_known_args

    @functools.wraps(own)
    def parse(parser: argparse.ArgumentParser, *arguments: Any, **keywords: Any) -> Any:
        namespace, rest = own(parser, *arguments, **keywords)
        flags = (one for one in parser._actions if one.option_strings)
        parsed[:0] = [(one, getattr(namespace, one.dest, None)) for one in flags]
        return namespace, rest

    argparse.ArgumentParser.parse_known_args = parse  # type: ignore[assignment,method-assign]
    return parsed


def has_flag(parsed: Parsed, flag: str) -> bool:
    return any(flag in action.option_strings for action, _ in parsed)


def handles(parsed: Parsed, options: Options) -> Iterator[Handle]:
    for action, value in parsed:
        if not (setting := options.setting(action.dest)):
            continue
        names = tuple(action.option_strings)
        if action.nargs == 0:
            off = tuple(name for name in names if _turns_off(action, name))
            yield Handle(setting, "switch", tuple(n for n in names if n not in off), off)
        elif scale := options.scale(setting, value):
            yield Handle(setting, "flag", names, scale=scale, is_stated=value is not None)


def handles_of(parsed: Parsed, dest: str, setting: str, value: object) -> Iterator[Handle]:
    for action, its_value in parsed:
        if action.dest == dest and action.nargs != 0 and its_value == value:
            yield Handle(setting, "flag", tuple(action.option_strings))


def _turns_off(action: argparse.Action, name: str) -> bool:
    return action.const is False or name.startswith(("--no-", "--no_", "--disable"))
