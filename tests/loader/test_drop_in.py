"""With a number of workers, everything is held against the installed torch."""

import copy
import inspect
import pickle
import random
import time
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedrate
from loading import Noisy, Of, Stream, draws, plain, seed_all, where

BOTH = (data.DataLoader, feedrate.DataLoader)


class Eager(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(13).tolist())


class Lazy(data.Sampler):
    def __iter__(self):
        return (random.randrange(13) for _ in range(11))


class InBulk(Noisy):
    def __getitems__(self, keys):
        return [self[key] | {"of": len(keys)} for key in keys]


def noisy_collate(samples):
    return data.default_collate(samples), draws()


def reseed(number):
    info = data.get_worker_info()
    np.random.seed((torch.initial_seed() + number + info.num_workers + info.seed) % 2**32)
    getattr(info.dataset, "dataset", info.dataset).epoch = 7 + info.id


DATASETS = {
    "plain": lambda: Noisy(13),
    "bulk": lambda: InBulk(13),
    "subset": lambda: data.Subset(InBulk(20), range(19, 6, -1)),
    "table": lambda: data.TensorDataset(torch.rand(13, 2), torch.arange(13)),
}
ORDERS = {
    "sequential": lambda size: {"batch_size": size},
    "shuffle": lambda size: {"batch_size": size, "shuffle": True, "drop_last": size == 3},
    "eager": lambda size: {"batch_size": size, "sampler": Eager()},
    "lazy": lambda size: {"batch_size": size, "sampler": Lazy()},
    "weighted": lambda size: {
        "batch_size": size,
        "sampler": data.WeightedRandomSampler([1] * 13, 9),
    },
    "batches": lambda _: {"batch_sampler": [[3, 1], [0], [12, 12, 5]]},
}
workers = st.fixed_dictionaries({"num_workers": st.just(0)}) | st.fixed_dictionaries(
    {
        "num_workers": st.integers(1, 3),
        "prefetch_factor": st.integers(1, 3),
        "persistent_workers": st.booleans(),
        "worker_init_fn": st.sampled_from([None, reseed]),
    }
)


def history(build, seed, cut):
    """Two epochs, the first of which may be cut short, with a caller that draws numbers too."""
    seed_all(seed)
    loader, seen = build(), []
    for limit in (cut, None):
        batches = iter(loader)
        seen.append(draws())
        seen += [(plain(batch), draws()) for batch in islice(batches, limit)]
    own = loader.generator and torch.rand((), generator=loader.generator).item()
    return seen, draws(), own


@settings(max_examples=40)
@given(
    st.sampled_from(list(DATASETS)),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([None, 1, 3, 4]),
    workers,
    st.booleans(),
    st.booleans(),
    st.none() | st.integers(0, 3),
    st.integers(0, 2**32 - 1),
)
def test_indexed_data_gives_torchs_batches_and_random_state(
    dataset, order, size, options, own_generator, own_collate, cut, seed
):
    def build(kind):
        return kind(
            DATASETS[dataset](),
            generator=torch.Generator().manual_seed(seed) if own_generator else None,
            collate_fn=noisy_collate if own_collate and size else None,
            **ORDERS[order](size),
            **options,
        )

    stock, ours = (history(lambda kind=kind: build(kind), seed, cut) for kind in BOTH)
    assert ours == stock


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 7), min_size=3, max_size=3),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
    workers,
    st.none() | st.integers(0, 2),
)
def test_streams_give_torchs_batches_and_random_state(lengths, size, drop_last, options, cut):
    def build(kind):
        return kind(Stream(lengths), size, drop_last=drop_last and bool(size), **options)

    stock, ours = (history(lambda kind=kind: build(kind), 1, cut) for kind in BOTH)
    assert ours == stock


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_take_lambdas_and_local_classes(method):
    class Local:
        def __init__(self, batch):
            self.batch = batch

    options = {"batch_size": 5, "shuffle": True, "num_workers": 1}
    seed_all(0)
    expected = plain(list(data.DataLoader(Noisy(), **options)))
    seed_all(0)
    collate = lambda samples: Local(data.default_collate(samples))  # noqa: E731
    loader = feedrate.DataLoader(
        Noisy(), collate_fn=collate, multiprocessing_context=method, **options
    )
    batches = list(loader)
    assert {type(batch) for batch in batches} == {Local}
    assert plain([batch.batch for batch in batches]) == expected


