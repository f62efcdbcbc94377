"""With "auto", the controller's choices must never show in the batches."""

import copy
import dataclasses
import functools
import itertools
import os
import random
import subprocess
import sys
import threading
import time
import types
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import feedrate
from feedrate.loader import autoscaler
from feedrate.loader.integrations.stock import why_workers_are_unsafe
from feedrate.system.machine import describe_machine
from loading import (
    Noisy,
    Of,
    OneShot,
    Stream,
    draws,
    indices,
    plain,
    seed_all,
    steer_at_random,
    where,
)
from support import linux_only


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


def test_known_data_moves_between_the_main_process_and_workers_without_a_trace(images, monkeypatch):
    def history(**options):
        seed_all(0)
        loader = auto(images, 2, shuffle=True, **options)
        while True:
            for batch in loader:
                counts.append(loader.stats.workers)
                yield plain(batch), draws()

    steer_at_random(monkeypatch, 0)
    counts, steered = [], []
    with torch.autocast("cpu"):
        for each in history():  # How many batches it takes to see both counts depends on timing.
            steered.append(each)
            if len(steered) >= 18 and {0, 3} <= set(counts):
                break
        assert steered == list(islice(history(max_workers=0), len(steered)))


@pytest.mark.parametrize(("order", "epochs"), [("shuffle", 1), ("generator", 3), ("counting", 3)])
def test_the_order_and_the_callers_state_are_torchs(order, epochs):
    def history(kind, workers):
        seed_all(0)
        loader = kind(range(24), 5, num_workers=workers, **ORDERS[order]())
        orders = [[batch.tolist() for batch in islice(loader, cut)] for cut in (None, 2, None)]
        return orders[:epochs], draws()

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
    loader = auto(dataset, None, persistent_workers=persistent, max_workers=1)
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


def test_an_iterator_that_can_be_read_only_once_is_not_copied():
    loader = auto(OneShot(iter(range(3)), iter(range(3, 6))), None)
    assert [*islice(loader, 2), *loader] == list(range(6))
    numbers = iter(range(6))
    loader = auto(Of(3, lambda _: next(numbers)), None)
    assert [*loader, *loader] == list(range(6))


rows = iter(())  # A script's global, which happens to be named like an attribute.


def test_an_iterator_that_gives_no_samples_does_not_keep_a_dataset_from_workers():
    class Client(Of):
        def __getitem__(self, index):
            return self.rows[index] and os.getpid()

    dataset = Client(2, None)
    dataset.rows, dataset.connection = [1, 1], types.SimpleNamespace(ids=itertools.count())
    assert os.getpid() not in list(auto(dataset, None))


