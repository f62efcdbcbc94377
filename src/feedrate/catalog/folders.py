"""Class folders, with or without `train/` and `val/` above them, and flat folders."""

import heapq
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from feedrate.catalog.catalog import Catalog, Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_count

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"),
    *(".mpo", ".jp2", ".pbm", ".pnm", ".tga", ".apng"),
)
_TRAINING = {"train", "training"}
_HELD_OUT = {"val", "valid", "validation", "test", "testing", "dev", "eval"}
_LITTER = {
    *("__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"),
    *("thumbs.db", "desktop.ini"),
}
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftypavif", re.S
)


class Wanted(NamedTuple):
    """Which files are samples."""

    noun: str
    suffixes: tuple[str, ...]
    """With none, all are."""

    def names(self, key: str) -> bool:
        return key.lower().endswith(self.suffixes)

    def accepts(self, key: str) -> bool:
        return not self.suffixes or self.names(key)


IMAGES = Wanted("image", IMAGE_SUFFIXES)


class NoSamplesError(InputError):
    """There may still be some in shards."""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_folder(storage: Storage, wanted: Wanted) -> Catalog:
    """Classes and samples come in the order that torchvision's `ImageFolder` gives them."""
    split = training_split(storage)
    notes = [f"Using the {split}/ folder."] if split else []
    passed_over: list[str] = []

    def enter(folder: str) -> bool:
        if litter := is_litter(folder):
            passed_over.append(f"{folder}/")
        return not litter

    def samples() -> Iterator[str]:
        for key in storage.walk(split, enter):
            if is_litter(key) or not (wanted.accepts(key) or _is_bare_image(storage, key, wanted)):
                passed_over.append(key)
            else:
                yield key

    by_class: dict[str, list[Texts]] = {}
    for folder, keys in _by_folder(samples()):
        name = folder.removeprefix(split).lstrip("/").partition("/")[0]
        by_class.setdefault(name, []).append(keys)
    if not by_class:
        endings = f" They are recognised by these endings: {' '.join(wanted.suffixes)}"
        hint = endings if wanted.suffixes else ""
        raise NoSamplesError(f"there is no {wanted.noun} under {storage.locate(split)}.{hint}")

    loose = by_class.pop("", [])
    nested = sum(len(keys) for group in by_class.values() for keys in group)
    if sum(map(len, loose)) > nested:  # A flat folder, with a stray one inside.
        passed_over += [f"{PurePosixPath(split, name)}/" for name in by_class]
        groups, classes = [loose], []
    else:
        passed_over += chain(*loose)
        classes = sorted(by_class)
        groups = [by_class[name] for name in classes]
    if passed_over:
        notes.append(f"Passed over {_listed(passed_over)}.")
    sizes = [sum(map(len, group)) for group in groups]
    keys = Texts.joined([*chain(*groups)])
    targets = np.repeat(np.arange(len(groups), dtype=np.int64), sizes)
    return Catalog(storage, keys, tuple(classes), targets, tuple(notes))


def _by_folder(keys: Iterable[str]) -> list[tuple[str, Texts]]:
    """All in order. Keys go into arrays as they come: strings would take thrice the room."""
    runs: dict[str, list[Texts]] = {}
    for folder, run in groupby(keys, lambda key: key.rpartition("/")[0]):
        runs.setdefault(folder, []).append(Texts.of(sorted(run)))
    return [
        (folder, Texts.of(heapq.merge(*parts)) if parts[1:] else parts[0])
        for folder, parts in sorted(runs.items())
    ]


def _is_bare_image(storage: Storage, key: str, wanted: Wanted) -> bool:
    """A file with no ending is told by its first bytes."""
    if wanted != IMAGES or PurePosixPath(key).suffix or not storage.size(key):
        return False
    try:
        (start,) = storage.read_ranges([(key, 0, 12)])
    except OSError:
        return False
    return bool(_IMAGE_START.match(start))


def training_split(storage: Storage) -> str:
    """The folder to train on, if the top folders are splits. A class may be called "train" too."""
    folders = {name for name in storage.entries()[0] if not is_litter(name)}
    training = sorted(name for name in folders if name.lower() in _TRAINING)
    if not training:
        return ""
    others = {name.lower() for name in folders} - _TRAINING
    holds_classes = any(not is_litter(name) for name in storage.entries(training[0])[0])
    return training[0] if others <= _HELD_OUT or (others & _HELD_OUT and holds_classes) else ""


def is_litter(key: str) -> bool:
    name = key.rpartition("/")[2]
    return name.startswith(".") or name.lower() in _LITTER


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {format_count(len(ordered) - 5, 'other')}" if len(ordered) > 5 else ""
    return ", ".join(ordered[:5]) + more
