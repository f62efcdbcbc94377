"""Every store's replies are read as HTTP says, and a listing is whole or an error."""

import gzip
import os
import time
import zlib
from email.utils import formatdate
from types import SimpleNamespace

import pyarrow as pa
import pytest

import feedrate
from feedrate.errors import InputError, Outage, RunError
from feedrate.storage import request_pool
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.stores.replies import failure
from stores import KINDS, reply

TEXT = b"".join(b"%d," % number for number in range(3000))
listing_stores = pytest.mark.parametrize("store", KINDS[:3], indirect=True)


def part(storage, start, size, key="a"):
    return next(storage.read_ranges([(key, start, size)]))


def test_a_part_must_be_the_one_that_was_asked_for(store):
    storage = store.open(retry_for=0)
    assert part(storage, 2, 3) == b"234"
    for status, served, message in [
        (206, "bytes 5-7/10", "bytes 5 to 7, but 3 from 2 were expected"),
        (206, "bytes 2-3/10", "bytes 2 to 3, but 3 from 2 were expected"),
        (206, "", "without a valid Content-Range"),
        (206, "bytes 2-4/11", "it has changed"),
        (416, "bytes */1", "it has changed"),
        (200, "", "does not serve ranges"),
    ]:
        wrong = reply(status, b"567", content_range=served, etag="1", x_goog_generation="1")
        store.tamper = lambda *_, wrong=wrong: wrong
        with pytest.raises(OSError, match=message):
            part(storage, 2, 3)
    longer = reply(206, b"23456", content_range="bytes 2-6/*", etag="1", x_goog_generation="1")
    store.tamper = lambda *_: longer
    assert part(storage, 2, 3) == b"234"


def test_an_object_is_decoded_as_its_content_encoding_says(store):
    stored = {
        "gzip": gzip.compress(TEXT),
        "deflate": zlib.compress(TEXT),
        "br": pa.compress(TEXT, "brotli", asbytes=True),
        "ZSTD": pa.compress(TEXT, "zstd", asbytes=True),
        "br, gzip": gzip.compress(pa.compress(TEXT, "brotli", asbytes=True)),
        "gzip,aws-chunked": gzip.compress(TEXT),
        "UTF-8": TEXT,
    }
    storage = store.open()
    for number, (encoding, body) in enumerate(stored.items()):
        key = str(number)
        store.objects[key], store.encodings[key] = body, encoding
        assert storage.read(key) == TEXT
        assert list(storage.read_ranges([(key, 0, len(body))] * 2)) == [TEXT] * 2
        assert part(storage, 0, 12, key) == TEXT[:12]
    store.objects |= {"x.gz": stored["gzip"], "cut": stored["gzip"][:-9]}
    store.encodings |= dict.fromkeys(("x.gz", "cut", "a"), "gzip")
    assert storage.read("x.gz") == stored["gzip"]
    for key in ("cut", "a"):
        with pytest.raises(OSError, match="says gzip, but it does not decode"):
            storage.read(key)
    for read_in_parts in (lambda: part(storage, 5, 5, "0"), lambda: storage.open("0").read()):
        with pytest.raises(OSError, match="gzip, so it cannot be read in parts"):
            read_in_parts()


def test_an_encoded_manifest_and_its_samples_are_read_and_cached(start, tmp_path):
    store = start("s3")
    store.objects |= {"b": gzip.compress(TEXT), "l.csv": gzip.compress(b"path,label\na,x\nb,y\n")}
    store.encodings = dict.fromkeys(("b", "l.csv"), "gzip")
    for hits in (0, 2):
        url, options = f"{store.url}/l.csv", store.options
        files = feedrate.FileDataset(url, bytes, storage_options=options, cache_dir=tmp_path)
        assert list(files) == [(b"0123456789", 0), (TEXT, 1)]
        assert files.traffic.hits == hits


@pytest.fixture
def clock(monkeypatch):
    """For the retries, time passes only in a sleep."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(request_pool, "time", clock)
    return clock


def test_nothing_is_asked_until_retry_after_has_passed(store, clock, caplog):
    def refuse(seconds):
        until, asked = clock.now + seconds, []
        busy = reply(429, retry_after=str(seconds))
        store.tamper = lambda *_: asked.append(clock.now) or (busy if clock.now < until else None)
        return until, asked

    storage = store.open()
    for _ in ("at the first contact, which is a HEAD", "for a sample"):
        until, asked = refuse(60)
        assert storage.read("a") == b"0123456789"
        assert until <= asked[1] < until + 1
    until, asked = refuse(90)
    for _ in range(2):
        with pytest.raises(Outage, match=r"429.* asks for a pause of .* raise retry_for"):
            storage.read("a")
    assert (len(asked), caplog.text.count("asks for a pause")) == (1, 3)
    clock.now = until
    assert storage.read("a") == b"0123456789"


def test_retry_after_may_be_a_date_or_nonsense():
    def seconds(text):
        return failure(503, "", {"retry-after": text}).retry_after

    assert 3000 < seconds(formatdate(time.time() + 3600, usegmt=True)) <= 3600
    assert [seconds(text) for text in ("7", "-1", "soon", formatdate(0))] == [7, 0, 0, 0]


@listing_stores
def test_a_listing_is_whole_or_an_error(store):
    store.objects |= dict.fromkeys("bcde", b"x")
    storage, second = store.open(retry_for=0), store.listing(2)
    unparsed = r"not a listing|not XML|no whole reply|\(500\)"  # botocore calls it a 500.
    for body, message in [
        (second[: len(second) // 2], unparsed),
        (b"", unparsed),
        (b"{}", unparsed),
        (b"<html><body>Please log in</body></html>", "not a listing"),
        (store.listing(0), "repeats a page"),
        (second.replace(b"d/c", b"e/c"), "objects of another folder"),
    ]:
        wrong = reply(body=body, content_type="text/xml")
        store.tamper = lambda request, _, wrong=wrong: wrong if request.page == "2" else None
        with pytest.raises(
            (InputError, RunError), match=f"cannot list {store.url}/: .*({message})"
        ):
            storage.entries()
    store.tamper = lambda *_: None
    assert storage.entries() == ([], list("abcde"))


@listing_stores
def test_a_denial_is_reported_once(store):
    store.tamper = lambda *_: reply(403)
    with pytest.raises(InputError, match=r"cannot list .*\(403") as caught:
        feedrate.FileDataset(store.url, bytes, storage_options=store.options)
    assert str(caught.value).count("(403") == 1


def test_a_truncated_listing_without_a_token_is_an_error(start):
    store = start("s3")
    page = store.listing(0).replace(b"false", b"true")
    store.tamper = lambda *_: reply(body=page)
    with pytest.raises(InputError, match="ends the listing early"):
        store.open().entries()


@pytest.mark.skipif("FEEDRATE_TEST_MINIO" in os.environ, reason="MinIO refuses such names")
def test_a_doubled_slash_hides_no_object_in_silence(bucket, caplog):
    bucket.put({"d/a/1": b"x", "d/a//2": b"x", "d//3": b"x"})
    storage = RemoteStorage(f"{bucket.url}/d/", {})
    assert sorted(storage.walk("a")) == sorted(storage.walk()) == ["a//2", "a/1"]
    assert f"under {bucket.url}/d//." in caplog.text
    assert list(RemoteStorage(f"{bucket.url}/d//", {}).walk()) == ["3"]
