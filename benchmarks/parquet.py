"""What reading Parquet in place costs, as ratios of runs that take turns.

    python benchmarks/parquet.py photos PHOTOS   # against `datasets`, and against plain files
    python benchmarks/parquet.py s3 PHOTOS       # a cold epoch from 30 ms away, behind a step
    python benchmarks/parquet.py opening         # ten times the rows
    python benchmarks/parquet.py tables          # numbers and text, against `datasets`

PHOTOS is a folder with JPEGs, which are repeated to `--samples` and written by `datasets` with its
defaults. `--folder` keeps the files for the next time. Every epoch is a full shuffle. It exits with
1 if a target is missed. It needs `datasets`, and Linux.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from requests_cost import LOGIN
from torchvision import io, transforms
from torchvision.transforms import v2

import feedrate
from feedrate.bench.result import Link
from feedrate.bench.runner.s3.link import open_link

BATCH, SHARDS, CLASSES, LATENCY = 64, 2, 10, 0.03
CPUS = len(os.sched_getaffinity(0))
NORMAL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(*NORMAL),
    ]
)
TENSOR_STEPS = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(*NORMAL, inplace=True),
    ]
)
FUSED = feedrate.fuse(STEPS)


def write_photos(source, folder, count):
    """Write the same photos as class folders, and as `push_to_hub` lays a repository out."""
    plain, repository = folder / f"plain-{count}", folder / f"parquet-{count}"
    if not repository.exists():
        found = sorted(p for p in Path(source).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
        rows = []
        for number, path in enumerate(islice(cycle(found), count)):
            (copy := plain / f"c{number % CLASSES}/{number}.jpg").parent.mkdir(0o777, True, True)
            shutil.copyfile(path, copy)
            cell = {"bytes": path.read_bytes(), "path": copy.name}
            rows.append({"image": cell, "label": number % CLASSES})
        label = datasets.ClassLabel(names=[f"c{number}" for number in range(CLASSES)])
        features = datasets.Features({"image": datasets.Image(), "label": label})
        for shard in range(SHARDS):
            table = datasets.Dataset.from_list(rows[shard::SHARDS], features)
            table.to_parquet(repository / f"data/train-{shard:05}-of-{SHARDS:05}.parquet")
    return plain, repository


def converted(source, folder):
    """Let `datasets` copy the files into Arrow, which is not timed."""
    files = sorted(map(str, source.rglob("*.parquet")))
    return datasets.Dataset.from_parquet(files, cache_dir=str(folder / "arrow"))


def by_pillow(batch):
    return batch | {"image": [STEPS(image.convert("RGB")) for image in batch["image"]]}


def by_torchvision(batch):
    files = (torch.frombuffer(bytearray(c["bytes"]), dtype=torch.uint8) for c in batch["image"])
    return batch | {"image": [TENSOR_STEPS(io.decode_jpeg(f, io.ImageReadMode.RGB)) for f in files]}


def by_row(row):
    return row | {"image": FUSED(row["image"])}


def epoch_seconds(loader, step=0.0):
    started, count = time.perf_counter(), 0
    for batch in loader:
        count += len(batch["label"] if isinstance(batch, dict) else batch[1])
        time.sleep(step)
    assert count == len(loader.dataset)
    return time.perf_counter() - started


def in_turns(runs, rounds):
    """Return each run's results. Every other round goes backwards."""
    results = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            results[name].append(runs[name]())
    return results


def ratio(results, first, second):
    ratios = [a / b for a, b in zip(results[first], results[second], strict=True)]
    return statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"


def photos(arguments, folder):
    plain, repository = write_photos(arguments.photos, folder, arguments.samples)
    mapped = converted(repository, folder)
    undecoded = mapped.cast_column("image", datasets.Image(decode=False))
    ours = {
        "plain files": feedrate.ImageDataset(plain, STEPS),
        "ImageDataset": feedrate.ImageDataset(repository, STEPS),
        "Dataset, by column": feedrate.Dataset(repository, {"image": STEPS}),
        "Dataset, by row": feedrate.Dataset(repository, by_row),
    }
    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": True}
    loaders = {n: feedrate.DataLoader(d, num_workers=CPUS, **options) for n, d in ours.items()}
    peers = {
        f"datasets, {name}, {workers} workers": torch.utils.data.DataLoader(
            dataset, num_workers=workers, **options
        )
        for name, dataset in (
            ("Pillow", mapped.with_transform(by_pillow)),
            ("torchvision's decoder", undecoded.with_transform(by_torchvision)),
        )
        for workers in (CPUS, CPUS + 1)
    }
    first = {name: epoch_seconds(each) for name, each in (loaders | peers).items()}
    for name in peers:
        print(f"{name}: {arguments.samples / first[name]:,.0f} samples/s in its first epoch")
    # Each decoder goes on with its better number of workers, and the rounds choose between them.
    names = list(peers)
    finalists = {
        name: peers[name] for name in (min(names[a : a + 2], key=first.get) for a in (0, 2))
    }
    runs = {name: partial(epoch_seconds, each) for name, each in (loaders | finalists).items()}
    results, missed = in_turns(runs, arguments.rounds), False
    best = min(finalists, key=lambda name: statistics.median(results[name]))
    print(f"{best}: {arguments.samples / statistics.median(results[best]):,.0f} samples/s")
    for name in ours:
        (gain, gains), (share, shares) = (ratio(results, n, name) for n in (best, "plain files"))
        print(
            f"{name}: {arguments.samples / statistics.median(results[name]):,.0f} samples/s "
            f"({arguments.samples / first[name]:,.0f} at first), {gain:.2f}x datasets ({gains}; "
            f"target 2), {share:.2f}x plain files ({shares}; target 0.9)"
        )
        missed |= gain < 2 or share < 0.9
    return missed


