"""Tar shards, read in place. In WebDataset's layout, `7.cls` and `7.json` describe `7.jpg`."""

import json
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedrate.catalog.catalog import Catalog, Column, Spans, Texts
from feedrate.catalog.folders import Wanted, is_litter
from feedrate.catalog.labels import number_labels
from feedrate.errors import InputError, Outage, RunError
from feedrate.storage.base import Storage
from feedrate.units import format_count

MAX_SHARDS = 100_000
_MAX_CLASS_NUMBER = 1_000_000
_MAX_SIDECAR_BYTES = 1_000_000
_MAX_FIELDS = 256
_LABELS = ("cls", "cls2", "class", "label", "target")
_SIDECARS = (*_LABELS, "json", "txt")
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_BLOCK = 512


class _Member(NamedTuple):
    name: str
    span: tuple[int, int, int]
    fields: dict[str, Any]


def is_tar(storage: Storage, key: str) -> bool:
    (start,) = storage.read_ranges([(key, 0, _BLOCK)])
    return start[257:262] == b"ustar" or key.lower().endswith(".tar")


def expand(pattern: str) -> list[str]:
    """The names that `shard-{000..127}.tar` stands for. None if there is no such range."""
    literals, bounds = _RANGE.split(pattern)[::3], _RANGE.findall(pattern)
    counts = [max(int(last) - int(first) + 1, 0) for first, last in bounds]
    if np.prod(counts, dtype=float) > MAX_SHARDS:
        raise InputError(f"{pattern} names more than {MAX_SHARDS:,} shards.")
    ranges = [[f"{n:0{len(a)}}" for n in range(int(a), int(b) + 1)] for a, b in bounds]
    return [
        "".join(map(str.__add__, literals, (*numbers, "")))
        for numbers in product(*ranges)
        if numbers
    ]


def read_tars(storage: Storage, shards: Sequence[str], wanted: Wanted) -> Catalog:
    members: list[_Member] = []
    for number, shard in enumerate(shards):
        if storage.size(shard) is None:
            raise InputError(f"there is no shard {storage.locate(shard)}.")
        try:
            if not is_tar(storage, shard):
                raise tarfile.ReadError("it is no tar file")
            members += _samples(storage, shard, number, wanted)
        except Outage as error:
            raise RunError(f"cannot read {storage.locate(shard)}: {error.strerror}.") from None
        except (tarfile.TarError, OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"cannot read {storage.locate(shard)}: {str(error).rstrip('.')}. A shard must be "
                "whole, and not compressed."
            ) from None
    if not members:
        raise InputError(f"there is no {wanted.noun} in {storage.locate(shards[0])}.")
    keys = [each.name for each in members]
    classes, targets, notes = _labels(members, keys, shards)
    names = [
        *dict.fromkeys(name for each in members for name in each.fields if name not in _LABELS)
    ]
    if len(names) > _MAX_FIELDS:
        notes += (f"Passed over {format_count(len(names) - _MAX_FIELDS, 'field')} of metadata.",)
    metadata = {
        name: Column.of(m.fields.get(name) for m in members) for name in names[:_MAX_FIELDS]
    }
    spans = Spans(tuple(shards), np.array([each.span for each in members], np.int64))
    return Catalog(storage, Texts.of(keys), classes, targets, notes, metadata, spans)


def _samples(storage: Storage, shard: str, number: int, wanted: Wanted) -> Iterator[_Member]:
    files: dict[str, tuple[int, int]] = {}
    fields: dict[str, dict[str, Any]] = {}
    described = set()
    with storage.open(shard) as file:
        for name, (offset, size) in _listing(file, files):
            if _ending(name) in _SIDECARS and size <= _MAX_SIDECAR_BYTES and not wanted.names(name):
                file.seek(offset)
                own = fields.setdefault(name.rpartition(".")[0], {})
                own.update(_fields(name, file.read(size)))
                described.add(name)
    chosen: dict[str, str] = {}
    for name in (each for each in files if each not in described and wanted.accepts(each)):
        # `7.mask.png` belongs to `7.jpg`, but `cat.1.jpg` and `cat.2.jpg` are two samples.
        folder, base = posixpath.split(name)
        stems = name.rpartition(".")[0], posixpath.join(folder, base.partition(".")[0])
        stem = next((each for each in stems if each in fields), name)
        chosen[stem] = min(chosen.get(stem, name), name, key=lambda each: (each.count("."), each))
    for stem, name in chosen.items():
        yield _Member(name, (number, *files[name]), fields.get(stem, {}))


def _listing(
    file: BinaryIO, files: dict[str, tuple[int, int]]
) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each member's offset and size, as it is added to `files`."""
    end = 0
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        for member in archive:
            name = _plain(member.name)
            if member.size < 0 or member.issparse():
                raise ValueError(f"{name} is a sparse or damaged entry")
            end = member.offset_data + member.size + -member.size % _BLOCK
            if any(is_litter(part) for part in name.split("/")):
                continue
            if member.isfile():
                if name in files:
                    raise ValueError(f"it holds {name} twice")
                files[name] = (member.offset_data, member.size)
            elif member.islnk() and (linked := _plain(member.linkname)) in files:
                files[name] = files[linked]
            else:
                continue
            yield name, files[name]
    file.seek(end)
    if file.read(_BLOCK) != bytes(_BLOCK):  # tarfile takes a cut or damaged header for the end.
        raise ValueError(f"it is cut short or damaged after {end:,} bytes")


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _fields(name: str, content: bytes) -> dict[str, Any]:
    text = content.decode("utf-8-sig", "replace").strip()
    if _ending(name) != "json":
        return {_ending(name): text}
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{name} is bad JSON ({error})") from None
    items = document.items() if isinstance(document, dict) else ()
    return {key.lower(): value for key, value in items if isinstance(value, str | int | float)}


def _labels(
    members: list[_Member], keys: list[str], shards: Sequence[str]
) -> tuple[tuple[str, ...], Any, tuple[str, ...]]:
    given = [next((str(m.fields[n]) for n in _LABELS if n in m.fields), "") for m in members]
    if not any(given):  # Class folders in an archive, perhaps under one root.
        root = posixpath.commonpath([posixpath.dirname(key) for key in keys])
        given = [posixpath.dirname(k).removeprefix(root).strip("/").partition("/")[0] for k in keys]
        classes = sorted(set(given)) if all(given) else []
        places = {name: place for place, name in enumerate(classes)}
        return tuple(classes), np.array([places.get(name, 0) for name in given], np.int64), ()
    if not all(given):
        member = members[given.index("")]
        raise InputError(f"{member.name} in {shards[member.span[0]]} has no label, but others do.")
    if all(each.isdecimal() and len(each) < 9 and int(each) < _MAX_CLASS_NUMBER for each in given):
        # They are targets already, and a few shards may lack some of the classes.
        targets = np.array([int(each) for each in given], np.int64)
        return tuple(map(str, range(targets.max() + 1))), targets, ()
    numbered = number_labels(given, keys)
    return numbered.classes, np.array(numbered.targets, np.int64), numbered.notes
