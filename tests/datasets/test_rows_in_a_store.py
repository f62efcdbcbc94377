"""What reading a table from a store costs."""

import numpy as np
import pytest

import feedrate
from feedrate.storage import read_ahead
from layouts import json_lines, write
from tables import UNCOMPRESSED, media_table, write_parquet

COUNT, SIZE = 48, 20_000
FILES = [np.random.default_rng(i).bytes(SIZE) for i in range(COUNT)]
PAGES = {"data_page_size": 70_000, "write_batch_size": 1, "write_page_index": True}
NO_TEMP = {"temp_size": 0}


@pytest.fixture
def upload(hub, tmp_path):
    def uploaded(store=hub, **options):
        table = media_table(FILES, medium="Audio")
        write_parquet(tmp_path / "up/a.parquet", table, row_group_size=24, **PAGES | options)
        return store.upload(tmp_path / "up")

    return uploaded


def epoch(rows, **options):
    """Check that each file comes once, and return the bytes and the requests that it took."""
    before, options = rows.traffic, options or {"shuffle": True}
    batches = feedrate.DataLoader(rows, 4, collate_fn=list, **options)
    found = [row["audio"].bytes if type(row) is dict else row[0] for b in batches for row in b]
    assert sorted(found) == sorted(FILES)
    after = rows.traffic
    return (after.fetched_bytes - before.fetched_bytes) / (
        COUNT * SIZE
    ), after.requests - before.requests


def test_opening_reads_the_footer_and_a_first_epoch_each_byte_once(upload):
    rows = feedrate.Dataset(upload(**UNCOMPRESSED))
    assert rows.traffic.fetched_bytes <= 2**15
    assert epoch(rows, shuffle=True, num_workers=2)[0] < 1.02


def test_a_located_value_is_one_ranged_request_in_any_worker(upload):
    files = feedrate.FileDataset(upload(**UNCOMPRESSED), bytes, storage_options=NO_TEMP)
    assert epoch(files)[0] < 2
    share, requests = epoch(files, shuffle=True, num_workers=2)
    assert share < 1.001
    assert requests <= COUNT


def test_a_block_shuffle_fetches_compressed_pages_once_in_little_memory(upload, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_HELD_BYTES", 100_000)
    rows = feedrate.Dataset(
        upload(use_dictionary=False), buffer_size="800kB", storage_options=NO_TEMP
    )
    assert epoch(rows, sampler=rows.block_shuffle(window=1))[0] < 1.05


@pytest.mark.parametrize("options", [UNCOMPRESSED, {}])
def test_a_later_job_takes_all_from_the_cache(options, upload, tmp_path):
    url, cache = upload(**options), {"cache_dir": tmp_path / "cache", "storage_options": NO_TEMP}
    for make in (
        lambda: feedrate.Dataset(url, **cache),
        lambda: feedrate.FileDataset(url, bytes, **cache),
    ):
        assert epoch(make())[1] > 0
        assert epoch(make()) == (0, 0)


@pytest.mark.slow
def test_failing_requests_lose_no_row_and_a_replaced_file_is_named(upload, bucket):
    rows = feedrate.Dataset(upload(bucket, **UNCOMPRESSED), storage_options=NO_TEMP)
    bucket.proxy.fail(0.2)
    epoch(rows)
    bucket.proxy.fail(0)
    upload(bucket)
    with pytest.raises(OSError, match=r"has changed.*a.parquet, row 7"):
        rows[7]


def test_json_lines_are_indexed_once(hub, tmp_path):
    url = hub.upload(write(tmp_path, {"a.jsonl": json_lines({"n": i} for i in range(9000))}).parent)
    first, second = (feedrate.Dataset(url, storage_options=NO_TEMP) for _ in range(2))
    assert first[8999] == second[8999] == {"n": 8999}
    assert second.traffic.fetched_bytes == len('{"n": 8999}\n')