def test_the_signature_begins_with_torchs():
    stock, ours = (list(inspect.signature(kind).parameters.values()) for kind in BOTH)
    facts = [[(p.name, p.default, p.kind) for p in each[: len(stock)]] for each in (stock, ours)]
    assert facts[0] == facts[1]
    assert isinstance(feedrate.DataLoader[int]([1]), data.DataLoader)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "nope"},
        {"sampler": [0], "shuffle": True},
        {"batch_size": None, "drop_last": True},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
    ],
)
def test_what_torch_refuses_is_refused_in_the_same_way(options):
    with pytest.raises((ValueError, AssertionError)) as stock:
        iter(data.DataLoader([1], **options))
    with pytest.raises(stock.type):
        iter(feedrate.DataLoader([1], **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": "Auto"}, 'whole number or "auto"'),
        ({"max_memory": "4GB"}, 'limits num_workers="auto"'),
        ({"num_workers": "auto", "max_memory": "lots"}, "max_memory must be a size"),
        ({"num_workers": "auto", "max_workers": 1.5}, "max_workers must be a whole number"),
        ({"sampler_ahead": 0}, "sampler_ahead must be 1 or more"),
        ({"on_error": "ignore"}, '"raise" or "skip"'),
        ({"worker_method": "threads"}, '"multiprocessing", "thread" or "ray"'),
        ({"device": "gpu"}, "names no device"),
        ({"dataset": Stream([1]), "on_error": "skip"}, "needs an indexed dataset"),
        ({"dataset": Stream([1]), "num_workers": 2, "worker_method": "thread"}, "all of it"),
    ],
)
def test_mistakes_in_our_own_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        feedrate.DataLoader(**{"dataset": [1]} | options)


def test_iterators_are_independent_unless_persistent():
    loader = feedrate.DataLoader(range(6), 2, num_workers=1)
    first, second = iter(loader), iter(loader)
    assert [next(each).tolist() for each in (first, first, second)] == [[0, 1], [2, 3], [0, 1]]
    assert (len(first), iter(first)) == (3, first)
    with pytest.raises(NotImplementedError):
        pickle.dumps(first)

    kept = feedrate.DataLoader(Of(2, where), None, num_workers=1, persistent_workers=True)
    assert iter(kept) is iter(kept)
    assert list(kept) == list(kept)
    kept._iterator = None  # As Lightning does. The fixture checks that the worker has gone.


def test_a_used_loader_can_be_copied_and_pickled():
    loader = feedrate.DataLoader(Noisy(), 4, shuffle=True, num_workers="auto")
    list(loader)
    twins = [copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    epochs = [(seed_all(0), plain(list(twin)))[1] for twin in twins]
    seed_all(0)
    assert epochs == [plain(list(feedrate.DataLoader(Noisy(), 4, True, num_workers="auto")))] * 3


def test_with_no_workers_a_change_is_seen_at_the_next_batch():
    def run(kind):
        table, subset = data.TensorDataset(torch.zeros(8)), data.Subset(range(99), [*range(8)])
        for (row,), index in zip(kind(table, 2), kind(subset, 2), strict=True):
            yield row.tolist(), index.tolist()
            table.tensors, subset.indices = (table.tensors[0] + 1,), [n + 9 for n in subset.indices]

    stock, ours = (list(run(kind)) for kind in BOTH)
    assert ours == stock


def worker_id(index):
    return index, data.get_worker_info().id


def test_unordered_delivery_deals_the_first_batches_in_turn():
    loader = feedrate.DataLoader(Of(4, worker_id), None, num_workers=2, in_order=False)
    assert sorted(loader) == [[0, 0], [1, 1], [2, 0], [3, 1]]


def test_a_subclass_that_calls_get_iterator_stays_on_our_engine():
    class Endless(feedrate.DataLoader):
        def reset(self):
            self.iterator = self._get_iterator()

    loader = Endless(Of(4, lambda index: 6 // index), 4, on_error="skip")
    loader.reset()
    with pytest.warns(RuntimeWarning, match="skipped sample 0"):
        assert next(loader.iterator).tolist() == [6, 3, 2]


def test_unordered_delivery_goes_past_a_slow_sample(tmp_path):
    def item(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(feedrate.DataLoader(Of(12, item), None, num_workers=2, in_order=False))
    early = list(islice(batches, 8))
    (tmp_path / "go").touch()
    assert 0 not in early
    assert sorted([*early, *batches]) == list(range(12))


def test_datapipes_are_sharded_as_by_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(8)).sharding_filter()
    assert sorted(feedrate.DataLoader(pipe, None, num_workers=2)) == list(range(8))


def test_a_stream_that_outruns_its_length_warns():
    class Short(Stream):
        def __len__(self):
            return 2

    loader = feedrate.DataLoader(Short([2, 2]), None, num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert len(list(loader)) == 4


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pinning_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(feedrate.DataLoader(range(3), pin_memory=True))) == 3


def test_tune_takes_a_fixed_loader_and_refuses_an_automatic_one():
    with pytest.raises(ValueError, match="tunes itself"):
        feedrate.tune(feedrate.DataLoader(Noisy(), num_workers="auto"))
    loader = feedrate.DataLoader(Noisy(), 4, device="meta")
    best = feedrate.tune(loader, budget=2, progress=False).loader()
    assert [batch["index"].device.type for batch in best] == ["meta"] * 6
    assert loader.state_dict()["epoch"] == 0
