"""gs:// against a mock of the JSON API, and az:// against Azurite.

PyPI's gcp-storage-emulator has no paging, and sends no generation with an object.
"""

import base64
import contextlib
import gzip
import itertools
import json
import os
import pickle
import socket
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.storage import blob as azure
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from torch.utils import data

import feedrate
from feedrate.errors import InputError
from feedrate.storage.stores import az, credentials, open_store
from feedrate.storage.stores.base import TransientError
from stores import Proxy, free_port
from support import write_classes

AZURITE = os.environ.get("FEEDRATE_TEST_AZURITE")
ACCOUNT, KEY = "feedrate", base64.b64encode(b"not-a-real-secret").decode()
WRONG_KEY = "hush" * 4
pytestmark = pytest.mark.filterwarnings("ignore:.*load_credentials_from:DeprecationWarning")


@pytest.fixture(autouse=True)
def no_default_credentials(monkeypatch):
    """The search for them would ask a metadata address."""
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)

    def forbidden(*_, **__):
        pytest.fail("default credentials were searched for")

    monkeypatch.setattr("google.auth._default._get_gcloud_sdk_credentials", forbidden)
    monkeypatch.setattr("google.auth._default._get_gce_credentials", forbidden)
    monkeypatch.setattr(az, "DefaultAzureCredential", forbidden)