def cold_epoch(source, step, options):
    """Open a source and read one epoch. Return the seconds, and the traffic."""
    started = time.perf_counter()
    rows = feedrate.Dataset(source, {"image": STEPS}, storage_options=options)
    epoch_seconds(feedrate.DataLoader(rows, BATCH, shuffle=True, num_workers=CPUS), step)
    seconds = time.perf_counter() - started
    print(f"{source}: {seconds:.2f} s", file=sys.stderr)
    return seconds, rows.traffic


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def s3(arguments, folder):
    _, repository = write_photos(arguments.photos, folder, arguments.samples)
    files = {f"d/{p.relative_to(repository)}": str(p) for p in repository.rglob("*.parquet")}
    stored = sum(map(os.path.getsize, files.values()))
    os.environ.update(LOGIN)
    feedrate.Dataset(repository, {"image": STEPS})[0]  # Imports and kernels are not timed.
    step = arguments.step
    with open_link(Link(LATENCY), files) as link:
        options = {"endpoint_url": link.endpoint}
        feedrate.Dataset("s3://b/d", storage_options=options | {"temp_size": 0})
        cases = {
            "local": (repository, step, None),
            "S3": ("s3://b/d", step, options),
            "S3, with no temporary folder": ("s3://b/d", step, options | {"temp_size": 0}),
        }
        runs = {name: partial(in_a_new_process, cold_epoch, *c) for name, c in cases.items()}
        results = in_turns(runs, arguments.rounds)
    seconds = {name: [each for each, _ in own] for name, own in results.items()}
    print(f"local: {statistics.median(seconds['local']):.1f} s")
    for name in list(cases)[1:]:
        (times, spread), traffic = ratio(seconds, name, "local"), results[name][-1][1]
        print(
            f"{name}: {times:.2f}x local ({spread}; target 1.15), {traffic.requests:,} requests, "
            f"{traffic.fetched_bytes / stored:.0%} of the bytes"
        )
    return ratio(seconds, "S3", "local")[0] > 1.15


def opening_seconds(source):
    started = time.perf_counter()
    rows = feedrate.Dataset(source)
    rows[len(rows) // 2]
    return time.perf_counter() - started


def opening(arguments, folder):
    """Rows grow tenfold by larger files, and by more files. The time includes reading one row."""
    group = pa.table({"label": np.arange(10_000), "text": [f"row {i}" for i in range(10_000)]})
    sources = {}
    for files, groups in ((10, 10), (10, 100), (100, 10)):
        (source := folder / f"opening-{files}-{groups}").mkdir(exist_ok=True)
        with pq.ParquetWriter(first := source / "0.parquet", group.schema) as writer:
            for _ in range(groups):
                writer.write_table(group)
        for number in range(1, files):
            shutil.copyfile(first, source / f"{number}.parquet")
        sources[f"{files * groups * len(group):,} rows in {files} files"] = source
    runs = {name: partial(opening_seconds, source) for name, source in sources.items()}
    in_turns(runs, 1)
    results, (small, *large) = in_turns(runs, 3 * arguments.rounds), sources
    print(f"{small}: {statistics.median(results[small]) * 1e3:.1f} ms")
    for name in large:
        times, spread = ratio(results, name, small)
        seconds = statistics.median(results[name])
        print(f"{name}: {seconds * 1e3:.1f} ms, {times:.1f}x ({spread}; target 10)")
    return any(ratio(results, name, small)[0] > 10 for name in large)


def tables(arguments, folder):
    random, count = np.random.default_rng(0), 80_000
    words = np.array([f"w{number:x}" for number in range(30_000)])
    texts = [" ".join(each) for each in random.choice(words, (count // 4, 200)).tolist()]
    columns = {
        "numbers": {f"x{at}": random.random(count, np.float32) for at in range(16)},
        "text": {"text": texts},
    }
    for name, table in columns.items():
        size = len(next(iter(table.values())))
        (source := folder / name).mkdir(exist_ok=True)
        datasets.Dataset.from_dict(table | {"label": np.arange(size)}).to_parquet(
            source / "a.parquet"
        )
        quarter = feedrate.Dataset(source, buffer_size=pa.table(table).nbytes // 4)
        mapped = partial(batch_of, converted(source, folder))
        loaders = {
            "ours": feedrate.DataLoader(feedrate.Dataset(source), 512, True),
            "ours, in a buffer of a quarter": feedrate.DataLoader(quarter, 512, True),
            "datasets": torch.utils.data.DataLoader(range(size), 512, True, collate_fn=mapped),
        }
        runs = {own: partial(epoch_seconds, each) for own, each in loaders.items()}
        results = in_turns(runs, arguments.rounds)
        for own, seconds in results.items():
            speed, (gain, gains) = (
                size / statistics.median(seconds),
                ratio(results, "datasets", own),
            )
            print(f"{name}, {own}: {speed:,.0f} rows/s, {gain:.2f}x datasets ({gains})")
    return False


def batch_of(table, indices):
    """Index `datasets` with a whole batch, which is its fastest way."""
    return table[indices]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {each.__name__: each for each in (photos, s3, opening, tables)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("photos", nargs="?")
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--step", type=float, default=0.072, help="seconds; twice a local batch's")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    if given.part in ("photos", "s3") and not given.photos:
        parser.error(f"{given.part} needs a folder of photos")
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        (work := given.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        sys.exit(parts[given.part](given, work))
