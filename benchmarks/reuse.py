"""Trains a small network on CIFAR-10 over a slow link, under each policy for a 10% cache.

    python benchmarks/reuse.py CIFAR10 [SECONDS] [POLICY...]

CIFAR10 has class folders under train/ and test/. Every run gets the same time, and its learning
rate follows the clock. Results go to docs/results/reuse.json, and a chart beside it.
"""

import copy
import json
import os
import statistics
import sys
import tempfile
import time
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torchvision import transforms as T

import feedrate
from feedrate.bench.result import Link
from feedrate.bench.runner.s3.link import open_link
from feedrate.protocols.samplers import SeededSampler

RESULTS = Path(__file__).parents[1] / "docs/results/reuse.json"
LINK, BATCH, SEEDS, MARKS = Link(0.03, 750_000), 64, (0, 1, 2), 6
PLAIN = [T.ToTensor(), T.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))]
AUGMENTED = [T.RandomCrop(32, padding=2), T.RandomHorizontalFlip(), *PLAIN]
POLICIES = ("no cache", "LRU", "never evict", "echoing", "reuse", "reuse by loss")
ECHOES = 4


class LeastRecentlyUsed:
    """In place of the dataset's cache. It lives in the one worker."""

    def __init__(self, limit):
        self.room, self.held = limit, OrderedDict()

    def get(self, rows):
        for row in filter(self.held.__contains__, rows):
            self.held.move_to_end(row)
        return [self.held.get(row) for row in rows]

    def put(self, samples):
        for row, sample in samples.items():
            self.room += len(self.held.pop(row, b"")) - len(sample)
            self.held[row] = sample
        while self.room < 0:
            self.room += len(self.held.popitem(last=False)[1])


class Echoing(SeededSampler):
    """Each sample several times, before augmentation, through a shuffle buffer.

    Its first use fetches it. The others wait until it is sure to have arrived.
    """

    def __init__(self, count, seed):
        self.count, self.seed = count, seed

    def __iter__(self):
        random, buffer, arriving = np.random.default_rng(self.seed), [], deque()
        while True:
            for index in random.permutation(self.count).tolist():
                yield index
                arriving.append(index)
                if len(arriving) > 400:
                    buffer += [arriving.popleft()] * (ECHOES - 1)
                while len(buffer) > 1500:
                    place = random.integers(len(buffer))
                    buffer[place], buffer[-1] = buffer[-1], buffer[place]
                    yield buffer.pop()


class ByLoss(feedrate.ReuseSampler):
    """It favours cached samples in proportion to their latest loss."""

    def __iter__(self):
        self.losses = getattr(self, "losses", np.full(self._count, 2.3))
        self.given = deque()
        for index in super().__iter__():
            self.given.append(index)
            yield index

    def report(self, losses):
        self.losses[[self.given.popleft() for _ in losses]] = losses

    def _pick(self, held, count, random):
        weights = self.losses[held] + 0.05
        return (
            random.choice(held, count, replace=False, p=weights / weights.sum())
            if count
            else held[:0]
        )


def network():
    def block(before, after, stride):
        conv = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        return [conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]

    layers = [*block(3, 24, 2), *block(24, 48, 2), *block(48, 48, 1), *block(48, 96, 2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))
    return model.to(memory_format=torch.channels_last)


def loader_for(policy, url, folder, limit, seed):
    cache = {} if policy in POLICIES[:2] else {"cache_dir": folder, "cache_size": limit}
    images = feedrate.ImageDataset(url, T.Compose(AUGMENTED), channels_last=True, **cache)
    sampler = None
    if policy in ("no cache", "LRU", "echoing"):  # With any cache, no gap is fetched to join reads.
        images._reader.cache = LeastRecentlyUsed(0 if policy == "no cache" else limit)
    if policy == "echoing":
        sampler = Echoing(len(images), seed)
    elif policy.startswith("reuse"):
        kind, _, factor = policy.partition(" x")
        make = ByLoss if kind.endswith("loss") else feedrate.ReuseSampler
        sampler = make(images, reuse=float(factor) if factor else "auto", seed=seed)
    options = {"num_workers": 1, "persistent_workers": True}
    return feedrate.DataLoader(images, BATCH, sampler is None, sampler, **options)


