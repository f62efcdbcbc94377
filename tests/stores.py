"""A real S3 server on loopback, and a proxy in front of it that fails on request."""

import contextlib
import os
import random
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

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
