"""Every batch source gives the batches of `__getitem__`, and no wrapper gets other samples."""

import os
import random
from collections import OrderedDict, namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms

import feedrate
from awkward import loader_processes
from feedrate import BatchSource
from loading import Forwarding, Of, draws, plain, seed_all
from support import linux_only, needs_fork, wait_for, write_classes

COUNT, BATCH_SIZE = 24, 5


class Repeat(BatchSource):
    """A user's wrapper that maps keys, as in the docstring of `BatchSource`."""

    def __init__(self, dataset, times):
        self.dataset, self.times = dataset, times
        self.samples_ahead = feedrate.BatchSource.of(dataset).samples_ahead

    def __len__(self):
        return self.times * len(self.dataset)

    def __getitem__(self, key):
        return self.dataset[key // self.times]

    def fill_batch(self, keys, allocate):
        inner = [key // self.times for key in keys]
        return feedrate.BatchSource.of(self.dataset).fill_batch(inner, allocate)

    def read_ahead(self, keys):
        inner = [key // self.times for key in keys]
        feedrate.BatchSource.of(self.dataset).read_ahead(inner)


class WithKey(Repeat):
    """A user's wrapper that changes the samples."""

    def __getitem__(self, key):
        return *super().__getitem__(key), key

    def fill_batch(self, keys, allocate):
        batch = super().fill_batch(keys, allocate)
        return batch and [*batch, torch.tensor(keys)]


def split(dataset):
    return data.random_split(dataset, [0.75, 0.25], torch.Generator().manual_seed(0))


# Each gets two datasets of `COUNT` samples.
SOURCES = {
    "ours": lambda a, b: a,
    "subset": lambda a, b: data.Subset(a, torch.arange(COUNT - 1, 1, -1)),
    "random_split": lambda a, b: split(a)[0],
    "concat": lambda a, b: a + b,
    "nested": lambda a, b: split(data.ConcatDataset([split(a)[1], split(b + split(a)[0])[0]]))[0],
    "user's": lambda a, b: Repeat(a, 2),
    "user's, changing": lambda a, b: WithKey(a + b, 1),
    "user's, nested": lambda a, b: split(data.ConcatDataset([Repeat(a, 1), Repeat(b + a, 1)]))[0],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Tiny images take the batched pipeline, and larger ones are written one at a time."""
    root = tmp_path_factory.mktemp("images")
    write_classes(root / "tiny", ("ant", "bee"), each=COUNT // 2, size=(32, 32))
    write_classes(root / "large", ("cat", "dog", "eel"), each=COUNT // 3, size=(220, 180))
    return root / "tiny", root / "large"


def images(source, kind=feedrate.ImageDataset, **options):
    steps = [transforms.RandomCrop(24), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return kind(source, transforms.Compose(steps), **options)


def shuffled_batches(dataset):
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    return list(data.BatchSampler(order, BATCH_SIZE, drop_last=False))


def by_getitem(dataset, batches):
    seed_all(0)
    return [data.default_collate([dataset[key] for key in keys]) for keys in batches], draws()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def forbid_getitem(monkeypatch):
    monkeypatch.setattr(feedrate.ImageDataset, "__getitem__", lambda *_: 1 / 0)


@pytest.mark.parametrize("name", SOURCES)
class TestConformance:
    @pytest.mark.parametrize("channels_last", [False, True])
    def test_it_fills_the_batch_of_getitem_in_place(self, name, channels_last, folders):
        dataset = SOURCES[name](*(images(each, channels_last=channels_last) for each in folders))
        batches, allocated = shuffled_batches(dataset), []
        expected = by_getitem(dataset, batches)

        def allocate(shape, dtype):
            allocated.append(torch.empty(shape, dtype=dtype))
            return allocated[-1]

        seed_all(0)
        filled = [BatchSource.of(dataset).fill_batch(keys, allocate) for keys in batches]
        assert_equal((filled, draws()), expected)
        assert [batch[0].data_ptr() for batch in filled] == [each.data_ptr() for each in allocated]
        layout = torch.channels_last if channels_last else torch.contiguous_format
        assert all(batch[0].is_contiguous(memory_format=layout) for batch in filled)

    @pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
    def test_the_loader_takes_the_fast_path(self, name, workers, folders, monkeypatch):
        dataset = SOURCES[name](*map(images, folders))
        options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers}
        seed_all(0)
        expected = list(data.DataLoader(dataset, **options)), draws()
        forbid_getitem(monkeypatch)
        seed_all(0)
        assert_equal((list(feedrate.DataLoader(dataset, **options)), draws()), expected)

    def test_the_loader_reads_ahead_from_a_store(self, name, folders, bucket):
        local = SOURCES[name](*(feedrate.ImageDataset(each, loader=str) for each in folders))
        paths = [os.path.relpath(local[key][0], folders[0].parent) for key in range(len(local))]
        url = bucket.upload(folders[0].parent)
        dataset = SOURCES[name](*(images(f"{url}/{each.name}") for each in folders))
        bucket.proxy.requests.clear()

        def requested():
            return [each.split()[1].partition("/data/")[2] for each in bucket.proxy.requests]

        batches = shuffled_batches(dataset)
        loader = iter(feedrate.DataLoader(dataset, batch_sampler=batches))
        seed_all(0)
        seen = [next(loader)]
        # Without workers nothing is loading now, so only reading ahead can fetch these.
        wait_for(lambda: {paths[key] for key in batches[1] + batches[2]} <= set(requested()), 60)
        seen += loader
        assert set(requested()) == set(paths)
        assert len(requested()) <= len(paths)
        assert_equal(seen, by_getitem(SOURCES[name](*map(images, folders)), batches)[0])


@pytest.mark.parametrize("workers", [2, "auto"])
def test_workers_read_ahead_through_a_concat_and_its_traffic_is_summed(workers, bucket):
    bucket.put({f"{part}/{n:02}": f"{part}{n}".encode() for part in "ab" for n in range(60)})
    first, second = (feedrate.FileDataset(f"{bucket.url}/{part}", bytes.decode) for part in "ab")
    dataset = data.ConcatDataset([*split(first), second])
    bucket.proxy.requests.clear()
    loader = feedrate.watch(feedrate.DataLoader(dataset, 2, shuffle=True, num_workers=workers))
    batches = iter(loader)
    seen = list(islice(batches, 12))
    wait_for(lambda: len(bucket.proxy.requests) >= 2 * 24, 60)  # Past the prefetch queue.
    assert len({text for texts, _ in [*seen, *batches] for text in texts}) == 120
    assert len(bucket.proxy.requests) == loader.diagnosis().traffic.misses == 120


class Reversing:
    def __getitem__(self, key):
        return super().__getitem__(-1 - key)


class Overriding(feedrate.ImageDataset):
    def __getitem__(self, key):
        return super().__getitem__(-1 - key)


class Mixed(Reversing, feedrate.ImageDataset):
    pass


class Decorated(feedrate.ImageDataset):
    pass


Decorated.__getitem__ = lambda self, key: feedrate.ImageDataset.__getitem__(self, -1 - key)


class ReversedConcat(Reversing, data.ConcatDataset):
    pass


class ReversedRepeat(Reversing, Repeat):
    pass


class CallsDirectly(Repeat):
    def fill_batch(self, keys, allocate):
        return self.dataset.fill_batch(keys, allocate)


REVERSED = {
    "forwarding": lambda source: Forwarding(images(source)),
    "overriding": lambda source: images(source, Overriding),
    "mixin": lambda source: images(source, Mixed),
    "decorated": lambda source: images(source, Decorated),
    "concat's subclass": lambda source: ReversedConcat([images(source)]),
    "wrapper's subclass": lambda source: ReversedRepeat(images(source), 1),
    "under a wrapper": lambda source: Repeat(Forwarding(images(source)), 1),
    "under a direct call": lambda source: CallsDirectly(images(source, Overriding), 1),
    "under torch's": lambda source: data.Subset(Forwarding(images(source)), range(COUNT)),
}


@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_dataset_that_maps_its_keys_never_gets_other_samples(place, folders, request):
    source = folders[0] if place == "disk" else request.getfixturevalue("bucket").upload(folders[0])
    expected, _ = by_getitem(images(folders[0]), [range(-1, -9, -1)])
    for name, make in REVERSED.items():
        dataset = make(source)
        for kind in (feedrate.DataLoader, data.DataLoader):
            loader = iter(kind(dataset, 8))
            seed_all(0)
            assert plain(next(loader)) == plain(expected[0]), (name, kind)


Pair = namedtuple("Pair", "left right")


class Filling(Of, BatchSource):
    def fill_batch(self, keys, allocate):
        return data.default_collate([self.make(key) for key in keys])


class Declining(Of, BatchSource):
    def fill_batch(self, keys, allocate):
        return None


def nest(key):
    pair = Pair(f"name {key}", torch.tensor(draws()))
    return {"pair": pair, "text": str(key), "more": OrderedDict(texts=["a", "b"], key=key)}


@pytest.mark.parametrize(
    "parts",
    [
        [Filling(6, nest), Filling(6, nest)],
        [Filling(6, nest), Declining(6, nest)],
        [Filling(6, nest), Of(6, nest)],
        [Filling(6, lambda _: random.randrange(9)), Filling(6, lambda _: random.random())],
        [Filling(6, lambda _: torch.rand(2)), Filling(6, lambda _: torch.rand(2).double())],
    ],
    ids=["nests", "one declines", "one is plain", "ints and floats", "two dtypes"],
)
def test_a_concat_joins_its_parts_as_default_collate_would(parts):
    dataset, batches = data.ConcatDataset(parts), [[0, 7, 8, 1, -1], [9, 2], [3, 4]]
    loader = iter(feedrate.DataLoader(dataset, batch_sampler=batches))
    seed_all(0)
    seen = list(loader), draws()
    assert plain(seen) == plain(by_getitem(dataset, batches))


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_bad_sample_in_a_concat_is_named_by_its_path_or_skipped(folders, tmp_path):
    dataset = images(folders[0]) + images(write_classes(tmp_path))
    (tmp_path / "dog/1.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match=r"while loading sample 28 \('.*dog/1\.jpg'\)"):
        list(feedrate.DataLoader(dataset, 30))
    ((batch, _),) = feedrate.DataLoader(dataset, 30, on_error="skip")
    assert len(batch) == 29
    with pytest.raises(IndexError, match="while loading sample 30"):
        list(feedrate.DataLoader(dataset, batch_sampler=[[0, 30]]))


@linux_only
def test_a_sample_that_ends_its_worker_inside_a_concat_is_named():
    dataset = data.ConcatDataset([Filling(4, abs), Filling(4, lambda k: k - 2 or os._exit(3))])
    loader = feedrate.DataLoader(data.Subset(dataset, [0, 1, 5, 6, 2]), 5, num_workers=1)
    with pytest.raises(RuntimeError, match=r"while loading sample 3 \(6 of the whole"):
        list(loader)


def test_a_fill_that_fails_by_chance_does_not_change_the_draws():
    class Flaky(Filling):
        def fill_batch(self, keys, allocate):
            super().fill_batch(keys[:2], allocate)
            raise ConnectionError

    def run(kind):
        seed_all(0)
        return plain(list(feedrate.DataLoader(kind(6, nest), 3, num_workers="auto", max_workers=0)))

    assert run(Flaky) == run(Filling)


def test_a_wrapper_keeps_its_workers_across_epochs(folders):
    loader = feedrate.DataLoader(
        Repeat(images(folders[0]), 2), 8, num_workers="auto", max_workers=1
    )
    before = set(loader_processes())
    first, second = ((list(loader), set(loader_processes()) - before)[1] for _ in range(2))
    assert first == second != set()
