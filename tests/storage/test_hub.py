"""hf:// against a Hub on loopback. Nothing here has run against the real one."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import traceback

import pytest
import torch.distributed as dist

import feedrate
from feedrate.errors import InputError, Outage, RunError
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.stores import credentials
from hf_hub import NAME, SIGNATURE, TOKEN, URL
from layouts import tar
from stores import read_each, reply
from support import write_classes


def contents(source, **options):
    files = feedrate.FileDataset(source, bytes, **options)
    return files.classes, list(files)


def shards(count=3, each=8):
    return {
        f"part-{n}.tar": tar({f"{n}{i}.bin": bytes([n, i]) * 40_000 for i in range(each)})
        for n in range(count)
    }


def part(storage, key="a.bin"):
    (data,) = storage.read_ranges([(key, 2, 3)])
    return data


@pytest.fixture
def storage(hub):
    hub.push({"a.bin": b"0123456789", "b.bin": b"abcdefghij", "rows.csv": b"0123456789"})
    return lambda **options: RemoteStorage(URL, options)


@pytest.mark.slow
def test_the_mock_is_a_hub_to_huggingface_hub(hub, tmp_path):
    commit = hub.push({"d/a b.bin": b"large", "d/e/f.csv": b"small", "README.md": b"card"})
    hub.page_size, hub.access = 2, "gated"
    script = f"""if True:
        import huggingface_hub as hf, pytest
        from huggingface_hub import constants, errors
        assert constants.ENDPOINT == {hub.endpoint!r}
        kind = dict(repo_type="dataset", token={TOKEN!r})
        info = hf.dataset_info({NAME!r}, revision="main", expand=["sha", "gated"])
        assert (info.sha, info.gated) == ({commit!r}, "manual")
        tree = hf.list_repo_tree({NAME!r}, "d", recursive=True, **kind)
        assert [each.path for each in tree] == ["d/a b.bin", "d/e", "d/e/f.csv"]
        for name, content in [("d/a b.bin", "large"), ("d/e/f.csv", "small")]:
            assert open(hf.hf_hub_download({NAME!r}, name, **kind)).read() == content
        with pytest.raises(errors.GatedRepoError):
            hf.auth_check({NAME!r}, repo_type="dataset")
        with pytest.raises(errors.RevisionNotFoundError):
            hf.dataset_info({NAME!r}, revision="other")
        with pytest.raises(errors.RemoteEntryNotFoundError):
            list(hf.list_repo_tree({NAME!r}, "none", **kind))
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_sources_read_as_from_a_disk(hub, tmp_path):
    images = write_classes(tmp_path / "data/train", ("a #1 100%", "café?+@x"), each=3)
    feedrate.pack(images, tmp_path / "data/p", progress=False)
    (tmp_path / "data/list.csv").write_text("path,label\ntrain/café?+@x/1.jpg,x\n")
    (tmp_path / "data/tars").mkdir()
    for name, content in shards(2, 2).items():
        (tmp_path / "data/tars" / name).write_bytes(content)
    url, hub.page_size = hub.upload(tmp_path / "data", "my sets/"), 2
    for name in ("train", "p/", "list.csv", "tars", "tars/part-{0..1}.tar", "tars/*-1.tar"):
        assert contents(f"{url}/{name}") == contents(f"{tmp_path}/data/{name}")


def test_a_revision_is_pinned_at_opening(hub):
    first = hub.push({"d/0.bin": b"old"})
    hub.push({"d/0.bin": b"converted"}, "refs/convert/parquet")
    hub.push({"d/0.bin": b"topic"}, "my/topic")
    before = feedrate.FileDataset(f"{URL}/d", bytes)
    hub.push({"d/0.bin": b"new"})
    assert before.root == f"{URL}@{first}/d"
    assert before[0][0] == pickle.loads(pickle.dumps(before))[0][0] == b"old"
    for revision, content in [
        ("", b"new"),
        (f"@{first}", b"old"),
        ("@refs/convert/parquet", b"converted"),
        ("@my%2Ftopic", b"topic"),
    ]:
        assert contents(f"{URL}{revision}/d")[1] == [(content, -1)]
    assert contents("hf://datasets/former/set/d")[1] == [(b"new", -1)]


