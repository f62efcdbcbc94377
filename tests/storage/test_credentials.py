"""Secrets reach workers and no pickle, and a provider is asked seldom and may fail."""

import copy
import io
import json
import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.request import urlopen

import cloudpickle
import pytest
import torch
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from botocore.credentials import RefreshableCredentials
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials as GoogleToken

import feedrate
import stores
from feedrate.errors import InputError, Outage
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.stores import az, credentials
from stores import HUSH, KINDS, reply
from support import linux_only

CONTENT = b"0123456789"


def in_worker(method, storages):
    """Whether a new process reads each of them."""
    arguments = (storages, [CONTENT] * len(storages))
    worker = multiprocessing.get_context(method).Process(target=stores.check_reads, args=arguments)
    worker.start()
    worker.join(100)
    return worker.exitcode == 0


def test_no_pickle_holds_a_secret_and_a_copy_still_reads(store):
    store.objects["l.csv"] = b"path,label\na,x\n"
    url = f"{store.url}/l.csv" + f"?sig={HUSH}" * (store.kind == "web")
    files = feedrate.FileDataset(url, bytes, storage_options=store.options, cache_size="1MB")
    assert files[0][0] == CONTENT
    torch.save({"dataset": files}, saved := io.BytesIO())
    shown = f"{files!r} {files} {list(files.samples)} {vars(files)}".encode()
    for written in (pickle.dumps(files), cloudpickle.dumps(files), saved.getvalue(), shown):
        assert HUSH.encode() not in written
    files = feedrate.FileDataset(url, bytes, storage_options=store.options)
    pickled, copied = pickle.dumps(files), copy.deepcopy(files)
    del files
    assert copied[0][0] == pickle.loads(pickled)[0][0] == CONTENT


def test_no_pickle_holds_a_secret_from_the_environment(start, monkeypatch):
    text = f"AccountName=account;AccountKey={HUSH};BlobEndpoint=http://127.0.0.1"
    for kind, variables in [
        ("s3", {"AWS_ACCESS_KEY_ID": HUSH, "AWS_SECRET_ACCESS_KEY": HUSH}),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "account", "AZURE_STORAGE_ACCOUNT_KEY": HUSH}),
        ("az", {"AZURE_STORAGE_CONNECTION_STRING": text}),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            storage = RemoteStorage(f"{kind}://b/d/", {"endpoint_url": start(kind).endpoint})
            assert storage.read("a") == CONTENT
            assert HUSH.encode() not in pickle.dumps(storage)


@linux_only
@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_worker_is_given_the_secrets(method, start):
    storages = [start(kind).open(retry_for=0) for kind in KINDS]
    assert stores.read_each(storages) == [CONTENT] * 4
    assert in_worker(method, storages)


@linux_only
def test_a_running_pool_is_given_the_secrets(start):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        storages = [start(kind).open(retry_for=0) for kind in KINDS]
        assert (
            stores.read_each(storages) == pool.apply(stores.read_each, [storages]) == [CONTENT] * 4
        )


@pytest.mark.slow
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, feedrate.DataLoader])
def test_a_loaders_spawned_workers_read_with_keys_from_the_options(loader, start):
    store = start("s3")
    decode = (lambda data: data) if loader is feedrate.DataLoader else bytes
    files = feedrate.FileDataset(store.url, decode, storage_options=store.options)
    batches = loader(files, 1, num_workers=1, multiprocessing_context="spawn", timeout=200)
    assert [data for (data,), _ in batches] == [CONTENT]


def test_another_program_uses_its_own_credentials_or_says_what_is_missing(start, monkeypatch):
    mocks = [start(kind) for kind in KINDS]
    storages = [each.open() for each in mocks]
    assert stores.read_each(storages) == [CONTENT] * 4
    pickled = pickle.dumps(storages)

    def no_default(*_):
        raise DefaultCredentialsError

    monkeypatch.setattr("google.auth.default", no_default)
    monkeypatch.setattr(credentials, "_by_id", {})
    refusals = stores.read_each(pickle.loads(pickled))
    for refusal, names in zip(
        refusals, ["key and secret", "token", "account_key", "headers"], strict=True
    ):
        assert refusal.startswith(
            f"Outage: this copy of the dataset was pickled without its {names}"
        )
    assert all(request.login for each in mocks for request in each.requests)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "theirs")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "theirs")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "AAAA")
    monkeypatch.setattr("google.auth.default", lambda _: (GoogleToken("theirs"), None))
    assert stores.read_each(pickle.loads(pickled)[:3]) == [CONTENT] * 3


