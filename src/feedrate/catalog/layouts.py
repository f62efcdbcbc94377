"""Recognises splits, classes and masks in a tree of folders, on a disk or inside an archive."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from feedrate.catalog.labels import whole_numbers
from feedrate.catalog.names import choose_one_split, is_split, listed, of_split, split_in
from feedrate.catalog.request import Request, TargetChoice
from feedrate.errors import InputError

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "image", "img", "leftimg8bit")
MASK_SUFFIXES = (
    *("_mask", "-mask", ".mask", "_seg", "_segmentation", "_label", "_gt"),
    "_gtFine_labelIds",
)
IMAGE_SUFFIX = re.compile(r"_(leftImg8bit|sat|img|image)$")
"""What an image's name may have where its mask's has one of `MASK_SUFFIXES`."""

_SAMPLE_FOLDERS = (*IMAGE_FOLDERS, "clips", "wavs", "audio", "videos")
_ANNOTATION_FOLDER = re.compile(
    r"(masks?|labels?|annotations?|anns?|segs?|segmentation\w*|gt\w*|ground_?truths?|trimaps?"
    r"|depths?|semantic\w*|targets?)(_\w+)?|\w+_(masks?|labels?|annotations?|gt)"
)
_OR_CLASSES = "If they are classes, list them in classes=."


@dataclass(frozen=True)
class FolderTree:
    """The folders below one folder, by their paths from it."""

    counts: Mapping[str, int]
    """The number of samples directly in each folder that has any. The top folder is ""."""
    folders: Collection[str]
    """All the folders, with samples or not."""

    @cached_property
    def tops(self) -> list[str]:
        return sorted({folder for folder in self.folders if "/" not in folder})

    @cached_property
    def filled(self) -> set[str]:
        """The folders that have samples at any depth."""
        return {parent for folder in self.counts for parent in parents_of(f"{folder}/")}

    @property
    def is_flat(self) -> bool:
        """Whether most samples lie at the top, so that a folder among them is a stray one."""
        return 2 * self.counts.get("", 0) > sum(self.counts.values())

    def holds_folders(self, top: str) -> bool:
        return any(folder.startswith(f"{top}/") for folder in self.folders)


class FolderClasses(NamedTuple):
    names: list[str]
    """The class names, which are empty if the files have no labels."""
    choice: TargetChoice
    notes: list[str]


def parents_of(key: str) -> list[str]:
    return [key[: slash.start()] for slash in re.finditer("/", key)]


def split_folder(
    names: Sequence[str], holds_folders: Callable[[str], bool], request: Request, place: str
) -> str:
    """Return the folder of the split to read, or "" if these folders are not splits.

    A class may be called "train" or "test_tube" too, so one such name is not enough.
    """
    splits = [name for name in names if split_in(name)]
    exact = [name for name in splits if is_split(name)]
    # `seg_train` and `seg_test` are alike but for the split.
    rests = [
        re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval", "", n.lower()) for n in splits
    ]
    are_alike = len(set(rests)) < len(splits) and len(set(map(split_in, splits))) > 1
    are_all = len(splits) == len(names) and (bool(exact) or len(set(map(split_in, splits))) > 1)
    if request.split:
        is_own = of_split([place.rstrip("/").rpartition("/")[2]], request.split)
        is_named = request.split.lower() in map(str.lower, names) or of_split(exact, request.split)
        if are_alike or are_all or (is_named and not is_own):
            return choose_one_split(names if is_named else splits, request.split, place)
        return ""
    training = next((name for name in exact if split_in(name) == "train"), "")
    holds_classes = bool(training) and holds_folders(training)
    if not splits or (request.lists_as_classes(names) and (len(names) > 1 or not holds_classes)):
        return ""
    if are_all or (are_alike and (holds_classes or not exact)):
        return choose_one_split(splits, None, place)
    if are_alike or holds_classes:
        raise InputError(
            f"in {place}, {listed(exact)} could be a split or a class. Pass split= to read one of "
            "the folders, or list the classes in classes=."
        )
    return ""


def class_folders(
    tree: FolderTree, request: Request, place: str, *, in_archive: bool = False
) -> FolderClasses:
    """Find the classes. As in `ImageFolder`, each top folder is one, even if it is empty."""
    names, unlabelled = tree.tops, FolderClasses([], TargetChoice(), [])
    if tree.is_flat:
        return unlabelled
    are_listed = request.lists_as_classes(names)
    _refuse_annotations(tree, place, are_listed=are_listed, in_archive=in_archive)
    holder = next((name for name in names if name.lower() in _SAMPLE_FOLDERS), None)
    if not are_listed and len(names) == 1:
        if names[0] not in tree.counts and (holder or len(tree.counts) > 1):
            raise InputError(
                f"{names[0]}/ is the only folder in {place}, and seems to be no class. Give that "
                "folder itself, or name it in classes=."
            )
        if holder:
            return unlabelled
    if not are_listed and holder and holder.lower() in IMAGE_FOLDERS:
        raise InputError(
            f"in {place}, {holder}/ lies beside {listed(set(names) - {holder})}, and seems to be "
            f"no class. Give the folder that holds the samples, or pass masks=. {_OR_CLASSES}"
        )
    empty = [f"{name}/" for name in names if name not in tree.filled]
    notes = [f"{listed(empty)} keeps its number as a class, with no sample."] if empty else []
    numbers = whole_numbers(names)
    if numbers is None or len(set(numbers)) < len(names):
        return FolderClasses(names, TargetChoice("label", classes=tuple(names)), notes)
    if numbers != list(range(len(names))) and request.choice == TargetChoice():
        notes.append(
            "The folders' numbers are the labels. For ImageFolder's, which count the folders in "
            "the order of their names, pass classes=sorted(names)."
        )
    return FolderClasses(names, TargetChoice("label"), notes)


def refuse_masks_among(keys: Sequence[str], place: str) -> None:
    """Refuse a folder in which `7_mask.png` would become a sample beside `7.png`."""
    text = "\n".join(keys)
    if not any(f"{suffix}." in text for suffix in MASK_SUFFIXES):
        return
    stems = {IMAGE_SUFFIX.sub("", key.rpartition(".")[0]): key for key in keys}
    for stem, key in stems.items():
        for suffix in MASK_SUFFIXES:
            if stem.endswith(suffix) and (image := stems.get(stem.removesuffix(suffix))):
                raise InputError(
                    f"in {place}, {key} seems to be the mask of {image}. Pass the same folder as "
                    "masks= for pairs of an image and its mask, or choose files by is_valid_file=."
                )


def _refuse_annotations(
    tree: FolderTree, place: str, *, are_listed: bool, in_archive: bool
) -> None:
    """Refuse a layout in which a folder of masks or labels would be taken for a class."""
    siblings: dict[str, list[str]] = {}
    for folder in sorted(tree.folders, key=lambda folder: folder.count("/")):
        siblings.setdefault(folder.rpartition("/")[0], []).append(folder)
    for parent, folders in siblings.items():
        names = {folder: folder.rpartition("/")[2].lower() for folder in folders}
        images = [
            f for f, name in names.items() if name in IMAGE_FOLDERS or name.endswith("_images")
        ]
        marked = [f for f, name in names.items() if _ANNOTATION_FOLDER.fullmatch(name)]
        # Inside a class, annotations do harm only if they would be taken for samples.
        are_harmless = are_listed and not (parent and tree.filled.intersection(marked))
        if not images or not marked or are_harmless:
            continue
        if in_archive:
            remedy = "Unpack the archive, or store them as fields such as 7.jpg and 7.mask.png."
        elif not tree.filled.intersection(marked):
            remedy = f"Give their own folder or file, or {min(images)}/ alone. {_OR_CLASSES}"
        elif parent:
            remedy = (
                "For pairs, pass masks= a function from an image's path to its mask's. To "
                "classify, leave the masks out with is_valid_file=, and pass classes=."
            )
        else:
            remedy = f"Pass masks={min(marked)!r} for pairs, or give {min(images)}/. {_OR_CLASSES}"
        raise InputError(
            f"in {place}, {min(images)}/ and {min(marked)}/ seem to be images and their "
            f"annotations. {remedy}"
        )