def test_all_ranks_take_the_commit_that_the_first_found(hub, monkeypatch):
    served = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(served.port), "WORLD_SIZE": "2"}
    for name, value in (launcher | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).items():
        monkeypatch.setenv(name, value)
    for rank, content in enumerate([b"old", b"new"]):
        monkeypatch.setenv("RANK", str(rank))
        hub.push({"0.bin": content})
        assert contents(URL)[1] == [(b"old", -1)]


def test_a_new_commit_keeps_what_is_cached_of_unchanged_files(hub, tmp_path):
    hub.push(shards(2))
    contents(URL, cache_dir=tmp_path, extensions="bin")
    hub.push({"README.md": b"A card."})
    hub.downloads.clear()
    assert len(contents(URL, cache_dir=tmp_path, extensions="bin")[1]) == 16
    assert not hub.downloads


def test_a_file_is_resolved_once_for_all_workers_epochs_and_ranks(hub):
    hub.push(shards())
    contents(URL)  # The shards' members are saved, so only workers will resolve them.
    hub.expire()
    ranks = [feedrate.FileDataset(URL, len) for _ in range(2)]
    for _ in range(2):
        hub.resolves.clear()
        for files in ranks * 2:
            loader = feedrate.DataLoader(files, 2, shuffle=True, num_workers=2)
            assert sum(sizes.sum() for sizes, _ in loader) == 24 * 80_000
        assert sorted(hub.resolves) == ["part-0.tar", "part-1.tar", "part-2.tar"]
        hub.expire()


def test_a_file_that_the_hub_serves_itself_is_fetched_once(hub, storage):
    opened = storage()
    assert [part(opened, "rows.csv") for _ in range(5)] == [b"234"] * 5
    assert opened.read("rows.csv") == b"0123456789"
    assert [each.method for each in hub.requests if "rows.csv" in each.path].count("GET") == 1


def test_a_url_that_never_works_is_an_error_without_its_signature(hub, storage):
    hub.tamper = lambda _, sent: hub.expire() if sent.status == 302 else None
    with pytest.raises(PermissionError, match=f"{hub.cdn} answers 403") as refusal:
        part(storage())
    assert len(hub.resolves) == 3
    assert SIGNATURE not in "".join(traceback.format_exception(refusal.value))


def test_the_token_goes_only_to_the_hub(hub, storage, monkeypatch):
    def elsewhere(_, sent):
        if "link" in sent.headers:
            sent.headers["link"] = sent.headers["link"].replace(hub.endpoint, hub.cdn)

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.access, hub.page_size, hub.tamper = "private", 1, elsewhere
    opened = storage()
    assert opened.entries() == ([], ["a.bin", "b.bin", "rows.csv"])
    assert part(opened) == part(opened, "rows.csv") == b"234"
    assert {each.token for each in hub.requests} == {TOKEN}
    assert [each.token for each in hub.downloads] == [""]
    hub.tamper = lambda *_: reply(307, location=f"{hub.cdn}/api")
    with pytest.raises(InputError, match="redirects to another host"):
        storage()
    assert len(hub.downloads) == 1


def test_a_token_is_found_as_huggingface_hub_finds_it(hub, storage, monkeypatch):
    def sent(**options):
        storage(**options)
        return hub.requests[-1].token

    assert sent() == ""
    with open(os.path.join(os.environ["HF_HOME"], "token"), "w") as file:
        file.write(f"{TOKEN}\n")
    assert (sent(), sent(token=False), sent(anon=True)) == (TOKEN, "", "")
    assert sent(token=" hf_stranger\n") == "hf_stranger"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert (sent(), sent(token=True)) == ("", TOKEN)


