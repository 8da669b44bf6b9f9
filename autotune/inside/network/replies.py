"""The reply that a request gets when it is held back, so that the job can go on."""

from autotune.traffic.http import Request
from autotune.wire.network import HELD_BACK

_NEW_UPLOAD = (
    b"<InitiateMultipartUploadResult><UploadId>0</UploadId></InitiateMultipartUploadResult>"
)
_FINISHED_UPLOAD = b"<CompleteMultipartUploadResult/>"


def needs_no_reply(request: Request) -> bool:
    """Whether its sender wants to hear only that it has succeeded."""
    is_upload = bool({"uploads", "uploadId", "delete"} & request.query.keys())
    return is_upload or request.method not in ("GET", "POST")


def success(request: Request) -> bytes:
    if request.method == "POST" and "uploads" in request.query:
        return _reply("200 OK", "application/xml", _NEW_UPLOAD)
    if request.method == "POST" and "uploadId" in request.query:
        return _reply("200 OK", "application/xml", _FINISHED_UPLOAD)
    if any("json" in request.headers.get(name, "") for name in ("accept", "content-type")):
        return _reply("200 OK", "application/json", b"{}")
    return _reply("200 OK", "text/plain", b"")


def refusal() -> bytes:
    return _reply(f"403 {HELD_BACK}", "text/plain", HELD_BACK.encode())


def _reply(status: str, kind: str, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
        'ETag: "0"\r\nConnection: close\r\n\r\n'
    )
    return head.encode() + body
