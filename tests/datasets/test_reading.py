"""Reading ahead, joining, and a store that fails."""

import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils import data

import feedrate
from feedrate.errors import InputError
from feedrate.loader import autoscaler
from feedrate.loader.controller import Controller
from feedrate.storage import read_ahead
from feedrate.storage.per_process import per_process
from feedrate.storage.stores import replies
from stores import Bucket, needs_minio
from support import wait_for, write_classes

COUNT = 120


def sample(index):
    return np.random.default_rng(index).bytes(3000)


@pytest.fixture(scope="module")
def uploaded(s3_server):
    with Bucket(s3_server) as shared:
        shared.put({f"d/{i:03}": sample(i) for i in range(COUNT)})
    return f"{shared.url}/d"


@pytest.fixture
def files(uploaded, bucket):
    """All tests read the same objects, each through its own bucket's proxy."""

    def build(**options):
        made = feedrate.FileDataset(uploaded, bytes, storage_options=options)
        bucket.proxy.requests.clear()
        return made

    return build


def fetched(bucket):
    return [int(request.split()[1][-3:]) for request in bucket.proxy.requests]


def each_once(batches):
    return Counter(f for files, _ in batches for f in files) == Counter(map(sample, range(COUNT)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "worker_method": "thread"},
        {"num_workers": "auto"},
    ],
)
def test_the_samplers_future_is_fetched_early_and_once(options, files, bucket):
    order = np.random.default_rng(0).permutation(COUNT).tolist()
    reverse = data.Subset(files(), range(COUNT - 1, -1, -1))
    batches = iter(feedrate.DataLoader(reverse, 4, sampler=order, **options))
    early = list(islice(batches, 8))
    wait_for(lambda: set(fetched(bucket)) >= {COUNT - 1 - i for i in order[: 4 * 16]}, 30)
    assert each_once([*early, *batches])
    assert sorted(fetched(bucket)) == list(range(COUNT))


def test_a_stock_loader_reads_a_batch_side_by_side(files, uploaded, bucket):
    class Mine(feedrate.FileDataset):
        def __getitem__(self, index):
            return index, super().__getitem__(index)[0] == sample(index)

    files()
    mine, bucket.proxy.delay = Mine(uploaded, bytes), 1
    indices, right = next(iter(data.DataLoader(data.Subset(mine, range(5, 50)), 16)))
    assert (indices.tolist(), right.all()) == (list(range(5, 21)), True)
    assert bucket.proxy.most_at_once > 8


