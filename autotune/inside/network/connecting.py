"""Connecting past the kernel's filter, which is for sockets whose traffic Python cannot see."""

import ctypes
import errno
import os
import select
import socket
import struct
from typing import Any

from autotune.wire.network import CONNECT_VARIABLE, JUDGED_IN_PYTHON

CONNECT_CALL = int(os.environ.get(CONNECT_VARIABLE, 0))  # 0 where nothing is filtered

if CONNECT_CALL:
    _system_call = ctypes.CDLL(None, use_errno=True).syscall
    _system_call.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 2]


def packed(family: int, address: Any) -> bytes:
    """Return a numeric address as the kernel takes it."""
    host = socket.inet_pton(family, address[0].partition("%")[0])
    start = struct.pack("=H", family) + struct.pack("!H", address[1])
    if family == socket.AF_INET:
        return start + host + bytes(8)
    flow, scope = (*address[2:], 0, 0)[:2]
    return start + struct.pack("!I", flow) + host + struct.pack("=I", scope)


def connect(sock: socket.socket, address: bytes) -> int:
    """Return the error's number, as ``connect_ex`` does. Raises ``TimeoutError``."""
    if not _system_call(CONNECT_CALL, sock.fileno(), address, len(address), JUDGED_IN_PYTHON):
        return 0
    number, timeout_s = ctypes.get_errno(), sock.gettimeout()
    if number not in (errno.EINPROGRESS, errno.EINTR) or timeout_s == 0:
        return number
    waiting = select.poll()
    waiting.register(sock.fileno(), select.POLLOUT)
    if not waiting.poll(None if timeout_s is None else timeout_s * 1000):
        raise TimeoutError("timed out")
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
