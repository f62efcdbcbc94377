"""The way to a store: certificates, proxies, redirects and the spelling of a path."""

import base64
import contextlib
import select
import socket
from urllib.parse import quote, urlsplit

import pytest

from feedrate.errors import InputError, RunError
from feedrate.storage.location import open_location
from feedrate.storage.remote import RemoteStorage
from stores import KINDS, reply


@pytest.mark.parametrize("kind", KINDS)
def test_requests_ca_bundle_is_trusted(kind, start, certificate, monkeypatch):
    store = start(kind, certificate.context)
    with pytest.raises(InputError, match=r"certificate (verify )?fail"):
        store.open().size("a")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate.path)
    assert store.open().read("a") == b"0123456789"
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/absent.pem")
    with pytest.raises((InputError, RunError), match=r"/absent\.pem|No such file"):
        store.open(retry_for=0).size("a")


@pytest.mark.parametrize("kind", ["gs", "az"])
def test_a_host_that_does_not_resolve_is_named(kind, start, monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "in any language")

    store = start(kind)
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(RunError, match="no such host"):
        store.open(retry_for=0).size("a")


def proxy_to(store, logins, password="other"):
    """A proxy's answer: it serves a plain request itself, and tunnels only to the store."""

    def answer(handler):
        logins.append(handler.headers.get("Proxy-Authorization"))
        if logins[-1] != f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}":
            return reply(407)
        if handler.command != "CONNECT":
            assert handler.path.startswith(store.endpoint)
            return store.answer(handler)
        near, handler.close_connection = handler.connection, True
        with socket.create_connection(("127.0.0.1", urlsplit(store.endpoint).port)) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if ready is near else near).sendall(data)
        return None

    return answer


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
@pytest.mark.parametrize(
    ("kind", "to_proxy", "to_store"),
    [
        *((kind, "https", "https") for kind in KINDS),
        ("web", "https", "http"),
        ("web", "http", "https"),
        ("web", "http", "http"),
    ],
)
def test_a_proxy_is_spoken_to_as_its_scheme_says(
    kind, to_proxy, to_store, start, serve, certificate, monkeypatch
):
    tls = {"https": certificate.context, "http": None}
    store, logins = start(kind, tls[to_store]), []
    password = "hush@€" if kind == "web" else "hush@"  # The SDKs take only ASCII.
    proxy = serve(proxy_to(store, logins, password), tls[to_proxy])
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate.path)
    monkeypatch.setenv(f"{to_store.upper()}_PROXY", proxy.replace("//", f"//me:{quote(password)}@"))
    storage = store.open()
    assert [storage.read("a") for _ in range(5)] == [b"0123456789"] * 5
    assert logins
    assert to_store == "http" or len(logins) <= 2  # A tunnel is kept. S3 has one more for botocore.


def test_a_bad_proxy_is_named_and_its_password_is_not(start, serve, certificate, monkeypatch):
    store, logins = start("web", certificate.context), []
    plain, secure = (serve(proxy_to(store, logins), tls) for tls in (None, certificate.context))
    for proxy, message in [
        (secure, "or the proxy's, fails"),
        (plain.replace("http", "socks5"), "HTTPS_PROXY must be an http"),
        (plain + "x", "HTTPS_PROXY must be an http"),
        (plain.replace("http", "https"), "through the proxy"),
        (plain, "through the proxy.*407"),
    ]:
        assert not logins
        monkeypatch.setenv("HTTPS_PROXY", proxy.replace("//", "//me:hush@"))
        with pytest.raises((InputError, RunError), match=message) as caught:
            store.open(retry_for=0, timeout=1).size("a")
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "key", "sent"),
    [
        ("/refs%2Fpr%2f1/split=a+b/s.tar", None, "/refs%2Fpr%2f1/split=a+b/s.tar"),
        ("/o/x%2Fs.tar?sig=a%2Fb", None, "/o/x%2Fs.tar?sig=a%2Fb"),
        ("/o/x%2Fs-{0..1}.tar", "x%2Fs-1.tar", "/o/x%2Fs-1.tar"),
        ("/a%2Fb/100% é/l.csv", "50%2F#.jpg", "/a%2Fb/100%25%20%C3%A9/50%252F%23.jpg"),
        ("/a%2Fb/lists/l.csv", "../x/0.jpg", "/a%2Fb/x/0.jpg"),
    ],
)
def test_an_address_is_sent_as_it_was_typed(typed, key, sent, serve):
    asked = []
    storage, name = open_location(serve(lambda r: asked.append(r.path) or reply(body=b"x")) + typed)
    assert storage.read(key or name) == b"x"
    assert asked[-1] == sent


def test_a_shards_redirect_is_followed_once_until_it_expires(start, serve):
    store, ticket, redirects = start("web"), "1", []

    def hub(handler):
        redirects.append(handler.path)
        return reply(302, location=f"{store.endpoint}/b/d/a?sig=%2F{ticket}")

    def signed(request, _):
        assert not request.login
        valid = request.target.endswith(f"?sig=%2F{ticket}")
        return store._object("a", request.range) if valid else reply(403)

    store.tamper = signed
    storage = RemoteStorage(f"{serve(hub)}/", store.options)
    storage.size("a")
    for ticket in "12":  # noqa: B007
        redirects.clear()
        assert [next(storage.read_ranges([("a", i, 1)])) for i in (1, 2, 3)] == [b"1", b"2", b"3"]
        assert len(redirects) == 1


@pytest.mark.parametrize("location", ["http://me:hush@127.0.0.1/a", "http://127.0.0.1:hush/a"])
def test_a_bad_redirect_is_not_shown(location, serve):
    with pytest.raises(InputError, match="redirects to a malformed address") as caught:
        open_location(serve(lambda _: reply(302, location=location)) + "/a")
    assert "hush" not in str(caught.value)