def draw_until(loader, condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        for batch in loader:
            if condition(batch):
                return
            assert time.monotonic() < deadline, loader.stats


def test_it_goes_past_the_cores_for_waiting_and_back_to_one():
    slow = torch.ones(()).share_memory_()
    loader = auto(Of(10**6, lambda _: time.sleep(0.05 * slow.item()) or 0), None, max_workers=6)
    batches = iter(loader)
    draw_until(batches, lambda _: loader.stats.workers == 6)
    slow.zero_()
    draw_until(batches, lambda _: time.sleep(0.03) or loader.stats.workers == 1)


def test_known_data_loads_in_the_main_process_when_workers_only_cost():
    loader = auto(range(10**6), None)
    draw_until(iter(loader), lambda _: time.sleep(0.01) or loader.stats.workers == 0)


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
    batches, pids = iter(auto(Hungry(10**6, None), None, max_memory=limit)), set()
    draw_until(batches, lambda pid: pids.add(pid) or len(pids) == 2)
    assert set(islice(batches, 60)) <= pids


def test_unknown_code_never_runs_in_the_main_process(monkeypatch):
    steer_at_random(monkeypatch, 9)
    assert os.getpid() not in [pid for _, pid in auto(Of(30, where), None)]
    assert os.getpid() not in list(auto(range(30), collate_fn=lambda _: os.getpid()))


def test_unknown_code_is_found_among_the_many_parts_of_a_concat(monkeypatch):
    class Part:  # It inherits from no `Dataset`, and holds nothing but data.
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return os.getpid()

    steer_at_random(monkeypatch, 9)
    dataset = data.ConcatDataset([Part() for _ in range(100)])
    assert os.getpid() not in list(auto(dataset, None))
    assert "dataset.datasets[0]" in why_workers_are_unsafe(data.DataLoader(dataset))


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
    other_thread_has_loaded = threading.Event()

    def item(index):
        if index:
            other_thread_has_loaded.set()
        assert other_thread_has_loaded.wait(60)
        return index, os.getpid(), threading.get_ident()

    before = threading.active_count()
    loader = feedrate.DataLoader(Of(80, item), None, num_workers=workers, worker_method="thread")
    order, pids, threads = zip(*loader, strict=True)
    assert (order, set(pids)) == (tuple(range(80)), {os.getpid()})
    assert len(set(threads)) > 1
    assert threading.active_count() <= before


class Hooked(Noisy, feedrate.BatchSource):
    samples_ahead = 15

    def __init__(self):
        super().__init__()
        self.expected = []

    def read_ahead(self, keys):
        self.expected.append(keys)

    def fill_batch(self, keys, allocate):
        out = allocate((len(keys), 20_000), torch.int64)
        return out.copy_(torch.tensor(keys)[:, None])


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_reading_ahead_leaves_no_trace_in_the_order_or_the_state(workers):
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


def test_a_step_that_works_in_place_cannot_reach_the_data():
    table = torch.ones(6, 2)
    for batch in auto(Of(6, table.__getitem__), collate_fn=list, max_workers=0):
        batch[0].zero_()
    assert table.all()


def shuffles(*loaders, epochs=4):
    return [tuple(torch.cat(list(each)).tolist()) for _ in range(epochs) for each in loaders]


def shuffling(**options):
    return auto(range(50), 50, **{"shuffle": True, "max_workers": 0} | options)


def used():
    loader = shuffling()
    next(iter(loader))
    return loader


def at_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return loader


PAIRS = {
    "auto": lambda: (shuffling(), shuffling()),
    "fixed": lambda: (shuffling(), feedrate.DataLoader(range(50), 50, True)),
    "torch's": lambda: (shuffling(), data.DataLoader(range(50), 50, True)),
    "copy": lambda: (loader := used(), copy.copy(loader)),
    "deep copy": lambda: (loader := used(), copy.deepcopy(loader)),
    "late start": lambda: [at_epoch(shuffling(shuffle=None, sampler=Lazy()), 3) for _ in "ab"],
}


@pytest.mark.parametrize("pair", PAIRS)
def test_two_loaders_share_no_shuffle(pair):
    seed_all(0)
    assert len(set(shuffles(*PAIRS[pair]()))) == 8


def test_a_shuffle_follows_from_the_seed_and_the_program_alone():
    def program(make, *, saves=False):
        seed_all(0)
        loader = make()
        state = loader.state_dict() if saves else None
        torch.rand(4)
        if state:
            (loader := make()).load_state_dict(state)
        return shuffles(loader)

    expected = program(shuffling)
    seed_all(0)
    alive = used()  # Its stream of seeds runs through the program's.
    assert program(shuffling) == expected
    assert program(lambda: copy.deepcopy(alive)) == expected
    assert program(shuffling, saves=True) == expected


class Curriculum(data.Sampler):
    step = 0

    def __iter__(self):
        return (self.step for _ in range(50))


@pytest.mark.parametrize(("options", "ahead"), [({}, 32), ({"sampler_ahead": 3}, 3)])
@pytest.mark.parametrize("most", [0, 3])
def test_a_sampler_of_the_users_runs_a_fixed_distance_ahead(options, ahead, most, monkeypatch):
    steer_at_random(monkeypatch, 0)
    sampler, seen = Curriculum(), []
    for step in auto(range(50), None, sampler=sampler, max_workers=most, **options):
        seen.append(step)
        sampler.step += 1
    assert seen == [max(0, step - ahead) for step in range(50)]


def test_a_sampler_that_never_ends_hears_of_each_epoch():
    class Endless(data.Sampler):
        sampler = None

        def __iter__(self):
            while True:
                yield from self.sampler

    endless = Endless()
    endless.sampler = data.DistributedSampler(range(30), 1, 0)
    batches, orders = iter(auto(range(30), 30, sampler=endless, sampler_ahead=1)), set()
    for epoch in range(5):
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
    loader, counts = auto(range(20), None), []
    thread = threading.Thread(target=lambda: counts.extend(loader.stats.workers for _ in loader))
    thread.start()
    thread.join()
    assert len(counts) == 20
    assert 0 not in counts


class Filling(feedrate.BatchSource):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index

    def fill_batch(self, keys, allocate):
        return torch.tensor(keys)


@pytest.mark.parametrize(("options", "workers"), [({}, 2), ({"max_memory": "1TB"}, 1)])
def test_a_batch_source_starts_on_two_workers_unless_memory_is_limited(
    options, workers, monkeypatch
):
    machine = dataclasses.replace(describe_machine(with_gpus=False), cpus=4)
    monkeypatch.setattr(autoscaler, "describe_machine", lambda **_: machine)
    loader = feedrate.DataLoader(Filling(), 8, num_workers="auto", **options)
    assert [batch.tolist() for batch in loader] == [list(range(8))]
    assert loader.stats.workers == workers


def policy(_):
    return os.sched_getscheduler(0)


@linux_only
def test_only_the_workers_of_auto_give_way_to_the_loop():
    if (own := os.sched_getscheduler(0)) != os.SCHED_OTHER:
        pytest.skip("a policy that the user has chosen is kept")
    dataset = Of(2, policy)
    assert list(feedrate.DataLoader(dataset, None, num_workers="auto")) == [os.SCHED_BATCH] * 2
    assert list(feedrate.DataLoader(dataset, None, num_workers=1)) == [own] * 2
    assert os.sched_getscheduler(0) == own
