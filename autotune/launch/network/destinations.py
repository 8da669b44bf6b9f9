"""Where trials may send anything: to the job's own processes and nodes, and to allowed hosts."""

import contextlib
import ipaddress
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from autotune.core.job import Job
from autotune.monitor.processes import descendants
from autotune.wire.network import Endpoint

Owner = Literal["job", "other", "nobody"]
_ALLOWED = re.compile(r"(?:\[(.+)\]|([^\[].*)):(\d+)")
_NCCL_SOCKET = "nccl-socket-"
_PROCESS_MANAGER = re.compile(r"tcp4://([\d.]+):(\d+)")  # PMIx's, by which MPI's ranks meet
_REMEMBERED_S = 5.0
_TABLES = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _normal(host: str) -> str:
    return str(_address(host) or host.lower().rstrip("."))


def addresses_of(host: str) -> set[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return {_normal(str(row[4][0])) for row in socket.getaddrinfo(host, None)}
    return set()


def is_loopback(host: str) -> bool:
    address = _address(host)
    return bool(address and (address.is_loopback or address.is_unspecified))


def _own_addresses() -> set[str]:
    with contextlib.suppress(OSError):
        rows = (row for rows in psutil.net_if_addrs().values() for row in rows)
        return {_normal(row.address) for row in rows if _address(row.address)}
    return set()


@dataclass(frozen=True)
class NodeAddresses:
    """A node's addresses. What listened there before the first trial is not the job's."""

    addresses: tuple[str, ...]
    foreign_ports: tuple[int, ...]

    @classmethod
    def of_this_node(cls, job: Job) -> "NodeAddresses":
        meeting = addresses_of((job.rdzv_endpoint or "").rpartition(":")[0])
        addresses = _own_addresses() | (set() if job.node_rank else meeting)
        if not any(map(is_loopback, meeting)):  # otherwise the nodes share this machine
            addresses = {one for one in addresses if not is_loopback(one)}
        return cls(tuple(sorted(addresses)), tuple(sorted(_listening_ports())))


class AllowedHosts:
    def __init__(self, entries: Iterable[str]) -> None:
        self._endpoints = [_allowed_endpoint(entry) for entry in entries]
        for name, value in os.environ.items():
            if name.startswith("PMIX_SERVER_URI") and (found := _PROCESS_MANAGER.search(value)):
                self._endpoints.append(Endpoint(found[1], int(found[2])))
        self._addresses: dict[str, set[str]] = {}

    def allow(self, target: Endpoint, peer: Endpoint) -> bool:
        return any(self._allows(one, target, peer) for one in self._endpoints)

    def _allows(self, allowed: Endpoint, target: Endpoint, peer: Endpoint) -> bool:
        for one in (target, peer):
            if allowed.host in ("*", _normal(one.host)) and allowed.port in (0, one.port):
                return True
        # Two names may share an address and still be two buckets, so compare only a bare address.
        is_bare = bool(_address(target.host)) or is_loopback(peer.host)
        if not is_bare or allowed.port not in (0, target.port) or target.port != peer.port:
            return False
        known = self._addresses.setdefault(allowed.host, set())
        if _normal(peer.host) not in known:
            known |= addresses_of(allowed.host)
        return _normal(peer.host) in known


def _allowed_endpoint(entry: str) -> Endpoint:
    if found := _ALLOWED.fullmatch(entry):
        return Endpoint(_normal(found[1] or found[2]), int(found[3]))
    return Endpoint(_normal(entry.strip("[]")))


class JobSockets:
    """Tells the sockets of the processes below ``root_pid``, and of other nodes, from the rest."""

    def __init__(self) -> None:
        self.root_pid: int | None = None
        self.other_nodes: list[NodeAddresses] = []
        self._own_addresses = _own_addresses()
        self._seen: dict[Endpoint, tuple[Owner, float]] = {}

    def follow(self, root_pid: int) -> None:
        self.root_pid, self._seen = root_pid, {}

    def owner(self, peer: Endpoint) -> Owner:
        host = _normal(peer.host)
        for node in self.other_nodes:
            if host in node.addresses and peer.port not in node.foreign_ports:
                return "job"
        if peer.port and not (is_loopback(host) or host in self._own_addresses):
            return "other"
        owner, seen_at = self._seen.get(peer, ("nobody", 0.0))
        if owner == "nobody" or time.monotonic() - seen_at > _REMEMBERED_S:
            owner = self._local_owner(peer)
            self._seen[peer] = owner, time.monotonic()
        return owner

    def _local_owner(self, peer: Endpoint) -> Owner:
        if not peer.port and self.other_nodes and _NCCL_SOCKET in peer.host:
            return "job"  # of another task on this machine
        if not peer.port:
            paths = {one.laddr for p in self._processes() for one in _connections(p, "unix")}
            return "job" if peer.host.replace("\0", "@") in paths else "other"
        # Look at the machine first: a rank may begin to listen between the two looks.
        is_listening = peer.port in _listening_ports()
        if peer.port in _ports_of(self._processes()):
            return "job"
        return "other" if is_listening else "nobody"

    def _processes(self) -> list[psutil.Process]:
        return descendants(self.root_pid) if self.root_pid else []


def _socket_table() -> list[list[str]]:
    """Return the kernel's table of sockets, which is empty off Linux."""
    texts = (table.read_text() for table in _TABLES if table.exists())
    return [line.split() for text in texts for line in text.splitlines()[1:]]


def _port(address: str) -> int:
    return int(address.rpartition(":")[2], 16)


def _listening_ports() -> set[int]:
    return {_port(row[1]) for row in _socket_table() if not _port(row[2])}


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


def _ports_of(processes: Sequence[psutil.Process]) -> set[int]:
    """Return their ends of all their sockets, since a server may stop listening once it accepts."""
    if not _TABLES[0].exists():
        return {one.laddr.port for p in processes for one in _connections(p, "inet") if one.laddr}
    # Read the table once. psutil would read it for each process, while every rank waits.
    rows = _socket_table()
    theirs = set().union(*(_open_files(process.pid) for process in processes))
    return {_port(row[1]) for row in rows if f"socket:[{row[9]}]" in theirs}
