"""The requests and bytes that opening a source in a store takes, and then its first epoch.

    python benchmarks/first_epoch.py PHOTOS SMALL_IMAGES

Each argument has class folders. Samples of them are stored in each format on an S3 server on
loopback, 30 ms away at 1 Gbit/s, which does the counting. Each case begins with nothing cached, and
has 2 workers in each of 2 ranks. Nothing is decoded. To compare with another checkout, put its src/
on PYTHONPATH.
"""

import argparse
import io
import multiprocessing
import os
import random
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from requests_cost import LOGIN
from torch.utils.data import DistributedSampler

import feedrate
from feedrate.bench.result import Link
from feedrate.bench.runner.s3.link import open_link

SHARDS, RANKS, WORKERS, BATCH = 4, 2, 2, 64
LINK = Link(0.03, 125e6)


def write_tars(folder, samples, *, labels, index):
    """Write shards as WebDataset does, and perhaps an index for each as DALI does."""
    for number in range(SHARDS):
        path = folder / f"part-{number}.tar"
        with tarfile.open(path, "w") as tar:
            for key, (file, label) in list(enumerate(samples))[number::SHARDS]:
                fields = {"jpg": Path(file).read_bytes()} | (
                    {"cls": b"%d" % label} if labels else {}
                )
                for field, content in fields.items():
                    member = tarfile.TarInfo(f"{key:07}.{field}")
                    member.size, member.mtime = len(content), time.time()
                    tar.addfile(member, io.BytesIO(content))
        if index:
            with tarfile.open(path) as tar:
                words = [f"{m.name[-3:]} {m.offset_data} {m.size} {m.name}" for m in tar]
            lines = [
                " ".join(words[at : at + 1 + labels]) for at in range(0, len(words), 1 + labels)
            ]
            path.with_suffix(".idx").write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]))


def write_parquet(folder, samples, **options):
    """Write files with an image and a label, in row groups of 100 as `datasets` makes them."""
    for number in range(SHARDS):
        files, labels = zip(*samples[number::SHARDS], strict=True)
        images = [{"bytes": Path(file).read_bytes(), "path": Path(file).name} for file in files]
        table = pa.table({"image": images, "label": labels})
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=100, **options)


def write_pack(folder, samples):
    with tempfile.TemporaryDirectory() as tars:
        write_tars(Path(tars), samples, labels=True, index=False)
        feedrate.pack(tars, folder, progress=False)


WRITERS = {
    "pack": write_pack,
    "tar": partial(write_tars, labels=True, index=False),
    "tar, DALI's index": partial(write_tars, labels=True, index=True),
    "tar, DALI's index, no labels": partial(write_tars, labels=False, index=True),
    "Parquet, uncompressed": partial(write_parquet, compression="none", use_dictionary=False),
    "Parquet, Snappy": write_parquet,
}


def run_rank(rank, cache, options, in_blocks, together):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), FEEDRATE_CACHE_DIR=cache)
    together.wait()
    files = feedrate.FileDataset("s3://b/d", len, storage_options=options)
    sampler = files.block_shuffle() if in_blocks else DistributedSampler(files, RANKS, rank)
    together.wait()
    together.wait()  # The opening has been counted.
    loader = feedrate.DataLoader(files, BATCH, sampler=sampler, num_workers=WORKERS)
    assert sum(len(sizes) for sizes, _ in loader) == len(sampler)
    together.wait()


def measure(folder, arguments, *, in_blocks):
    """Return the opening's seconds, and the counts after it and after the epoch."""
    context = multiprocessing.get_context("fork")
    together = context.Barrier(RANKS + 1, timeout=300)
    objects = {f"d/{path.name}": str(path) for path in folder.iterdir()}
    with tempfile.TemporaryDirectory() as cache, open_link(LINK, objects) as link:
        options = {"endpoint_url": link.endpoint}
        options |= {"temp_size": arguments.temp_size} if arguments.temp_size else {}
        # Processes share nothing unless they have the same folder.
        caches = [f"{cache}/{rank * arguments.apart}" for rank in range(RANKS)]
        ranks = [
            context.Process(
                target=run_rank, args=(rank, caches[rank], options, in_blocks, together)
            )
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        together.wait()
        started = time.perf_counter()
        together.wait()
        seconds, opening = time.perf_counter() - started, link.counts()
        together.wait()
        together.wait()
        for process in ranks:
            process.join()
        return seconds, opening, link.counts()


def main(arguments):
    os.environ.update(LOGIN)
    print("| source | stored as | opening | a full shuffle | a block shuffle |")
    print("| --- | --- | --- | --- | --- |")
    for source in arguments.sources:
        samples = list(feedrate.FileDataset(source, len).samples)
        samples = random.Random(0).choices(samples, k=arguments.samples)
        for case in arguments.case or WRITERS:
            with tempfile.TemporaryDirectory() as folder:
                WRITERS[case](Path(folder), samples)
                stored = sum(path.stat().st_size for path in Path(folder).iterdir())
                cells = []
                for in_blocks in (False, True):
                    seconds, opening, total = measure(Path(folder), arguments, in_blocks=in_blocks)
                    spent = total.since(opening)
                    cells.append(f"{spent.size_bytes / stored:.0%} in {spent.requests:,}")
            first = f"{opening.size_bytes / stored:.1%} in {opening.requests:,}, {seconds:.1f} s"
            title = f"{len(samples):,} of {Path(source).name}, {stored / 1e6:.0f} MB"
            print(f"| {title} | {case} | {first} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--case", action="append", choices=WRITERS)
    parser.add_argument("--temp-size", help="as if the source outgrew the temporary folder")
    parser.add_argument("--apart", action="store_true", help="as if each rank had its own machine")
    main(parser.parse_args())
