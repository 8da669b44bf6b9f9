"""Forbidding writes outside a few paths, where overlays are not allowed."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from autotune.launch.guard.mounts import system_call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def version() -> int:
    """Return 0 without Landlock."""
    try:
        return system_call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def can_allow_moves() -> bool:
    """The first version forbids every move from one folder to another."""
    return version() >= 2


def forbid_writes(except_under: Sequence[Path]) -> None:
    """Restrict this process and its descendants. Raises ``OSError`` without Landlock."""
    for_files = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    for_folders = for_files | _REMOVE_AND_MAKE | (_REFER if can_allow_moves() else 0)
    ruleset = system_call("syscall", _CREATE_RULESET, struct.pack("Q", for_folders), 8, 0)
    for path in filter(Path.exists, except_under):
        rights = for_folders if path.is_dir() else for_files
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        system_call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    system_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    system_call("syscall", _RESTRICT_SELF, ruleset, 0)
