"""A script's own flags: which one is a loader's setting, and changing it in the command."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from autotune.wire.settings import Handle, Settings

ACCUMULATION = "gradient_accumulation"
_PATTERNS = {
    ACCUMULATION: r"accum|^(grad_?acc|acc_steps|update_freq$|iter_size$)",
    "num_workers": r"workers?(_per_\w+|_count)?$|^j$|^nw$",
    "batch_size": r"batch_?size(_per_\w+)?$|^(b|bs|batch)$",
    "pin_memory": r"(^|_)pin(_?mem(ory)?)?$",
    "prefetch_factor": r"prefetch(_factor)?$",
    "drop_last": r"drop_last$",
}
_FOR_SOMETHING_ELSE = re.compile(
    r"(?<![a-z])(val|valid\w*|eval\w*|test|predict|preprocess\w*)(?![a-z])"
)
_PYTHON = re.compile(r"(i?python|pypy)[\d.]*[tw]?|py")
_PYTHON_FLAG = re.compile(r"-[A-Za-z]*?([cmWX])(.*)", re.DOTALL)  # those that take a value
# These start a Python script themselves, or a module after -m.
_PYTHON_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed"),
    *("accelerate", "accelerate.commands.launch", "cProfile", "pdb", "coverage", "uv"),
}
_LAUNCHERS = {
    *_PYTHON_LAUNCHERS,
    *("srun", "salloc", "jsrun", "aprun", "mpirun", "mpiexec", "horovodrun", "fabric"),
    *("env", "nice", "ionice", "nohup", "time", "timeout", "stdbuf", "taskset", "numactl", "sudo"),
    *("poetry", "pdm", "pixi", "pipenv", "conda", "mamba", "micromamba"),
    *("docker", "podman", "apptainer", "singularity", "nsys", "xvfb-run", "sh", "bash", "zsh"),
}
_MODULE_FLAGS = ("-m", "--module")
_SUBCOMMANDS = ("run", "launch", "exec", "profile")
_FLAGS_WITHOUT_VALUE = ("--", "--standalone", "--multi_gpu", "--exclusive", "--no-python")


@dataclass(frozen=True)
class Options:
    """Judges options against the settings that the training loader really has."""

    own: Settings
    ranks: int = 1
    accumulation: int = 1

    def setting(self, name: str) -> str | None:
        name = name.lower().replace("-", "_")
        if _FOR_SOMETHING_ELSE.search(name):
            return None
        last = name.rpartition(".")[2]
        if "persistent" in last:
            return "persistent_workers"
        return next((one for one, pattern in _PATTERNS.items() if re.search(pattern, last)), None)

    def scale(self, setting: str, value: object) -> int | None:
        """Return how many ranks share this value, or None if the loader did not get it."""
        if setting == ACCUMULATION:
            is_own = type(value) is not bool and (value or 1) == self.accumulation
            return 1 if is_own else None
        own = getattr(self.own, setting)
        needs_workers = setting in ("prefetch_factor", "persistent_workers")
        if value == own or value is None or (needs_workers and not self.own.num_workers):
            return 1
        return self.ranks if type(own) is int and value == own * self.ranks else None


@dataclass(frozen=True)
class BatchFlags:
    """A script's flags for another batch size, with ``step_samples`` in a rank's optimizer step."""

    batch_size: Handle
    accumulation: Handle | None  # None if the script works it out
    step_samples: int

    def rewritten(self, command: Sequence[str], size: int) -> list[str]:
        words = rewritten(command, self.batch_size, size)
        batches = max(1, self.step_samples // size)
        return rewritten(words, self.accumulation, batches) if self.accumulation else words


def _spelling(names: Sequence[str], arguments: Sequence[str]) -> str:
    used = {word.partition("=")[0] for word in arguments}
    return next((name for name in names if name in used), names[0])


def _scaled(handle: Handle, value: Any) -> Any:
    return value * handle.scale if type(value) is int else value


def _words(handle: Handle, value: Any, arguments: Sequence[str]) -> list[str]:
    """Return the words that set this value: none, if leaving out a flag does."""
    value = _scaled(handle, value)
    if handle.form == "switch":
        names = handle.names if value else handle.off_names
        return [_spelling(names, arguments)] if names else []
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if handle.form == "assignment":
        return [f"{handle.names[0]}={'null' if value is None and not handle.after else text}"]
    return [] if value is None else [_spelling(handle.names, arguments), text]


def text(handle: Handle, value: Any, command: Sequence[str]) -> str:
    """Return the change as the user would type it."""
    if handle.form != "code":
        _, arguments = split_launcher(command)
        dropped = f"leave out {_spelling((*handle.names, *handle.off_names), arguments)}"
        return " ".join(_words(handle, value, arguments)) or dropped
    argument = f"{handle.names[0]}={_scaled(handle, value)!r}"
    return f"{handle.callee}({argument})" if handle.callee else f"{argument} in {handle.place}"


def rewritten(command: Sequence[str], handle: Handle, value: Any) -> list[str]:
    """Return the command with the new value in place of any old one. Launchers keep their flags."""
    launch, rest = split_launcher(command)
    new, kept, place = _words(handle, value, rest), list[str](), None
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
        if handle.after not in kept:
            kept.append(handle.after)
        place = kept.index(handle.after) + 1
    place = len(kept) if place is None else place
    return [*launch, *kept[:place], *new, *kept[place:]]


def split_launcher(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words up to and including the script, and the script's own arguments.

    Launchers have too many flags to know which take a value, so the script is known by its name.
    If in doubt, split later: a flag may then be given twice, but no launcher loses one.
    """
    start = _arguments_start(command, 0, _name(command[0])) if command else 0
    return list(command[:start]), list(command[start:])