def test_what_is_read_ahead_is_bounded(files, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_HELD_BYTES", 100_000)
    loader = feedrate.DataLoader(dataset := files(), 4, shuffle=True)
    for _ in range(4):
        for _ in islice(loader, 9):
            assert 0 < per_process(dataset._reader, "held", None).size_bytes <= 100_000
    assert each_once(loader)


def test_with_some_requests_failing_every_sample_comes_once(files, bucket):
    bucket.proxy.fail(0.2)
    dataset = files()
    assert each_once(feedrate.DataLoader(dataset, 8, shuffle=True, num_workers=2))
    assert dataset.traffic.retries == bucket.proxy.failures > 10
    found = feedrate.watch(data.DataLoader(dataset, 60))
    assert each_once(found)
    assert f"{dataset.traffic.retries} repeated" in str(found.diagnosis())


@pytest.mark.parametrize("what", ["proxy", pytest.param("server", marks=needs_minio)])
def test_a_restart_in_the_middle_of_an_epoch_loses_nothing(what, files, bucket, monkeypatch):
    monkeypatch.setattr(replies, "_retry_after", lambda _: 0)  # MinIO asks for a minute.
    dataset, restarted = files(), getattr(bucket, what)
    batches = iter(feedrate.DataLoader(dataset, 4, shuffle=True, num_workers="auto"))
    early = [next(batches)]
    restarted.stop()

    def start_after_a_retry():
        wait_for(lambda: dataset.traffic.retries)
        restarted.start()

    (starting := threading.Thread(target=start_after_a_retry)).start()
    assert each_once([*early, *batches])
    starting.join()
    assert dataset.traffic.retries > 0


def test_a_server_that_stays_down_gives_one_clear_error(files, bucket):
    dataset = files(retry_for=1, max_requests=2)
    bucket.proxy.stop()
    with pytest.raises(OSError, match=r"sample 0 \('s3://.*/d/000'\): no reply from .* attempt"):
        next(iter(feedrate.DataLoader(dataset, 60, num_workers=1)))


def test_an_outage_skips_nothing_and_leaves_no_trace(files, bucket):
    dataset = files(retry_for=0.1)
    loader = feedrate.DataLoader(dataset, 4, shuffle=True, on_error="skip")
    bucket.proxy.fault = lambda _: "500"
    with pytest.raises(ConnectionError, match="500"):
        list(loader)
    held = per_process(dataset._reader, "held", None)._entries
    wait_for(lambda: all(each.content.done() for each in held.values()))
    bucket.proxy.fault = lambda _: None
    assert held
    assert each_once(loader)


def test_a_worker_that_was_leaving_stands_in_for_one_that_dies(files, bucket, monkeypatch):
    count = 2
    monkeypatch.setattr(Controller, "decide", lambda it, _: vars(it).update(workers=count, depth=2))
    monkeypatch.setattr(autoscaler, "_TICK_SECONDS", 0)
    batches = iter(feedrate.DataLoader(files(), 2, num_workers="auto", timeout=30))
    early = list(islice(batches, 15))
    count = 1
    early.append(next(batches))
    (staying,) = [
        slot for slot in batches._lease.acquire()._dispatcher.slots() if not slot.retiring
    ]
    staying.worker.kill()
    with pytest.warns(RuntimeWarning, match="is replaced"):
        assert each_once([*early, *batches])


def test_a_silent_server_times_out(bucket):
    bucket.put({"d/0": b"x"})  # The listing has the same time limit, so it is short.
    options = {"retry_for": 0, "timeout": 1}
    dataset = feedrate.FileDataset(f"{bucket.url}/d", bytes, storage_options=options)
    bucket.proxy.delay = 10
    with pytest.raises(OSError, match="silent for 1 s"):
        dataset[0]


def test_a_block_shuffle_makes_few_requests(bucket, tmp_path):
    images = write_classes(tmp_path / "images", each=64)
    feedrate.pack(images, tmp_path / "pack", shuffle=True, progress=False)
    far = feedrate.FileDataset(bucket.upload(tmp_path / "pack"), len)
    assert far.targets == feedrate.ImageDataset(images).targets
    sampler, before = far.block_shuffle(16), far.traffic.requests
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(128)) != first != second
    mixed = [len(set(labels.tolist())) for _, labels in data.DataLoader(far, 32, sampler=sampler)]
    assert mixed == [2] * 4
    assert far.traffic.requests - before <= 16
    with pytest.raises(InputError, match="needs a pack"):
        feedrate.ImageDataset(images).block_shuffle()


def test_ranks_share_a_block_shuffle(tmp_path, monkeypatch):
    feedrate.pack(write_classes(tmp_path / "images", each=10), tmp_path / "p", progress=False)
    shares = []
    for rank in range(3):
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", str(rank))
        shares.append(list(feedrate.ImageDataset(tmp_path / "p").block_shuffle(4)))
    assert [len(share) for share in shares] == [7] * 3
    assert {index for share in shares for index in share} == set(range(20))


def test_a_damaged_remote_pack_is_refused(bucket, tmp_path):
    feedrate.pack(write_classes(tmp_path / "images"), tmp_path / "pack", progress=False)
    shard = tmp_path / "pack/shard-00000.bin"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(OSError, match=r"sample 5 .* checksum"):
        feedrate.ImageDataset(bucket.upload(tmp_path / "pack"))[5]
