"""`feedrate.mix`, and the permutation under it."""

import json
import pickle
from collections import Counter
from itertools import permutations
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedrate
from corpora import END, documents, items_of, rows_of, write_flat, write_megatron
from feedrate.datasets.ordering.permutation import permute
from feedrate.errors import InputError
from feedrate.protocols.joining import allocate_private
from loading import Forwarding

BLOCK = 10**12


def sources(*sizes):
    """A sample is its dataset's number times `BLOCK`, plus its index."""
    return [range(number * BLOCK, number * BLOCK + size) for number, size in enumerate(sizes)]


def samples_of(mixed):
    return np.array(mixed.__getitems__(range(len(mixed))))


def worst_stretch(samples, weights):
    """How many samples any dataset is off its share, in the worst of all stretches."""
    is_from = np.equal.outer(np.array(samples) // BLOCK, range(len(weights)))
    errors = (is_from - np.divide(weights, sum(weights))).cumsum(axis=0)
    return (errors.max(axis=0, initial=0) - errors.min(axis=0, initial=0)).max()


def through(loader):
    return torch.cat(list(loader)).tolist()


@given(st.integers(1, 3000), st.integers(0, 2**62 - 1))
def test_a_permutation_has_every_entry_once(count, seed):
    assert sorted(permute(np.arange(count), count, seed)) == list(range(count))


def test_permutations_are_uniform_and_neighbours_unrelated():
    rounds = 12_000
    orders = permute(np.tile(np.arange(4), rounds), 4, np.arange(rounds).repeat(4)).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    assert sum((counts[each] - 500) ** 2 / 500 for each in permutations(range(4))) < 50  # p = 0.001
    order = permute(np.arange(10**5), 5 * 10**8, 0) / (5 * 10**8)
    cells = np.histogram2d(order[:-1], order[1:], 10, [[0, 1]] * 2)[0]
    assert ((cells - 1000) ** 2 / 1000).sum() < 150


def test_the_orders_that_checkpoints_rely_on_never_change():
    assert permute(np.arange(4), 10**12, 7).tolist() == [
        208095253470,
        501707318093,
        525470859455,
        973117398600,
    ]
    mixed = feedrate.mix(sources(5, 3), [2, 1], length=9, seed=1)
    assert list(map(mixed.locate, range(9))) == [
        (0, 0),
        (1, 0),
        (0, 3),
        (1, 2),
        (0, 2),
        (0, 1),
        (0, 4),
        (1, 1),
        (0, 4),
    ]
    assert mixed.shuffled(np.arange(9), 3).tolist() == [2, 7, 0, 1, 5, 6, 4, 3, 8]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 40)), min_size=1, max_size=7))