def ranks_per_node(command: Sequence[str]) -> int | None:
    """Return how many ranks torchrun or `accelerate launch` is told to start."""
    words = " ".join(split_launcher(command)[0])
    stated = re.search(r"--(?:nproc[-_]per[-_]node|num[-_]processes)[= ](\d+)\b", words)
    is_launcher = _name(command[0]) in ("torchrun", "accelerate")
    return int(stated[1]) if stated and (is_launcher or "torch.distributed" in words) else None


def _name(word: str) -> str:
    return PureWindowsPath(word).name.removesuffix(".exe")  # which splits at either kind of slash


def _is_script(word: str) -> bool:
    return word.endswith((".py", ".sh")) and "=" not in word


def _is_launcher(word: str) -> bool:
    return "=" not in word and (_name(word) in _LAUNCHERS or bool(_PYTHON.fullmatch(_name(word))))


def _arguments_start(command: Sequence[str], position: int, program: str) -> int:
    """Follow ``program``, which ``command[position]`` names, to the script that it starts."""
    if _PYTHON.fullmatch(program):
        return _after_python(command, position + 1)
    if _is_script(program):
        return position + 1
    started = _started_by(command, position, program)
    if started is None:
        return len(command) if program in _LAUNCHERS else position + 1
    if command[started - 1] in _MODULE_FLAGS and program in _PYTHON_LAUNCHERS:
        return _after_module(command, started, command[started])
    return _arguments_start(command, started, _name(command[started]))


def _after_python(command: Sequence[str], position: int) -> int:
    while position < len(command) and command[position].startswith("-"):
        if flag := _PYTHON_FLAG.fullmatch(command[position]):
            if not flag[2] and position + 1 < len(command):
                position += 1
            if flag[1] == "m":
                return _after_module(command, position, flag[2] or command[position])
            if flag[1] == "c":
                break
        position += 1
    return position + 1


def _after_module(command: Sequence[str], position: int, module: str) -> int:
    return _arguments_start(command, position, module) if module in _LAUNCHERS else position + 1


def _started_by(command: Sequence[str], position: int, program: str) -> int | None:
    """Return the position of the program that this one starts, if it starts any."""
    later = range(position + 1, len(command))
    # A word after a flag is probably its value, as in `srun --job-name train.py`.
    free = [n for n in later if command[n - 1][:1] != "-" or _has_no_value(command[n - 1])]
    if program not in _LAUNCHERS:  # the script itself, unless it is a wrapper around Python
        return next((n for n in free if _is_launcher(command[n])), None)
    named = [n for n in later if _is_launcher(command[n]) or _is_script(command[n])]
    if program in _PYTHON_LAUNCHERS:
        modules = [n for n in later if command[n - 1] in _MODULE_FLAGS]
        named, free = sorted(named + modules), free + modules
    installed = [n for n in free if re.fullmatch(r"[^-\d][^=]*", command[n])]  # such as `yolo`
    likely = [n for n in named if n in free] + named
    return next(iter(likely + [n for n in installed if command[n] not in _SUBCOMMANDS]), None)


def _has_no_value(flag: str) -> bool:
    """Whether the next word cannot be this flag's value, as after --nodes=2 or -N2."""
    return flag in _FLAGS_WITHOUT_VALUE or "=" in flag or flag[2:].isdecimal()
