"""http:// and https:// sources."""

import contextlib
import functools
import http.server
import threading
from pathlib import Path

import pytest

import feedrate
from feedrate.bench.result import Link
from feedrate.bench.runner.s3.link import open_link
from feedrate.errors import InputError
from stores import write_certificate
from support import write_classes


class Files(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("Authorization")))
        if self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", self.server.elsewhere + self.path.removeprefix("/moved"))
            self.end_headers()
        elif self.path.startswith("/private/"):
            self.send_error(401)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, context=None):
    handler = functools.partial(Files, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.seen, server.handle_error = [], lambda *_: None
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path):
    write_classes(tmp_path / "site", ("a #1", "é"), each=1)
    (tmp_path / "site/list.csv").write_text("path,label\na #1/0.jpg,x\né/0.jpg,y", "utf-8")
    return tmp_path / "site"


def contents(source, **options):
    return list(feedrate.FileDataset(source, bytes, storage_options=options))


def test_a_manifest_over_tls(site, tmp_path):
    certificate = write_certificate(tmp_path)
    with serving(site, certificate.context) as server:
        trusting = contents(f"{server.url}/list.csv", verify=Path(certificate.path))
        assert trusting == contents(site / "list.csv")
        with pytest.raises(InputError, match="certificate fails"):
            contents(f"{server.url}/list.csv")


def test_tokens_go_to_their_own_host_alone_and_are_not_shown(site):
    with serving(site) as first, serving(site) as second:
        first.elsewhere, login = second.url, {"headers": {"Authorization": "Bearer hush"}}
        url = f"{first.url}/moved/list.csv?token=hush"
        files = feedrate.FileDataset(url, bytes, storage_options=login)
        assert list(files) == contents(site / "list.csv")
        assert {(p.partition("?")[2], sent) for p, sent in first.seen} == {
            ("token=hush", "Bearer hush")
        }
        assert {sent for _, sent in second.seen} == {None}
        assert "hush" not in f"{files} {list(files.samples)}"


def test_a_pack_needs_ranges(site, tmp_path):
    feedrate.pack(site / "list.csv", site / "pack", progress=False)
    files = {path.name: str(path) for path in (site / "pack").iterdir()}
    with open_link(Link(), files) as link:
        assert contents(f"{link.endpoint}/pack/") == contents(site / "pack")
    with serving(site) as server, pytest.raises(OSError, match="does not serve ranges"):
        contents(f"{server.url}/pack")


def test_mistakes_are_named(site):
    with serving(site) as server:
        for url, message in [
            (f"{server.url}/é", "lists no folders"),
            (f"{server.url}/private/list.csv", "401"),
            (server.url.replace("//", "//me:hush@"), "holds a login"),
        ]:
            with pytest.raises(InputError, match=message) as refusal:
                contents(url)
            assert "hush" not in str(refusal.value)


def test_a_proxy_from_the_environment_is_used(site, bucket, monkeypatch):
    """The bucket's proxy passes a request on to the S3 server, whatever host it names."""
    monkeypatch.setenv("http_proxy", bucket.proxy.endpoint)
    monkeypatch.setenv("no_proxy", "")
    with serving(site) as server, pytest.raises(InputError):
        contents(f"{server.url}/list.csv")
    assert not server.seen
    assert bucket.proxy.requests[0].startswith(f"GET {server.url}/list.csv ")
