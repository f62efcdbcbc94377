"""The cache of samples. Most of it is the same for any source, so a local one serves."""

import errno
import multiprocessing
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedrate
from feedrate.errors import InputError
from feedrate.storage.cache import CacheDirectory, SampleCache, SampleVersions
from support import feedrate as command
from support import linux_only

COUNT, SIZE = 100, 10_000


def sample(index):
    return np.random.default_rng(index).bytes(SIZE)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(COUNT):
        (tmp_path / f"data/{index:03}").write_bytes(sample(index))
    return tmp_path / "data"


def cached(source, size=None, folder=None):
    return feedrate.FileDataset(source, bytes, cache_dir=folder, cache_size=size or "1GB")


def epoch(files, **options):
    """The share of the data that it fetched."""
    before, loader = files.traffic, feedrate.DataLoader(files, 5, shuffle=True, **options)
    assert sorted(f for some, _ in loader for f in some) == sorted(map(sample, range(len(files))))
    return (files.traffic.fetched_bytes - before.fetched_bytes) / (len(files) * SIZE)


def used(folder):
    return sum(path.stat().st_size for path in folder.glob(".feedrate-cache/*"))


@pytest.mark.parametrize(("share", "most"), [(0.25, 0.77), (0.5, 0.52), (1.1, 0)])
def test_the_hit_rate_is_the_share_of_the_data(share, most, source, bucket, cache):
    files = cached(bucket.upload(source), share * COUNT * SIZE)
    assert epoch(files, num_workers=2) == 1
    assert 1 - share <= epoch(files, num_workers="auto") <= most
    assert used(cache) <= share * COUNT * SIZE
    assert epoch(cached(f"{bucket.url}/data/", share * COUNT * SIZE)) <= most


@linux_only
def test_the_limit_holds_for_several_jobs_that_are_killed(source, tmp_path, cache):
    def job(source, evicts_oldest):
        files = cached(source, 300_000)
        if files._reader.cache:
            files._reader.cache.evicts_oldest = evicts_oldest
        while True:
            epoch(files)

    other, context = (
        shutil.copytree(source, tmp_path / "other"),
        multiprocessing.get_context("fork"),
    )
    for pause in (0.1, 0.23, 0.4):
        work = [(source, True), (source, False), (other, True)]
        jobs = [context.Process(target=job, args=each) for each in work]
        for each in jobs:
            each.start()
        for _ in range(20):
            time.sleep(pause / 20)
            assert used(cache) <= 300_000
        for each in jobs:
            each.kill()
            each.join()
        assert [each.exitcode for each in jobs] == [-9] * 3
    assert epoch(cached(source)) + epoch(cached(other)) < 2


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["index", "data"]), st.floats(0, 0.99), st.binary(max_size=30), st.booleans()
)
def test_damage_is_never_served(source, cache, kind, place, junk, cut):
    before = cached(source, 100_000)
    epoch(before)
    (path,) = cache.glob(f".feedrate-cache/*.{kind}")
    with open(path, "r+b") as file:
        file.seek(int(place**3 * path.stat().st_size))
        file.truncate() if cut else file.write(junk)
    epoch(before)
    epoch(cached(source, 100_000))
    assert used(cache) <= 100_100
    shutil.rmtree(path.parent)


def test_a_full_disk_only_ends_the_caching(source, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = cached(source)
    for index in range(30):
        files[index]
    monkeypatch.setattr(SampleCache, "_files", full)
    assert epoch(files) == epoch(files) == 0.7
    assert cached(source).traffic is None


@linux_only
def test_the_end_of_the_disk_is_left_free(source, monkeypatch):
    usage = shutil.disk_usage(source)._replace(total=10**12, free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    files = cached(source)
    assert epoch(files) == epoch(files) == 1


def test_entries_outlive_changes_to_other_files(source, cache):
    epoch(cached(source))
    for index in range(COUNT // 2):
        (source / f"{index:03}").rename(source / f"z{index}")
    files = cached(source)
    assert used(cache) < 0.51 * COUNT * SIZE
    assert (epoch(files), epoch(files)) == (0.5, 0)


def test_a_lower_limit_trims_and_an_unused_source_makes_way(source, tmp_path, cache):
    epoch(cached(source))
    assert 0.79 < epoch(cached(source, 205_000)) < 0.82
    other = shutil.copytree(source, tmp_path / "other")
    files = cached(other, 205_000)
    assert epoch(files) == epoch(files) == 1
    for each in CacheDirectory.at(None).sources():
        os.utime(each.path, (0, 0))
    files = cached(other, 205_000)
    assert (epoch(files), epoch(files)) == (1, 0.8)
    assert used(cache) <= 205_000


def test_a_low_limit_does_not_wipe_what_it_cannot_help(source, tmp_path):
    for each in (source, shutil.copytree(source, tmp_path / "other")):
        epoch(cached(each))
    assert epoch(cached(source, 500_000)) == 0


def test_a_cache_in_the_datas_own_folder_harms_nothing(source):
    (source / ".feedrate-cache").mkdir()
    (mine := source / ".feedrate-cache/notes.data").write_text("mine")
    for _ in range(2):
        epoch(cached(source, 200_000, source))
    assert command("cache", "clear", "all", "--dir", source).stdout.startswith("Freed 19")
    assert (mine.read_text(), len(list(source.iterdir()))) == ("mine", COUNT + 1)


def test_the_command_warms_lists_and_clears(source, bucket, cache):
    url = bucket.upload(source)
    warmed = command("cache", "warm", url, "--size", "510kB", "--extensions", "all")
    assert "holds 50 of 100 samples" in warmed.stdout, warmed.stderr
    assert epoch(cached(url, "510kB")) == 0.5
    (cache / "data/mine").mkdir(parents=True)
    (cache / "data/mine/.complete").touch()
    (cache / "data/made").mkdir()
    (cache / "data/made/.feedrate-complete").touch()
    assert url in command("cache").stdout
    assert command("cache", "clear", "sample").returncode == 2
    assert command("cache", "clear", url, "data").returncode == 0
    assert (used(cache), os.listdir(cache / "data")) == (0, ["mine"])


def test_mistakes_are_named(source):
    for options, message in [
        ({"cache_size": "lots"}, "cache_size must be a size"),
        ({"cache_dir": "s3://b/c"}, "folder on this machine"),
        ({"cache_dir": source / "000"}, "cannot keep a cache"),
    ]:
        with pytest.raises(InputError, match=message):
            feedrate.FileDataset(source, bytes, **options)


def test_a_cache_of_the_first_format_still_serves(tmp_path):
    stored = Path(__file__).parents[1] / "formats/samples-1"
    contents = SampleVersions(np.array([7, 8, 9], np.uint64), np.array([3, 3, 5]))
    directory = CacheDirectory(shutil.copytree(stored, tmp_path / "directory"))
    assert SampleCache(directory, "0" * 16, "", contents, 1000).get(range(3)) == [
        b"one",
        None,
        b"three",
    ]


def test_a_sample_that_is_longer_than_its_object_outlives_a_change_to_another(tmp_path):
    def opened(*identities):
        contents = SampleVersions(np.array(identities, np.uint64), np.full(len(identities), 3))
        return SampleCache(CacheDirectory(tmp_path), "0" * 16, "", contents, 1000)

    assert opened(7, 8, 9).put({0: b"one", 1: b"decoded", 2: b"two"}) == 3
    assert opened(9, 8, 6).get(range(3)) == [b"two", b"decoded", None]
