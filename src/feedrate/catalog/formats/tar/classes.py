"""The splits and classes that an archive's own name, or the folders in it, stand for."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.cells import text_column
from feedrate.catalog.columns import NULL, CodedColumn
from feedrate.catalog.layouts import FolderTree, class_folders, refuse_masks_among, split_folder
from feedrate.catalog.names import LABEL_COLUMNS, listed, named, of_split
from feedrate.catalog.request import Request, TargetChoice
from feedrate.errors import InputError

_SERIAL = re.compile(r"\d|(?<![a-z])(shard|part|chunk|data|batch|images)s?(?![a-z])", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class _Members:
    """The samples under one folder of the archives."""

    catalog: Catalog
    parents: CodedColumn
    """Each sample's folder, relative to that one."""
    folders: frozenset[str]
    """All folders below it, with samples or not."""

    def tree(self) -> FolderTree:
        sizes = np.bincount(self.parents.codes).tolist()
        counts = dict[str, int]()
        for name, size in zip(self.parents.spellings, sizes, strict=True):
            counts[name] = counts.get(name, 0) + size
        return FolderTree(counts, self.folders)

    def under(self, top: str) -> "_Members":
        lead = f"{top}/"
        inside = np.array([f"{name}/".startswith(lead) for name in self.parents.spellings])
        rows = np.flatnonzero(inside[self.parents.codes])
        parents = self.parents.take(rows).compacted()
        return _Members(
            self.catalog if len(rows) == len(self.catalog) else self.catalog.take(rows),
            CodedColumn.of_names(parents.codes, (name[len(lead) :] for name in parents.spellings)),
            frozenset(name[len(lead) :] for name in self.folders if name.startswith(lead)),
        )


def with_splits_and_classes(
    catalog: Catalog, folders: set[str], request: Request, place: str
) -> Catalog:
    """Add the columns `folder` and `shard`, and take one as the label if there is none."""
    parents = text_column(posixpath.dirname(key) for key in catalog.keys)
    members = _of_split(_Members(catalog, parents, frozenset(folders)), request, place)
    catalog, tree = members.catalog, members.tree()
    assert catalog.spans
    shards = list(map(stem_of, catalog.spans.shards))
    places = {name: code for code, name in enumerate(tree.tops)}
    codes = [places.get(name.partition("/")[0], NULL) for name in members.parents.spellings]
    columns = {"folder": CodedColumn.of_names(np.array(codes)[members.parents.codes], tree.tops)}
    columns = columns if tree.tops else {}
    if len(shards) > 1:
        columns["shard"] = CodedColumn.of_names(catalog.spans.rows[:, 0], shards)
    catalog = replace(catalog, columns={**columns, **catalog.columns})
    if named(catalog.columns, LABEL_COLUMNS) or catalog.masks:
        return catalog

    refuse_masks_among(list(catalog.keys), place)
    has_fields = len(catalog.columns) > len(columns)
    by_shard = len(shards) > 1 and are_class_names(shards) and not has_fields
    # Folders that are called after their shards, such as `part-0/`, only divide the samples.
    by_folder = bool(tree.tops) and not set(tree.tops) <= set(shards)
    classes = class_folders(tree, request, place, in_archive=True) if by_folder else None
    if request.choice.label in columns:
        return catalog
    if classes and classes.names:
        if by_shard and not request.choice.target:
            raise InputError(
                f"the archives {listed(shards)} could be the classes, and so could the folders in "
                f'them, {listed(tree.tops)}. Pass label="shard" or label="folder".'
            )
        is_loose = columns["folder"].codes == NULL
        loose = catalog.keys.some(np.flatnonzero(is_loose).tolist())
        catalog = _labelled_by("folder", catalog, classes.choice).with_notes(*classes.notes)
        catalog = catalog.take(np.flatnonzero(~is_loose)) if loose else catalog
        return catalog.with_notes(f"Passed over {listed(loose)}." if loose else "")
    if by_shard:
        choice = TargetChoice("label", classes=tuple(sorted(shards)))
        return _labelled_by("shard", catalog, choice).with_notes("Each archive is a class.")
    return catalog


def are_class_names(stems: Iterable[str]) -> bool:
    """Whether names look like classes, as `cat` and `n01440764` do and `shard-0` does not."""
    return all(_WORDNET_ID.fullmatch(stem) or not _SERIAL.search(stem) for stem in stems)


def stem_of(shard: str) -> str:
    return posixpath.splitext(posixpath.basename(shard))[0]


def _of_split(members: _Members, request: Request, place: str) -> _Members:
    """Descend to where the archive branches, and into the split to read if it has several."""
    split = None
    while len((tree := members.tree()).tops) == 1 and "" not in tree.counts:
        split = tree.tops[0] if request.split and of_split(tree.tops, request.split) else split
        members = members.under(tree.tops[0])
    note = ""
    if not split and (split := split_folder(tree.tops, tree.holds_folders, request, place)):
        members, note = members.under(split), f"Using the {split}/ folder."
        if not len(members.catalog):
            raise InputError(f"there is no {request.wanted.noun} under {split}/ in {place}.")
    origin = replace(members.catalog.origin, split=split or None)
    return replace(members, catalog=replace(members.catalog, origin=origin).with_notes(note))


def _labelled_by(title: str, catalog: Catalog, choice: TargetChoice) -> Catalog:
    columns = {"label" if name == title else name: each for name, each in catalog.columns.items()}
    return replace(catalog, columns=columns, choice=choice)
