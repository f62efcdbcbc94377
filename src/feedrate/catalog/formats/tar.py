"""Tar shards, read in place: WebDataset's, archives of class folders, and one archive a class.

In WebDataset's layout a name's key ends at its first dot and its field follows, so `7.cls` and
`7.json` describe `7.jpg`.
"""

import json
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from feedrate.catalog.archives import BLOCK, Archive, read_archive
from feedrate.catalog.catalog import Catalog, Origin, Spans
from feedrate.catalog.cells import json_columns, text_column
from feedrate.catalog.columns import Coded, Column
from feedrate.catalog.formats.base import Format, Source, join
from feedrate.catalog.formats.folders import samples_under
from feedrate.catalog.layouts import class_folders, refuse_masks_among, split_folder
from feedrate.catalog.names import (
    LABEL_COLUMNS,
    choose_split,
    is_split,
    listed,
    named,
    of_split,
    split_in,
)
from feedrate.catalog.remembered import remembered_shards
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.textfiles import decode
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError, Outage, RunError
from feedrate.units import format_count

MAX_SHARDS = 100_000
MAX_SIDECAR_BYTES = 1_000_000
EVERY_FILE = "*"

_SIDECARS = (".cls", ".cls2", ".class", ".label", ".target", ".json", ".txt")
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_SERIAL = re.compile(r"\d|(?<![a-z])(shard|part|chunk|data|batch|images)s?(?![a-z])", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")


class _Sample(NamedTuple):
    name: str
    span: tuple[int, int, int]
    fields: dict[str, Any]
    mask: tuple[str, tuple[int, int, int]] | None


def read(source: Source) -> Catalog | None:
    shards, folder = _shards(source)
    if not shards:
        return None
    shards, split = _of_one_split(source, shards) if not folder else (shards, folder)
    request = replace(source.request, split=None) if split else source.request
    catalog = remembered_shards(
        source.storage,
        shards,
        replace(request, is_valid_file=None),
        lambda: _scan(source, shards, request),
        rescan=source.rescan,
    )
    if not split:
        return catalog
    note = f"Using the {format_count(len(shards), 'shard')} of the split {split}."
    return replace(catalog, origin=replace(catalog.origin, split=split)).noting(note)


def _shards(source: Source) -> tuple[list[str], str]:
    """None if the source is no shards; and the folder of their split, if they have one."""
    if source.key:
        if source.storage.size(source.key) is not None:
            return [source.key] * _is_tar(source.key, source.head(BLOCK)), ""
        if not (shards := _expand(source.key)):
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


def _is_tar(key: str, start: bytes) -> bool:
    return start[257:262] == b"ustar" or key.lower().endswith(".tar")


def _expand(pattern: str) -> list[str]:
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


def _of_one_split(source: Source, shards: list[str]) -> tuple[list[str], str | None]:
    """By names such as `imagenet-train-00.tar`. One archive a class may have a `train.tar` too."""
    request, place = source.request, source.storage.locate("")
    splits = set(map(split_in, shards))
    if request.split and of_split(shards, request.split):
        return of_split(shards, request.split), request.split
    if len(splits) == 1:
        return shards, None
    if None not in splits:
        chosen = choose_split(shards, request.split, place)
        return chosen, split_in(chosen[0])
    held_out = [name for name in shards if is_split(_stem(name)) and split_in(name) != "train"]
    if (held_out or not _are_classes(map(_stem, shards))) and not request.names_the_classes:
        raise InputError(
            f"of the shards in {place}, only {listed(filter(split_in, shards))} name a split. Pass "
            "split=, or name the shards to read with a range such as shard-{000..127}.tar."
        )
    return shards, None


def _scan(source: Source, shards: Sequence[str], request: Request) -> Catalog:
    storage, place = source.storage, source.storage.locate(shards[0])
    stamps = tuple(map(storage.stamp, shards))  # Before reading, so that a change meanwhile shows.
    samples, folders, passed_over = list[_Sample](), set[str](), list[str]()
    for number, shard in enumerate(shards):
        archive = _archive(source, shard)
        samples += _samples(archive, number, storage.locate(shard), request)
        folders |= archive.folders
        passed_over += archive.passed_over
    if not samples:
        field = f" with the field {request.path_column!r}" if request.path_column else ""
        raise InputError(f"there is no {request.wanted.noun}{field} in {place}.")

    def spans(rows: Any) -> Spans:
        return Spans(tuple(shards), np.array(rows, np.int64), stamps=stamps)

    columns: dict[str, Column] = {**json_columns((each.fields for each in samples), place)}
    keys, origin = Texts.of(each.name for each in samples), Origin(path_column=request.path_column)
    catalog = Catalog(storage, keys, columns, origin=origin, spans=spans([s.span for s in samples]))
    if masks := [each.mask for each in samples if each.mask]:
        if bare := next((each.name for each in samples if not each.mask), None):
            raise InputError(f"{bare} in {place} has no field {request.masks!r}, but others do.")
        names, rows = zip(*masks, strict=True)
        catalog = replace(catalog, masks=Catalog(storage, Texts.of(names), spans=spans(rows)))
    catalog = _by_folders(catalog, folders, request, place)
    if shards[1:] and not (catalog.choice.label or named(catalog.columns, LABEL_COLUMNS)):
        catalog = _by_shards(catalog, may_be_classes=not columns and not masks)
    return catalog.noting(f"Passed over {listed(passed_over)}." if passed_over else "")


def _archive(source: Source, shard: str) -> Archive:
    storage, wanted = source.storage, source.request.wanted
    if storage.size(shard) is None:
        raise InputError(f"there is no shard {storage.locate(shard)}.")
    sidecars = tuple(suffix for suffix in _SIDECARS if not wanted.names(suffix))
    try:
        with storage.open(shard) as file:
            if not _is_tar(shard, file.read(BLOCK)):
                raise tarfile.ReadError("it is no tar file")
            return read_archive(file, sidecars, MAX_SIDECAR_BYTES)
    except Outage as error:
        raise RunError(f"cannot read {storage.locate(shard)}: {error.strerror}.") from None
    except (tarfile.TarError, OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot read {storage.locate(shard)}: {str(error).rstrip('.')}. A shard must be "
            "whole, and not compressed."
        ) from None


def _samples(archive: Archive, number: int, place: str, request: Request) -> Iterator[_Sample]:
    """What is neither a sample nor part of one is added to the archive's `passed_over`."""
    chosen, mask = (
        str(each or "").lstrip(".").lower() for each in (request.path_column, request.masks)
    )
    for key, members in _keyed(archive, request):
        own = {field: name for field, name in members.items() if name not in archive.texts}
        files = [field for field in own if field != mask and request.wanted.accepts(own[field])]
        if chosen not in ("", EVERY_FILE):
            files = [chosen] if chosen in members else []
        if files[1:] and chosen != EVERY_FILE:
            raise InputError(
                f"in {place}, the key {key} has the fields {listed(files)}. Name the one that is "
                f"the sample, as in path_column={min(files, key=len)!r}, and a mask with masks=. "
                f'path_column="{EVERY_FILE}" makes each file a sample.'
            )
        texts = {f: name for f, name in members.items() if f not in own and f not in files}
        fields = _fields(archive, texts, place, request) if files else {}
        paired = (own[mask], (number, *archive.files[own[mask]])) if mask in own else None
        for name in map(members.__getitem__, files):
            yield _Sample(name, (number, *archive.files[name]), fields, paired)
        used = {*files, *texts, mask} if files else set()
        archive.passed_over += [name for field, name in members.items() if field not in used]


def _keyed(archive: Archive, request: Request) -> Iterator[tuple[str, dict[str, str]]]:
    """Each key, with the name of each of its fields."""
    groups: dict[str, list[str]] = {}
    for name in archive.files:
        folder, slash, base = name.rpartition("/")
        groups.setdefault(folder + slash + base.partition(".")[0], []).append(name)
    keys = dict[str, str]()
    for key, names in groups.items():
        files = [n for n in names if n not in archive.texts and request.wanted.accepts(n)]
        described = any(n in archive.texts and "." not in n[len(key) + 1 :] for n in names)
        is_named = not request.path_column or "." not in request.path_column.strip(".")
        # `cat.1.jpg` and `cat.2.jpg` are two files that were named before WebDataset was.
        is_series = bool(files) and all(_is_numbered(name[len(key) + 1 :]) for name in files)
        if is_series and is_named and not (described and (not files[1:] or key[-1:].isdigit())):
            keys |= {name: name.rpartition(".")[0] for name in names}
        else:
            keys |= dict.fromkeys(names, key)
    members: dict[str, dict[str, str]] = {}
    for name in archive.files:
        fields, field = members.setdefault(keys[name], {}), name[len(keys[name]) + 1 :]
        fields[field if field.lower() in fields else field.lower()] = name
    return iter(members.items())


def _is_numbered(field: str) -> bool:
    """Whether a number or a hash stands before the extension, and not a word such as `depth`."""
    return bool(re.search(r"(^|\.)(\d|[0-9a-f]{16})", field.rpartition(".")[0]))


def _fields(
    archive: Archive, texts: dict[str, str], place: str, request: Request
) -> dict[str, Any]:
    """A text under its field's name, and the entries of a JSON object under their own."""
    fields: dict[str, Any] = {}
    for field, name in texts.items():
        text = decode(archive.texts[name], f"{name} in {place}").content.strip()
        if not field.endswith("json"):
            fields["cls" if field.endswith(".cls") and "cls" not in texts else field] = text
            continue
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} in {place} is bad JSON ({error}).") from None
        is_object = isinstance(document, dict)
        fields = (document if is_object else {}) | fields
        if not is_object or field in (request.choice.target or ()):
            fields[field] = document
    return fields


