"""What a poor shuffle costs: trains on class-sorted CIFAR-10 in orders of rising quality.

    python benchmarks/shuffle_cost.py CIFAR10

CIFAR10 has class folders under train/ and test/. A stream shuffles its shards, deals them to its
workers, and passes each worker's samples through a buffer, as WebDataset and Squirrel do. The
images are held in memory, so that only the order differs.
"""

import json
import statistics
import sys
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from reuse import PLAIN, network
from torchvision import transforms

import feedrate
from feedrate.bench.runner.shuffling import score

RESULTS = Path(__file__).parents[1] / "docs/results/shuffle-cost.json"
BATCH, EPOCHS, SEEDS, WORKERS = 64, 3, (0, 1, 2), 2
STREAMS = ((8, 1000), (64, 1000), (8, 5000))  # Shards, and samples in a buffer.


def batched(order):
    return np.split(order, range(BATCH, len(order), BATCH))


def buffered(samples, size, random):
    held = []
    for sample in samples:
        held.append(sample)
        if len(held) > size:
            yield held.pop(random.integers(len(held)))
    yield from random.permutation(held)


def stream(count, shards, buffer, random):
    parts = np.array_split(np.arange(count), shards)
    parts = [parts[number] for number in random.permutation(shards)]
    own = (np.concatenate(parts[worker::WORKERS]) for worker in range(WORKERS))
    batches = (batched(np.array(list(buffered(each, buffer, random)))) for each in own)
    return [batch for turn in zip_longest(*batches) for batch in turn if batch is not None]


def accuracy_after(epochs, train, test):
    model, batches = network(), [batch for epoch in epochs for batch in epoch]
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    for number, batch in enumerate(batches):
        done = (number + 0.5) / len(batches)
        optimiser.param_groups[0]["lr"] = 0.15 * min(done / 0.15, (1 - done) / 0.85)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimiser.step()
    with torch.no_grad():
        return (model.eval()(test[0]).argmax(1) == test[1]).float().mean().item()


def whole(folder):
    images = feedrate.ImageDataset(folder, transforms.Compose(PLAIN))
    return next(iter(feedrate.DataLoader(images, len(images))))


def main(root):
    train, test = whole(Path(root, "train")), whole(Path(root, "test"))
    count, results = len(train[1]), {}
    for shape in (None, *STREAMS):
        name = "{} shards, a buffer of {:,}".format(*shape) if shape else "A full shuffle"
        runs = results[name] = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            random = np.random.default_rng(seed)
            epochs = [
                stream(count, *shape, random) if shape else batched(random.permutation(count))
                for _ in range(EPOCHS)
            ]
            scores = asdict(score(epochs[0], epochs[1], train[1].numpy()))
            runs.append({"accuracy": accuracy_after(epochs, train, test), **scores})
        mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
        each = ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs)
        print(
            f"| {name} | {mean['gap_entropy']:.0%} | {mean['label_mixing']:.0%} "
            f"| {mean['overlap']:.1%} | {mean['accuracy']:.1%} ({each}) |",
            flush=True,
        )
    RESULTS.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
