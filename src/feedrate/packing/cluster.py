"""Writes a pack's shards on a Ray cluster.

Each worker reads the sources of one shard, and writes it into the folder that all nodes share, so
no sample passes through this process. It writes under a name of its own, which this process then
changes. So a worker that was taken for lost, and is not, cannot damage its successor's shard.
"""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedrate.datasets.reading import SampleReader
from feedrate.errors import RunError
from feedrate.packing.shards import (
    PackJob,
    ShardReceipt,
    encoded_samples,
    keep_shard,
    write_records,
)


@dataclass(frozen=True)
class _ShardWriter:
    job: PackJob
    token: Path
    """A new file in the pack's folder. A node with a folder of its own at that path lacks it."""

    def __call__(self, records: range) -> tuple[Path, ShardReceipt]:
        self.token.stat()
        path = _partial_in(self.token.parent)
        with encoded_samples(self.job, records, workers=1) as outcomes:
            return path, write_records(path, records.start, outcomes)


def shards_from_cluster(
    workers: int | None,
    job: PackJob,
    folder: Path,
    number: int,
    start: int,
    on_sample: Callable[[str | None], None],
) -> Iterator[ShardReceipt]:
    """Write the shards from that number and record on. `on_sample` is as for `write_shard`."""
    from feedrate.loader.mapping import map_on_ray  # It imports torch, which packing does not need.

    (token := _partial_in(folder)).touch()
    readers, parts = list(map(SampleReader, job.files)), list(_parts(job, start))
    written = map_on_ray(_ShardWriter(job, token), parts, workers)
    for later, (path, shard) in enumerate(written):
        problems = iter(shard.problems)
        for row, size in zip(job.rows[shard.start : shard.end], shard.sizes[:, 0], strict=True):
            problem = None if size else next(problems)
            if problem and not isinstance(job.load(int(row), readers), str):
                raise RunError(
                    f"a Ray node cannot pack a file that this machine can: {problem}. Give every "
                    "node the source at the same path, or read it from a store."
                )
            on_sample(problem)
        yield keep_shard(job, folder, number + later, path, shard)


def _parts(job: PackJob, start: int) -> Iterator[range]:
    """Cut the records where their sources reach a shard's size, since their own is not known."""
    size = 0
    for end, row in enumerate(job.rows[start:].tolist(), start + 1):
        for files in job.files:
            stored = files.spans.of(row)[2] if files.spans else files.storage.size(files.keys[row])
            size += stored or 0
        if size >= job.shard_bytes or end == len(job.rows):
            yield range(start, end)
            start, size = end, 0


def _partial_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.partial"
