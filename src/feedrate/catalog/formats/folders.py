"""Class folders, with or without `train/` and `val/` above them, and flat folders."""

import heapq
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from pathlib import PurePosixPath

import numpy as np

from feedrate.catalog.catalog import Catalog, Provenance
from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.layouts import IMAGE_FOLDERS, FolderTree, class_folders, refuse_masks_among
from feedrate.catalog.names import IMAGES, is_junk, listed
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError

_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftypavif", re.S
)
_LISTS = (".csv", ".tsv", ".json", ".jsonl")


def read(source: SourceFiles) -> Catalog | None:
    """Read a folder. Classes and samples come in the order of torchvision's `ImageFolder`."""
    if source.key:
        return None
    request, (top, split) = source.request, _top_folder(source)
    place, passed_over, folders = source.storage.locate(top), list[str](), list[str]()
    lead = f"{top}/" if top else ""
    by_folder = {
        f"{folder}/"[len(lead) :].rstrip("/"): keys
        for folder, keys in _by_folder(source, samples_under(source, top, passed_over, folders))
    }
    if not by_folder:
        raise InputError(f"there is no {request.wanted.noun} under {place}.{_hint(source)}")
    if request.masks:  # The masks are the targets, so folders are only where the images lie.
        catalog = Catalog(source.storage, Texts.joined([*by_folder.values()]))
        return _finished(catalog, split, passed_over)

    counts = {folder: len(keys) for folder, keys in by_folder.items()}
    tree = FolderTree(counts, [folder[len(lead) :] for folder in folders])
    classes, tops = class_folders(tree, request, place), tree.tops
    lists = [name for name in source.listing().files if name.lower().endswith(_LISTS)]
    if tree.is_flat:
        passed_over += [f"{lead}{name}/" for name in tops] + (lists if top else [])
        return _finished(Catalog(source.storage, by_folder[""]), split, passed_over)
    if not classes.names:  # All lie in a folder such as `images/`.
        if lists:
            raise InputError(
                f"{place} holds {tops[0]}/ beside {listed(lists)}. Give the file that has the "
                f"labels, or {tops[0]}/ itself for samples without any."
            )
        passed_over += by_folder.pop("", ())
        keys = Texts.joined([*by_folder.values()])
        return _finished(Catalog(source.storage, keys), split, passed_over)

    passed_over += by_folder.pop("", ())
    groups: dict[str, list[Texts]] = {name: [] for name in classes.names}
    for folder, keys in by_folder.items():
        groups[folder.partition("/")[0]].append(keys)
    sizes = [sum(map(len, group)) for group in groups.values()]
    labels = CodedColumn.of_names(np.repeat(np.arange(len(groups), dtype=np.int32), sizes), groups)
    keys = Texts.joined([*chain(*groups.values())])
    catalog = Catalog(source.storage, keys, {"label": labels}, classes.choice)
    return _finished(catalog.with_notes(*classes.notes), split, passed_over)


def samples_under(
    source: SourceFiles, top: str, passed_over: list[str], folders: list[str] | None = None
) -> Iterator[str]:
    """Yield the keys of the wanted files, in any order.

    All other files are added to `passed_over`, and the folders that were entered to `folders`.
    """
    storage, wanted, is_valid = source.storage, source.request.wanted, source.request.is_valid_file

    def enter(folder: str) -> bool:
        if junk := is_junk(folder):
            passed_over.append(f"{folder}/")
        elif folders is not None:
            folders.append(folder)
        return not junk

    for key in storage.walk(top, enter):
        if is_junk(key):
            passed_over.append(key)
        elif is_valid:
            if is_valid(storage.locate(key)):
                yield key
        elif wanted.accepts(key) or _is_bare_image(source, key):
            yield key
        else:
            passed_over.append(key)


def _top_folder(source: SourceFiles) -> tuple[str, str]:
    """Return the folder that holds the samples, and the name of its split.

    With masks, that is the folder of images, whether the splits lie above it or below.
    """
    split = source.split_folder
    if source.request.masks and (images := source.listing(split).folder(*IMAGE_FOLDERS)):
        inner = "" if split else source.split_under(images)
        return join(split, images, inner), split or inner
    return split, split


def _finished(catalog: Catalog, split: str, passed_over: list[str]) -> Catalog:
    notes = (
        f"Using the {split}/ folder." if split else "",
        *catalog.notes,
        f"Passed over {listed(passed_over)}." if passed_over else "",
    )
    return replace(catalog, origin=Provenance(split=split or None), notes=()).with_notes(*notes)


def _by_folder(source: SourceFiles, keys: Iterable[str]) -> list[tuple[str, Texts]]:
    """Group keys by folder, sorted. They go straight into arrays, since strings are far larger."""
    request, runs = source.request, dict[str, list[Texts]]()
    may_hold_masks = request.wanted == IMAGES and not (request.masks or request.is_valid_file)
    for folder, run in groupby(keys, lambda key: key.rpartition("/")[0]):
        ordered = sorted(run)
        if may_hold_masks:
            refuse_masks_among(ordered, source.storage.locate(""))
        runs.setdefault(folder, []).append(Texts.of(ordered))
    return [
        (folder, Texts.of(heapq.merge(*parts)) if parts[1:] else parts[0])
        for folder, parts in sorted(runs.items())
    ]


def _is_bare_image(source: SourceFiles, key: str) -> bool:
    """Whether a file with no extension starts as an image does."""
    if source.request.wanted != IMAGES or PurePosixPath(key).suffix or not source.storage.size(key):
        return False
    try:
        (start,) = source.storage.read_ranges([(key, 0, 12)])
    except OSError:
        return False
    return bool(_IMAGE_START.match(start))


def _hint(source: SourceFiles) -> str:
    if source.request.is_valid_file:
        return " is_valid_file accepted none."
    suffixes = " ".join(source.request.wanted.suffixes)
    return suffixes and f" They are recognised by these extensions: {suffixes}"


FORMAT = Format("folders", read, priority=1000, example=Example("", ("cat/a.png", "dog/b.png"), {}))
