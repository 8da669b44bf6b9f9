"""Real clients, each of which reads a sample from a mock server and writes a checkpoint to it."""

import asyncio
import ctypes
import functools
import io
import os
import socket
import ssl
import struct
import subprocess
import urllib.request
from urllib.parse import urlsplit

CHECKPOINT = bytes(300_000)


def _once_in_each_process(make):
    cached = functools.cache(lambda pid, *arguments: make(*arguments))
    return lambda *arguments: cached(os.getpid(), *arguments)


@_once_in_each_process
def _s3(url):
    import boto3

    return boto3.client("s3", endpoint_url=url)


@_once_in_each_process
def _session():
    import requests

    return requests.Session()


@_once_in_each_process
def _httpx():
    import httpx

    return httpx.Client()


@_once_in_each_process
def _file_system():
    import fsspec

    return fsspec.filesystem("http", skip_instance_cache=True)


class Urllib:
    def read(url, name):
        return urllib.request.urlopen(f"{url}/data/{name}").read()

    def write(url):
        for method in ("PUT", "POST", "DELETE"):
            urllib.request.urlopen(urllib.request.Request(f"{url}/a.pt", CHECKPOINT, method=method))


class Boto3:
    def read(url, name):
        return _s3(url).get_object(Bucket="data", Key=str(name))["Body"].read()

    def write(url):
        s3 = _s3(url)
        s3.put_object(Bucket="runs", Key="a.pt", Body=CHECKPOINT)
        s3.upload_fileobj(io.BytesIO(bytes(9 << 20)), "runs", "in-parts.pt")
        s3.copy_object(Bucket="runs", Key="b.pt", CopySource="runs/a.pt")
        s3.delete_object(Bucket="runs", Key="a.pt")
        s3.delete_objects(Bucket="runs", Delete={"Objects": [{"Key": "b.pt"}]})


class Requests:
    def read(url, name):
        return _session().get(f"{url}/data/{name}").content

    def write(url):
        _session().put(f"{url}/a.pt", iter([CHECKPOINT, CHECKPOINT])).raise_for_status()
        _session().post(f"{url}/metrics", json={"loss": 1}).json()
        _session().post(f"{url}/files", files={"file": CHECKPOINT}).raise_for_status()


class Httpx:
    def read(url, name):
        return _httpx().get(f"{url}/data/{name}").content

    def write(url):
        _httpx().put(f"{url}/a.pt", content=CHECKPOINT).raise_for_status()
        _httpx().patch(f"{url}/run", json={"state": "done"}).raise_for_status()


class AsyncHttpx:
    def _send(method, url, content=None):
        import httpx

        async def send():
            async with httpx.AsyncClient() as client:
                return (await client.request(method, url, content=content)).raise_for_status()

        return asyncio.run(send()).content

    def read(url, name):
        return AsyncHttpx._send("GET", f"{url}/data/{name}")

    def write(url):
        AsyncHttpx._send("PUT", f"{url}/a.pt", CHECKPOINT)


class Fsspec:
    def read(url, name):
        return _file_system().cat_file(f"{url}/data/{name}")

    def write(url):
        _file_system().put_file(__file__, f"{url}/a.pt", method="put")
        _file_system().pipe_file(f"{url}/b.pt", CHECKPOINT)


class Curl:
    def read(url, name):
        return subprocess.check_output(["curl", "-sSf", f"{url}/data/{name}"])

    def write(url):
        subprocess.run(["curl", "-sSf", "-T", __file__, f"{url}/a.pt"])
        os.system(f"curl -sSf -X DELETE {url}/a.pt")


class RawSocket:
    """It talks to a line server."""

    def open(url):
        sock = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        if url.startswith("https"):
            return ssl.create_default_context().wrap_socket(sock, server_hostname="127.0.0.1")
        return sock

    def ask(url, line):
        with RawSocket.open(url) as sock:
            sock.sendall(line + b"\n")
            return sock.recv(8)

    def read(url, name):
        return RawSocket.ask(url, b"\x01%d" % name)

    def write(url):
        with RawSocket.open(url) as sock:
            sock.sendall(b"\x02" + CHECKPOINT + b"\n")


class Native:
    """The same through the C library, as a database's driver or a native TLS client would."""

    def ask(url, line, kind=socket.SOCK_STREAM):
        libc = ctypes.CDLL(None, use_errno=True)
        port, reply = struct.pack("!H", urlsplit(url).port), ctypes.create_string_buffer(8)
        address = struct.pack("=H", socket.AF_INET) + port + bytes([127, 0, 0, 1]) + bytes(8)
        descriptor = libc.socket(socket.AF_INET, kind, 0)
        try:
            if libc.connect(descriptor, address, len(address)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            libc.write(descriptor, line + b"\n", len(line) + 1)
            if kind == socket.SOCK_STREAM:
                libc.read(descriptor, reply, 8)
        finally:
            os.close(descriptor)
        return reply.raw

    def read(url, name):
        return Native.ask(url, b"\x01%d" % name)

    def write(url):
        try:
            Native.ask(url, b"\x02checkpoint")
        except PermissionError as error:
            print("not saved:", error)


OVER_HTTP = [Urllib, Boto3, Requests, Httpx, AsyncHttpx, Fsspec, Curl]
