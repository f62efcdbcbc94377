import json
import time
import urllib.request

import pytest

from feedrate.bench.result import Link
from feedrate.bench.runner.s3.link import open_link
from stores import Server
from support import QUICK, feedrate, write_classes

FEW = [*QUICK, "--samples", 100, "--runs", 1]


def test_the_link_delays_limits_and_counts(tmp_path):
    (tmp_path / "file").write_bytes(content := bytes(range(250)) * 1200)
    with open_link(Link(0.1, 1_000_000), {"k": str(tmp_path / "file")}) as link:
        started = time.monotonic()
        assert urllib.request.urlopen(f"{link.endpoint}/b/k").read() == content
        # A lower bound, which no slow machine can break: two round trips, and the transfer.
        assert time.monotonic() - started > 0.2 + 0.29
        counts = link.counts()
    assert (counts.requests, 300_000 < counts.size_bytes < 301_000) == (1, True)


def test_our_server_satisfies_botocore(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    keys = [f"a/{i:04}" for i in range(1005)] + ["b & c/é", "top"]
    with open_link(Link(), dict.fromkeys(keys, str(tmp_path / "file"))) as link:
        server = Server(tmp_path)
        server.port = int(link.endpoint.rpartition(":")[2])
        client = server.client()
        for operation in ("list_objects", "list_objects_v2"):
            pages = client.get_paginator(operation).paginate
            assert list(pages(Bucket="b").search("Contents[].Key")) == keys
            folders = pages(Bucket="b", Delimiter="/", PaginationConfig={"PageSize": 1})
            assert list(folders.search("CommonPrefixes[].Prefix")) == ["a/", "b & c/", None]
        for asked, part in (("2-3", b"23"), ("8-99", b"89"), ("7-", b"789"), ("-1", b"9")):
            found = client.get_object(Bucket="b", Key="b & c/é", Range=f"bytes={asked}")
            assert found["Body"].read() == part
        with pytest.raises(client.exceptions.NoSuchKey):
            client.get_object(Bucket="b", Key="absent")


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sweep_reports_each_link(tmp_path):
    files = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
    done = feedrate("bench", "--loaders", "feedrate,torch", "--latency", "0,150ms", *FEW, *files)
    assert done.returncode == 0, done.stdout + done.stderr
    near, far, stock = json.loads((tmp_path / "out.json").read_text())["results"][2:]
    assert (stock["loader"], stock["status"]) == ("torch", "unsupported")
    assert [each["link"]["latency_seconds"] for each in (near, far)] == [0, 0.15]
    timing = far["runs"][0]["timing"]
    assert [each["requests"] for each in timing["transfers"]] == [1, 100, 100]
    assert len(far["local_runs"]) == 1
    assert "150 ms away" in done.stdout
    assert 'id="remote-2"' in (tmp_path / "out.html").read_text()


@pytest.mark.slow
def test_a_users_bucket_is_read_from_and_left_as_it_was(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{bucket.server.port}")
    url, out = bucket.upload(write_classes(tmp_path / "images")), tmp_path / "out.json"
    before, options = bucket.keys(), ["--loaders", "feedrate-packed", *FEW, "--json", out]
    done = feedrate("bench", url, "--bucket", url, "--epochs", 1, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(out.read_text())["results"][1]["runs"][0]["timing"]["transfers"][1][
        "requests"
    ]
    assert bucket.keys() == before
    assert "not-a-real-secret" not in out.read_text()
    assert "prefix to write under" in feedrate("bench", "--bucket", bucket.url).stderr
