"""`BucketSampler` and `PadCollate`."""

import json
import subprocess
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedrate
from feedrate import BucketSampler, PadCollate
from feedrate.errors import InputError
from support import linux_only, torchrun

LENGTHS = np.random.default_rng(0).integers(20, 400, 600)
TOKENS = [torch.full((length,), index) for index, length in enumerate(LENGTHS)]


def members(loader):
    return [batch[:, 0].tolist() for batch, _ in loader]


@pytest.mark.filterwarnings("ignore:.*do not divide")
@given(
    st.lists(st.integers(0, 30) | st.floats(0, 30), min_size=1, max_size=80),
    st.floats(30, 200),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_all_ranks_take_the_same_steps_and_share_every_sample_within_the_budget(
    lengths, budget, ranks, most, shuffle
):
    options = {"max_count": most, "shuffle": shuffle, "num_replicas": ranks}
    samplers = [BucketSampler(lengths, budget, rank=rank, **options) for rank in range(ranks)]
    for _ in range(2):
        shares = [list(each) for each in samplers]
        assert {*map(len, shares), *map(len, samplers)} == {len(shares[0])}
        batches = [batch for share in shares for batch in share]
        for batch in batches:
            assert max(lengths[index] for index in batch) * len(batch) <= budget
            assert len(batch) <= (most or len(lengths))
        seen = sorted(index for batch in batches for index in batch)
        assert set(seen) == set(range(len(lengths)))
        assert len(seen) == max(len(lengths), len(batches))  # Only batches of one are repeated.


def test_each_epoch_has_other_full_batches_with_little_padding():
    sampler = BucketSampler(LENGTHS, 2000)
    first, second = list(sampler), list(sampler)
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 5
    longest = np.array([LENGTHS[batch].max() for batch in first])
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.4
    padded = longest @ [*map(len, first)]
    assert 1 - LENGTHS.sum() / padded == pytest.approx(sampler.padding)
    assert sampler.padding < 0.05
    assert padded > 0.85 * 2000 * len(first)
    sampler.set_epoch(0)
    assert list(sampler) == first != list(BucketSampler(LENGTHS, 2000, seed=1))
    fixed = BucketSampler([1, 5, 2, 5], 10, shuffle=False)
    assert list(fixed) == list(fixed) == [[1, 3], [2, 0]]


def test_a_repeat_is_announced_and_bad_arguments_are_refused():
    with pytest.warns(UserWarning, match="repeats 1 of them"):
        list(BucketSampler([9, 9, 9], 10, rank=0, num_replicas=2))
    with pytest.raises(InputError, match=r"sample 1 has the length 12, .* the 2 that do not fit"):
        BucketSampler([1, 12, 11], 10)
    for lengths in ([], [[1]], ["1"], [np.nan], [-1], None):
        with pytest.raises(InputError, match="length"):
            BucketSampler(lengths, 10)
    for options in ({"max_total": 0}, {"rank": 2, "num_replicas": 2}, {"max_count": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            BucketSampler([1], **{"max_total": 9} | options)


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_a_resume_is_exact_and_torchs_loader_gives_the_same_epochs(workers):
    def made(kind=feedrate.DataLoader, workers=workers):
        batches = BucketSampler(LENGTHS, 8000)
        return kind(TOKENS, batch_sampler=batches, collate_fn=PadCollate(), num_workers=workers)

    stock, loader = made(torch.utils.data.DataLoader, int(workers == 1)), made()
    expected = [members(stock) for _ in range(3)]
    assert members(loader) == expected[0]
    between, batches = loader.state_dict(), iter(loader)
    assert members(next(batches) for _ in range(5)) == expected[1][:5]
    for state, done in ((json.loads(json.dumps(loader.state_dict())), 5), (between, 0)):
        (resumed := made()).load_state_dict(state)
        assert [members(resumed), members(resumed)] == [expected[1][done:], expected[2]]


def test_ranks_that_start_after_the_sampler_was_made_share_the_samples(monkeypatch):
    sampler = BucketSampler(LENGTHS, 2000)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert list(sampler) == list(BucketSampler(LENGTHS, 2000, rank=2, num_replicas=3))


@pytest.mark.slow
def test_accelerate_does_not_share_out_a_ranks_share_again():
    from accelerate.data_loader import BatchSamplerShard

    lengths = [5 + index % 37 for index in range(101)]
    for rank in range(2):
        own, dealt = (BucketSampler(lengths, 200, rank=rank, num_replicas=2) for _ in range(2))
        assert list(BatchSamplerShard(dealt, 2, rank)) == list(own)
    with pytest.raises(
        InputError, match="num_replicas is 2, but Accelerate deals the batches to 4"
    ):
        list(BatchSamplerShard(dealt, 4, 0))


@pytest.mark.slow
@pytest.mark.thorough
@linux_only
def test_two_ranks_share_each_epoch_under_accelerate_and_lightning(tmp_path):
    script = """
    import json, os, sys, accelerate, lightning, torch, feedrate

    lengths = [5 + index % 37 for index in range(101)]
    tokens = [torch.full((length,), index) for index, length in enumerate(lengths)]

    def made(kind):
        batches = feedrate.BucketSampler(lengths, 200)
        return kind(tokens, batch_sampler=batches, collate_fn=feedrate.PadCollate())

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), [[], []]

        def training_step(self, batch):
            self.seen[self.current_epoch].append(batch[0][:, 0].tolist())
            return self.layer(torch.ones(1)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    runs, accelerator = [], accelerate.Accelerator(cpu=True)
    for kind in (torch.utils.data.DataLoader, feedrate.DataLoader):
        loader = feedrate.prepare(accelerator, made(kind))
        runs.append([[batch[:, 0].tolist() for batch, _ in loader] for _ in range(2)])
        assert len(loader) == len(runs[-1][0])
        lightning.Trainer(
            accelerator="cpu", devices=2, use_distributed_sampler=False,
            max_epochs=2, barebones=True,
        ).fit(model := Model(), made(kind))
        runs.append(model.seen)
    json.dump(runs, open(f"{os.environ['RANK']}.json", "w"))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = subprocess.run([*torchrun(2), "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        alone = BucketSampler([5 + i % 37 for i in range(101)], 200, rank=rank, num_replicas=2)
        assert (
            json.loads((tmp_path / f"{rank}.json").read_text()) == [[list(alone), list(alone)]] * 4
        )


def test_sequences_are_padded_and_other_fields_collated():
    samples = [(torch.ones(2, 3), "a", [], 7), (torch.ones(2, 1), "b", [4, 5], 8)]
    waveforms, texts, tokens, labels, lengths, counts = PadCollate({2: -1})(samples)
    assert waveforms.tolist() == [[[1, 1, 1]] * 2, [[1, 0, 0]] * 2]
    assert (texts, labels.tolist(), lengths.tolist()) == (["a", "b"], [7, 8], [3, 1])
    assert (tokens.tolist(), tokens.dtype, counts.tolist()) == (
        [[-1, -1], [4, 5]],
        torch.int64,
        [0, 2],
    )
    rows = [{"mel": np.ones((length, 2), np.float32), "id": length} for length in (1, 5)]
    batch = PadCollate(9, dim=0, multiple=4)(rows)
    assert list(batch) == ["mel", "id", "mel_lengths"]
    assert (batch["mel"].shape, batch["mel"][0, :, 0].tolist()) == ((2, 8, 2), [1] + [9] * 7)
    assert [each.tolist() for each in PadCollate()([[1], [2, 3]])] == [[[1, 0], [2, 3]], [1, 2]]
    with pytest.raises(InputError, match=r"field 'mel' along dimension 1: .*\(1, 2\)"):
        PadCollate()(rows)
    with pytest.raises(InputError, match="value names 'label'"):
        PadCollate({"label": -100}, dim=0)(rows)


class Doubling(PadCollate):
    def __call__(self, samples):
        return [2 * each for each in super().__call__(samples)]


@pytest.mark.parametrize("workers", [0, 1])
def test_reused_buffers_keep_nothing_of_earlier_batches(workers):
    sounds = [torch.full((1, 90_000 + 1000 * (index % 7)), index + 1.0) for index in range(24)]
    for collate in (PadCollate(), Doubling()):
        loader = feedrate.DataLoader(sounds, 4, collate_fn=collate, num_workers=workers)
        for start, batch in zip(range(0, 24, 4), loader, strict=True):
            assert all(map(torch.equal, batch, collate(sounds[start : start + 4])))
