"""A private view of the file system in which writes succeed and are then thrown away."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SOCKET_FOLDER = Path("/run")  # a socket cannot be reached through an overlay


def system_call(name: str, *arguments: object) -> int:
    """Call the C library, with whole numbers passed at full width."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = int(function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _mount(source: str, target: Path, kind: str | None, flags: int = 0, options: str = "") -> None:
    encoded = (os.fsencode(source), os.fsencode(target), kind and kind.encode())
    system_call("mount", *encoded, flags, options.encode() or None)


def _set_read_only(path: Path, read_only: bool, recursive: bool = True) -> None:
    change = (ctypes.c_uint64 * 4)(_READ_ONLY * read_only, _READ_ONLY * (not read_only), 0, 0)
    flags = _AT_RECURSIVE * recursive
    system_call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, change, 32)


def _enter_private_namespace() -> None:
    try:
        system_call("unshare", _CLONE_NEWNS)
    except OSError:
        user, group = os.getuid(), os.getgid()
        system_call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), None, _MS_REC | _MS_PRIVATE)  # so that nothing shows outside


def _mounts() -> dict[Path, bool]:
    """Return each mount point, and whether it is writable."""
    rows = (line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    points = {re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), r[4]): r[5] for r in rows}
    return {Path(os.fsdecode(point)): mode.startswith(b"rw") for point, mode in points.items()}


def _coverable(folder: Path, mount_points: Sequence[Path]) -> Iterator[Path]:
    """Yield the largest folders with no mount inside them, which an overlay would hide."""
    if not any(folder in point.parents for point in mount_points):
        yield folder
        return
    with contextlib.suppress(OSError):
        for child in sorted(folder.iterdir()):
            is_special = child in (*_KERNEL_FOLDERS, _SOCKET_FOLDER)
            if not is_special and not child.is_symlink() and child.is_dir():
                yield from _coverable(child, mount_points)


def _handle(path: Path) -> str:
    """Return a name that keeps meaning the real ``path``, whatever is mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _cover(folder: Path, real: str, layers: str, number: int) -> None:
    upper, work = Path(f"{layers}/upper{number}"), Path(f"{layers}/work{number}")
    upper.mkdir()
    work.mkdir()
    upper.chmod(Path(real).stat().st_mode | 0o700)
    Path(f"{layers}/folder{number}").write_bytes(os.fsencode(folder))  # for `large_copy`
    options = f"lowerdir={real},upperdir={upper},workdir={work}"
    for extra in (",redirect_dir=on", ""):  # only root may have folders renamed
        with contextlib.suppress(OSError):
            _mount("overlay", folder, "overlay", options=options + extra)
            return
    _mount("overlay", folder, "overlay", options=f"{options},userxattr")


def _layer_folder(scratch: Path) -> str:
    """Keep the written files on disk, or in memory where that file system cannot hold a layer."""
    layers, trial = scratch / "layers", scratch / "trial-layer"
    for folder in (layers, trial):
        folder.mkdir()
    try:
        _cover(trial, _handle(trial), _handle(layers), -1)
    except OSError:
        _mount("tmpfs", layers, "tmpfs")
    return _handle(layers)


def enter_overlay(working_folder: Path, scratch: Path, writable: Sequence[Path]) -> None:
    """Make everything read-only but ``writable``, then put overlays wherever possible.

    Raises ``OSError`` where the system does not allow it.
    """
    _enter_private_namespace()
    kept = [scratch, *writable]
    before = _mounts()
    # Give the working folder its own overlay: one higher up cannot copy other users' folders.
    roots = [Path("/"), Path.home().resolve(), working_folder]
    found = {one for root in roots if root.is_dir() for one in _coverable(root, [*before])}
    folders = sorted(one for one in found if not any(one.is_relative_to(path) for path in kept))
    for path in kept:
        _mount(str(path), path, None, _MS_BIND | _MS_REC)
    _set_read_only(Path("/"), True)
    for point, was_writable in before.items():
        if was_writable and any(point.is_relative_to(top) for top in (*_KERNEL_FOLDERS, *kept)):
            with contextlib.suppress(OSError):
                _set_read_only(point, False, recursive=False)
    for path in kept:
        _set_read_only(path, False, recursive=False)
    layers = _layer_folder(scratch)
    real = {path: _handle(path) for path in (*folders, *kept)}
    for number, folder in enumerate(folders):
        try:
            _cover(folder, real[folder], layers, number)
        except OSError:
            if folder == working_folder and folder.is_relative_to("/dev"):
                raise  # /dev is writable, so nothing else would protect it
    for path in kept:
        _mount(real[path], path, None, _MS_BIND | _MS_REC)
