"""One outgoing connection: what is sent on it is judged first, and passed on or held back."""

import contextlib
import errno
import math
import socket
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from autotune.inside.network import origins, replies
from autotune.traffic import http, unreadable
from autotune.wire.network import HELD_BACK, Attempt, GuardAddress, Place, Reason

Write = Callable[[memoryview], int]
HELLO_BYTES = 43  # the start of a TLS handshake, up to the end of its random number
_MAX_JUDGED_BYTES = 128 << 10
_LAST_CHUNK = b"0\r\n\r\n"
_GUARD = GuardAddress.of_this_process()

# By their socket or their TLS object.
connections: weakref.WeakKeyDictionary[Any, "Connection"] = weakref.WeakKeyDictionary()
# The TLS objects whose first message has not yet been sent, by the start of that message.
unsent_hellos: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def is_permitted(attempt: Attempt) -> bool:
    """Ask the supervisor, which knows the allowed hosts and the job's own ports."""
    try:
        with _GUARD.connect("attempt", asdict(attempt)) as connection:
            return bool(connection.recv_bytes() == b"yes")
    except (OSError, EOFError):
        return False


class Connection:
    """``carrier`` is the connection that this one's TLS records travel on, if it has no socket."""

    def __init__(
        self, sock: Any, peer: Place, target: Place, carrier: "Connection | None" = None
    ) -> None:
        self._socket, self._carrier = weakref.ref(sock), carrier
        self.peer, self.target = peer, target
        self.is_held = self.has_sent = self._is_in_chunks = False
        self._cleared_bytes: float = 0  # judged, and not yet sent
        self._kept = bytearray()  # the start of a request that cannot be judged yet
        self._reply: bytearray | None = None

    @property
    def is_free(self) -> bool:
        return self._cleared_bytes == math.inf

    def send(self, data: memoryview, write: Write) -> int:
        """Pass on what may go, and return how many bytes count as sent."""
        sent, self.has_sent = 0, True
        while sent < len(data):
            if not (self._cleared_bytes or self.is_held):
                self._judge(data[sent:])
            if not self._cleared_bytes:
                return len(data)
            piece = data[sent : int(min(len(data), sent + self._cleared_bytes))]
            try:
                while self._kept:
                    del self._kept[: write(memoryview(bytes(self._kept)))]
                written = write(piece)
            except OSError:
                if sent:  # the caller must learn of those. The error will come again.
                    return sent
                raise
            self._cleared_bytes -= written
            sent += written
            if written < len(piece):
                break
        return sent

    def receive(self, max_bytes: int) -> bytes:
        """Return what a connection that is held back has to say."""
        if self._reply is None:
            raise self._error()
        data = bytes(self._reply[:max_bytes])
        del self._reply[:max_bytes]
        return data

    def require_unreadable_to_pass(self) -> None:
        """For a server that speaks unasked, and a socket that goes on to native code."""
        if not (self.is_free or self.is_held):
            self._judge_unreadable(b"", 0)
        if self.is_held:
            raise self._error()

    def _error(self) -> OSError:
        return PermissionError(errno.EPERM, f"{HELD_BACK}, on its way to {self.target}")

    def _judge(self, data: memoryview) -> None:
        start = bytes(self._kept) + bytes(data[:_MAX_JUDGED_BYTES])
        if self._is_in_chunks:
            self._clear_chunks(data)
        elif not self._kept and len(start) == len(data) and http.is_plain_read(start):
            self._cleared_bytes = len(data)
        elif unsent_hellos and (tls := unsent_hellos.pop(start[:HELLO_BYTES], None)):
            target = Place(tls.server_hostname or self.target.host, self.target.port)
            connections[tls] = Connection(tls, self.peer, target, carrier=self)
            self._cleared_bytes = math.inf  # it is judged before it is encrypted
        elif not http.starts_a_request(start):
            self._judge_unreadable(start, len(data))
        elif request := http.Request.parse(start):
            self._judge_request(request, data)
        elif len(start) < _MAX_JUDGED_BYTES:
            self._kept += data
        else:
            self._judge_unreadable(start, len(data))

    def _clear_chunks(self, data: memoryview) -> None:
        self._cleared_bytes = len(data)
        self._is_in_chunks = data[-len(_LAST_CHUNK) :] != _LAST_CHUNK

    def _judge_request(self, request: http.Request, data: memoryview) -> None:
        """Clear this request alone: through a proxy, the next may be for another host."""
        reason = http.reason_to_hold(request)
        if reason and (reply := self._reply_in_place_of(request, reason)):
            self._hold(reply)
        elif request.total_bytes is None:
            self._clear_chunks(data)
        else:
            self._cleared_bytes = request.total_bytes - len(self._kept)
        if request.method == "CONNECT":
            self.target = self._target_of(request)

    def _target_of(self, request: http.Request) -> Place:
        if not (self.peer.port and request.url.hostname):
            return self.target
        default_port = {"http": 80, "https": 443}.get(request.url.scheme, self.target.port)
        return Place(request.url.hostname, request.url.port or default_port)

    def _reply_in_place_of(self, request: http.Request, reason: Reason) -> bytes | None:
        """Return None if the request is permitted after all."""
        origin, is_plain_write = origins.current_origin(), replies.needs_no_reply(request)
        what = f"{request.method} {request.url.path}"
        attempt = Attempt(self._target_of(request), self.peer, what, reason, origin, is_plain_write)
        if is_permitted(attempt):
            return None
        # Never hand a dataset an empty reply, which it might take for a sample.
        may_succeed = is_plain_write or (reason == "writes" and not origin.reader)
        return replies.success(request) if may_succeed else replies.refusal()

    def _judge_unreadable(self, start: bytes, length: int) -> None:
        if self.peer.port or unreadable.is_database_socket(self.peer.host):
            reason = unreadable.reason_to_hold(origins.current_reader(), self.target.port, start)
        else:
            reason = unreadable.evident_reason(start)
        if not reason:
            self._cleared_bytes = length
            return
        origin = origins.current_origin()
        if is_permitted(Attempt(self.target, self.peer, "a socket", reason, origin)):
            self._cleared_bytes = math.inf
            return
        self._hold(None)
        if origin.reader:  # other senders learn of it only if they wait for a reply
            raise self._error()

    def _hold(self, reply: bytes | None) -> None:
        """Cut the connection, which also wakes an event loop that waits for the reply."""
        self.is_held, self._cleared_bytes = True, 0
        self._reply = None if reply is None else bytearray(reply)
        if self._carrier:
            self._carrier._hold(b"\0")  # any byte has the loop read from the TLS object
        elif sock := self._socket():
            with contextlib.suppress(OSError):
                socket.SocketType.shutdown(sock, socket.SHUT_RDWR)  # past TLS and our wrapper
