"""Over a dataset with a computed shuffle, the loader stores no order and resumes at once."""

import json
import os
from itertools import chain, islice, product
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data

import feedrate
from feedrate.datasets.ordering.permutation import permute
from feedrate.protocols.samplers import ComputedShuffle
from loading import seed_all

HUGE = 10**13  # Neither a permutation of this nor a walk through it would ever end.


class Numbers(ComputedShuffle):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index

    def shuffled(self, positions, seed):
        return permute(positions, self.count, seed % 2**62)


def listed(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]


def on_ranks(dataset, ranks, size, steps, state=None, **options):
    """Return the steps' global batches, and the first rank's state after them."""
    taken, states = [], []
    for rank in range(ranks):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
            sampler = data.DistributedSampler(dataset, ranks, rank, seed=3)
            loader = feedrate.DataLoader(dataset, size, sampler=sampler, **options)
            loader.load_state_dict(state) if state else loader.set_epoch(2)
            taken.append(listed(islice(loader, steps)))
            states.append(json.loads(json.dumps(loader.state_dict())))
    return [sorted(chain(*step)) for step in zip(*taken, strict=True)], states[0]


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_shuffle_follows_the_seed_and_draws_what_torch_does(workers):
    def two_epochs(kind, seed, **options):
        seed_all(seed)
        loader = kind(Numbers(50), 7, shuffle=True, **options)
        return [[*chain(*listed(loader))] for _ in range(2)], torch.rand(()).item()

    (first, second), draw = two_epochs(feedrate.DataLoader, 0, num_workers=workers)
    assert sorted(first) == sorted(second) == list(range(50)) != first != second
    assert two_epochs(feedrate.DataLoader, 0, num_workers=workers) == ([first, second], draw)
    assert two_epochs(feedrate.DataLoader, 1, num_workers=workers)[0][0] != first
    assert two_epochs(data.DataLoader, 0)[1] == draw


def test_batches_are_cut_and_dealt_as_torch_does():
    for count, size, drops, ranks in product((1, 11, 4100), (None, 4), (False, True), (1, 3)):
        dataset = Numbers(count)
        sampler = data.DistributedSampler(dataset, ranks, ranks - 1, False, drop_last=drops)
        options = {"sampler": sampler, "drop_last": drops and bool(size), "collate_fn": np.array}
        ours, stock = (
            each(dataset, size, **options) for each in (feedrate.DataLoader, data.DataLoader)
        )
        assert listed(ours) == listed(stock)


def test_a_sampler_that_draws_with_replacement_stays_in_charge():
    def batches(kind):
        sampler = data.RandomSampler(dataset := Numbers(9), True, 20, torch.Generator())
        return listed(kind(dataset, 4, sampler=sampler))

    assert batches(feedrate.DataLoader) == batches(data.DataLoader)


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("generator", [lambda: None, torch.Generator])
def test_a_huge_shuffle_resumes_at_any_position(workers, generator):
    def build(size=4):
        options = {"generator": generator(), "max_workers": 0 if workers else None}
        return feedrate.DataLoader(Numbers(HUGE), size, True, num_workers=workers, **options)

    def resumed(state, size, steps):
        seed_all(size)
        (loader := build(size)).load_state_dict(state)
        return [*chain(*listed(islice(loader, steps)))], loader.state_dict()

    batches = iter(loader := build())
    next(batches)
    state = loader.state_dict()
    assert resumed(state, 4, 3)[0] == [*chain(*listed(islice(batches, 3)))]
    late = state | {"position": HUGE // 4 - 6, "last_keys": None}
    rest = resumed(late, 4, None)[0]
    assert len(set(rest)) == 24
    start, resharded = resumed(state, 2, 1)
    assert len(start) == 2
    assert resumed(resharded | {"position": HUGE // 2 - 1 - 12}, 2, None)[0] == rest
    assert resumed(late, 3, None)[0] == rest


@pytest.mark.parametrize("count", [96, HUGE])
def test_the_global_batches_stay_the_same_on_any_number_of_ranks(count):
    dataset = Numbers(count)
    unbroken, _ = on_ranks(dataset, 2, 6, 8)
    seen, state = on_ranks(dataset, 2, 6, 2)
    for ranks, size in ((1, 12), (4, 3), (4, 3)):
        more, state = on_ranks(dataset, ranks, size, 2, state)
        seen += more
    assert seen == unbroken
    assert len({*chain(*seen)}) == 96


@pytest.mark.slow
def test_batches_are_dealt_and_skipped_as_accelerate_does():
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler

    flags = [(False, True)] * 3
    for count, ranks, skipped, drops, splits, evens in product(
        (1, 5, 12, 13, 23, 24, 31), (1, 2, 3), (0, 1), *flags
    ):
        for rank in range(ranks):
            batcher = data.BatchSampler(data.SequentialSampler(dataset := Numbers(count)), 6, drops)
            shard = BatchSamplerShard(batcher, ranks, rank, splits, evens)
            sampler = SkipBatchSampler(shard, skipped) if len(shard) else shard
            assert listed(iter(feedrate.DataLoader(dataset, batch_sampler=sampler))) == [
                *iter(sampler)
            ]
