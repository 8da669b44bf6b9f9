"""A config's settings in other tools' formats. Text from the config never runs as code there."""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.core.config import Config, written_env
from autotune.core.errors import UsageError, suggest
from autotune.core.secrets.masking import masked_arguments
from autotune.core.secrets.templates import Template, holder_of
from autotune.core.yaml_text import dump
from autotune.frameworks import huggingface, lightning, mmengine, timm, ultralytics
from autotune.report.literal import plain
from autotune.wire.settings import DEFAULT_PREFETCH

# Each setting, and the value that it has when it is left out.
_SETTINGS: dict[str, Any] = {
    "batch_size": None,
    "num_workers": 0,
    "pin_memory": False,
    "persistent_workers": False,
    "prefetch_factor": DEFAULT_PREFETCH,
    "multiprocessing_context": None,
    "drop_last": False,
    "in_order": True,
    "gradient_accumulation": 1,
}
_OF_OTHERS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")
_GLOBAL_BATCH_SIZE = "global_batch_size"
_ARGUMENT = r"[-+]{0,2}[A-Za-z_][\w.-]*"
# A file holds these because the script has them, unless dltune changed them. Few have a flag.
_RARELY_FLAGS = ("drop_last", "multiprocessing_context")
_LOADER_SETTINGS = [name for name in _SETTINGS if name != "gradient_accumulation"]


class _InFile(str):
    """Python that reads a secret from the file in which it was typed."""


def _env_without_secrets(config: Config, path: Path) -> dict[str, str]:
    """Return ``env`` with each secret replaced by where it can be read when the export is run."""
    env, shown = written_env(config), masked_arguments(config.env)
    for name, value in env.items():
        if isinstance(value, Template) or shown[name] == value:
            continue
        if holder := holder_of(value):
            env[name] = Template.of(["", holder, ""])
        else:
            env[name] = _InFile(f"autotune.load({str(path.resolve())!r}).env[{name!r}]")
    return env


def _in_python(value: str) -> str:
    if isinstance(value, Template):
        return value.in_python()
    return value if isinstance(value, _InFile) else repr(value)


def _in_shell(value: str) -> str:
    if isinstance(value, _InFile):
        reader = shlex.join([sys.executable, "-c", f"import autotune; print({value})"])
        return f'"$({reader})"'
    return value.in_shell() if isinstance(value, Template) else shlex.quote(value)


def _python(values: Mapping[str, Any], env: Mapping[str, str]) -> str:
    lines = []
    if env:
        reads_file = any(isinstance(value, _InFile) for value in env.values())
        lines.append("import os\n\nimport autotune\n" if reads_file else "import os\n")
        pairs = ", ".join(f"{name!r}: {_in_python(value)}" for name, value in env.items())
        lines += ["# Before importing NumPy or torch:", f"os.environ.update({{{pairs}}})\n"]
    loaders: dict[str, list[str]] = {}
    for name, value in values.items():
        if name != "gradient_accumulation":
            whose, _, key = name.rpartition(".")
            variable = f"{whose}_dataloader_kwargs".lstrip("_")
            loaders.setdefault(variable, []).append(f"    {key!r}: {value!r},")
    for variable, entries in loaders.items():
        lines += [f"{variable} = {{", *entries, "}"]
    if "gradient_accumulation" in values:
        lines.append(f"gradient_accumulation = {values['gradient_accumulation']}")
    return "\n".join(lines) + "\n"


def _arguments(values: Mapping[str, Any], env: Mapping[str, str]) -> str:
    """A name with dashes in front is a flag; any other is written name=value, as Hydra reads."""
    words = []
    for name, value in values.items():
        if not name.startswith("-"):
            # mmengine would read "null" as text.
            is_python = value is None and name in mmengine.SETTING_NAMES.values()
            words.append(f"{name}={None if is_python else plain(value)}")
        elif value is not None and value is not False:
            words += [name] if value is True else [name, plain(value)]
    return shlex.join(words) + "\n"


def _variables(values: Mapping[str, Any], env: Mapping[str, str]) -> str:
    known = {name: plain(value) for name, value in values.items() if value is not None}
    return "".join(f"export {k}={_in_shell(text)}\n" for k, text in {**known, **env}.items())


def _json(values: Mapping[str, Any], env: Mapping[str, str]) -> str:
    return json.dumps(values, indent=2) + "\n"


def _nested_yaml(values: Mapping[str, Any], env: Mapping[str, str]) -> str:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *parents, leaf = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return dump(tree)


@dataclass(frozen=True)
class _Format:
    names: Mapping[str, str]
    write: Callable[[Mapping[str, Any], Mapping[str, str]], str]
    name_pattern: str = r"[A-Za-z_]\w*"
    has_env: bool = False
    # Leave out settings at their defaults: a script or data module refuses those that it lacks.
    only_what_matters: bool = False
    always_on: tuple[str, ...] = ()  # in that tool, so they need no place
    # The name of a setting of another loader, such as "validation", if the format has one.
    of_other: Callable[[str, str], str | None] = lambda loader, setting: None


