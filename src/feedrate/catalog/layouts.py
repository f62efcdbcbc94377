"""What a tree of folders says about its files, on a disk or inside an archive."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from feedrate.catalog.labels import whole_numbers
from feedrate.catalog.names import choose_one_split, is_split, listed, of_split, split_in
from feedrate.catalog.request import Request, TargetChoice
from feedrate.errors import InputError

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "image", "img", "leftimg8bit")
MASK_SUFFIXES = ("_mask", "-mask", ".mask", "_seg", "_segmentation", "_label", "_gt")

_ANNOTATION_FOLDER = re.compile(
    r"(masks?|labels?|annotations?|anns?|segs?|segmentation\w*|gt\w*|ground_?truths?|trimaps?"
    r"|depths?|semantic\w*|targets?)(_\w+)?|\w+_(masks?|labels?|annotations?|gt)"
)
_OR_CLASSES = "If they are classes, list them in classes=."


class Classes(NamedTuple):
    names: list[str]
    """None at all if the files have no labels."""
    choice: TargetChoice
    notes: list[str]


def split_folder(
    names: Sequence[str], holds_folders: Callable[[str], bool], request: Request, place: str
) -> str:
    """The folder of the split to read, or nothing if these are no splits.

    A class may be called "train" too, so one such name is not enough.
    """
    splits = [name for name in names if split_in(name)]
    if request.split and (splits or of_split(names, request.split)):
        return choose_one_split(names, request.split, place)
    if not splits or set(splits) & set(request.choice.classes or ()):
        return ""
    several = len(set(map(split_in, splits))) > 1
    exact = [name for name in splits if is_split(name)]
    if len(splits) == len(names) and (several or exact):
        return choose_one_split(names, None, place)
    training = next((name for name in exact if split_in(name) == "train"), None)
    if training and exact[1:] and holds_folders(training):
        return training
    if exact[1:] or (training and holds_folders(training) and not request.names_the_classes):
        raise InputError(
            f"in {place}, {listed(exact)} could be a split or a class. Pass split= to read one of "
            "the folders, or list the classes in classes=."
        )
    return ""


def class_folders(
    tops: Iterable[str], counts: Mapping[str, int], request: Request, place: str
) -> Classes:
    """`tops` are the top folders, and `counts` the number of samples in each folder at any depth.

    As in torchvision's `ImageFolder`, each top folder is a class, even an empty one.
    """
    names = sorted(tops)
    if is_flat(counts):
        return Classes([], TargetChoice(), [])
    if not request.names_the_classes:
        _refuse_annotations(names, counts, place)
        if len(names) == 1 and names[0].lower() in IMAGE_FOLDERS:
            if set(counts) - {"", names[0]}:
                raise InputError(f"{names[0]}/ in {place} is no class. Give that folder itself.")
            return Classes([], TargetChoice(), [])
    filled = {folder.partition("/")[0] for folder in counts}
    empty = [f"{name}/" for name in names if name not in filled]
    notes = [f"{listed(empty)} keeps its number as a class, with no sample."] if empty else []
    numbers = whole_numbers(names)
    if numbers is None or len(set(numbers)) < len(names):
        return Classes(names, TargetChoice("label", classes=tuple(names)), notes)
    if numbers != list(range(len(names))) and request.choice == TargetChoice():
        notes.append(
            "The folders' numbers are the labels. For ImageFolder's, which count the folders in "
            "the order of their names, pass classes=sorted(names)."
        )
    return Classes(names, TargetChoice("label"), notes)


def is_flat(counts: Mapping[str, int]) -> bool:
    """Whether most samples lie at the top, so that a folder among them is a stray one."""
    return 2 * counts.get("", 0) > sum(counts.values())


def refuse_masks_among(keys: Sequence[str], place: str) -> None:
    """For the files of one folder, where `7_mask.png` would be a sample beside `7.png`."""
    text = "\n".join(keys).lower()
    if not any(f"{suffix}." in text for suffix in MASK_SUFFIXES):
        return
    stems = {key.rpartition(".")[0].lower(): key for key in keys}
    for stem, key in stems.items():
        for suffix in MASK_SUFFIXES:
            if stem.endswith(suffix) and (image := stems.get(stem.removesuffix(suffix))):
                raise InputError(
                    f"in {place}, {key} seems to be the mask of {image}. Pass the same folder as "
                    "masks= for pairs of an image and its mask, or choose files by is_valid_file=."
                )


def _refuse_annotations(tops: list[str], counts: Mapping[str, int], place: str) -> None:
    """Images beside their masks or labels are never two classes, and masks are never samples."""
    siblings: dict[str, set[str]] = {"": set(tops)}
    for folder in counts:
        while "/" in folder:
            folder, _, name = folder.rpartition("/")
            siblings.setdefault(folder, set()).add(name)
    for parent, names in siblings.items():
        images = [name for name in names if _is_for_images(name)]
        others = names.difference(images)
        marked = [name for name in others if _ANNOTATION_FOLDER.fullmatch(name.lower())]
        if images and marked:
            first, second = (f"{parent}/{min(each)}".lstrip("/") for each in (images, marked))
            raise InputError(
                f"in {place}, {first}/ and {second}/ seem to be images and their annotations. "
                f"Pass masks={second!r} for pairs of an image and its mask, or give the file "
                f"that lists the annotations, or {first}/ alone. {_OR_CLASSES}"
            )
        if images and others and not parent:
            raise InputError(
                f"in {place}, {min(images)}/ lies beside {listed(others)}, and seems to be no "
                f"class. Give the folder that holds the samples, or pass masks=. {_OR_CLASSES}"
            )


def _is_for_images(name: str) -> bool:
    return name.lower() in IMAGE_FOLDERS or name.lower().endswith(("_images", "_imgs"))
