import os
import stat

import pytest

import feedrate
from feedrate.bench import api as benchmark
from feedrate.errors import InputError
from feedrate.storage.cache import CacheDirectory
from feedrate.system.own_folder import (
    cache_folder,
    filling,
    is_complete,
    mark_used,
    trim,
    write_atomically,
)
from support import linux_only, write_classes


def test_a_folder_is_complete_only_once_it_is_filled(cache):
    folder = cache / "thing"
    with pytest.raises(KeyboardInterrupt), filling(folder):
        raise KeyboardInterrupt
    assert not folder.exists()
    folder.mkdir()
    (folder / "left by kill -9").touch()
    with filling(folder):
        assert (list(folder.iterdir()), is_complete(folder)) == ([], False)
    assert is_complete(folder)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space")

    path = tmp_path / "result.json"
    write_atomically(path, "old")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_atomically(path, "new")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("result.json", "old")]


def test_an_unusable_cache_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(InputError, match="FEEDRATE_CACHE_DIR"):
        cache_folder("data")


def test_the_least_recently_used_catalogs_go_first(cache, monkeypatch):
    folder = cache_folder("catalogs")
    for age, name in enumerate(["a" * 16, "b" * 16, "c" * 16, "d" * 16, "notes.txt"]):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age,) * 2)
    mark_used(folder / ("d" * 16))
    for limit, left in [("400", "abcdn"), ("250", "adn"), ("1", "dn")]:
        monkeypatch.setenv("FEEDRATE_CATALOGS_SIZE", limit)
        trim("catalogs")
        assert "".join(sorted(path.name[0] for path in folder.iterdir())) == left
    monkeypatch.setenv("FEEDRATE_CATALOGS_SIZE", "plenty")
    with pytest.raises(InputError, match="FEEDRATE_CATALOGS_SIZE must be a size"):
        trim("catalogs")


def test_a_benchmark_trims_the_conversions_that_no_job_is_using(monkeypatch):
    def left():
        return sorted(path.name.partition("-")[0] for path in folder.iterdir())

    folder = cache_folder("converted")
    for age, name in enumerate(["recent", "killed", "old", "reused"]):
        with filling(made := folder / f"{name}-{'0' * 16}"):
            (made / "data").write_bytes(bytes(100))
        if name == "killed":
            (made / ".feedrate-complete").unlink()
        os.utime(made, (1000 - age,) * 2)
    (folder / "mine").mkdir()
    monkeypatch.setenv("FEEDRATE_CONVERTED_SIZE", "250")
    with benchmark._benchmark_lock(), benchmark._trimming_conversions():
        mark_used(made)
    assert len(left()) == 5
    with benchmark._trimming_conversions():
        pass
    assert left() == ["mine", "recent", "reused"]
    monkeypatch.setenv("FEEDRATE_CONVERTED_SIZE", "1")
    with benchmark._trimming_conversions():
        for path in folder.iterdir():
            mark_used(path)
    assert left() == ["mine", "recent", "reused"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@linux_only
@pytest.mark.usefixtures("umask")
def test_a_cache_is_private_and_a_pack_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path / "own"))
    images, scratch = write_classes(tmp_path / "images"), tmp_path / "scratch"
    feedrate.ImageDataset(images, cache_size="1MB")[0]
    assert mode(tmp_path / "own") == mode(tmp_path / "own/.feedrate-cache") == 0o700
    for hits in (0, 1):
        dataset = feedrate.ImageDataset(images, cache_dir=scratch)
        dataset[0]
        assert (mode(scratch), mode(scratch / ".feedrate-cache")) == (0o755, 0o700)
        assert dataset.traffic.hits == hits
        (scratch / ".feedrate-cache").chmod(0o755)
    feedrate.pack(images, tmp_path / "pack", progress=False)
    assert {mode(path) for path in tmp_path.glob("pack/**/*")} == {0o644}
    assert mode(tmp_path / "pack") == 0o755


@linux_only
@pytest.mark.usefixtures("umask")
def test_an_open_cache_is_closed_and_the_users_folders_are_left(tmp_path, monkeypatch):
    ours = [".feedrate-cache", f"converted/torch-{'0' * 16}", "bench/node-0", "logs"]
    for name in (*ours, "data/mine", "other"):
        (tmp_path / "root" / name).mkdir(parents=True)
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path / "root"))
    cache_folder("catalogs")
    still_open = {path.name for path in (tmp_path / "root").iterdir() if mode(path) != 0o700}
    assert (still_open, mode(tmp_path / "root")) == ({"data", "other"}, 0o755)
    (tmp_path / "feedrate").mkdir()
    monkeypatch.delenv("FEEDRATE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_folder("catalogs")
    assert mode(tmp_path / "feedrate") == 0o700


@linux_only
def test_two_users_of_one_cache_dir_have_a_folder_each(tmp_path, monkeypatch):
    (first := CacheDirectory.at(tmp_path)).create()
    assert CacheDirectory.at(tmp_path) == first
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    (second := CacheDirectory.at(tmp_path)).create()
    first.folder.rmdir()
    assert CacheDirectory.at(tmp_path) == second != first
