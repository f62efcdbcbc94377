"""The speech workload: its files, its buckets, and each fault that its verification finds."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.parquet import write_table
from torch.utils.data import BatchSampler, DataLoader

from feedrate.bench.adapters.feedrate import Feedrate, FeedratePCM
from feedrate.bench.workloads import WorkloadRequest, open_workload
from feedrate.bench.workloads.speech import SpeechWorkload
from feedrate.bench.workloads.speech.buckets import BucketedEpochs
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError

pytestmark = pytest.mark.usefixtures("lasting_cache")


def opened(data, samples=2, options=None, **more):
    return open_workload(WorkloadRequest(str(data), samples, 8, options or {}, **more))


@cache
def marked():
    return opened("speech").marked()


@cache
def real():
    """The same files, of which only the lengths and the loudness are known."""
    return SpeechWorkload(**marked().state())


@cache
def waveform(index):
    return marked()[index][0]


class Loader:
    def __init__(self, data, load=waveform, batches=list, change=lambda batch: batch):
        self.data, self.load, self.batches, self.change = data, load, batches, change
        self.sampler = data.batch_sampler()

    def __iter__(self):
        for batch in self.batches(self.sampler):
            yield self.change(self.data.collate([(self.load(i), i) for i in batch]))


def faults(data, **cheats):
    return [f"{each.code}: {each.message}" for each in find_faults(Loader(data, **cheats), data)]


def first_channel(index):
    values, rate = soundfile.read(marked().path(index), dtype="float32", always_2d=True)
    return values[:, 0] if rate == 16_000 else waveform(index)


def in_eights(sampler):
    return BatchSampler(torch.randperm(len(marked())).tolist(), 8, drop_last=False)


def by_length(sampler):
    return sorted(sampler, key=lambda batch: marked().lengths[batch].mean())


def same_members(sampler):
    batches = marked().bucketed(range(len(marked())))
    return [batches[at] for at in torch.randperm(len(batches))]


@pytest.mark.parametrize(
    ("data", "cheats", "fault"),
    [
        (marked, {"load": lambda i: np.roll(waveform(i), i == 40)}, "shifted"),
        (marked, {"load": lambda i: waveform(i)[::-1]}, "shifted"),
        (marked, {"load": lambda i: waveform(i)[:-2]}, "segment: a recording comes with"),
        (marked, {"load": lambda i: waveform(i - (i == 40))}, "segment"),
        (marked, {"load": first_channel}, "scaled"),
        (marked, {"load": lambda i: waveform(i) * np.nan}, "scaled"),
        (marked, {"change": lambda b: [b[0] + 1e-3, *b[1:]]}, "padding is not all zeros"),
        (marked, {"change": lambda b: [b[0].double(), *b[1:]]}, "type: waveforms"),
        (marked, {"change": lambda b: [b[0], b[1] + 499, b[2]]}, "not indices"),
        (marked, {"change": lambda b: b[:2]}, "not (waveforms, indices, lengths)"),
        (marked, {"batches": by_length}, "in the order of their lengths"),
        (marked, {"batches": same_members}, "repeats the batches"),
        (real, {"load": lambda i: waveform(i) * 2**15}, "is not its own"),
        (real, {"load": lambda i: waveform(i)[:1500]}, "flac"),
        (real, {"batches": lambda sampler: list(sampler)[1:]}, "missing"),
        (
            real,
            {"batches": lambda sampler: [b[n::2] for b in sampler for n in (0, 1) if b[n:]]},
            "budget",
        ),
        (real, {"batches": in_eights}, "budget"),
    ],
)
def test_a_wrong_batch_is_caught(data, cheats, fault):
    torch.manual_seed(0)
    (found,) = faults(data(), **cheats)
    assert fault in found


def test_batches_within_the_budget_fail_if_they_are_not_of_like_length():
    def in_fives(sampler):
        return BatchSampler(range(len(real())), 5, drop_last=False)

    (found,) = faults(real(), batches=in_fives)
    assert found.startswith("padding: 3")


@pytest.mark.parametrize("adapter", [Feedrate(), FeedratePCM()])
def test_our_own_loaders_pass(adapter, tmp_path):
    adapter.convert(marked(), tmp_path)
    for data in (marked(), real()):
        assert find_faults(adapter.build(data, tmp_path, num_workers=0), data) == []


def test_a_worker_pads_in_shared_memory():
    (batch,) = DataLoader(
        data := marked(), batch_sampler=[[0, 1]], collate_fn=data.collate, num_workers=1
    )
    assert torch.equal(batch[0], data.collate([data[0], data[1]])[0])


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=200), st.integers(99, 999), st.integers(1, 5)
)
def test_the_plain_buckets_keep_the_budget_and_share_an_epoch_evenly(lengths, budget, ranks):
    lengths = np.array(lengths)
    shares = [list(BucketedEpochs(lengths, budget, rank, ranks, 0)) for rank in range(ranks)]
    batches = [batch for share in shares for batch in share]
    together = [index for batch in batches for index in batch]
    assert len({len(share) for share in shares}) == 1
    assert len(lengths) - ranks < len(set(together)) == len(together)
    assert all(len(batch) * lengths[batch].max() <= budget for batch in batches)


def test_recordings_in_parquet_are_recognised_without_a_flag(tmp_path):
    files = [{"bytes": marked().read(index), "path": f"{index}.flac"} for index in range(3)]
    features = {"huggingface": '{"info": {"features": {"audio": {"_type": "Audio"}}}}'}
    write_table(
        pa.table({"audio": files, "speaker": [1, 2, 3]}, metadata=features), tmp_path / "a.parquet"
    )
    data = opened(tmp_path, 3)
    assert (data.name, sorted(data.lengths)) == ("speech", sorted(marked().lengths[:3]))


def test_long_recordings_are_left_out_and_bad_ones_are_named(tmp_path):
    soundfile.write(tmp_path / "short.wav", np.full((4000, 2), 0.1), 8000)
    soundfile.write(tmp_path / "long.flac", np.zeros(61 * 8000), 8000)
    data = opened(tmp_path, repeat=False)
    assert data.lengths.tolist() == [8000]
    assert "Left out 1 recording longer than 60 s." in [n.message for n in data.summary.notices]
    assert opened(tmp_path, options={"sample_rate": 24_000}).lengths.tolist() == [12_000] * 2
    (tmp_path / "cut.wav").write_bytes((tmp_path / "short.wav").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cannot decode sample \d+ \(cut.wav\)"):
        opened(tmp_path, 3)
