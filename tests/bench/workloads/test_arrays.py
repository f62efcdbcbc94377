"""Tokens and tables of numbers: what is delivered is verified value for value."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from feedrate.bench.adapters.memmap import Memmap
from feedrate.bench.runner.shuffling import grade_shuffle
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError


def opened(name, samples=200, **options):
    return open_workload(WorkloadRequest(name, samples, 16, options))


@pytest.fixture
def tokens():
    return opened("tokens", length=64)


@pytest.fixture(params=["tokens", "table"])
def data(request):
    return opened("tokens", length=64) if request.param == "tokens" else opened("table")


@pytest.fixture
def repeated(data):
    """Fifty samples four times over, as a small dataset of the user's is."""
    return data.with_rows([np.resize(data.rows[:50], 200)], data.columns)


class Faulty:
    """An adapter's loader, which changes each epoch's order or each batch."""

    def __init__(self, data, order=list, change=dict):
        self.data, self.order, self.change, self.sampler = data, order, change, data.sampler()

    def __iter__(self):
        order = self.order(list(self.sampler))
        for start in range(0, len(order), 16):
            yield self.change(self.data.from_rows(self.data.rows.take(order[start : start + 16])))


def codes(data, **faults):
    return [fault.code for fault in find_faults(Faulty(data, **faults), data)]


def on_ids(change):
    return lambda batch: {"input_ids": change(batch["input_ids"])}


def one_token_changed(ids):
    ids[-1, 37] ^= 1
    return ids


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (on_ids(lambda ids: ids.flatten().roll(1).view_as(ids)), "values"),
        (on_ids(lambda ids: ids.flip(1)), "values"),
        (on_ids(lambda ids: torch.cat([ids[:, :32], ids[:, 32:].roll(1, 0)], 1)), "values"),
        (on_ids(lambda ids: ids.short().long()), "values"),  # uint16, read as signed.
        (on_ids(one_token_changed), "values"),
        (on_ids(lambda ids: ids[:, :-1]), "shape"),
        (on_ids(lambda ids: ids.flatten()), "shape"),
        (on_ids(lambda ids: ids.int()), "type"),
        (on_ids(lambda ids: ids.numpy()), "type"),
        (lambda batch: batch["input_ids"], "shape"),
        (lambda batch: {"tokens": batch["input_ids"]}, "shape"),
    ],
)
def test_a_loader_that_changes_or_misaligns_tokens_fails(tokens, change, code):
    assert codes(tokens, change=change) == [code]


def test_further_keys_are_allowed(tokens):
    assert codes(tokens, change=lambda batch: batch | {"labels": batch["input_ids"]}) == []


def test_a_column_that_belongs_to_other_rows_fails():
    def misalign(batch):
        return batch | {"measure_3": batch["measure_3"].roll(1)}

    assert codes(opened("table"), change=misalign) == ["values"]


def test_dropping_the_last_batch_fails(data):
    assert codes(data, order=lambda indices: indices[:192]) == ["missing"]


def test_sampling_with_replacement_fails(data):
    """Random offsets into a file of tokens do that."""
    rng = np.random.default_rng(0)
    assert codes(data, order=lambda indices: rng.choice(indices, 200)) == ["duplicates", "missing"]


def test_shuffling_only_the_order_of_batches_fails(data):
    rng = np.random.default_rng(0)

    def order(_):
        return np.arange(200).reshape(-1, 8)[rng.permutation(25)].flatten()

    assert codes(data, order=order) == ["shuffle"]


def test_equal_samples_are_counted(repeated):
    assert codes(repeated) == []
    assert codes(repeated, order=lambda indices: indices[1:]) == ["missing"]
    assert codes(repeated, order=lambda indices: [i or 1 for i in indices]) == ["duplicates"]


def test_equal_samples_have_their_order_verified_on_a_stand_in(data, repeated):
    assert data.marked() is None
    marked = repeated.marked()
    assert marked.columns[: len(data.columns)] == data.columns
    assert (codes(marked), codes(marked, order=sorted)) == ([], ["shuffle"])


def test_a_shuffle_within_shards_is_graded_below_a_whole_one(repeated):
    stored = repeated.sorted_by_class()

    def within_shards(indices):
        return sorted(indices, key=lambda index: index // 25)

    (whole_faults, whole), (faults, partial) = (
        grade_shuffle(Faulty(stored, order), stored) for order in (list, within_shards)
    )
    assert whole_faults == faults == []
    assert partial.label_mixing < 0.6 < 0.9 < whole.label_mixing


def test_every_way_to_a_batch_gives_the_stored_values(data):
    indices = [7, 3, 9]
    table = data.to_arrow(range(2, 12))
    gathered = pa.concat_tables([table.slice(index - 2, 1) for index in indices])
    wanted = {each.name: data.rows[each.name][indices].tolist() for each in data.columns}
    for batch in (
        data.collate([data[index] for index in indices]),
        data.from_rows(data.rows.take(indices)),
        data.from_records([data.record(index) for index in indices]),
        data.from_arrow(gathered),
        data.from_arrow(gathered.combine_chunks().to_batches()[0]),
    ):
        data.check_batch(batch)
        assert {name: values.tolist() for name, values in batch.items()} == wanted


def test_the_memmap_adapter_passes(data, tmp_path):
    assert find_faults(Memmap().build(data, tmp_path, num_workers=0), data) == []


def test_a_worker_is_not_sent_the_samples(tokens):
    sent = pickle.dumps((tokens.rows, tokens)[1])
    assert len(sent) < tokens.rows.nbytes / 4
    assert pickle.loads(sent).record(5) == tokens.record(5)


def test_length_selects_tokens_and_sets_their_count():
    data = opened(None, length=32)
    assert (data.name, data.tokens_per_sample, data.summary.size_bytes) == ("tokens", 32, 12_800)
    assert replace(data, batch_size=4).batch_bytes == 4 * 32 * 8


def test_all_of_the_generated_rows_are_the_usual_number():
    assert len(opened("table", math.inf)) == 65_536


def test_an_epoch_too_large_to_copy_is_refused_at_once():
    with pytest.raises(InputError, match=r"410 GB.* Lower --samples to 4,882,812"):
        opened("tokens", 100_000_000)
