"""Mock servers on loopback, which keep everything that reaches them."""

import contextlib
import http.server
import select
import socket
import socketserver
import ssl
import threading
import time

import trustme

SAMPLE = b"12345678"


class _Store(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length") or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _answer(self):
        self.server.seen.append((self.command, self.path))
        self.server.bodies.append(self._body())
        time.sleep(self.server.delay_s)
        reply = b'{"access_token": "made-up"}' if self.path.endswith("token") else SAMPLE
        self.send_response(404 if "missing" in self.path else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = _answer

    def log_message(self, *_):
        pass


class _Lines(socketserver.StreamRequestHandler):
    """A protocol that is not HTTP: each line gets a sample."""

    def handle(self):
        if self.server.speaks_first:
            self.wfile.write(SAMPLE)
        for line in self.rfile:
            self.server.seen.append(line.strip())
            time.sleep(self.server.delay_s)
            self.wfile.write(SAMPLE)


class _Tunnel(socketserver.StreamRequestHandler):
    """A proxy that leads every CONNECT to one mock server."""

    rbufsize = 0

    def handle(self):
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(self.server.leads_to.server_address) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.request, self.request: far}
            while data := (ready := select.select([*other], [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


class _Datagrams(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.seen.append(self.request[0])


class _Kept:
    daemon_threads, request_queue_size, block_on_close = True, 128, False
    delay_s, speaks_first, tls = 0.0, False, None

    def finish_request(self, request, address):
        self.connections += 1
        with contextlib.suppress(OSError, ValueError):
            request = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            super().finish_request(request, address)

    @property
    def port(self):
        return self.server_address[1]

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def writes(self):
        return [one for one in self.seen if one[0] not in ("GET", "HEAD")]


@contextlib.contextmanager
def _serving(base, address, handler, **attributes):
    attributes |= {"seen": [], "bodies": [], "connections": 0}
    with type("Server", (_Kept, base), attributes)(address, handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _tls(authority_file):
    """Write the authority's certificate to that file, for clients to trust."""
    if authority_file is None:
        return None
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    authority.cert_pem.write_to_path(str(authority_file))
    return context


def trusting(authority_file):
    """Return the variables with which every client trusts the mock, and asks nobody else."""
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
    made_up = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up")
    alone = {"no_proxy": "*", "AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "here"}
    return dict.fromkeys(names if authority_file else (), str(authority_file)) | made_up | alone


def web_server(authority_file=None, **attributes):
    address, tls = ("127.0.0.1", 0), _tls(authority_file)
    return _serving(socketserver.ThreadingTCPServer, address, _Store, tls=tls, **attributes)


def line_server(authority_file=None, **attributes):
    address, tls = ("127.0.0.1", 0), _tls(authority_file)
    return _serving(socketserver.ThreadingTCPServer, address, _Lines, tls=tls, **attributes)


def proxy(server):
    return _serving(socketserver.ThreadingTCPServer, ("127.0.0.1", 0), _Tunnel, leads_to=server)


def unix_server(path):
    return _serving(socketserver.ThreadingUnixStreamServer, str(path), _Lines)


def datagram_server():
    return _serving(socketserver.UDPServer, ("127.0.0.1", 0), _Datagrams)