def _by_folders(catalog: Catalog, folders: set[str], request: Request, place: str) -> Catalog:
    """Applies the splits and the classes that the folders inside the archives stand for."""
    parents = text_column(posixpath.dirname(key) for key in catalog.keys)
    paths = [name.split("/") if name else [] for name in parents.spellings]
    depth = _root_depth(paths, folders)
    root, split = paths[0][:depth], None

    def tops() -> list[str]:
        known = [*paths, *(folder.split("/") for folder in folders)]
        return sorted({p[len(root)] for p in known if p[: len(root)] == root and p[len(root) :]})

    def holds_folders(name: str) -> bool:
        return any(p[depth : depth + 1] == [name] and p[depth + 1 :] for p in paths)

    if request.split and (above := of_split(root, request.split)):
        split = above[0]
    elif name := split_folder(tops(), holds_folders, request, place):
        root, split = [*root, name], name
        catalog = catalog.noting(f"Using the {name}/ folder.")
    inner = [p[len(root) :] if p[: len(root)] == root else None for p in paths]
    sizes = np.bincount(parents.codes, minlength=len(paths)).tolist()
    counts = Counter[str]()
    for path, size in zip(inner, sizes, strict=True):
        counts.update({} if path is None else {"/".join(path): size})
    if not counts:
        raise InputError(f"there is no {request.wanted.noun} under {split}/ in {place}.")

    # Where samples have fields, or each shard has a folder of its own, those only divide them.
    are_classes = not (catalog.columns or catalog.masks or _follow_shards(catalog, tops()))
    if are_classes and not request.masks:
        refuse_masks_among(list(catalog.keys), place)
    classes = class_folders(tops(), counts, request, place) if are_classes else None
    names = classes.names if classes else tops()
    places = {name: code for code, name in enumerate(names)}
    codes = np.array([places.get(path[0], -1) if path else -1 for path in inner])[parents.codes]
    kept = np.array([path is not None for path in inner])[parents.codes]
    catalog = replace(catalog, origin=replace(catalog.origin, split=split))
    if names:
        column = {"label" if classes else "folder": Coded.of_names(codes, names)}
        catalog = replace(catalog, columns={**column, **catalog.columns})
    if classes and names:
        loose = catalog.keys.some(np.flatnonzero(kept & (codes < 0)).tolist())
        note = f"Passed over {listed(loose)}." if loose else ""
        catalog = replace(catalog, choice=classes.choice).noting(*classes.notes, note)
        kept &= codes >= 0
    return catalog if kept.all() else catalog.take(np.flatnonzero(kept))


