"""A block shuffle fetches each byte once, in an order that depends on its arguments alone."""

from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedrate
from feedrate.datasets.samplers import BlockShuffle
from feedrate.errors import InputError
from layouts import tar
from support import write_classes

GROUPS = np.repeat([3, 0, 9, 4, 7, 20, 1, 2], 25)


def grouped(block_size=1, window=2, seed=0):
    return BlockShuffle(np.arange(200), block_size, seed, GROUPS, window)


def test_the_order_of_the_last_release_is_kept():
    assert list(BlockShuffle(np.arange(12), 4, seed=0)) == [8, 9, 7, 6, 0, 1, 10, 11, 5, 2, 3, 4]


def test_a_window_of_groups_is_mixed_and_then_done_with():
    sampler = grouped()
    first, second = np.array(list(sampler)), np.array(list(sampler))
    assert sorted(first) == sorted(second) == list(range(200))
    windows = [[set(GROUPS[part]) for part in np.split(each, 4)] for each in (first, second)]
    assert [len(window) for window in windows[0]] == [2] * 4
    assert windows[0] != windows[1]
    assert np.count_nonzero(np.diff(GROUPS[first])) > 70
    assert list(grouped()) == first.tolist() != list(grouped(seed=1))


def test_blocks_stay_together_within_a_window():
    order = np.array(list(grouped(block_size=5, window=10**30)))
    assert np.count_nonzero(np.abs(np.diff(order)) >= 5) <= 40
    with pytest.raises(InputError, match="window must be a whole number"):
        grouped(window=0)


def test_ranks_cut_one_order(monkeypatch):
    whole, shares = list(grouped()), []
    for rank in range(4):
        monkeypatch.setenv("WORLD_SIZE", "4")
        monkeypatch.setenv("RANK", str(rank))
        shares += grouped()
    assert shares == whole


def test_it_resumes_exactly():
    def loader():
        return feedrate.DataLoader(range(200), 8, sampler=grouped(), collate_fn=list)

    unbroken, stopped, resumed = loader(), loader(), loader()
    expected = [*unbroken, *unbroken, *unbroken]
    seen = [*stopped, *islice(batches := iter(stopped), 7)]
    resumed.load_state_dict(stopped.state_dict())
    del batches
    assert [*seen, *resumed, *resumed] == expected


@pytest.mark.parametrize("kind", ["pack", "tar"])
def test_no_byte_is_fetched_twice_by_workers_or_ranks(kind, hub, tmp_path, monkeypatch):
    if kind == "pack":
        feedrate.pack(write_classes(tmp_path / "images", each=60), tmp_path / "p", progress=False)
    else:
        (tmp_path / "p").mkdir()
        members = {f"{n}.{end}": str(n) for n in range(120) for end in ("jpg", "cls")}
        (tmp_path / "p/s.tar").write_bytes(tar(members))
    files = feedrate.FileDataset(hub.upload(tmp_path / "p"), len, storage_options={"temp_size": 0})
    hub.downloads.clear()
    for rank in range(2):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        loader = feedrate.DataLoader(files, 20, sampler=files.block_shuffle(8), num_workers=2)
        assert sum(len(sizes) for sizes, _ in loader) == 60
    spans = sorted(tuple(map(int, each.range[6:].split("-"))) for each in hub.downloads)
    assert all(before[1] < after[0] for before, after in pairwise(spans))
    assert len(spans) < 40


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_each_row_group_on_the_hub_is_fetched_once(compression, hub, tmp_path, monkeypatch):
    """The ranks share nothing, as on two machines, and the table outgrows the temporary folder."""
    values = [np.random.default_rng(n).bytes(5000) for n in range(320)]
    (tmp_path / "up").mkdir()
    for n in range(2):
        table = pa.table({"blob": values[160 * n : 160 * (n + 1)]})
        options = {"row_group_size": 20, "compression": compression, "use_dictionary": False}
        pq.write_table(table, tmp_path / f"up/train-{n}.parquet", **options)
    url, seen = hub.upload(tmp_path / "up", "data/").removesuffix("/data"), []
    for rank in range(2):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path / str(rank)))
        rows = feedrate.Dataset(url, storage_options={"temp_size": "1.2MB"})
        sampler, opening = rows.block_shuffle(window=2), rows.traffic.fetched_bytes
        for batch in feedrate.DataLoader(rows, 8, sampler=sampler, num_workers=2):
            seen += batch["blob"]
        assert opening < 70_000
        assert rows.traffic.fetched_bytes - opening < 1.01 * 160 * 5000
    assert sorted(seen) == sorted(values)
    assert sorted(hub.resolves) == sorted(["data/train-0.parquet", "data/train-1.parquet"] * 2)
