"""With "auto", the controller's choices must never show in the batches."""

import functools
import os
import random
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import feedrate
from loading import Noisy, Of, Stream, draws, indices, plain, seed_all, steer_at_random, where


class Lazy(data.Sampler):
    def __iter__(self):
        return (random.randrange(24) for _ in range(24))


class Counting(data.Sampler):
    """Has a generator of its own, and counts its epochs as each one ends."""

    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(0), 0

    def __iter__(self):
        for _ in range(24):
            yield (int(self.rng.integers(24)) + self.epoch) % 24
        self.epoch += 1


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "lazy": lambda: {"sampler": Lazy()},
    "counting": lambda: {"sampler": Counting()},
}


def auto(dataset, size=3, **options):
    return feedrate.DataLoader(dataset, size, num_workers="auto", **options)


@pytest.mark.parametrize("order", ORDERS)
def test_choices_change_neither_batches_nor_the_callers_draws(order, monkeypatch):
    def history(**options):
        seed_all(0)
        loader = auto(Noisy(), **ORDERS[order](), **options)
        return [(plain(b), draws()) for cut in (6, None, None) for b in islice(loader, cut)]

    expected = history(max_workers=0)
    assert history() == expected
    for seed in range(2):
        steer_at_random(monkeypatch, seed)
        assert history() == expected


def test_random_steering_really_mixes_the_caller_with_workers(monkeypatch):
    steer_at_random(monkeypatch, 0)
    places = set()
    for _, pid in auto(Of(1000, where), None):
        places.add(pid)
        if os.getpid() in places and len(places) > 2:
            break
    assert os.getpid() in places
    assert len(places) > 2


@pytest.mark.parametrize("order", ["shuffle", "generator", "counting"])
def test_the_order_and_the_callers_state_are_torchs(order):
    def history(kind, workers):
        seed_all(0)
        loader = kind(range(24), 5, num_workers=workers, **ORDERS[order]())
        return [batch.tolist() for cut in (None, 2, None) for batch in islice(loader, cut)], draws()

    assert history(feedrate.DataLoader, "auto") == history(data.DataLoader, 0)


def test_draws_follow_from_seed_epoch_rank_and_position(monkeypatch):
    def epoch(seed=0, number=0, rank=0, burn=0):
        seed_all(seed)
        monkeypatch.setenv("RANK", str(rank))
        loader = auto(Noisy(), shuffle=True, max_workers=0)
        for _ in range(burn):
            list(loader), draws()
        loader.set_epoch(number)
        return [draw for batch in loader for draw in batch["draws"].flatten().tolist()]

    runs = [epoch(), epoch(seed=1), epoch(number=2), epoch(rank=1)]
    assert len({draw for run in runs for draw in run}) == 4 * 24 * 3
    assert [epoch(burn=3), epoch(number=2, burn=2)] == [runs[0], runs[2]]


def test_loaders_built_anew_for_each_epoch_do_not_repeat_a_lazy_sampler():
    first, second = (indices(auto(Noisy(), sampler=Lazy(), max_workers=0)) for _ in range(2))
    assert first[3:12] != second[:9]


@pytest.mark.parametrize("persistent", [False, True])
def test_changes_between_epochs_are_seen(persistent):
    dataset = Of(2, where)
    loader = auto(dataset, None, persistent_workers=persistent, timeout=60)
    first, second = list(loader), list(loader)
    assert (first[0] == second[0]) is persistent
    dataset.make = lambda index: -index
    assert list(loader) == [0, -1]

    loader = auto(data.Subset(Noisy(), [1]), persistent_workers=persistent, timeout=60)
    for epoch in (0, 4):
        loader.set_epoch(epoch)
        assert [batch["epoch"].item() for batch in loader] == [epoch]


def test_a_stream_comes_once_and_in_order():
    class Unsharded(data.IterableDataset):
        def __iter__(self):
            for index in range(60):
                time.sleep(0.005)
                yield index

    assert list(auto(Unsharded(), None)) == list(range(60))
    runs = [(seed_all(0), plain(list(auto(Stream([7]), max_workers=n))))[1] for n in (0, 8)]
    assert runs[0] == runs[1]


def test_a_stream_that_can_be_read_only_once_is_not_copied():
    class Once(data.IterableDataset):
        def __init__(self):
            self.source = iter(range(6))

        def __iter__(self):
            return self.source

    loader = auto(Once(), None)
    assert [*islice(loader, 2), *loader] == list(range(6))


