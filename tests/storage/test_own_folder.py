import os

import pytest

from feedrate.errors import InputError
from feedrate.storage.cache import (
    cache_folder,
    filling,
    is_complete,
    mark_used,
    trim,
    write_atomically,
)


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
