"""Judging a connection that native code or another program opens, whose traffic nobody reads."""

import contextlib
import errno
import functools
import os
import re
import socket
import struct
from collections.abc import Callable
from pathlib import Path

import psutil

from autotune.launch.network import seccomp
from autotune.launch.network.destinations import JobSockets, is_loopback
from autotune.launch.network.native_stacks import NativeStacks
from autotune.traffic import unreadable
from autotune.traffic.readers import is_in_worker
from autotune.wire.network import Attempt, Origin, Place, Reason

_PASS = 0  # in place of an error's number
_ADDRESS_BYTES = 128


def can_read_memory(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def _peer(call: seccomp.Call) -> Place | None:
    """Return None for a family of addresses that leads to no server."""
    memory = os.open(f"/proc/{call.thread}/mem", os.O_RDONLY)
    try:
        address = os.pread(memory, min(call.address_bytes, _ADDRESS_BYTES), call.address_at)
    finally:
        os.close(memory)
    (family,), (port,) = struct.unpack_from("=H", address), struct.unpack_from("!H", address, 2)
    if family == socket.AF_INET:
        return Place(socket.inet_ntop(family, address[4:8]), port) if port else None
    if family == socket.AF_INET6:
        return Place(socket.inet_ntop(family, address[8:24]), port) if port else None
    return Place(os.fsdecode(address[2:].partition(b"\0")[0])) if family == socket.AF_UNIX else None


def _is_datagram(call: seccomp.Call) -> bool:
    path = f"/proc/{call.thread}/fd/{call.descriptor}"
    return os.getxattr(path, "system.sockprotoname").startswith(b"UDP")


def _process_of(thread: int) -> psutil.Process:
    found = re.search(r"^Tgid:\s*(\d+)", Path(f"/proc/{thread}/status").read_text(), re.M)
    assert found is not None
    return psutil.Process(int(found[1]))


@functools.cache
def _name_of(address: str) -> str:
    with contextlib.suppress(OSError):
        return address if is_loopback(address) else socket.gethostbyaddr(address)[0]
    return address


class NativeConnections:
    """Answers the calls of one launch.

    ``is_allowed`` says whether the user has allowed a place, and ``hold`` takes the rest.
    """

    def __init__(
        self,
        calls: seccomp.Calls,
        stacks: NativeStacks,
        job_sockets: JobSockets,
        is_allowed: Callable[[Place, Place], bool],
        hold: Callable[[Attempt], None],
    ) -> None:
        self._calls, self._stacks, self._job_sockets = calls, stacks, job_sockets
        self._is_allowed, self._hold = is_allowed, hold
        self._interrupted: dict[tuple[int, Place], int] = {}  # the answers that wait for a retry
        self._read_by_worker: set[tuple[int, Place]] = set()

    def serve(self, is_over: Callable[[], bool]) -> None:
        for call in self._calls.until(is_over):
            try:
                self._answer(call)
            except (OSError, psutil.Error, struct.error, OverflowError):
                self._calls.answer(call, errno.EPERM)  # it has ended, or cannot be read

    def _answer(self, call: seccomp.Call) -> None:
        peer = _peer(call)
        is_service = peer and not peer.port and not unreadable.is_database_socket(peer.host)
        if peer is None or is_service or peer.port == unreadable.DNS_PORT:
            self._calls.answer(call, _PASS)
            return
        # Asking a thread for its stack interrupts its call, which it then makes again.
        answer = self._interrupted.pop((call.thread, peer), None)
        answer = self._judge(call, peer) if answer is None else answer
        if not self._calls.answer(call, answer):
            self._interrupted[call.thread, peer] = answer

    def _judge(self, call: seccomp.Call, peer: Place) -> int:
        process = _process_of(call.thread)
        inherited = Origin.inherited(process.environ())
        is_known_reader = (process.pid, peer) in self._read_by_worker
        if is_known_reader or not _reason_of_program(inherited, peer, process):
            return _PASS
        owner = self._job_sockets.owner(peer)
        if owner == "job" or self._is_allowed(peer, peer):
            return _PASS
        if peer.port and call.is_connect and _is_datagram(call):
            return _PASS if owner == "nobody" else self._mute(process, call)
        if owner == "nobody":  # a rank that is early. Whatever else answers is not the job's.
            return errno.ECONNREFUSED
        return self._judge_by_origin(process, call, peer, inherited)

    def _judge_by_origin(
        self, process: psutil.Process, call: seccomp.Call, peer: Place, inherited: Origin
    ) -> int:
        own = self._stacks.origin(process, call.thread)
        if own and own.frames and not inherited.reader:
            origin, reason = own, _reason(own, peer, process)
        else:
            origin, reason = inherited, _reason_of_program(inherited, peer, process)
        if not reason:
            if is_in_worker(origin.frames):
                self._read_by_worker.add((process.pid, peer))
            return _PASS
        target = _target(peer, process.cmdline())
        if self._is_allowed(target, peer):
            return _PASS
        what = "native code" if own else f"`{process.name()}`"
        self._hold(Attempt(target, peer, what, reason, origin, not call.is_connect))
        return errno.EPERM

    def _mute(self, process: psutil.Process, call: seccomp.Call) -> int:
        """Let it connect but not send: the resolver connects such sockets only to find a route."""
        with contextlib.suppress(OSError):
            copy = seccomp.copy_descriptor(process.pid, call.descriptor)
            with socket.socket(fileno=copy) as sock:
                sock.shutdown(socket.SHUT_WR)  # takes effect, although it says "not connected"
        return _PASS


def _reason(origin: Origin, peer: Place, process: psutil.Process) -> Reason | None:
    """An address among the process's arguments or variables shows that a port is the web's."""
    reason = unreadable.reason_to_hold(origin.reader, peer.port)
    texts = [*process.cmdline(), *process.environ().values()] if reason == "may consume" else []
    return None if unreadable.web_hosts(texts, peer.port) else reason


def _reason_of_program(origin: Origin, peer: Place, process: psutil.Process) -> Reason | None:
    reason = _reason(origin, peer, process)
    return reason or unreadable.evident_reason_of_program(process.name(), process.cmdline()[1:])


def _target(peer: Place, arguments: list[str]) -> Place:
    if not peer.port:
        return peer
    named = unreadable.web_hosts(arguments, peer.port)
    return Place(named.pop() if len(named) == 1 else _name_of(peer.host), peer.port)