def draw_until(loader, condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        for batch in loader:
            if condition(batch):
                return
            assert time.monotonic() < deadline, loader.stats


def test_it_goes_past_the_cores_for_waiting_and_back_to_none(tmp_path):
    slow = torch.ones(()).share_memory_()
    loader = auto(
        Of(10**6, lambda index: time.sleep(0.05 * slow.item()) or where(index)), None, max_workers=6
    )
    batches = iter(loader)
    draw_until(batches, lambda _: loader.stats.workers == 6)
    slow.zero_()
    draw_until(batches, lambda batch: time.sleep(0.03) or batch[1] == os.getpid())
    assert loader.stats.workers == 0
    slow.fill_(1)
    draw_until(batches, lambda _: loader.stats.workers > 1)


def test_a_slow_sample_holds_up_no_other_work(tmp_path):
    def item(index):
        if index == 3:
            (tmp_path / "reached").touch()
        while index == 0 and not (tmp_path / "reached").exists():
            time.sleep(0.01)
        return index

    assert list(auto(Of(6, item), None, timeout=30)) == list(range(6))


def test_max_memory_bounds_the_workers():
    class Hungry(Of):
        def __getitem__(self, index):
            self.held = vars(self).get("held", b"") or b"x" * 200_000_000
            time.sleep(0.02)
            return os.getpid()

    limit = psutil.Process().memory_info().rss + 550_000_000
    assert len(set(auto(Hungry(100, None), None, max_memory=limit))) == 2


@pytest.mark.parametrize("habit", ["opens a handle", "needs worker info", "has an init function"])
def test_data_sets_that_need_a_worker_keep_one(habit, monkeypatch):
    class Lazily(Of):
        def __getitem__(self, index):
            if habit == "opens a handle":
                vars(self).setdefault("handle", object())
            elif habit == "needs worker info":
                assert data.get_worker_info().id >= 0
            return os.getpid()

    steer_at_random(monkeypatch, 9)  # Begins with a worker, as the controller does.
    init = (lambda _: None) if habit == "has an init function" else None
    assert os.getpid() not in list(auto(Lazily(30, None), None, worker_init_fn=init))


def test_what_cannot_be_sent_is_named_and_auto_goes_on_without_workers():
    dataset = Noisy(4)
    dataset.inner = Noisy()
    dataset.inner.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"`dataset\.inner\.lock` cannot be sent"):
        iter(feedrate.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    with pytest.warns(RuntimeWarning, match=r"0 workers: `dataset\.inner\.lock`"):
        assert indices(auto(dataset, multiprocessing_context="spawn")) == [0, 1, 2, 3]


def test_auto_does_not_run_an_unguarded_script_again(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import feedrate\n"
        "print('started')\n"
        "options = dict(num_workers='auto', multiprocessing_context='spawn')\n"
        "print(list(feedrate.DataLoader(range(3), None, **options)))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "started\n[0, 1, 2]\n"
    assert "would run train.py again" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("workers", [3, "auto"])
def test_threads_load_in_order_in_this_process(workers):
    def item(index):
        time.sleep(0.005)
        return index, os.getpid(), threading.get_ident()

    before = threading.active_count()
    loader = feedrate.DataLoader(Of(80, item), None, num_workers=workers, worker_method="thread")
    order, pids, threads = zip(*loader, strict=True)
    assert (order, set(pids)) == (tuple(range(80)), {os.getpid()})
    assert len(set(threads)) > 1
    assert threading.active_count() <= before


class Hooked(Noisy):
    _samples_ahead = 15

    def __init__(self):
        super().__init__()
        self.expected = []

    def _expect_keys(self, keys):
        self.expected.append(keys)

    def _fill_batch(self, keys, allocate):
        out = allocate((len(keys), 20_000), torch.int64)
        return out.copy_(torch.tensor(keys)[:, None])


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_our_data_sets_fill_batches_and_hear_of_keys_ahead(workers):
    def build(dataset):
        options = {"num_workers": workers, "worker_method": "thread", **ORDERS["generator"]()}
        return feedrate.DataLoader(dataset, 3, **options)

    dataset = Hooked()
    hooked, usual = build(dataset), build(Noisy())
    for cut in (1, 4, None):
        dataset.expected.clear()
        given = [batch[:, -1].tolist() for batch in islice(hooked, cut)]
        assert given == [batch["index"].tolist() for batch in islice(usual, cut)]
        assert dataset.expected[: len(given)] == given
        assert len(dataset.expected) >= min(len(given) + 2, 8)
        assert hooked.state_dict()["position"] == (cut or 0)
        assert torch.equal(hooked.generator.get_state(), usual.generator.get_state())


def test_a_workers_seed_differs_from_epoch_to_epoch():
    loader = auto(Of(1, lambda _: data.get_worker_info().seed), None, worker_init_fn=id)
    assert len({seed for _ in range(3) for seed in loader}) == 3


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_a_data_set_that_works_in_place_is_not_spoilt(ones):
    rows = ones((20_000, 4))

    def halved(index):
        row = rows[7 + index]
        row /= 2
        return row

    loader = auto(Of(60, halved), 1)
    assert all((batch == 0.5).all() for _ in range(2) for batch in loader)
    assert (rows == 1).all()


def test_a_step_that_works_in_place_cannot_reach_the_data():
    rows = torch.ones(6, 2)
    for batch in auto(Of(6, rows.__getitem__), collate_fn=list, max_workers=0):
        batch[0].zero_()
    assert rows.all()


def test_two_loaders_share_no_shuffle():
    seed_all(0)
    first, second = (auto(range(50), 50, shuffle=True, max_workers=0) for _ in range(2))
    orders = [tuple(next(iter(each)).tolist()) for _ in range(4) for each in (first, second)]
    assert len(set(orders)) == 8


def test_a_sampler_that_never_ends_hears_of_each_epoch():
    class Endless(data.Sampler):
        sampler = None

        def __iter__(self):
            while True:
                yield from self.sampler

    endless = Endless()
    endless.sampler = data.DistributedSampler(range(30), 1, 0)
    batches, orders = iter(auto(range(30), 30, sampler=endless, max_workers=0)), set()
    for epoch in range(4):
        endless.sampler.set_epoch(epoch)
        orders.add(tuple(next(batches).tolist()))
    assert len(orders) == 4


def test_persistent_workers_see_a_change_behind_a_closure_and_a_partial():
    settings = {"gain": 1}
    make = functools.partial(lambda index, offset: settings["gain"] + offset, offset=0)
    loader = auto(Of(1, make), None, persistent_workers=True, timeout=60)
    seen = list(loader)
    settings["gain"] = 2
    seen += loader
    make.keywords["offset"] = 10
    assert [*seen, *loader] == [1, 2, 12]


def test_a_side_thread_loads_nothing_itself(monkeypatch):
    steer_at_random(monkeypatch, 0)
    places = set()
    thread = threading.Thread(target=lambda: places.update(p for _, p in auto(Of(20, where), None)))
    thread.start()
    thread.join()
    assert places
    assert os.getpid() not in places
