"""Stores on loopback: a real S3 server, a proxy that fails on request, and a mock of all four."""

import base64
import contextlib
import json
import os
import random
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

KEY, SECRET = "feedrate", "not-a-real-secret"
MINIO = os.environ.get("FEEDRATE_TEST_MINIO")
needs_minio = pytest.mark.skipif(not MINIO, reason="needs MinIO: make test-minio")


def environ(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """MinIO if FEEDRATE_TEST_MINIO names its program, and otherwise moto."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()

    def start(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if MINIO:
            command = [MINIO, "server", "--address", f"127.0.0.1:{self.port}", self.folder]
            command += ["--certs-dir", self.folder / ".certs"]
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        login = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        nowhere = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=os.environ | quiet | login, **nowhere)
        client, deadline = self.client(), time.monotonic() + 120
        while True:
            try:
                return client.list_buckets()
            except Exception:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    raise
                time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def client(self, service="s3"):
        import botocore.session
        from botocore.config import Config

        return botocore.session.Session().create_client(
            service,
            region_name="us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}),
        )


@contextlib.contextmanager
def running_server(folder):
    server = Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()


class Bucket:
    def __init__(self, server):
        self.server, self.client, self.name = server, server.client(), f"b{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.name)
        self.url, self.proxy = f"s3://{self.name}", Proxy(server.port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.proxy.stop()

    def put(self, objects):
        def put(key):
            self.client.put_object(Bucket=self.name, Key=key, Body=objects[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, objects))

    def upload(self, folder, prefix="data"):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.put({f"{prefix}/{p.relative_to(folder).as_posix()}": p.read_bytes() for p in files})
        return f"{self.url}/{prefix}"

    def keys(self):
        listed = self.client.list_objects_v2(Bucket=self.name)
        return [each["Key"] for each in listed.get("Contents", ())]


class Proxy:
    """It passes on requests that have no body. `fault(request)` may name a way to fail."""

    FAULTS = ("503", "500", "reset", "cut")

    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{(own := free_port())}"
        self.address, self.requests, self.failures = ("127.0.0.1", own), [], 0
        self.fault, self.delay = lambda _: None, 0
        self.at_once = self.most_at_once = 0
        self._lock, self._open = threading.Lock(), set()
        self.start()

    def fail(self, share):
        draws = random.Random(0)
        self.fault = lambda _: draws.choice(self.FAULTS) if draws.random() < share else None

    def start(self):
        class Listener(socketserver.ThreadingTCPServer):
            allow_reuse_address, daemon_threads, request_queue_size = True, True, 512

        self._listener = Listener(self.address, lambda near, *_: self._serve(near))
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """Shutting a socket down reaches the copies that forked workers hold."""
        self._listener.shutdown()
        for each in [self._listener.socket, *self._open]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.server_close()

    def _serve(self, near):
        self._open.add(near)
        with contextlib.suppress(OSError), near.makefile("rb") as lines:
            while request := b"".join(iter(lambda: _line(lines), b"")):
                if not self._answer(near, request):
                    near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    break
        self._open.discard(near)

    def _answer(self, near, request):
        with self._lock:
            self.requests.append(request.decode())
            self.failures += bool(fault := self.fault(request.decode()))
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        time.sleep(self.delay)
        with self._lock:
            self.at_once -= 1
        if fault == "reset":
            return False
        if fault and fault != "cut":
            status, _, code = fault.partition(" ")
            body = b"" if request.startswith(b"HEAD") else f"<Error><Code>{code}</Code></Error>"
            head = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n"
            near.sendall((head + (body or "")).encode())
            return True
        with socket.create_connection(("127.0.0.1", self.port)) as far:
            far.sendall(request + b"Connection: close\r\n\r\n")
            reply = b"".join(iter(lambda: far.recv(1 << 20), b""))
        reply = reply.replace(b"Connection: close\r\n", b"", 2)
        near.sendall(reply[:-3] if fault else reply)
        return not fault


def _line(lines):
    line = lines.readline()
    return line if line.strip() else b""


KINDS = ("s3", "gs", "az", "web")
HUSH = base64.b64encode(b"hush" * 6).decode()
"""The secret of a `MockStore`, in a form that each kind takes."""


def write_certificate(folder):
    """A self-signed one for 127.0.0.1: its path, and a server's context that presents it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return SimpleNamespace(path=str(certificate), context=context)


def reply(status=200, body=b"", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return SimpleNamespace(status=status, headers=named, body=body)


@contextlib.contextmanager
def answering(answer, tls=None):
    """The URL of a server that sends `answer(handler)`, which is a `reply` or None."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            if sent := answer(self):
                self.send_response(sent.status)
                for name, value in {"content-length": len(sent.body), **sent.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else sent.body)

        do_HEAD = do_CONNECT = do_POST = do_GET

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            pass

    with Listener(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MockStore:
    """Speaks enough of one kind's protocol to list the folder d/, two objects a page, and read.

    For faults that no real server commits on request: `tamper(request, reply)` may give another
    reply. It refuses a request that has no Authorization header.
    """

    def __init__(self, kind):
        self.kind, self.objects, self.encodings, self.requests = kind, {}, {}, []
        self.tamper, self.endpoint = lambda *_: None, ""

    @property
    def url(self):
        return f"{self.endpoint}/b/d" if self.kind == "web" else f"{self.kind}://b/d"

    @property
    def options(self):
        if self.kind == "web":
            return {"headers": {"Authorization": f"Bearer {HUSH}"}}
        logins = {
            "s3": {"key": KEY, "secret": HUSH, "token": HUSH, "region": "us-east-1"},
            "gs": {"token": f"ya29.{HUSH}"},
            "az": {"account_name": "account", "account_key": HUSH},
        }
        return {"endpoint_url": self.endpoint, **logins[self.kind]}

    def answer(self, handler):
        address, headers = urlsplit(handler.path), handler.headers
        query, name = dict(parse_qsl(address.query)), unquote(address.path).partition("/d/")[2]
        request = SimpleNamespace(
            target=handler.path,
            login=headers.get("Authorization"),
            range=headers.get("Range") or headers.get("x-ms-range"),
            is_listing="prefix" in query,
            page=query.get("continuation-token") or query.get("pageToken") or query.get("marker"),
        )
        self.requests.append(request)
        if not request.login:
            right = reply(403)
        elif request.is_listing:
            right = reply(body=self.listing(int(request.page or 0)), content_type="text/xml")
        elif name not in self.objects:
            right = reply(404)
        elif self.kind == "gs" and "alt" not in query:
            right = reply(body=json.dumps(self._resource(name)).encode())
        else:
            right = self._object(name, request.range)
        return self.tamper(request, right) or right

    def listing(self, start):
        names = sorted(self.objects)[start : start + 2]
        token = str(start + 2) if start + 2 < len(self.objects) else ""
        if self.kind == "gs":
            page = {"kind": "storage#objects", "items": list(map(self._resource, names))}
            return json.dumps(page | ({"nextPageToken": token} if token else {})).encode()
        if self.kind == "s3":
            row = "<Contents><Key>d/{}</Key><Size>{}</Size><ETag>1</ETag></Contents>"
            more = token and f"<NextContinuationToken>{token}</NextContinuationToken>"
            page = f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>{more}{{}}"
            page = f"<ListBucketResult>{page}</ListBucketResult>"
        else:
            facts = (
                "<Content-Length>{}</Content-Length><Etag>1</Etag><BlobType>BlockBlob</BlobType>"
            )
            row = f"<Blob><Name>d/{{}}</Name><Properties>{facts}</Properties></Blob>"
            page = f"<Blobs>{{}}</Blobs><NextMarker>{token}</NextMarker>"
            page = f"<EnumerationResults>{page}</EnumerationResults>"
        return page.format("".join(row.format(n, len(self.objects[n])) for n in names)).encode()

    def _resource(self, name):
        return {"name": f"d/{name}", "size": str(len(self.objects[name])), "generation": "1"}

    def _object(self, name, span):
        body, headers = self.objects[name], {"etag": "1", "x_goog_generation": "1"}
        headers |= {"content_encoding": self.encodings[name]} if name in self.encodings else {}
        if not span:
            return reply(200, body, **headers)
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        served = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return reply(206, body[first : last + 1], content_range=served, **headers)


def read_each(storages, key="a"):
    """For another process: what each storage gives, or its error."""
    found = []
    for storage in storages:
        try:
            found.append(storage.read(key))
        except OSError as error:
            found.append(f"{type(error).__name__}: {error.strerror}")
    return found


def check_reads(storages, expected):
    assert read_each(storages) == expected
