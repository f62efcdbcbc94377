import copy
import gc
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedrate.storage.shared_folder import SharedFolder

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def temp(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def run(*targets):
    processes = [FORK.Process(target=target) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_a_shared_range_is_one_request_for_all_threads_and_processes(start):
    store = start("web")
    store.tamper = lambda *_: time.sleep(0.05)
    storage = store.open()

    def read():
        futures = storage.fetch([("a", 2, 5)] * 4, shared=True)
        assert [each.result() for each in futures] == [b"23456"] * 4

    assert storage.read_shared(("a", 2, 5), 1, 2) is None
    assert run(read, read, read) == [0] * 3
    assert [each.range for each in store.requests].count("bytes=2-6") == 1
    assert storage.read_shared(("a", 2, 5), 1, 2) == b"34"


def test_with_no_temp_size_nothing_is_written(start, temp):
    storage = start("web").open(temp_size=0)
    assert storage.read_range("a", 2, 5, shared=True) == b"23456"
    assert storage.open("a", keep=True).read() == b"0123456789"
    assert not list(temp.glob("feedrate-shared-*"))


def test_another_version_of_an_object_is_another_entry(start):
    store = start("web")
    before = store.open()
    assert before.read_range("a", 0, 2, shared=True) == b"01"
    store.objects["a"] = b"abcdefghij"
    store.tamper = lambda _, sent: sent.headers.update(etag="2")
    assert store.open().read_range("a", 0, 2, shared=True) == b"ab"


def test_the_limit_is_kept(temp):
    folder = SharedFolder("source", 1000)
    assert [folder.write(n, bytes(300), evict=False) for n in range(4)] == [True] * 3 + [False]
    for n in range(4, 20):
        assert folder.once(n, lambda: bytes(300)) == folder.read(n) == bytes(300)
        assert sum(path.stat().st_size for path in temp.glob("*/" + "?" * 16)) <= 1000
    assert folder.once("large", lambda: bytes(2000)) == bytes(2000)
    assert (folder.read("large"), folder.read(0), folder.read(19)) == (None, None, bytes(300))


def test_a_maker_that_fails_or_dies_holds_nobody_up(temp):
    folder = SharedFolder("source", 1000)
    with pytest.raises(ZeroDivisionError):
        folder.once("a", lambda: 1 / 0)
    assert run(lambda: folder.once("a", lambda: os.kill(os.getpid(), signal.SIGKILL))) == [-9]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(folder.once, "a", lambda: b"made").result(10) == b"made"


def test_the_last_user_removes_the_folder(temp):
    first = SharedFolder("source", 1000)
    first.write("a", b"x", evict=False)
    (path,) = temp.iterdir()
    assert path.stat().st_mode & 0o777 == 0o700
    second = copy.deepcopy(first)
    del first
    assert run(lambda: SharedFolder("another", 1000).write("a", b"x", evict=False)) == [0]
    assert (second.read("a"), list(temp.iterdir())) == (b"x", [path])
    del second
    gc.collect()
    assert not list(temp.iterdir())


def test_what_a_killed_job_left_is_removed_and_never_read(temp):
    def killed():
        for source in (folders := [SharedFolder(name, 1000) for name in "ab"]):
            source.write("a", b"x", evict=False)
        os.kill(os.getpid(), signal.SIGKILL)
        return folders

    assert run(killed) == [-9]
    assert len(list(temp.iterdir())) == 2
    folder = SharedFolder("a", 1000)
    assert (folder.read("a"), len(list(temp.iterdir()))) == (None, 1)


def test_a_folder_that_others_may_enter_is_not_used(temp):
    folder = SharedFolder("source", 1000)
    (path,) = temp.iterdir()
    del folder
    path.mkdir()
    path.chmod(0o777)
    assert SharedFolder("source", 1000).once("a", lambda: b"secret") == b"secret"
    assert list(temp.rglob("*")) == [path]


def test_a_folder_that_was_deleted_only_costs_requests(temp):
    folder = SharedFolder("source", 1000)
    next(temp.iterdir()).rmdir()
    assert folder.once("a", lambda: b"made") == b"made"
