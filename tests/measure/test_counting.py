"""Counting a batch's samples, tokens, audio and padding."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

import feedrate
from feedrate.measure.contents import Contents, contents_of
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.torch_trials import under_test

WAVES = [torch.zeros(1000 + 100 * i) for i in range(10)]


def joined(samples):
    return {"input_ids": torch.cat(samples)[None]}


def listed(samples):
    return {"audio": samples}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def counted(loader, epochs=2):
    tested = under_test(loader)
    spec = TimingSpec(600, max_epochs=epochs)
    return time_batches(lambda: tested.build({}), spec, count=tested.count)


@pytest.mark.parametrize("collate", [list, listed, pad_sequence, joined])
@pytest.mark.parametrize(
    ("dataset", "batching", "sizes"),
    [
        (WAVES, {"batch_size": 4}, (4, 4, 2)),
        (WAVES, {"batch_sampler": [[0, 1, 2], [3], [4, 5]]}, (3, 1, 2)),
        (Stream(WAVES), {"batch_size": 4}, (4, 4, 2)),
    ],
)
def test_samples_are_counted_from_the_keys(dataset, batching, sizes, collate):
    loader = DataLoader(dataset, collate_fn=collate, **batching)
    assert counted(loader).batch_sizes == 2 * sizes
    assert loader.collate_fn is collate


@pytest.mark.parametrize("kind", [DataLoader, feedrate.DataLoader])
@pytest.mark.parametrize(
    ("dataset", "batching", "samples"),
    [
        (WAVES, {"batch_sampler": [[0, 1, 2], [3], [4, 5]]}, 6),
        (Stream(WAVES), {"batch_size": 4}, 10),
    ],
)
def test_the_count_holds_with_workers(kind, dataset, batching, samples):
    kept = dataset is WAVES
    loader = kind(dataset, collate_fn=joined, num_workers=1, persistent_workers=kept, **batching)
    assert sum(counted(loader).batch_sizes) == 2 * samples


def test_whole_batches_as_keys_and_default_collated_streams():
    rows = DataLoader(torch.zeros(5, 9), None, sampler=BatchSampler(range(5), 3, False))
    assert counted(rows, 1).batch_sizes == (3, 2)
    for sample in ({"ids": list(range(20))}, ("text", 1)):
        assert counted(DataLoader(Stream([sample] * 5), 3), 1).batch_sizes == (3, 2)


SHORT, LONG = torch.ones(8000), torch.ones(24_000)
IDS = [{"input_ids": [5] * 2}, {"input_ids": [5] * 4}]
PADDED = torch.tensor([[5, 5, 0, 0], [5] * 4])
IMAGES = [(torch.zeros(3, 8, 8), 16_000), (torch.zeros(3, 9, 9), 2)]


@pytest.mark.parametrize(
    ("batch", "samples", "rate", "expected"),
    [
        ({"input_ids": PADDED, "attention_mask": PADDED > 0}, (), None, (6, 0, 6, 8)),
        ({"input_ids": PADDED}, IDS, None, (6, 0, 6, 8)),
        ({"input_ids": torch.ones(1, 6)}, IDS, None, (6, 0, 6, 6)),
        ({"input_ids": PADDED}, (), None, (8, 0, 0, 0)),
        (pad_sequence([SHORT, LONG]), [SHORT, LONG], 16_000, (0, 2, 32_000, 48_000)),
        ([SHORT, LONG], [(SHORT[None], 8000, "a"), (LONG[None], 8000, "b")], None, (0, 4, 0, 0)),
        ([SHORT] * 2, [{"audio": {"array": SHORT, "sampling_rate": 8000}}] * 2, None, (0, 2, 0, 0)),
        (torch.ones(2, 80, 99), [torch.ones(80, 99)] * 2, 16_000, (0, 0, 0, 0)),
        (torch.zeros(2, 3, 64, 64), IMAGES, None, (0, 0, 0, 0)),
        (default_collate(["a", "b"]), ["a", "b"], None, (0, 0, 0, 0)),
    ],
)
def test_contents_are_counted_only_where_they_apply(batch, samples, rate, expected):
    assert contents_of(batch, 2, samples, rate) == Contents(2, *expected)


def test_contents_are_told_as_rates():
    assert Contents(4, 30, 0, 30, 40).describe(100) == (
        "100 samples/s are 750 tokens/s. 25% of a batch is padding."
    )
    assert Contents(2, 0, 6).describe(10) == "10 samples/s are 30 s of audio a second."
