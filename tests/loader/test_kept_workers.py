"""Workers outlive an epoch only if new ones would give the same batches."""

import functools
import gc
import os
import pickle
import signal
import time
import types
from collections import deque
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import feedrate
from awkward import loader_processes
from feedrate.loader.iterator import LoaderRuntime
from loading import Of, plain, seed_all, where
from support import needs_fork, write_classes

SETTINGS = {"gain": 1}
EARLIER = set()


@pytest.fixture(autouse=True)
def _note_earlier_processes():
    """Another file's tests may have started a server, which runs until the session ends."""
    EARLIER.update(loader_processes())


def own_processes():
    return set(loader_processes()) - EARLIER


def with_a_worker(dataset, size=None, **options):
    return feedrate.DataLoader(
        dataset, size, num_workers="auto", max_workers=1, timeout=60, **options
    )


def workers_after_an_epoch(loader):
    return plain(list(loader)), own_processes()


@pytest.mark.parametrize("ours", [False, True])
def test_known_data_keeps_its_workers_until_it_changes(ours, images, tmp_path):
    if ours:
        images = feedrate.ImageDataset(write_classes(tmp_path / "ours"), images.transform)
    seed_all(0)
    loader = with_a_worker(images, 4)
    (first, workers), (second, kept) = (workers_after_an_epoch(loader) for _ in range(2))
    assert workers == kept != set()
    assert first != second
    images.transform.transforms[0].size = (2, 2)
    assert {batch.shape[-1] for batch, _ in loader} == {2}
    assert not workers & own_processes()
    del loader
    assert not own_processes()


def test_workers_are_kept_for_a_caller_that_never_asks_for_the_end():
    loader = with_a_worker(range(4))
    assert list(islice(loader, 4)) == [0, 1, 2, 3]
    workers = own_processes()
    assert workers_after_an_epoch(loader)[1] == workers != set()
    next(iter(loader))
    assert not own_processes()


def test_two_iterators_do_not_share_kept_workers():
    loader = with_a_worker(range(5))
    list(loader)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(5)]


@functools.cache
def remembered(image):
    return image


def by_import(image):
    import json

    return json and image


@pytest.mark.parametrize("step", [remembered, by_import, where])
def test_code_that_may_hide_state_gets_new_workers_in_each_epoch(step):
    assert workers_after_an_epoch(loader := with_a_worker(Of(2, step)))[1] == set()
    assert loader.stats.workers == 1


class Scaled:
    def __init__(self, path):
        self.path, self.rows = path, np.ones(999)

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return float(self.rows[500] * SETTINGS["gain"])


class Caching(Scaled):
    label = None

    def __getitem__(self, _):
        self.label = self.label or self.path.read_text()
        return self.label


@needs_fork
def test_the_users_own_dataset_keeps_its_workers_until_it_changes(tmp_path, monkeypatch):
    loader = with_a_worker(Scaled(tmp_path))
    (first, workers), (second, kept) = (workers_after_an_epoch(loader) for _ in range(2))
    assert (first, workers) == (second, kept)
    assert workers
    loader.dataset.rows[500] = 2
    assert list(loader) == [2]
    monkeypatch.setitem(SETTINGS, "gain", 3)
    assert list(loader) == [6]


def test_what_a_worker_has_cached_is_gone_in_the_next_epoch(tmp_path):
    loader = with_a_worker(Caching(path := tmp_path / "label"))
    for label in ("cat", "dog", "bird"):
        path.write_text(label)
        assert list(loader) == [label]


class Relabelled(feedrate.ImageDataset):
    def __getitem__(self, index):
        return self.targets[index], self.classes[0]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_to_the_targets_or_classes_of_our_dataset_is_seen(persistent, tmp_path):
    dataset = Relabelled(write_classes(tmp_path, each=1))
    assert dataset.targets == [0, 1]
    loader = with_a_worker(dataset, persistent_workers=persistent)
    assert list(loader) == [[0, "cat"], [1, "cat"]]
    dataset.targets[1] = 7
    assert list(loader) == [[0, "cat"], [7, "cat"]]
    dataset.classes[0] = "lynx"
    assert list(loader) == [[0, "lynx"], [7, "lynx"]]
    assert pickle.loads(pickle.dumps(dataset)).targets == [0, 7]  # As unforked workers get it.


