"""The user's own tokens and text, and a whole benchmark on tokens."""

import json
import struct

import numpy as np
import pytest

from feedrate.bench.adapters.feedrate import Feedrate, FeedrateLabels
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError
from support import feedrate

TOKENS = np.random.default_rng(0).integers(100_000, size=30 * 16 + 5, dtype=np.int32)
SEQUENCES = TOKENS[: 30 * 16].reshape(30, 16)


def opened(data, samples, repeat=True, **options):
    return open_workload(WorkloadRequest(str(data), samples, 4, options, repeat=repeat))


def write_megatron(prefix, tokens):
    """One document of int32."""
    tokens.tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 1, 2)
    prefix.with_suffix(".idx").write_bytes(header + struct.pack("<iqqq", len(tokens), 0, 0, 1))


@pytest.mark.parametrize("name", ["", "web", "web.bin", "web.idx", "own.npy"])
def test_files_of_tokens_are_recognised(name, tmp_path):
    tokens = np.resize(TOKENS, 3 * 2048)
    np.save(tmp_path / name, tokens) if name == "own.npy" else write_megatron(
        tmp_path / "web", tokens
    )
    assert opened(tmp_path / name, 3).rows["input_ids"].flatten().tolist() == tokens.tolist()


def test_an_epoch_is_the_first_sequences_or_all_of_them_over_again(tmp_path):
    TOKENS.tofile(path := tmp_path / "flat.bin")
    for samples, repeat, wanted, notices in [
        (10, True, range(10), ["Took the first 10 of 30 sequences."]),
        (30, True, range(30), []),
        (70, True, np.arange(70) % 30, ["Repeated 30 sequences to make an epoch of 70."]),
        (70, False, range(30), []),
    ]:
        data = opened(path, samples, repeat, length=16, dtype="uint32")
        assert data.rows["input_ids"].tolist() == SEQUENCES[wanted].tolist()
        assert [notice.message for notice in data.summary.notices] == notices


def test_text_is_tokenised(tmp_path):
    (path := tmp_path / "corpus.jsonl").write_text(json.dumps({"body": "abcdefghijklmnopq"}))
    data = opened(path, 2, length=8, column="body", tokenizer=lambda text: list(text.encode()))
    assert bytes(data.rows["input_ids"].flatten().tolist()) == b"abcdefghijklmnop"


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
@pytest.mark.parametrize("adapter", [Feedrate, FeedrateLabels])
def test_our_loader_passes_on_tokens_of_any_type(adapter, dtype, tmp_path):
    np.save(tmp_path / "own.npy", (TOKENS % 250).astype(dtype))
    real = opened(tmp_path / "own.npy", 70, length=16)
    for data in (real, real.marked()):
        loader = adapter().build(data, tmp_path, num_workers=0)
        assert find_faults(loader, data) == []
        assert tuple(next(iter(loader))) == adapter.token_outputs


def test_mistakes_are_named(tmp_path):
    np.save(tmp_path / "own.npy", TOKENS)
    with pytest.raises(InputError, match="485 tokens, which is less than one sequence"):
        opened(tmp_path / "own.npy", 9)
    with pytest.raises(InputError, match="--tokenizer needs DATA"):
        opened("tokens", 9, tokenizer="gpt2")
    with pytest.raises(InputError, match="--size does not apply to tokens"):
        opened("tokens", 9, size=64)


FAULTY = """
import feedrate

class Shifted(feedrate.Adapter):
    workloads = ["tokens"]

    def build(self, data, folder):
        order = list(data.sampler())
        for start in range(0, len(order), data.batch_size):
            batch = data.from_rows(data.rows.take(order[start : start + data.batch_size]))
            yield {"input_ids": batch["input_ids"].roll(1)}
"""


@pytest.mark.slow
def test_tokens_are_ranked_and_graded_and_a_faulty_adapter_is_not(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    options = ["--samples", 2000, "--length", 64, "--run-time", 0.1, "--runs", 1, "--shuffle"]
    options += ["--loaders", "feedrate,faulty.py:Shifted", "--batch-sizes", "none"]
    done = feedrate("bench", "tokens", *options, "--json", "out.json", cwd=tmp_path)
    saved = json.loads((tmp_path / "out.json").read_text())
    results = {(each["loader"], each["scenario"]): each for each in saved["results"]}
    assert [fault["code"] for fault in results["Shifted", "local"]["faults"]] == ["values"]
    assert results["feedrate", "shuffle"]["shuffle"]["label_mixing"] > 0.97
    assert (saved["workload"]["tokens_per_sample"], saved["recommended"]) == (64, "feedrate")
    assert "tokens/s" in done.stdout
