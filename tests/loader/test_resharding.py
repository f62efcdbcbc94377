"""Indexed data resumes in the middle of an epoch on other ranks, or with another batch size."""

import json
import os
from collections import Counter
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedrate
from feedrate.datasets.samplers import BlockShuffle
from loading import Noisy, indices, seed_all


def distributed(count, ranks, rank):
    return {"sampler": data.DistributedSampler(range(count), ranks, rank, seed=5)}


def as_lightning(count, ranks, rank):
    return distributed(count, ranks, rank) if ranks > 1 else {"shuffle": True}


def with_a_generator(count, ranks, rank):
    options = as_lightning(count, ranks, rank)
    return options | {"generator": torch.Generator().manual_seed(1)}


def in_blocks(count, ranks, rank):
    sampler = BlockShuffle(np.arange(count), 4, seed=0)
    sampler.num_replicas, sampler.rank = ranks, rank
    return {"sampler": sampler}


def loaders(order, count, ranks, size, **options):
    options = {"num_workers": "auto", "max_workers": 0} | options
    made = (order(count, ranks, rank) | options for rank in range(ranks))
    return [feedrate.DataLoader(range(count), size, **each) for each in made]


layouts = st.tuples(st.integers(1, 4), st.integers(2, 5))


@settings(max_examples=25)
@given(
    st.sampled_from([distributed, as_lightning, with_a_generator, in_blocks]),
    st.integers(70, 90),
    st.lists(st.tuples(layouts, st.integers(1, 2)), min_size=1, max_size=2),
    layouts,
    st.sampled_from([{}, {"num_workers": 0, "max_workers": None}]),
)
def test_each_remaining_sample_comes_once_and_ranks_stay_in_step(
    order, count, stints, last, options
):
    seen, state, count = Counter(), None, count + 15
    for number, ((ranks, size), steps) in enumerate([*stints, (last, None)]):
        taken = []
        for rank, loader in enumerate(group := loaders(order, count, ranks, size, **options)):
            seed_all(number)
            with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
                loader.load_state_dict(state) if state else loader.set_epoch(3)
                taken.append([batch.tolist() for batch in islice(loader, steps)])
        assert len(set(map(len, taken))) == 1
        assert all(0 < len(batch) <= size for batches in taken for batch in batches)
        seen.update(index for batches in taken for batch in batches for index in batch)
        state = json.loads(json.dumps(group[0].state_dict()))
    assert set(seen) == set(range(count))
    if {layout for layout, _ in stints} != {last}:  # Or it is the sampler that pads.
        assert seen.total() == count
    assert len(list(group[0])) == len(group[0])


def test_a_sample_is_repeated_only_where_a_rank_would_have_no_batch():
    (first,) = loaders(distributed, 8, 1, 3)
    seen = next(iter(first)).tolist()
    for loader in loaders(distributed, 8, 2, 1):
        loader.load_state_dict(first.state_dict())
        rest = torch.cat(list(loader)).tolist()
        assert len(rest) == 3
        seen += rest
    assert set(seen) == set(range(8))


def test_drop_last_drops_the_last_step_of_the_rest():
    (first,), (second,) = (loaders(distributed, 20, 1, size, drop_last=True) for size in (3, 5))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [len(batch) for batch in second] == [5, 5, 5]


def test_no_batch_after_the_change_repeats_an_earlier_ones_draws():
    first, second = (
        feedrate.DataLoader(Noisy(), size, True, num_workers="auto") for size in (2, 5)
    )
    batches = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    batches += second
    assert sorted(indices(batches)) == list(range(24))
    assert len({row[0] for batch in batches for row in batch["draws"].tolist()}) == 24


class Unseeded(data.Sampler):
    def __len__(self):
        return 999

    def __iter__(self):
        return iter(np.random.default_rng().permutation(999).tolist())


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"sampler": Unseeded()}, {"sampler": Unseeded()}, "gives another order"),
        ({"sampler": Unseeded()}, {"shuffle": True}, r"\(Unseeded\), but the loader has 999"),
        ({}, {"sampler": range(500)}, "but the loader has 500 samples"),
    ],
)
def test_an_order_that_cannot_be_drawn_again_is_refused(before, after, message):
    first = feedrate.DataLoader(range(999), 20, **before)
    second = feedrate.DataLoader(range(999), 30, **after)
    next(iter(first))
    with pytest.raises(ValueError, match=message):
        second.load_state_dict(first.state_dict()) or list(second)
