"""Measures `TokenDataset` against its targets. Exits with 1 if one is missed.

    python benchmarks/tokens.py speed [ROUNDS]      shuffled sequences against np.memmap, in turns
    python benchmarks/tokens.py scale [ROUNDS]      opening a trillion tokens, and resuming at 90%
    python benchmarks/tokens.py fit TEXT TOKENIZER  the padding of "fit" on the lines of a text

`feedrate bench --workload tokens` ranks the other peers. `scale` needs Linux, and a temporary
folder that can hold sparse files.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import feedrate
from feedrate.datasets.tokens import megatron
from feedrate.measure.experiment import Experiment

LENGTH, BATCH_SIZE, END = 2048, 32, 50_256
LEAST_RATIO, MOST_SECONDS, MOST_BYTES, MOST_PADDING = 2, 2, 300e6, 0.02
FILES, TOKENS, DOCUMENT = 100, 10**12, 100_000

# Each step runs in a new process, and is timed from after `import torch`, which any training job
# pays for. So it includes importing feedrate and Numba, and loading the compiled kernels.
STEP = """
import json, re, sys, time
import torch

def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

before, started = memory("VmRSS"), time.perf_counter()
import feedrate

folder, options, state = sys.argv[1], *map(json.loads, sys.argv[2:])
tokens = feedrate.TokenDataset(folder, 2048, **options)
ranks = 4 if state else 8
sampler = torch.utils.data.DistributedSampler(tokens, ranks, 0)
loader = feedrate.DataLoader(tokens, 64 // ranks, sampler=sampler, num_workers="auto")
if state:
    loader.load_state_dict(state)
assert next(iter(loader))["labels"].shape == (64 // ranks, 2048)
seconds, peak = time.perf_counter() - started, memory("VmHWM")
late = {"position": len(loader) * 9 // 10, "last_keys": None}
print(json.dumps([seconds, peak - before, peak, loader.state_dict() | late]))
"""


class Memmap(data.Dataset):
    """The best that we know of for torch's loader: one gather for each batch, and no collating."""

    def __init__(self, path: Path) -> None:
        self.rows = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, LENGTH)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, keys: list[int]) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(self.rows.take(keys, axis=0).astype(np.int64))}


class MemmapWithLabels(Memmap):
    """It also keeps documents apart, in a few NumPy calls for the whole batch."""

    counting = np.arange(BATCH_SIZE * LENGTH)

    def __getitems__(self, keys: list[int]) -> dict[str, torch.Tensor]:
        stored = self.rows.take(keys, axis=0)
        is_first = np.ones(stored.shape, bool)
        np.equal(stored[:, :-1], END, out=is_first[:, 1:])
        firsts = np.flatnonzero(is_first)
        positions = np.repeat(firsts, np.diff(firsts, append=stored.size))
        np.subtract(self.counting[: stored.size], positions, out=positions)
        tokens, labels = stored.astype(np.int64), stored.astype(np.int64)
        labels.ravel()[firsts] = -100
        batch = {"input_ids": tokens, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(each.reshape(stored.shape)) for name, each in batch.items()}


def speed(folder: Path, rounds: str = "9") -> bool:
    random, path = np.random.default_rng(0), folder / "tokens.bin"
    tokens = random.integers(END, size=32_768 * LENGTH, dtype=np.uint16)
    tokens[random.integers(len(tokens), size=len(tokens) // 700)] = END
    tokens.tofile(path)

    def opened(**options: object) -> feedrate.TokenDataset:
        return feedrate.TokenDataset(path, LENGTH, dtype="uint16", end_token=END, **options)

    peers = {"np.memmap": Memmap(path), "np.memmap, with labels": MemmapWithLabels(path)}
    datasets = {
        "feedrate": opened(outputs=["input_ids"]),
        "feedrate, with labels": opened(),
        "feedrate, a mix of two of those": feedrate.mix([opened(), opened()], [4, 1], 32_768),
    }
    for name, tensor in peers["np.memmap, with labels"].__getitems__([7]).items():
        assert tensor[0].equal(datasets["feedrate, with labels"][7][name])
    loaders = {
        name: data.DataLoader(each, BATCH_SIZE, True, collate_fn=lambda batch: batch)
        for name, each in peers.items()
    } | {
        name: feedrate.DataLoader(each, BATCH_SIZE, True, num_workers="auto")
        for name, each in datasets.items()
    }

    def tokens_per_second(name: str) -> float:
        started, count = time.perf_counter(), 0
        while time.perf_counter() < started + 0.3:
            count += sum(batch["input_ids"].numel() for batch in loaders[name])
        return count / (time.perf_counter() - started)

    experiment = Experiment({name: [] for name in loaders if tokens_per_second(name)})
    for _, turns in experiment.rounds(int(rounds)):
        for name in turns:
            experiment.record(name, tokens_per_second(name))
    gains = []
    for name in loaders:
        peer = "np.memmap" if name in ("np.memmap", "feedrate") else "np.memmap, with labels"
        ratio = experiment.ratio(name, peer)
        gains += [ratio.value] * (name in ("feedrate", "feedrate, with labels"))
        rate = f"{experiment.median(name) / 1e6:6,.0f} million tokens/s"
        print(f"{name:32}{rate}, {ratio.value:.2f}x {peer} ({ratio.low:.2f} to {ratio.high:.2f})")
    return min(gains) >= LEAST_RATIO


def scale(folder: Path, rounds: str = "3") -> bool:
    index = megatron.index_bytes(np.full(TOKENS // FILES // DOCUMENT, DOCUMENT), np.dtype("uint16"))
    for layout in ("flat", "megatron"):
        (folder / layout).mkdir()
        for number in range(FILES):
            with open(folder / layout / f"{number}.bin", "wb") as file:
                file.truncate(2 * TOKENS // FILES)
            if layout == "megatron":
                (folder / layout / f"{number}.idx").write_bytes(index)

    def step(layout: str, state: object) -> list:
        options = {"dtype": "uint16", "end_token": END} if layout == "flat" else {}
        command = [sys.executable, "-c", STEP, folder / layout, *map(json.dumps, (options, state))]
        return json.loads(subprocess.check_output(command))

    is_met = True
    for layout in ("flat", "megatron"):
        state = step(layout, None)[-1]  # This also compiles the kernels, once for an installation.
        for name, given in (("open on 8 ranks", None), ("resume at 90% on 4", state)):
            runs = [step(layout, given)[:3] for _ in range(int(rounds))]
            seconds, added, peak = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{layout:9}{name:19} {seconds:.2f} s to the first batch; {added / 1e6:.0f} MB on "
                f"top of torch, and {peak / 1e6:.0f} MB resident in all"
            )
            is_met &= seconds <= MOST_SECONDS and added <= MOST_BYTES
    return is_met


def fit(folder: Path, text: str, tokenizer: str) -> bool:
    worst = 0.0
    for length in (256, 512, 1024, 2048):
        tokens = feedrate.TokenDataset(text, length, tokenizer, packing="fit", cache_dir=folder)
        padded = sum(len(item["labels"]) for item in tokens) - tokens.tokens
        print(f"{length:5,} tokens: {len(tokens):5,} sequences, {tokens.padding:.2%} padding")
        worst = max(worst, padded / (len(tokens) * length))
    return worst < MOST_PADDING


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, scale, fit)}
    if sys.argv[1:2] not in [[name] for name in parts]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not parts[sys.argv[1]](Path(scratch), *sys.argv[2:]))