def test_a_change_to_one_item_of_known_data_is_seen():
    rows = [[n] for n in range(1000)]
    loader = with_a_worker(data.Subset(rows, [777]))
    assert list(loader) == [[777]]
    rows[777][0] = -1
    assert list(loader) == [[-1]]


class Slotted:
    __slots__ = ("value",)


class Everything:
    shared = 0

    def __init__(self):
        import pandas

        self.labels, self.by_key, self.bad = [0] * 999, dict.fromkeys(range(999), 0), {5}
        self.tensor, self.array = torch.zeros(999), np.zeros((999, 2)).T
        self.frame, self.recent = pandas.DataFrame({"label": [0] * 999}), deque([0] * 999)
        self.slotted, self.options, self.extra = Slotted(), types.SimpleNamespace(on=0), None
        self.slotted.value = 0

    def __len__(self):
        return 1

    def __getitem__(self, _):
        found = [self.labels[1], self.by_key[700], 1 in self.bad, self.tensor[1], self.array[0, 1]]
        found += [self.frame.label[1], self.recent[500], self.slotted.value, self.options.on]
        found += [self.extra or 0, self.shared, SETTINGS["gain"], os.environ.get("LOADER_TEST", 0)]
        return [float(each) for each in found], os.getpid()


@needs_fork
def test_persistent_workers_stay_until_anything_changes(monkeypatch):
    pytest.importorskip("pandas")
    dataset = Everything()
    loader = with_a_worker(dataset, persistent_workers=True)
    changes = [
        lambda: dataset.labels.__setitem__(1, 1),
        lambda: dataset.by_key.update({700: 1}),
        lambda: (dataset.bad.clear(), dataset.bad.add(1)),
        lambda: dataset.tensor.numpy().__setitem__(1, 1),
        lambda: dataset.array.__setitem__((0, 1), 1),
        lambda: dataset.frame.loc.__setitem__((1, "label"), 1),
        lambda: dataset.recent.__setitem__(500, 1),
        lambda: setattr(dataset.slotted, "value", 1),
        lambda: setattr(dataset.options, "on", 1),
        lambda: setattr(dataset, "extra", 1),
        lambda: monkeypatch.setattr(Everything, "shared", 1),
        lambda: monkeypatch.setitem(SETTINGS, "gain", 2),
        lambda: monkeypatch.setenv("LOADER_TEST", "1"),
    ]
    ((before, pid),) = loader
    assert list(loader) == [[before, pid]]
    for place, change in enumerate(changes):
        change()
        ((now, _),) = loader
        assert [at for at in range(len(now)) if now[at] != before[at]] == [place]
        before = now


def test_a_handle_that_is_opened_on_first_use_does_not_end_persistent_workers():
    class Lazily(Of):
        handle = None

        def __getitem__(self, index):
            self.handle = self.handle or object()
            return where(index)

    loader = with_a_worker(Lazily(2, None), persistent_workers=True)
    assert list(loader) == list(loader)


@pytest.mark.parametrize("handover", ["keep_pool", "take_pool"])
def test_ctrl_c_while_kept_workers_change_hands_leaves_none_behind(monkeypatch, handover):
    usual, loader = getattr(LoaderRuntime, handover), with_a_worker(range(6))
    _, workers = workers_after_an_epoch(loader)
    assert workers

    def interrupted(runtime, *pool):
        taken = None if pool else usual(runtime)
        signal.raise_signal(signal.SIGINT)
        return usual(runtime, *pool) if pool else taken

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(LoaderRuntime, handover, interrupted)
        list(loader)
    del loader
    gc.collect()
    assert not workers & own_processes()


class Sleeping:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(0)
        return index


class ReadingTheClock(Sleeping):
    def __getitem__(self, index):
        return time.time()


@pytest.mark.parametrize(("kind", "are_kept"), [(Sleeping, True), (ReadingTheClock, False)])
def test_a_module_counts_by_the_members_that_are_used(kind, are_kept):
    loader = with_a_worker(kind())
    assert bool(workers_after_an_epoch(loader)[1]) == are_kept
