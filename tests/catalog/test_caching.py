import functools
import http.server
import os
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

import feedrate
import layouts
from feedrate.catalog import caching, sources
from feedrate.errors import InputError
from layouts import tar, write


@pytest.fixture
def opened(monkeypatch):
    """The targets, and whether the source was read for them."""
    monkeypatch.setattr(caching, "MIN_SAMPLES", 1)
    mount(monkeypatch, "ext4")
    readings, read = [], sources._read
    monkeypatch.setattr(sources, "_read", lambda source: readings.append(1) or read(source))

    def opened(source, **options):
        time.sleep(0.06)
        readings.clear()
        return feedrate.ImageDataset(source, **options).targets, bool(readings)

    return opened


def mount(monkeypatch, kind):
    root = SimpleNamespace(mountpoint=os.path.abspath(os.sep), fstype=kind)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [root])


def test_folders_are_cached_until_they_change(tmp_path, opened, cache):
    write(tmp_path, {"a/0.jpg": "", "c/deep/0.jpg": ""})
    assert [opened(tmp_path), opened(tmp_path)] == [([0, 1], True), ([0, 1], False)]
    assert opened(tmp_path, rescan=True) == ([0, 1], True)
    write(tmp_path, {"c/deep/1.jpg": ""})
    assert [opened(tmp_path), opened(tmp_path)] == [([0, 1, 1], True), ([0, 1, 1], False)]
    (tmp_path / "b").mkdir()
    assert opened(tmp_path) == ([0, 2, 2], True)
    (file,) = (cache / "catalogs").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert opened(tmp_path) == ([0, 2, 2], True)


def test_a_manifest_is_cached_until_it_or_its_files_change(tmp_path, opened):
    manifest = write(
        tmp_path, {"lists/m.csv": "0.jpg,1\n1.jpg,2", "images/0.jpg": "", "images/1.jpg": ""}
    )
    assert [opened(manifest), opened(manifest)] == [([1, 2], True), ([1, 2], False)]
    before = manifest.stat()
    manifest.write_text("0.jpg,1\n1.jpg,3")
    os.utime(manifest, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(manifest) == ([1, 3], True)
    (tmp_path / "images/0.jpg").unlink()
    with pytest.raises(InputError, match="missing"):
        opened(manifest)


def test_an_edited_label_file_is_seen(tmp_path, opened):
    layouts.write_yolo(tmp_path, [[("a", [0, 0, 8, 8])]], ["a", "b"])
    assert [opened(tmp_path), opened(tmp_path)] == [([[1]], True), ([[1]], False)]
    (tmp_path / "labels/train/0.txt").write_text("1 .5 .5 .1 .1")
    assert opened(tmp_path) == ([[2]], True)


@pytest.mark.parametrize("kind", ["fuse.gcsfuse", "exfat"])
def test_folders_are_not_cached_where_they_may_keep_no_times(tmp_path, opened, monkeypatch, kind):
    mount(monkeypatch, kind)
    write(tmp_path, {"a/0.jpg": ""})
    assert [opened(tmp_path), opened(tmp_path)] == [([0], True)] * 2


def test_shards_are_not_cached_from_a_server_that_gives_no_version(tmp_path):
    class Unversioned(http.server.SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)

        def do_GET(self):
            data = (tmp_path / "s.tar").read_bytes()
            first, last = map(
                int, self.headers.get("Range", f"=0-{len(data) - 1}").partition("=")[2].split("-")
            )
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", last + 1 - first)
            self.end_headers()
            self.wfile.write(data[first : last + 1])

    handler = functools.partial(Unversioned, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for label in (1, 2):
            write(tmp_path, {"s.tar": tar({"0.jpg": "", "0.cls": str(label)})})
            url = f"http://127.0.0.1:{server.server_port}/s.tar"
            assert feedrate.ImageDataset(url).targets == [label]
        server.shutdown()
