import contextlib
import os

import pytest

import stores
from feedrate.storage.remote import RemoteStorage


@pytest.fixture(autouse=True)
def no_logins(monkeypatch):
    """Nothing of the user's is found, and no metadata service is asked."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR")) or (
            name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
        ):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return stores.write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def serve():
    """`stores.answering`, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda answer, tls=None: stack.enter_context(stores.answering(answer, tls))


@pytest.fixture
def start(serve):
    """Starts a `MockStore` that holds the object `a`. Its `open(**options)` gives a storage."""

    def start(kind, tls=None):
        store = stores.MockStore(kind)
        store.endpoint, store.objects["a"] = serve(store.answer, tls), b"0123456789"
        store.open = lambda **more: RemoteStorage(f"{store.url}/", store.options | more)
        return store

    return start


@pytest.fixture(params=stores.KINDS)
def store(request, start):
    return start(request.param)
