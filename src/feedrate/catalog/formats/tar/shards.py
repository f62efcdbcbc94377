"""Finds the shards of a source, and makes one catalog of them."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedrate.catalog.caching import cached_shard_catalog
from feedrate.catalog.catalog import Catalog, Provenance, ShardSpans
from feedrate.catalog.cells import json_columns
from feedrate.catalog.columns import Column
from feedrate.catalog.formats.base import Format, SourceFiles, join
from feedrate.catalog.formats.folders import samples_under
from feedrate.catalog.formats.tar.archive import BLOCK, is_tar
from feedrate.catalog.formats.tar.classes import are_class_names, stem_of, with_splits_and_classes
from feedrate.catalog.formats.tar.samples import Sample, samples_in
from feedrate.catalog.formats.tar.scanning import archives_of
from feedrate.catalog.formats.tar.wids import listed_shards
from feedrate.catalog.names import (
    choose_split,
    expand_ranges,
    is_split,
    listed,
    of_split,
    split_in,
)
from feedrate.catalog.request import Request
from feedrate.catalog.texts import Texts, chunks
from feedrate.errors import InputError
from feedrate.units import format_count

_SIDECARS = (".cls", ".cls2", ".class", ".label", ".target", ".json", ".txt")


def read(source: SourceFiles) -> Catalog | None:
    shards, folder = _shards(source)
    if not shards:
        return None
    shards, split = _of_one_split(source, shards) if not folder else (shards, folder)
    request = replace(source.request, split=None) if split else source.request
    catalog = cached_shard_catalog(
        source.storage,
        shards,
        replace(request, is_valid_file=None),
        lambda: _scan(source, shards, request),
        rescan=source.rescan,
    )
    if not split:
        return catalog
    note = f"Using the {format_count(len(shards), 'shard')} of the split {split}."
    return replace(catalog, origin=replace(catalog.origin, split=split)).with_notes(note)


def _shards(source: SourceFiles) -> tuple[list[str], str]:
    """Return the shards, which are empty for another format, and the folder of their split."""
    if source.key:
        if source.storage.size(source.key) is not None:
            is_shard = is_tar(source.key, source.head(BLOCK))
            return [source.key] if is_shard else listed_shards(source), ""
        if not (shards := _matching(source) if "*" in source.key else expand_ranges(source.key)):
            raise InputError(f"there is no file or folder {source.storage.locate(source.key)}.")
        return shards, ""
    split = source.split_folder
    folders, files = source.listing(split)
    names = sorted(name for name in files if name.lower().endswith(".tar"))
    # An archive beside what was unpacked from it is no shard.
    if not names or any(map(source.request.wanted.names, files)):
        return [], ""
    if any(next(samples_under(source, join(split, name), []), None) for name in folders):
        return [], ""
    return [join(split, name) for name in names], split


def _matching(source: SourceFiles) -> list[str]:
    """Return the tar files whose names fit a pattern such as `train-*.tar`."""
    names = fnmatch.filter(source.listing().files, source.key)
    return sorted(name for name in names if name.lower().endswith(".tar"))


def _of_one_split(source: SourceFiles, shards: list[str]) -> tuple[list[str], str | None]:
    """Choose shards by names like `imagenet-train-00.tar`. A lone `train.tar` may be a class."""
    request, place = source.request, source.storage.locate("")
    splits = set(map(split_in, shards))
    if request.split and of_split(shards, request.split):
        return of_split(shards, request.split), request.split
    if len(splits) == 1:
        return shards, None
    if None not in splits:
        chosen = choose_split(shards, request.split, place)
        return chosen, split_in(chosen[0])
    held_out = [name for name in shards if is_split(stem_of(name)) and split_in(name) != "train"]
    if (held_out or not are_class_names(map(stem_of, shards))) and not request.lists_as_classes(
        map(stem_of, shards)
    ):
        raise InputError(
            f"of the shards in {place}, only {listed(filter(split_in, shards))} name a split. Pass "
            "split=, or name the shards to read with a range such as shard-{000..127}.tar."
        )
    return shards, None


def _scan(source: SourceFiles, shards: Sequence[str], request: Request) -> Catalog:
    storage, place = source.storage, source.storage.locate(shards[0])
    stamps = tuple(map(storage.stamp, shards))  # Before reading, so that a change meanwhile shows.
    samples, folders, passed_over = list[Sample](), set[str](), list[str]()
    sidecars = tuple(suffix for suffix in _SIDECARS if not request.wanted.names(suffix))
    for number, archive in enumerate(archives_of(storage, shards, sidecars, rescan=source.rescan)):
        samples += samples_in(archive, number, storage.locate(shards[number]), request)
        folders |= archive.folders
        passed_over += archive.passed_over
    if not samples:
        field = f" with the field {request.path_column!r}" if request.path_column else ""
        hint = "" if field else ' To take a field of any kind, name it, as in path_column="txt".'
        raise InputError(f"there is no {request.wanted.noun}{field} in {place}.{hint}")

    def spans(rows: Any) -> ShardSpans:
        return ShardSpans(tuple(shards), np.array(rows, np.int64), stamps=stamps)

    columns: dict[str, Column] = {**json_columns(chunks(each.fields for each in samples), place)}
    if "path" in columns:  # That name is the key's.
        columns["json.path"] = columns.pop("path")
    keys, origin = (
        Texts.of(each.name for each in samples),
        Provenance(path_column=request.path_column),
    )
    catalog = Catalog(storage, keys, columns, origin=origin, spans=spans([s.span for s in samples]))
    if masks := [each.mask for each in samples if each.mask]:
        if bare := next((each.name for each in samples if not each.mask), None):
            raise InputError(f"{bare} in {place} has no field {request.masks!r}, but others do.")
        names, rows = zip(*masks, strict=True)
        catalog = replace(catalog, masks=Catalog(storage, Texts.of(names), spans=spans(rows)))
    catalog = with_splits_and_classes(catalog, folders, request, place)
    return catalog.with_notes(f"Passed over {listed(passed_over)}." if passed_over else "")


FORMAT = Format("tar", read, priority=600, options=("path_column",))
