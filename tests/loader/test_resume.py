import io
import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import feedrate
from loading import (
    STORED_LOADERS,
    Noisy,
    as_lists,
    draws,
    indices,
    plain,
    seed_all,
    steer_at_random,
)

FORMATS = Path(__file__).parents[1] / "formats"


class Lazy(data.Sampler):
    def __iter__(self):
        return ((random.randrange(9) + np.random.randint(9)) for _ in range(20))


class Own(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(20).tolist())


class InPlace(data.Sampler):
    def __init__(self):
        self.indices = list(range(20))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Buckets(data.Sampler):
    """Shuffles each bucket in place as it comes to it, and counts its passes."""

    def __init__(self):
        self.buckets, self.passes = {"short": np.arange(12), "long": np.arange(12, 20)}, 0

    def __iter__(self):
        self.passes += 1
        for bucket in self.buckets.values():
            np.random.default_rng(self.passes).shuffle(bucket)
            yield from bucket.tolist()


class Seeking(data.Sampler):
    done = drawn = 0

    def __len__(self):
        return 20

    def __iter__(self):
        for index in torch.randperm(20)[self.done :].tolist():
            self.done, self.drawn = self.done + 1, self.drawn + 1
            yield index
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class NeverReset(Seeking):
    """Its state at an epoch's end says that all is done, as that of torchdata's sampler does."""

    start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in torch.randperm(20)[self.done :].tolist():
            self.done += 1
            yield index

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Countdown(Seeking):
    def __iter__(self):
        return self

    def __next__(self):
        if self.done == 20:
            raise StopIteration
        self.done += 1
        return 20 - self.done


class WithIterator(data.Sampler):
    def __iter__(self):
        self.latest = Countdown()
        return self.latest


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 20, 20)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(20), 1, 0)},
    "lazy": lambda: {"sampler": Lazy()},
    "own": lambda: {"sampler": Own()},
    "in place": lambda: {"sampler": InPlace()},
    "buckets": lambda: {"sampler": Buckets()},
    "seeking": lambda: {"sampler": Seeking()},
    "never reset": lambda: {"sampler": NeverReset()},
    "iterator": lambda: {"sampler": WithIterator()},
}


def build(order="shuffle", dataset=None, **options):
    options = {"num_workers": "auto"} | options
    return feedrate.DataLoader(dataset or Noisy(20), 4, **ORDERS[order](), **options)


def run(loader, announce=False):
    """Batches without end, for a caller that draws numbers of its own."""
    while True:
        if announce:
            loader.set_epoch(loader.state_dict()["epoch"])
        for batch in loader:
            draws()
            yield plain(batch)


@given(st.sampled_from(list(ORDERS)), st.lists(st.integers(0, 8), max_size=3), st.booleans())
def test_any_stops_give_the_batches_of_an_unbroken_run(order, stints, announce):
    seed_all(0)
    expected = list(islice(run(build(order, max_workers=0), announce), sum(stints) + 7))
    seed_all(0)
    seen, loader = [], build(order, max_workers=0)
    for number, stint in enumerate([*stints, 7], start=1):
        seen += islice(run(loader, announce), stint)
        state = json.loads(json.dumps(loader.state_dict()))
        seed_all(number if seen else 0)  # A loader that has not begun follows the seed.
        loader = build(order, max_workers=0)
        loader.load_state_dict(state)
    assert seen == expected


def test_a_resume_with_other_workers_loads_no_skipped_sample(tmp_path, monkeypatch):
    seed_all(0)
    expected = list(islice(run(build()), 15))
    seed_all(0)
    loader = build()
    seen = list(islice(run(loader), 7))
    steer_at_random(monkeypatch, 1)
    for workers, stint in (("auto", 3), (2, 2), (0, 3)):
        torch.save(loader.state_dict(), file := io.BytesIO())
        loader = build(dataset=Noisy(20, log=tmp_path / str(workers)), num_workers=workers)
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        seen += islice(run(loader), stint)
    assert seen == expected
    assert [len((tmp_path / name).read_text().split()) for name in ("auto", "0")] == [12, 12]


def test_resuming_draws_nothing_from_the_caller():
    loader = build()
    next(iter(loader))
    resumed = build()
    resumed.load_state_dict(loader.state_dict())
    before = torch.get_rng_state()
    assert len(list(resumed)) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("order", ["shuffle", "generator", "own"])
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, "auto")])
def test_a_fixed_loader_resumes_its_order(order, before, after):
    loader = build(order, num_workers=before)
    list(loader)
    batches = iter(loader)
    draws()
    next(batches), next(batches)
    resumed = build(order, num_workers=after)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(batches)


def test_an_unordered_loader_resumes_around_its_gaps():
    loader = build(max_workers=0)
    whole = [plain(batch) for batch in loader]
    loader.set_epoch(0)
    next(iter(loader))
    resumed = build(in_order=False)
    resumed.load_state_dict(loader.state_dict() | {"beyond": [2, 4]})
    assert sorted(map(str, map(plain, resumed))) == sorted(map(str, [whole[1], whole[3]]))
    assert resumed.state_dict()["epoch"] == 1


