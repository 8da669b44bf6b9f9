"""Which ports of this machine are in use, and which of them by the job's own processes."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

_TABLES = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]


def _rows() -> list[list[str]]:
    """Return the kernel's table of sockets, which is empty off Linux."""
    texts = (table.read_text() for table in _TABLES if table.exists())
    return [line.split() for text in texts for line in text.splitlines()[1:]]


def _port(address: str) -> int:
    return int(address.rpartition(":")[2], 16)


def listening_ports() -> set[int]:
    return {_port(row[1]) for row in _rows() if not _port(row[2])}


def _connections(process: psutil.Process, kind: str) -> list[Any]:
    read = getattr(process, "net_connections", None) or process.connections  # before psutil 6
    with contextlib.suppress(psutil.Error, OSError):
        return list(read(kind))
    return []


def _open_files(pid: int) -> set[str]:
    names = set()
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                names.add(os.readlink(link))  # noqa: PTH115  (a socket's name is no path)
    return names


def ports_of(processes: Sequence[psutil.Process]) -> set[int]:
    """Return their ends of all their sockets, since a server may stop listening once it accepts."""
    if not _TABLES[0].exists():
        return {one.laddr.port for p in processes for one in _connections(p, "inet") if one.laddr}
    # Read the table once. psutil would read it for each process, while every rank waits.
    rows = _rows()
    theirs = set().union(*(_open_files(process.pid) for process in processes))
    return {_port(row[1]) for row in rows if f"socket:[{row[9]}]" in theirs}


def socket_paths_of(processes: Sequence[psutil.Process]) -> set[str]:
    return {one.laddr for process in processes for one in _connections(process, "unix")}