FORMATS = {
    "python": _Format(
        {name: name for name in _SETTINGS},
        _python,
        has_env=True,
        of_other=lambda loader, setting: f"{loader}.{setting}",
    ),
    "args": _Format(
        # A flag cannot say in_order=false.
        {name: f"--{name.replace('_', '-')}" for name in _SETTINGS if name != "in_order"},
        _arguments,
        _ARGUMENT,
        only_what_matters=True,
    ),
    "env": _Format(
        {s: f"DLTUNE_{s.upper()}" for s in _SETTINGS},
        _variables,
        has_env=True,
        of_other=lambda loader, setting: f"DLTUNE_{loader}_{setting}".upper(),
    ),
    "hf": _Format(huggingface.SETTING_NAMES, _json),
    "lightning": _Format(
        {name: lightning.DATA_PREFIX + name for name in _LOADER_SETTINGS}
        | {"gradient_accumulation": lightning.ACCUMULATION_NAME},
        _nested_yaml,
        r"[A-Za-z_]\w*(\.\w+)*",
        only_what_matters=True,
    ),
    "timm": _Format(timm.SETTING_NAMES, _arguments, _ARGUMENT, always_on=timm.ALWAYS_ON),
    "mmengine": _Format(
        mmengine.SETTING_NAMES, _arguments, _ARGUMENT, of_other=mmengine.name_in_other_loader
    ),
    "ultralytics": _Format(
        ultralytics.SETTING_NAMES, _arguments, _ARGUMENT, always_on=ultralytics.ALWAYS_ON
    ),
}


@dataclass(frozen=True)
class Export:
    text: str
    warnings: list[str]


def _of_other_loaders(config: Config) -> dict[str, Any]:
    """Return their settings, named as in validation.num_workers, then validation_2.num_workers."""
    counts, values = Counter(["training"]), dict[str, Any]()
    for other in config.other_loaders:
        counts[other.role] += 1
        loader = other.role if counts[other.role] == 1 else f"{other.role}_{counts[other.role]}"
        values |= {f"{loader}.{k}": v for k, v in other.dataloader.items() if k in _OF_OTHERS}
    return values


def _renames(pairs: Sequence[str], pattern: str, of_others: Iterable[str]) -> dict[str, str]:
    known, renames = [*_SETTINGS, _GLOBAL_BATCH_SIZE, *of_others], {}
    for pair in pairs:
        setting, equals, name = pair.partition("=")
        setting = setting.replace("-", "_")
        if setting not in known:
            listing = f"The settings are: {', '.join(known)}."
            remedy = suggest(setting, known, listing)
            raise UsageError(f"--map: there is no setting '{setting}'.", remedy)
        if not equals or (name and not re.fullmatch(pattern, name, re.ASCII)):
            raise UsageError(
                f"--map '{pair}' does not give a name that this format can use.",
                f"Write {setting}=NAME, or {setting}= to leave it out.",
            )
        renames[setting] = name
    return renames


def _require_distinct(names: Sequence[str]) -> None:
    for position, name in enumerate(names):
        for other in names[:position]:
            if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
                remedy = "Give each its own with --map."
                raise UsageError(f"'{name}' clashes with '{other}'.", remedy)


def export(
    config: Config, format_name: str, pairs: Sequence[str], path: Path = Path("dltune.yaml")
) -> Export:
    if format_name not in FORMATS:
        remedy = suggest(format_name, FORMATS, f"The formats are: {', '.join(FORMATS)}.")
        raise UsageError(f"There is no format '{format_name}'.", remedy)
    if not config.dataloader:
        raise UsageError("The file has no dataloader block.", "Run `dltune profile` first.")
    chosen, of_others = FORMATS[format_name], _of_other_loaders(config)
    renames = _renames(pairs, chosen.name_pattern, of_others)
    values = dict(config.dataloader)
    if config.gradient_accumulation > 1 or "gradient_accumulation" in renames:
        values["gradient_accumulation"] = config.gradient_accumulation
    values |= of_others
    mattering = [n for n, v in values.items() if v not in (None, _SETTINGS[n.rpartition(".")[2]])]
    names = {name: chosen.of_other(*name.split(".")) or "" for name in of_others}
    names |= {**chosen.names, **renames}
    mattering = [n for n in mattering if not (n in chosen.always_on and values[n] is True)]
    if config.job.command and chosen.only_what_matters:
        for name in set(_RARELY_FLAGS) - {*renames, *(config.changed or ())}:
            names.pop(name, None)
            mattering = [n for n in mattering if n != name or config.changed is None]
    if _GLOBAL_BATCH_SIZE in names and values.get("batch_size"):
        values = {_GLOBAL_BATCH_SIZE: values["batch_size"] * config.job.ranks} | values
        names["batch_size"] = renames.get("batch_size", "")
        mattering.remove("batch_size")
    wanted = {*mattering, *renames, "num_workers"} if chosen.only_what_matters else set(values)
    kept = [name for name in values if name in wanted and names.get(name)]
    _require_distinct([names[name] for name in kept])
    warnings = [
        f"this export has no place for {name}={plain(values[name])}, which is not the default. "
        "Set it in the code that builds the loader."
        for name in mattering
        if name not in kept
    ]
    if config.env and not chosen.has_env:
        variables = ", ".join(config.env)
        warnings.append(f"this export has no place for {variables}. Use --format env too.")
    named = {names[name]: values[name] for name in kept}
    return Export(chosen.write(named, _env_without_secrets(config, path)), warnings)