class JsonApi(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def log_message(self, *_):
        pass

    def reply(self, status, body, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = True  # The proxy reads to the end.

    def refuse(self, status, message):
        self.reply(status, {"error": {"code": status, "message": message}})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/token":
            return self.reply(400, {"error": "invalid_grant", "error_description": "hush"})
        self.server.tokens.append(token := f"ya29.{uuid.uuid4().hex}")
        return self.reply(200, {"access_token": token, "expires_in": 3600})

    def do_GET(self):
        address, objects = urlsplit(self.path), self.server.objects
        query = dict(parse_qsl(address.query))
        bucket, _, name = address.path.partition("/storage/v1/b/")[2].partition("/o")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if (token or self.server.private) and token not in self.server.tokens:
            return self.refuse(401, "Invalid Credentials")
        if bucket != "bucket":
            return self.refuse(404, "The specified bucket does not exist.")
        if not name:
            return self.reply(200, self.listing(query))
        if (name := unquote(name[1:])) not in objects:
            return self.refuse(404, f"No such object: {bucket}/{name}")
        if query.get("alt") != "media":
            return self.reply(200, self.resource(name))
        body, generation, encoding = objects[name]
        headers = {"x-goog-generation": generation}
        if encoding and encoding not in self.headers.get("Accept-Encoding", ""):
            return self.reply(200, gzip.decompress(body), headers)
        headers |= {"Content-Encoding": encoding} if encoding else {}
        if "Range" not in self.headers:
            return self.reply(200, body, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(body):
            return self.refuse(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return self.reply(206, body[first : last + 1], headers)

    def resource(self, name):
        body, generation, _ = self.server.objects[name]
        return {"name": name, "size": str(len(body)), "generation": str(generation)}

    def listing(self, query):
        prefix, found = query.get("prefix", ""), {}
        for name in (name for name in self.server.objects if name.startswith(prefix)):
            top, slash, _ = name[len(prefix) :].partition(query.get("delimiter", "\0"))
            found[prefix + top + slash] = bool(slash)
        names = sorted(name for name in found if name > query.get("pageToken", ""))
        return {
            "kind": "storage#objects",
            "items": [self.resource(name) for name in names[:3] if not found[name]],
            "prefixes": [name for name in names[:3] if found[name]],
        } | ({"nextPageToken": names[2]} if names[3:] else {})


@pytest.fixture
def gs():
    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    def put(name, body, encoding=None):
        server.objects[name] = body, next(generations), encoding

    with Server(("127.0.0.1", 0), JsonApi) as server:
        server.objects, server.tokens, server.private = {}, [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        generations, proxy = itertools.count(1_700_000_000_000_000), Proxy(server.server_port)
        options = {"endpoint_url": proxy.endpoint, "anon": True}
        yield SimpleNamespace(
            url="gs://bucket", options=options, put=put, proxy=proxy, server=server
        )
        proxy.stop()
        server.shutdown()


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    if not AZURITE:
        pytest.skip("needs Azurite: FEEDRATE_TEST_AZURITE names its azurite-blob")
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port := free_port())]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    environ = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    folder, deadline = tmp_path_factory.mktemp("azurite"), time.monotonic() + 120
    with subprocess.Popen(command, cwd=folder, env=environ, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


@pytest.fixture
def blobs(azurite, monkeypatch):
    def put(name, body, encoding=None, **more):
        settings = azure.ContentSettings(content_encoding=encoding)
        client.upload_blob(name, body, overwrite=True, content_settings=settings, **more)

    for name in ("list_blobs", "walk_blobs"):  # A page holds 5,000 otherwise.
        short = partialmethod(getattr(azure.ContainerClient, name), results_per_page=3)
        monkeypatch.setattr(azure.ContainerClient, name, short)
    name, login = f"c{uuid.uuid4().hex}", {"account_name": ACCOUNT, "account_key": KEY}
    with azure.ContainerClient(f"http://127.0.0.1:{azurite}/{ACCOUNT}", name, login) as client:
        client.create_container()
        proxy = Proxy(azurite)
        options = login | {"endpoint_url": f"{proxy.endpoint}/{ACCOUNT}"}
        yield SimpleNamespace(
            url=f"az://{name}", options=options, put=put, proxy=proxy, name=name, client=client
        )
        proxy.stop()


@pytest.fixture(params=["gs", "blobs"])
def cloud(request):
    return request.getfixturevalue(request.param)


def contents(source, options=None):
    files = feedrate.FileDataset(source, bytes, storage_options=options)
    return files.classes, [(file, repr(target)) for file, target in files]


def upload(cloud, folder):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        cloud.put(f"my sets/#1/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return f"{cloud.url}/my sets/#1"


def refusal(url, options, message):
    with pytest.raises(InputError, match=message) as caught:
        contents(url, options)
    assert "hush" not in str(caught.value)


def test_folders_with_odd_names_are_paged_and_read(cloud, tmp_path):
    write_classes(tmp_path, ("a #1 100%", "café?+", "b&c=%2F", "d", "e"), each=4)
    assert contents(upload(cloud, tmp_path), cloud.options) == contents(tmp_path)
    assert any("marker=" in each or "pageToken=" in each for each in cloud.proxy.requests)


def test_a_pack_is_read_by_ranges(cloud, tmp_path):
    feedrate.pack(write_classes(tmp_path / "i"), tmp_path / "p", shard_size=4000, progress=False)
    assert contents(upload(cloud, tmp_path / "p"), cloud.options) == contents(tmp_path / "p")
    assert any("range: bytes=" in each.lower() for each in cloud.proxy.requests)


def test_each_call_is_one_request_for_the_stored_bytes(cloud):
    cloud.put("x", body := gzip.compress(bytes(1000)), "gzip")
    store, path = open_store(f"{cloud.url}/x", cloud.options, 5)
    size, version = store.head(path)
    assert store.page("", None, deep=True).files == {"x": (size, version)}
    assert store.get(path, None) == (body, version, size, "gzip")
    assert store.get(path, (2, 5)) == (body[2:7], version, size, "gzip")
    assert store.get(path, (size + 1, 5)).size == 0
    with pytest.raises(FileNotFoundError, match="no such object"):
        store.get("y", None)
    assert len(cloud.proxy.requests) == 6
    assert len(cloud.proxy._open) == 1
    assert not any("python" in each.lower() for each in cloud.proxy.requests)


@pytest.mark.parametrize("fault", Proxy.FAULTS)
def test_a_failure_is_left_to_us_to_repeat(fault, cloud):
    cloud.put("x", bytes(100))
    store, _ = open_store(cloud.url, cloud.options, 5)
    cloud.proxy.fault = lambda _: fault
    calls = [lambda: store.get("x", None)]
    if fault != "cut":  # Azurite's listing comes in chunks, and would lose only their ending.
        calls += [lambda: store.page("", None, deep=False), lambda: store.head("x")]
    for call in calls:
        with pytest.raises(TransientError) as caught:
            call()
        assert caught.value.throttled == (fault == "503")
    assert len(cloud.proxy.requests) == len(calls)


def test_128_threads_keep_their_connections(cloud, caplog):
    cloud.put("x", b"x")
    store, together = open_store(cloud.url, cloud.options, 60)[0], threading.Barrier(128)
    answer = cloud.proxy._answer
    cloud.proxy._answer = lambda *request: (together.wait(60), answer(*request))[1]
    with ThreadPoolExecutor(128) as pool:
        assert set(pool.map(lambda _: store.get("x", None)[0], range(128))) == {b"x"}
    assert "pool is full" not in caplog.text


def test_an_overwritten_object_is_never_mixed_in(cloud):
    cloud.put("d/0", b"old")
    before = feedrate.FileDataset(f"{cloud.url}/d", bytes, storage_options=cloud.options)
    cloud.put("d/0", b"new")
    with pytest.raises(OSError, match="it has changed"):
        before[0]
    assert contents(f"{cloud.url}/d", cloud.options)[1] == [(b"new", "-1")]


def test_workers_fork_after_the_parent_has_read(cloud):
    for i in range(8):
        cloud.put(f"d/{i}", b"%d" % i)
    files = feedrate.FileDataset(f"{cloud.url}/d", bytes, storage_options=cloud.options)
    assert files[0][0] == pickle.loads(pickle.dumps(files))[0][0] == b"0"
    loader = data.DataLoader(files, 2, num_workers=2, multiprocessing_context="fork", timeout=100)
    assert b"".join(file for batch, _ in loader for file in batch) == b"01234567"


def test_mistakes_are_named(cloud):
    scheme = cloud.url.partition(":")[0]
    refusal(f"{scheme}://absent/d", cloud.options, "no such (bucket|container)")
    refusal(f"{cloud.url}/e", cloud.options, f"nothing at {cloud.url}/e")
    refusal(f"{scheme}://me:hush@absent/d", cloud.options, "address")
    refusal(cloud.url, cloud.options | {"endpoint_ulr": "x"}, "Did you mean endpoint_url")
    refusal(cloud.url, cloud.options | {"endpoint_url": "http://127.0.0.1?hush"}, "no query")


@pytest.mark.parametrize(
    ("url", "start"),
    [
        ("gs://b/x", "https://storage.googleapis.com/"),
        ("az://c/x", "https://mine.blob.core.windows.net/c"),
        ("abfs://c@its.dfs.core.chinacloudapi.cn/x", "https://its.blob.core.chinacloudapi.cn/c"),
    ],
)
def test_the_endpoint_follows_from_the_address(url, start, monkeypatch):
    """With a transport that sends nothing."""

    def send(_, request, **__):
        raise TransientError(request.url)

    monkeypatch.setattr("requests.adapters.HTTPAdapter.send", send)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "mine")
    store, path = open_store(url, {"anon": True}, 5)
    assert store.url(path) == url
    for call in (lambda: store.get(path, None), lambda: store.page("", None, deep=True)):
        with pytest.raises(TransientError, match=f"^{start}"):
            call()


@pytest.fixture
def key(gs):
    private = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    gs.put("d/0", b"x")
    gs.server.private = True
    del gs.options["anon"]
    return {
        "type": "service_account",
        "project_id": "test",
        "client_email": "test@example.invalid",
        "private_key": private.decode(),
        "token_uri": f"http://127.0.0.1:{gs.server.server_port}/token",
    }


def test_google_keys_are_taken_in_each_form(gs, key, tmp_path, monkeypatch):
    (path := tmp_path / "key.json").write_text(json.dumps(key))
    gs.server.tokens.append("ya29.given")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    for token in (key, path, str(path), json.dumps(key), "ya29.given", None):
        assert contents("gcs://bucket/d", gs.options | {"token": token})[1] == [(b"x", "-1")]
    contents(f"{gs.url}/d", gs.options | {"requester_pays": True, "project": "mine"})
    assert "userProject=mine" in gs.proxy.requests[-1]


def test_a_revoked_google_token_is_replaced(gs, key):
    files = feedrate.FileDataset(f"{gs.url}/d", bytes, storage_options=gs.options | {"token": key})
    assert len(gs.server.tokens) == 1
    gs.server.tokens = []
    assert files[0][0] == files[0][0] == b"x"
    assert len(gs.server.tokens) == 1
    assert b"PRIVATE KEY" not in pickle.dumps(files)


def test_a_wrong_google_key_is_named_and_not_shown(gs, key, monkeypatch):
    for token, message in [
        (key | {"token_uri": key["token_uri"] + "-refused"}, "credentials are refused.*_grant"),
        (key | {"private_key": "hush"}, "neither a valid key"),
        ("hush", "neither a valid key"),
        ("ya29.hush", "does not accept the credentials"),
        ("anon", "access is denied"),
    ]:
        refusal(f"{gs.url}/d", gs.options | {"token": token}, message)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "hush")
    refusal(f"{gs.url}/d", gs.options, "names no valid key file")


def test_a_public_bucket_needs_no_google_credentials(gs, monkeypatch):
    gs.put("d/0", b"x")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gs.proxy.endpoint)
    assert contents(f"{gs.url}/d")[1] == [(b"x", "-1")]
    for name in ("_get_gcloud_sdk_credentials", "_get_gce_credentials"):
        monkeypatch.setattr(f"google.auth._default.{name}", lambda *_, **__: (None, None))
    assert contents(f"{gs.url}/d", {"endpoint_url": gs.proxy.endpoint})[1] == [(b"x", "-1")]
    gs.server.private = True
    monkeypatch.setattr(credentials, "_SECOND_SEARCH_SECONDS", 0)
    refusal(f"{gs.url}/d", {"endpoint_url": gs.proxy.endpoint}, "no credentials were found")


def test_azure_logins_are_taken_in_each_form(blobs, monkeypatch):
    blobs.put("d/0", b"x")
    expiry, endpoint = datetime.now(UTC) + timedelta(hours=1), blobs.options["endpoint_url"]
    sas = azure.generate_container_sas(ACCOUNT, blobs.name, KEY, permission="rl", expiry=expiry)
    text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}"
    url, there = f"abfss://{blobs.name}@{ACCOUNT}.dfs.core.windows.net/d", {"endpoint": endpoint}
    for name, value in [
        ("account_key", KEY),
        ("sas_token", f"?{sas}"),
        ("connection_string", text),
        ("connection_string", f"BlobEndpoint={endpoint};SharedAccessSignature={sas}"),
    ]:
        assert contents(url, there | {name: value})[1] == [(b"x", "-1")]
        with monkeypatch.context() as patch:
            patch.setenv(f"AZURE_STORAGE_{name.upper()}", value)
            assert contents(url, there)[1] == [(b"x", "-1")]
    assert contents(f"{blobs.url}/d", {"connection_string": text})[1] == [(b"x", "-1")]
    refusal(url, there | {"anon": True}, r"\(403")
    blobs.client.set_container_access_policy({}, public_access="container")
    assert contents(url, there | {"anon": True})[1] == [(b"x", "-1")]


def test_a_wrong_azure_key_is_named_and_not_shown(blobs):
    there = {"endpoint_url": blobs.options["endpoint_url"], "account_name": ACCOUNT}
    for options, message in [
        ({"account_key": WRONG_KEY}, "wrong"),
        ({"account_key": "hush!"}, "key is malformed"),
        ({"sas_token": "sv=2020-08-04&sr=c&sp=rl&se=2099-01-01&sig=hush"}, "wrong"),
        ({"connection_string": "hush"}, "connection string is malformed"),
        ({"connection_string": f"AccountName=other;AccountKey={WRONG_KEY}"}, "not for the account"),
        ({}, "needs an account key"),
    ]:
        refusal(f"{blobs.url}/d", there | options, message)
    refusal(f"{blobs.url}/d?sv=1&sig=hush", blobs.options, "holds a SAS token")


def test_folder_blobs_are_passed_over(blobs):
    for name in ("d", "d/a", "d/a/empty"):
        blobs.put(name, b"", metadata={"hdi_isfolder": "true"})
    blobs.put("d/a/0", b"x")
    assert contents(f"{blobs.url}/d", blobs.options) == (["a"], [(b"x", "0")])


def test_an_azure_token_is_for_the_tenant_that_the_store_names():
    asked = []

    def get_token(*_, tenant_id=None, **__):
        asked.append(tenant_id)
        return AccessToken(f"for {tenant_id}", int(time.time()) + 3600)

    tokens = az._SharedTokens(credentials.Credentials({}), SimpleNamespace(get_token=get_token), "")
    given = [tokens.get_token("scope", tenant_id=each).token for each in (None, "b", "b", None)]
    assert (given, asked) == (["for None", "for b", "for b", "for b"], [None, "b"])


def test_no_azure_credentials_are_named_and_the_reason_is_not_shown(monkeypatch):
    def get_token(*_, **__):
        raise ClientAuthenticationError("AADSTS700082: hush")

    monkeypatch.setattr(az, "DefaultAzureCredential", lambda: SimpleNamespace(get_token=get_token))
    monkeypatch.setattr(credentials, "_SECOND_SEARCH_SECONDS", 0)
    options = {"endpoint_url": f"https://127.0.0.1:{free_port()}/{ACCOUNT}"}
    refusal("az://c/d", options, r"no valid Azure credentials were found.*\(AADSTS700082\)")