def test_a_replaced_token_is_taken_up(hub, storage, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    opened, hub.tokens = storage(), {"hf_newer": True}
    with pytest.raises(Outage, match="does not accept the token"):
        part(opened)
    monkeypatch.setenv("HF_TOKEN", "hf_newer")
    assert part(opened) == b"234"


def test_a_pickle_holds_neither_the_token_nor_a_signed_url(hub, storage, monkeypatch):
    hub.access = "private"
    opened = storage(token=TOKEN)
    assert part(opened) == b"234"
    pickled = pickle.dumps(opened)
    assert TOKEN.encode() not in pickled
    assert SIGNATURE.encode() not in pickled
    monkeypatch.setattr(credentials, "_by_id", {})
    with pytest.raises(Outage, match="pickled without its token"):
        part(pickle.loads(pickled), "b.bin")


@pytest.mark.slow
def test_a_spawned_worker_has_the_token_and_the_signed_url(hub, storage):
    hub.access = "private"
    opened = storage(token=TOKEN)
    assert part(opened) == b"234"
    for key, content in [("a.bin", b"0123456789"), ("b.bin", b"abcdefghij")]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(read_each, ([opened], key)) == [content]
    assert hub.resolves == ["a.bin", "b.bin"]


def test_the_rate_limit_is_waited_out(hub, storage):
    opened, began = storage(), time.monotonic()
    hub.limit(1, 0.9)
    assert (part(opened), part(opened, "b.bin")) == (b"234", b"cde")
    assert hub.throttled == 1
    assert time.monotonic() - began > 0.9


def test_a_pause_past_retry_for_is_an_error_at_once(hub, storage):
    opened = storage(retry_for=30)
    hub.limit(0, 300)
    with pytest.raises(
        Outage, match=r"rate limit is used up \(it is higher with a token\).* retry_"
    ):
        part(opened)
    assert hub.throttled == 1


def test_a_whole_window_is_waited_for_by_default(hub, storage, monkeypatch):
    def sleep(seconds):
        if seconds > 10:
            raise InterruptedError(round(seconds))

    opened = storage()
    hub.limit(0, 300)
    monkeypatch.setattr("feedrate.storage.request_pool.time.sleep", sleep)
    with pytest.raises(InterruptedError, match=r"30[01]"):
        part(opened)


@pytest.mark.parametrize(
    ("access", "url", "token", "message"),
    [
        ("gated", URL, None, "gated. Ask for access at http.*/owner/set and run `hf auth login`"),
        ("gated", URL, "hf_stranger", "gated. Ask for access at .* with the account of this token"),
        ("private", URL, None, "no such dataset, or it is private, in which case run `hf auth"),
        ("private", URL, "hf_stranger", "no such dataset, or it is private, and this token may"),
        ("public", URL, "hf_hush", "does not accept the token"),
        ("public", URL, "hf_hush\nhush", "token holds a space"),
        ("public", URL, 5, "token must be text"),
        ("public", f"{URL}s", None, "cannot open hf://datasets/owner/sets@main/: there is no such"),
        ("public", f"{URL}@v9", None, "@v9/: the repository has no such branch, tag or commit"),
        ("public", f"{URL}/none", None, r"nothing at hf://datasets/owner/set@\w{40}/none"),
        ("public", "hf://datasets/mnist", None, "is hf://datasets/OWNER/NAME"),
        ("public", "hf://owner/model", None, "is hf://datasets/OWNER/NAME"),
        ("public", "hf://datasets/me:hush@owner/set", None, "is hf://datasets/OWNER/NAME"),
    ],
)
def test_mistakes_are_named(hub, access, url, token, message):
    hub.push({"0.bin": b"x"})
    hub.access = access
    with pytest.raises(InputError, match=message) as refusal:
        contents(url, storage_options={"token": token})
    assert "hush" not in str(refusal.value)
    assert contents(URL, storage_options={"token": TOKEN})[1] == [(b"x", -1)]


def test_nothing_is_asked_when_offline(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        contents(URL)
    assert not hub.requests


@pytest.mark.parametrize(
    ("sent", "error", "message"),
    [
        (reply(200, b"<html>"), RunError, "is not the Hub's"),
        (reply(200, b"[]", link='<nowhere>; rel="next"'), InputError, "next page"),
        (reply(404, x_error_code="EntryNotFound"), InputError, "cannot list"),
    ],
)
def test_a_listing_is_whole_or_an_error(hub, storage, sent, error, message):
    hub.page_size, hub.tamper = 1, lambda request, _: sent if "cursor" in request.query else None
    with pytest.raises(error, match=message):
        storage(retry_for=0).entries()