def test_every_stretch_has_the_shares_and_every_pass_each_sample(pairs):
    sizes, weights = zip(*pairs, strict=True)
    mixed = feedrate.mix(sources(*sizes), weights, length=5 * sum(weights))
    plain = samples_of(mixed)
    order = mixed.shuffled(np.arange(len(mixed)), 5)
    assert sorted(order) == list(range(len(mixed)))
    assert mixed.counts == tuple(5 * weight for weight in weights)
    for samples in (plain, plain[order]):
        assert worst_stretch(samples, weights) < (2 if len(sizes) <= 2 else 6.8)
        for number, size in enumerate(sizes):
            own = samples[samples // BLOCK == number].tolist()
            passes = [own[at : at + size] for at in range(0, len(own), size)]
            assert all(len(set(each)) == len(each) for each in passes)


def test_a_shuffling_loader_keeps_the_shares_with_another_order_in_each_epoch():
    mixed = feedrate.mix(sources(300, 40), [0.8, 0.2], length=500)
    loader = feedrate.DataLoader(mixed, 10, shuffle=True)
    first, second = through(loader), through(loader)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(samples_of(mixed))
    assert worst_stretch(first, [4, 1]) < 2
    assert worst_stretch(second, [4, 1]) < 2


def test_no_rank_is_left_with_one_dataset():
    mixed = feedrate.mix(sources(1000, 1000), [1, 1])
    for rank in range(2):
        loader = feedrate.DataLoader(mixed, 100, sampler=data.DistributedSampler(mixed, 2, rank))
        assert 440 < sum(sample < BLOCK for sample in through(loader)) < 560


@pytest.mark.parametrize("length", [400, 1000])
def test_a_mix_of_mixes_keeps_all_shares(length):
    a, b, c = sources(200, 200, 200)
    mixed = feedrate.mix([feedrate.mix([a, b], [3, 1], length=400), c], [1, 1], length)
    shuffled = through(feedrate.DataLoader(mixed, 50, shuffle=True))
    assert sorted(shuffled) == sorted(samples_of(mixed))
    assert worst_stretch(shuffled, [3, 1, 4]) < 3.5
    assert worst_stretch(samples_of(mixed), [3, 1, 4]) < 3.5


def test_by_default_no_sample_is_left_out_and_repeats_are_told(caplog):
    assert sorted(samples_of(feedrate.mix(sources(7, 3)))) == [*range(7), *sources(7, 3)[1]]
    assert not caplog.text
    mixed = feedrate.mix(sources(80, 5, 9), [0.8, 0.2, 0])
    assert (mixed.counts, mixed.repeats) == ((80, 20, 0), (1, 4, 0))
    assert "20.0%, 4.00 times through range: 5 samples" in caplog.text


def test_any_position_of_a_huge_mix_is_found_at_once():
    weights = [0.61, 0.29, 0.1]
    mixed = feedrate.mix(sources(10**11, 10**9, 7), weights, length=2**47 + 1)
    positions = np.arange(2**47 - 2000, 2**47 + 1)
    for indices in (positions, mixed.shuffled(positions, 1)):
        assert worst_stretch(mixed.__getitems__(indices.tolist()), weights) < 4
    assert pickle.loads(pickle.dumps(mixed))[-1] == mixed[2**47]
    assert mixed[5] != feedrate.mix(mixed.datasets, weights, len(mixed), seed=1)[5]


@pytest.mark.parametrize("outputs", [("input_ids", "position_ids", "labels"), ("input_ids",)])
@pytest.mark.parametrize("worth_a_thread", [0, 2**18])
def test_token_datasets_write_their_own_rows_of_one_batch(
    outputs, worth_a_thread, tmp_path, monkeypatch
):
    texts = [documents(30, longest=7, first=2 + 1000 * n) for n in range(3)]
    paths = [write_flat(tmp_path / "0.bin", texts[0]), write_megatron(tmp_path / "1.bin", texts[1])]
    paths.append(tmp_path / "masked.jsonl")
    rows = ({"text": text, "mask": [token % 2 for token in text]} for text in texts[2])
    paths[2].write_text("\n".join(map(json.dumps, rows)))
    options = [{"dtype": "uint16", "end_token": END}, {"packing": "fit"}, {"mask_column": "mask"}]
    parts = [
        feedrate.TokenDataset(path, 8, outputs=outputs, **each)
        for path, each in zip(paths, options, strict=True)
    ]
    mixed = feedrate.mix(parts, [2, 1, 1], length=64)
    expected, allocate = items_of(mixed), Mock(wraps=allocate_private)
    monkeypatch.setattr("feedrate.datasets.tokens.dataset._WORTH_A_THREAD", worth_a_thread)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert rows_of([mixed.fill_batch(range(64), allocate)]) == expected
    assert allocate.call_count == len(outputs)
    assert rows_of(feedrate.DataLoader(mixed, 32, num_workers="auto")) == expected


def test_a_subclass_that_fills_its_own_batches_still_does_in_a_mix(tmp_path):
    class Shifted(feedrate.TokenDataset):
        is_deterministic = True

        def fill_batch(self, keys, allocate):
            return {name: each + 1 for name, each in super().fill_batch(keys, allocate).items()}

    paths = [write_flat(tmp_path / f"{n}.bin", documents(30, first=2 + 1000 * n)) for n in range(2)]
    parts = [Shifted(path, 8, dtype="uint16", end_token=END) for path in paths]
    mixed = feedrate.mix(parts, length=16)
    batch = mixed.fill_batch(range(16), allocate_private)
    assert rows_of([{name: each - 1 for name, each in batch.items()}]) == items_of(mixed)
    assert mixed.sample_path(9) == str(paths[mixed.locate(9)[0]])


def test_a_wrapper_that_forwards_attributes_is_not_bypassed():
    wrapped = Forwarding(feedrate.mix(sources(4, 4)))
    for loader in (data.DataLoader, feedrate.DataLoader):
        assert through(loader(wrapped, 4)) == samples_of(wrapped.dataset).tolist()[::-1]


class Together:
    def __init__(self):
        self.calls, self.epoch = 0, None

    def __len__(self):
        return 50

    def __getitem__(self, key):
        return key

    def __getitems__(self, keys):
        self.calls += 1
        return list(keys)

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("loader", [data.DataLoader, feedrate.DataLoader])
def test_a_dataset_with_getitems_gets_its_keys_together(loader):
    mixed = feedrate.mix([together := Together(), sources(1, 50)[1]])
    assert through(loader(mixed, 25)) == [mixed[index] for index in range(100)]
    mixed.set_epoch(3)
    assert (together.calls, together.epoch) == (4, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one or more datasets"),
        (([iter(range(3))],), "number 0 is a range_iterator"),
        ((sources(2, 2), [1]), "a list of 2 numbers"),
        ((sources(2, 2), [1, -1]), "0 or more"),
        ((sources(2, 2), [1, float("nan")]), "0 or more"),
        ((sources(2, 2), [0, 0]), "a weight above 0"),
        ((sources(2, 0), [1, 1]), "number 1 is empty"),
        ((sources(2, 2), [1, 1], 0), "length must be"),
        ((sources(2, 2), [1, 1e-300]), "at most"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        feedrate.mix(*arguments)