@pytest.fixture(params=KINDS[:3])
def issuer(request, start, serve, certificate, monkeypatch):
    """A store whose tokens come from a service on loopback, last an hour and are numbered.

    `issuer.hours` moves the clock on, and the next `issuer.failures` requests for a token fail.
    """
    issuer = SimpleNamespace(issued=0, failures=0, hours=0, kind=request.param)

    def now():
        return time.time() + 3600 * issuer.hours

    def answer(_):
        if issuer.failures:
            issuer.failures -= 1
            return reply(body=b"null")
        issuer.issued += 1
        return reply(body=json.dumps([f"token{issuer.issued}", now() + 3600]).encode())

    def fetch():
        with urlopen(service) as response:
            return json.load(response)

    def for_s3(_):
        if token := fetch():
            expiry = datetime.fromtimestamp(token[1], UTC)
            return RefreshableCredentials(token[0], HUSH, HUSH, expiry, None, "test")
        return None

    def for_gs(_):
        if not (token := fetch()):
            raise DefaultCredentialsError
        expiry = datetime.fromtimestamp(token[1], UTC).replace(tzinfo=None)
        return GoogleToken(token[0], expiry=expiry), None

    def for_az(*_, **__):
        if not (token := fetch()):
            raise ClientAuthenticationError("none")
        return AccessToken(token[0], int(token[1]))

    service, clock = serve(answer), SimpleNamespace(**{**vars(time), "time": now})
    monkeypatch.setattr("botocore.credentials.CredentialResolver.load_credentials", for_s3)
    monkeypatch.setattr("google.auth.default", for_gs)
    monkeypatch.setattr(az, "DefaultAzureCredential", lambda: SimpleNamespace(get_token=for_az))
    monkeypatch.setattr(credentials, "time", clock)
    monkeypatch.setattr("azure.core.pipeline.policies._authentication.time", clock)
    monkeypatch.setattr(credentials, "_BACKOFF_SECONDS", 0.01)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate.path)
    issuer.store = start(issuer.kind, certificate.context)
    options = {"endpoint_url": issuer.store.endpoint}
    issuer.open = lambda **more: RemoteStorage(f"{issuer.store.url}/", options | more)
    return issuer


@linux_only
def test_one_token_serves_all_threads_and_the_workers_of_every_epoch(issuer):
    storage = issuer.open()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(storage.read, "a" * 8)) == {CONTENT}
    for issuer.hours, tokens in [(0, 1), (1, 2), (1.5, 2)]:
        assert in_worker("fork", [storage])
        assert issuer.issued == tokens
        assert f"token{tokens}" in issuer.store.requests[-1].login
    assert (storage.read("a"), issuer.issued) == (CONTENT, 2)
    assert b"token2" not in pickle.dumps(storage)


def test_a_moment_without_credentials_is_retried_and_nothing_goes_unsigned(issuer):
    storage = issuer.open()
    assert storage.read("a") == CONTENT
    issuer.hours, issuer.failures = 0.95, 1  # It is due for renewal, and still valid.
    assert (storage.read("a"), issuer.failures, storage.counters.read().retries) == (CONTENT, 0, 0)
    issuer.hours, issuer.failures = 2, 2
    assert (storage.read("a"), issuer.failures, issuer.issued) == (CONTENT, 0, 2)
    storage = issuer.open(retry_for=0)
    storage.read("a")
    issuer.hours, issuer.failures = 4, 100
    with pytest.raises(Outage, match="cannot renew the credentials"):
        storage.read("a")
    assert all(request.login for request in issuer.store.requests)


def test_a_private_bucket_opens_although_the_first_search_found_nothing(issuer):
    issuer.failures = 3
    assert issuer.open().read("a") == CONTENT


@pytest.mark.parametrize("issuer", ["s3"], indirect=True)
def test_a_private_object_in_a_public_bucket_is_signed_for_its_region(issuer):
    issuer.failures, public = 1, reply(body=issuer.store.listing(0))
    issuer.store.tamper = lambda request, _: public if request.is_listing else None
    storage = issuer.open(region="eu-west-1")
    assert (storage.entries(), storage.read("a")) == (([], ["a"]), CONTENT)
    assert "/eu-west-1/s3/" in issuer.store.requests[-1].login


@pytest.mark.slow
def test_a_containers_credentials_are_waited_for_and_reach_a_spawned_worker(
    start, serve, monkeypatch
):
    """With botocore's own provider."""
    statuses, expiry = [], datetime.fromtimestamp(time.time() + 3600, UTC).isoformat()
    keys = {"AccessKeyId": "a", "SecretAccessKey": HUSH, "Token": HUSH, "Expiration": expiry}

    def answer(_):
        statuses.append(429 if len(statuses) < 3 else 200)
        return reply(statuses[-1], json.dumps(keys).encode())

    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", serve(answer))
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    storage = RemoteStorage("s3://b/d/", {"endpoint_url": start("s3").endpoint})
    assert storage.read("a") == CONTENT
    assert in_worker("spawn", [storage])
    assert statuses == [429, 429, 429, 200]


def test_a_mistake_in_a_profile_is_an_error_at_once(start, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\nrole_arn = x\nsource_profile = absent\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    store = start("s3")
    with pytest.raises(InputError, match=r"cannot get credentials: .*absent"):
        RemoteStorage("s3://b/d/", {"endpoint_url": store.endpoint}).size("a")
    assert not store.requests
