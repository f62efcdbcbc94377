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
from loading import Noisy, Stream, draws, indices, plain, seed_all, steer_at_random

STORED = Path(__file__).parents[1] / "records" / "formats" / "loader-state-1.json"


class Lazy(data.Sampler):
    def __iter__(self):
        return ((random.randrange(9) + np.random.randint(9)) for _ in range(20))


class Own(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(20).tolist())


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 20, 20)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(20), 1, 0)},
    "lazy": lambda: {"sampler": Lazy()},
    "own": lambda: {"sampler": Own()},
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
        seed_all(number)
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


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_stream_is_read_again_up_to_its_position(workers):
    loader, resumed = (feedrate.DataLoader(Stream([5, 3]), num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="first 2 batches are read again"):
        assert [batch[0] for batch in resumed] == [batch[0] for batch in batches]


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
        ({"format": 2}, "Upgrade feedrate"),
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
    stored = json.loads(STORED.read_text())
    loader = build()
    loader.load_state_dict(stored["state"])
    batches = [*loader, *loader]
    assert indices(batches) == stored["indices"]
    assert [batch["draws"][0].tolist() for batch in batches] == stored["draws"]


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