def test_another_epoch_drops_the_position():
    loader = build(max_workers=0)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert len(list(loader)) == 5


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_sampler_with_a_state_goes_on_without_drawing_again(workers):
    loader, resumed = (build("seeking", num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(batches)
    assert resumed.sampler.drawn == 8


class Level:
    level = 0

    def __len__(self):
        return 8

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Curriculum(Level, data.Sampler):
    def __iter__(self):
        return (index + 10 * self.level for index in range(8))


class Scaled(Level):
    def __getitem__(self, index):
        return index + 100 * self.level


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_what_the_loop_has_told_the_dataset_and_the_sampler_is_restored(workers):
    def make(workers):
        return feedrate.DataLoader(Scaled(), 4, sampler=Curriculum(), num_workers=workers)

    loader, resumed = make(workers), make(1)
    list(loader)
    loader.dataset.level, loader.sampler.level = 1, 2
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == list(range(120, 128))


def test_a_sampler_that_reads_the_loop_resumes_with_the_keys_that_it_had_drawn():
    def make():
        options = {"sampler": Curriculum(), "sampler_ahead": 2, "max_workers": 0}
        return feedrate.DataLoader(range(99), None, num_workers="auto", **options)

    def train(loader, steps):
        for index in islice(loader, steps):
            loader.sampler.level += 1
            yield index

    loader, resumed = make(), make()
    early = list(train(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert [*early, *train(resumed, None)] == list(train(make(), None))


class Counter(Level):
    def __getitem__(self, index):
        self.level += 1
        return index, self.level


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, True), ("auto", False)])
@pytest.mark.parametrize("stop", [3, 8, 11])
def test_each_worker_gets_the_state_of_its_own_copy_back(workers, persistent, stop):
    def make(workers=workers):
        return feedrate.DataLoader(Counter(), num_workers=workers, persistent_workers=persistent)

    loader, resumed = make(), make()
    batches = run(loader)
    list(islice(batches, stop))
    resumed.load_state_dict(state := loader.state_dict())
    assert list(islice(run(resumed), 9)) == list(islice(batches, 9))
    if workers == 2:
        with pytest.raises(ValueError, match="saved with 2 workers, but the loader has 3"):
            make(3).load_state_dict(state)


def test_another_ranks_shuffled_list_is_not_taken_for_ours(monkeypatch):
    loader, other = build("in place", max_workers=0), build("in place", Noisy(40), max_workers=0)
    list(loader)
    state = loader.state_dict()
    other.sampler.indices = list(range(20, 40))
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(RuntimeWarning, match="`InPlace.indices` changes from epoch to epoch"):
        other.load_state_dict(state)
    assert sorted(indices(other)) == list(range(20, 40))


def test_a_sampler_that_cannot_repeat_itself_is_reported():
    class Unseeded(data.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    loader = feedrate.DataLoader(range(1000), 500, sampler=Unseeded())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="another order"):
        assert len(list(loader)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade feedrate"),
        ({"position": "1"}, "damaged"),
        ({"position": -1}, "negative"),
        ({"moments": "AAAA"}, "random states are damaged"),
        ({"batches": 9}, "of an epoch of 9, but the loader has 5"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    loader = build(max_workers=0)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state | change)
    with pytest.raises(ValueError, match="not what the state_dict"):
        loader.load_state_dict({"model": {}})
    assert loader.state_dict() == state


def test_a_stored_state_of_format_1_gives_the_stored_batches():
    stored = json.loads((FORMATS / "loader-state-1.json").read_text())
    loader = build()
    loader.load_state_dict(stored["state"])
    batches = [*loader, *loader]
    assert indices(batches) == stored["indices"]
    assert [batch["draws"][0].tolist() for batch in batches] == stored["draws"]


@pytest.mark.filterwarnings("ignore:to resume a stream")
@pytest.mark.parametrize("version", ["1b", "2"])
@pytest.mark.parametrize("name", STORED_LOADERS)
def test_other_stored_states_give_the_stored_batches(version, name):
    stored = json.loads((FORMATS / f"loader-state-{version}.json").read_text())[name]
    loader = STORED_LOADERS[name]()
    loader.load_state_dict(stored["state"])
    assert as_lists([*loader, *loader]) == stored["batches"]


def test_a_peek_does_not_move_the_checkpoint():
    loader = feedrate.DataLoader(range(20), 2, num_workers="auto", max_workers=0)
    for step, _ in enumerate(islice(loader, 7)):
        if step == 3:
            next(iter(loader))
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 7)


def test_the_number_of_batches_may_depend_on_the_epoch():
    class Growing(data.Sampler):
        def __init__(self):
            self.epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 3 + self.epoch

        def __iter__(self):
            return ([index] for index in range(len(self)))

    first, second = (feedrate.DataLoader(range(9), batch_sampler=Growing()) for _ in range(2))
    first.set_epoch(2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == [1, 2, 3, 4]