def _root_depth(paths: list[list[str]], folders: set[str]) -> int:
    """How many folders lead down to where the archive branches."""
    root = posixpath.commonprefix(paths)
    if len(paths) == 1 and root:  # The only class with samples may lie beside empty ones.
        above = "/".join(root[:-1])
        return len(root) - (sum(posixpath.dirname(each) == above for each in folders) > 1)
    return len(root)


def _follow_shards(catalog: Catalog, tops: list[str]) -> bool:
    """Whether the folders are only called after numbered shards, such as `part-0/`."""
    assert catalog.spans
    stems = set(map(_stem, catalog.spans.shards))
    return bool(stems.issuperset(tops) and tops and not _are_classes(stems))


def _by_shards(catalog: Catalog, *, may_be_classes: bool) -> Catalog:
    """The shard's name is a column, and it is the label where there is one archive a class."""
    assert catalog.spans
    stems = list(map(_stem, catalog.spans.shards))
    column = Coded.of_names(catalog.spans.rows[:, 0], stems)
    if not (may_be_classes and _are_classes(stems)):
        return replace(catalog, columns={"shard": column, **catalog.columns})
    choice = TargetChoice("label", classes=tuple(sorted(stems)))
    note = "Each archive is a class."
    return replace(catalog, columns={"label": column}, choice=choice).noting(note)


def _are_classes(stems: Iterable[str]) -> bool:
    """`cat` and `n01440764` are, and `shard-000` is not."""
    return all(_WORDNET_ID.fullmatch(stem) or not _SERIAL.search(stem) for stem in stems)


def _stem(shard: str) -> str:
    return posixpath.splitext(posixpath.basename(shard))[0]


FORMAT = Format("tar", read, ("path_column",))
