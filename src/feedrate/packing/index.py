"""A pack's index: its samples' catalog, and the plan by which the same job knows it again."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from feedrate.catalog import stored
from feedrate.catalog.boxes import size_columns
from feedrate.catalog.catalog import Catalog, MediaRecords, Provenance, ShardSpans
from feedrate.catalog.columns import CodedColumn, Column, Lists, Numbers
from feedrate.catalog.formats.pack import INDEX, is_pack, read_pack, shard_name
from feedrate.catalog.request import Request
from feedrate.catalog.target_choice import targets_of
from feedrate.catalog.targets import Detections, Values
from feedrate.catalog.texts import Integers
from feedrate.media.image.encoding import ImagePacker
from feedrate.packing.shards import (
    PackJob,
    ShardReceipt,
)
from feedrate.storage import bundle
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import digest, write_atomically
from feedrate.system.plain_data import from_data, to_data
from feedrate.units import format_bytes, format_count


@dataclass(frozen=True)
class Pack:
    """What `feedrate.pack` wrote. It can be passed wherever its path can."""

    path: str
    """The pack's folder."""
    samples: int
    """The number of samples in it."""
    tiled: int
    """How many of those are JPEGs stored as tiles, of which a crop decodes only some."""
    shards: int
    """The number of shard files."""
    size_bytes: int
    """The size of the shards."""
    source_bytes: int
    """The size of the files that were packed."""
    skipped: tuple[str, ...]
    """Each file that was left out, with the cause."""
    medium: str = "image"
    """What the samples are: "image", "audio" or "video"."""
    summary: str = ""
    """How recordings or videos were converted, and what that lost."""

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        tiled = f" ({self.tiled:,} tiled)" if self.medium == "image" else ""
        lines = [
            f"{self.path}: {format_count(self.samples, 'sample')}{tiled} in "
            f"{format_count(self.shards, 'shard')}, {format_bytes(self.size_bytes)} from "
            f"{format_bytes(self.source_bytes)}.",
            *filter(None, [self.summary]),
        ]
        return "\n".join(lines + [f"Skipped {each}." for each in self.skipped])


def plan_of(job: PackJob) -> str:
    """Return a digest of the job's samples, their targets, their files' stamps and the options."""
    return _plan_digest(job, b"".join(stored.dump(_subset_catalog(job, job.samples), {})))


def find_finished(folder: Path, plan: str) -> Pack | None:
    """Return the pack in a folder, if it is the one asked for."""
    storage = LocalStorage(str(folder))
    if is_pack(storage) and (facts := read_pack(storage)[1]).get("plan") == plan:
        return from_data({**facts["pack"], "path": str(folder)}, Pack)
    return None


def find_finished_version_1(folder: Path, job: PackJob) -> Pack | None:
    """Return the pack in a folder if it is the one asked for, and has format version 1.

    Its plan was made from an index of that version, so the job's own plan cannot equal it.
    """
    storage = LocalStorage(str(folder))
    if not is_pack(storage) or bundle.version_of(index := storage.read(INDEX)) != 1:
        return None
    done = find_finished(
        folder, _plan_digest(job, stored.source_of_first_version(index, job.catalog.spans))
    )
    packed = targets_of(read_pack(storage)[0], Request())
    if done and packed.summary(np.arange(done.samples)) == job.targets.summary(job.samples):
        return done
    return None


def write_index(job: PackJob, folder: Path, plan: str, shards: list[ShardReceipt]) -> Pack:
    sizes = np.concatenate([shard.sizes for shard in shards])
    checksums = np.concatenate([shard.checksums for shard in shards])
    numbers = np.repeat(np.arange(len(shards)), [len(shard.sizes) for shard in shards])
    offsets = np.concatenate([each.sizes.cumsum().reshape(-1, 2) - each.sizes for each in shards])
    is_good = sizes[job.records, 0] > 0
    good, indexes = job.records[is_good], Lists.joined([shard.indexes for shard in shards])

    def spans(part: int) -> ShardSpans:
        rows = np.stack([numbers, offsets[:, part], sizes[:, part]], axis=1)
        return ShardSpans(
            tuple(map(shard_name, range(len(shards)))), rows[good], checksums[good, part]
        )

    catalog = _subset_catalog(job, job.samples[is_good])
    masks = catalog.masks and replace(catalog.masks, spans=spans(1))
    catalog = replace(catalog, spans=spans(0), masks=masks)
    packer, names = job.converter.packer, {name for shard in shards for name in shard.totals}
    totals = {name: sum(shard.totals.get(name, 0) for shard in shards) for name in names}
    if not isinstance(packer, ImagePacker):
        records = MediaRecords(job.medium, job.index_version, indexes, good)
        catalog = replace(catalog, records=records)
    elif packer.max_side and catalog.objects:
        catalog = _with_source_sizes(catalog, indexes.take(good).values.reshape(-1, 3)[:, :2])
    done = Pack(
        path="",
        samples=len(catalog),
        tiled=int(totals.get("tiled", 0)),
        shards=len(shards),
        size_bytes=int(sizes.sum()),
        source_bytes=sum(shard.source_bytes for shard in shards),
        skipped=tuple(problem for shard in shards for problem in shard.problems),
        medium=job.medium,
        summary=packer.summary(totals),
    )
    facts = {"plan": plan, "pack": to_data(done)}
    write_atomically(folder / INDEX, stored.dump(catalog, facts))
    return done


def _plan_digest(job: PackJob, listed: bytes) -> str:
    return digest(xxhash.xxh3_128_hexdigest(listed), job.digest(0, len(job.rows)))


def _subset_catalog(job: PackJob, rows: Integers) -> Catalog:
    """Return a catalog of some samples' keys and columns, with no trace of others or the source."""
    catalog, choice = job.catalog.take(rows), job.targets.choice
    # An image's id is its place in the source.
    if catalog.objects and not catalog.objects.id_column:
        objects = replace(catalog.objects, id_column="image_id")
        catalog = replace(
            catalog, columns={**catalog.columns, "image_id": Numbers(rows)}, objects=objects
        )

    def compacted(column: Column) -> Column:
        if isinstance(column, Lists) and isinstance(column.items, CodedColumn):
            return replace(column, items=column.items.compacted())
        return column.compacted() if isinstance(column, CodedColumn) else column

    has_segments = job.medium != "image" and catalog.lines is not None  # See `segments_of`.
    return Catalog(
        catalog.storage,
        catalog.keys,
        {name: c if name == choice.label else compacted(c) for name, c in catalog.columns.items()},
        choice,
        objects=catalog.objects if isinstance(job.targets, Detections | Values) else None,
        masks=catalog.masks and Catalog(catalog.storage, catalog.masks.keys),
        lines=catalog.lines if has_segments else None,
        origin=Provenance(name=catalog.origin.name * has_segments, split=catalog.origin.split),
    )


def _with_source_sizes(catalog: Catalog, source_sizes: Integers) -> Catalog:
    """Record the images' original sizes. Annotations stay as drawn, and are scaled when read."""
    assert catalog.objects
    if catalog.objects.is_relative and "width" not in catalog.columns:
        return catalog
    sides = [catalog.columns.get(side) for side in ("width", "height")]
    if isinstance(sides[0], Numbers) and isinstance(sides[1], Numbers):
        stated = np.stack([sides[0].array, sides[1].array], axis=1)
        source_sizes = np.where(stated.all(1, keepdims=True), stated, source_sizes)
    columns = {**catalog.columns, **size_columns(source_sizes)}
    return replace(catalog, columns=columns, objects=replace(catalog.objects, is_shrunk=True))
