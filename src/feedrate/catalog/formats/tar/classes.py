"""The splits and classes that an archive's own name, or the folders in it, stand for."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.cells import text_column
from feedrate.catalog.columns import Coded
from feedrate.catalog.layouts import class_folders, refuse_masks_among, split_folder
from feedrate.catalog.names import (
    listed,
    of_split,
)
from feedrate.catalog.request import Request, TargetChoice
from feedrate.errors import InputError

_SERIAL = re.compile(r"\d|(?<![a-z])(shard|part|chunk|data|batch|images)s?(?![a-z])", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")


def by_folders(catalog: Catalog, folders: set[str], request: Request, place: str) -> Catalog:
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


def by_shards(catalog: Catalog, *, may_be_classes: bool) -> Catalog:
    """The shard's name is a column, and it is the label where there is one archive a class."""
    assert catalog.spans
    stems = list(map(stem_of, catalog.spans.shards))
    column = Coded.of_names(catalog.spans.rows[:, 0], stems)
    if not (may_be_classes and are_class_names(stems)):
        return replace(catalog, columns={"shard": column, **catalog.columns})
    choice = TargetChoice("label", classes=tuple(sorted(stems)))
    note = "Each archive is a class."
    return replace(catalog, columns={"label": column}, choice=choice).noting(note)


def are_class_names(stems: Iterable[str]) -> bool:
    """`cat` and `n01440764` are, and `shard-000` is not."""
    return all(_WORDNET_ID.fullmatch(stem) or not _SERIAL.search(stem) for stem in stems)


def stem_of(shard: str) -> str:
    return posixpath.splitext(posixpath.basename(shard))[0]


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
    stems = set(map(stem_of, catalog.spans.shards))
    return bool(stems.issuperset(tops) and tops and not are_class_names(stems))