def train(loader, seconds):
    """The network at even marks in time, with the time, the bytes and the samples until then."""
    model, marks, used = network(), [], 0
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    started = time.perf_counter()
    while True:
        for images, labels in loader:
            done = (time.perf_counter() - started) / seconds
            if done * MARKS >= len(marks) + 1:
                fetched = loader.dataset.traffic.fetched_bytes
                marks.append((copy.deepcopy(model), done * seconds, fetched, used))
                if done >= 1:
                    return marks
            optimiser.param_groups[0]["lr"] = 0.15 * min(done / 0.15, (1 - done) / 0.85)
            losses = nn.functional.cross_entropy(model(images), labels, reduction="none")
            optimiser.zero_grad()
            losses.mean().backward()
            optimiser.step()
            used += len(labels)
            if isinstance(loader.sampler, ByLoss):
                loader.sampler.report(losses.detach().numpy())


def run(policy, seed, files, seconds, test):
    torch.manual_seed(seed)
    limit = sum(map(os.path.getsize, files.values())) // 10
    with open_link(LINK, files) as link, tempfile.TemporaryDirectory() as folder:
        marks = train(loader_for(policy, f"{link.endpoint}/b/", folder, limit, seed), seconds)
    with torch.no_grad():
        right = [(model.eval()(test[0]).argmax(1) == test[1]).float().mean() for model, *_ in marks]
    names = ("accuracy", "seconds", "fetched_bytes", "samples")
    return [
        dict(zip(names, (round(float(share), 4), *mark[1:]), strict=True))
        for share, mark in zip(right, marks, strict=True)
    ]


def draw(results):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    for policy, runs in results.items():
        mean = {name: np.mean([[m[name] for m in r] for r in runs], 0) for name in runs[0][0]}
        by_time.plot(mean["seconds"], 100 * mean["accuracy"], ".-", label=policy)
        by_bytes.plot(mean["fetched_bytes"] / 1e6, 100 * mean["accuracy"], ".-")
    by_time.set(xlabel="seconds", ylabel="test accuracy, %")
    by_bytes.set(xlabel="MB fetched")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(RESULTS.with_suffix(".png"), dpi=100)


def main(root, seconds="45", *policies):
    torch.set_num_threads(1)
    held_out = feedrate.ImageDataset(Path(root, "test"), T.Compose(PLAIN))
    test = next(iter(feedrate.DataLoader(held_out, len(held_out))))
    results = json.loads(RESULTS.read_text()) if policies and RESULTS.exists() else {}
    results |= {policy: [] for policy in policies or POLICIES}
    with tempfile.TemporaryDirectory() as pack:
        feedrate.pack(Path(root, "train"), pack, progress=False)
        files = {path.name: str(path) for path in Path(pack).iterdir()}
        for seed in SEEDS:
            for policy in policies or POLICIES:
                results[policy].append(run(policy, seed, files, float(seconds), test))
                print(policy, seed, results[policy][-1][-1], flush=True)
    RESULTS.write_text(json.dumps(results) + "\n")
    draw(results)
    for policy, runs in results.items():
        last = {name: [each[-1][name] for each in runs] for name in runs[0][0]}
        accuracy = ", ".join(f"{each:.1%}" for each in last["accuracy"])
        print(
            f"| {policy} | {statistics.fmean(last['accuracy']):.1%} ({accuracy}) "
            f"| {statistics.fmean(last['fetched_bytes']) / 1e6:.1f} MB "
            f"| {statistics.fmean(last['samples']):,.0f} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
