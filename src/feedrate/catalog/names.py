"""Conventions for the names of files, columns and splits."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from feedrate.errors import InputError
from feedrate.units import format_count

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"),
    *(".mpo", ".jp2", ".pbm", ".pnm", ".tga", ".apng"),
)
COLUMNAR_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc")
# Groups of column names as `plain` gives them. An earlier group wins.
PATH_COLUMNS = (
    {"path"},
    {"filepath", "imagepath", "imgpath", "relativepath", "fullpath", "paths", "filepaths"}
    | {"audiofilepath", "audiopath", "videopath"},
    {"file", "filename", "fname", "image", "img", "imagefile", "imagename", "files", "filenames"}
    | {"audio", "video"},
    {"imageid", "imgid"},
    {"id"},
)
LABEL_COLUMNS = (
    {"cls", "cls2"},
    {"label"},
    {"labels", "class", "category", "target"},
    {"classname", "labelname", "categoryname", "classid", "labelid", "categoryid", "classindex"},
)
TRANSCRIPT_COLUMNS = ({"text"}, {"sentence", "transcript", "transcription"}, {"txt", "caption"})
_JUNK = {
    *("__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"),
    *("thumbs.db", "desktop.ini"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    "dev": "dev",
}
_MAX_LISTED = 5
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
MAX_SHARDS = 100_000


class SampleFileTypes(NamedTuple):
    """Which files are samples, by their extensions."""

    noun: str
    """What messages call a sample, such as "image"."""
    suffixes: tuple[str, ...]
    """The extensions. If there are none, every file is a sample."""
    medium: str = ""
    """The one medium that they are, if they have to be one."""
    is_timed: bool = False
    """Whether they last some time, so that a manifest may give segments, and text is a target."""

    def names(self, key: str) -> bool:
        """Whether a key has one of the extensions."""
        return key.lower().endswith(self.suffixes)

    def accepts(self, key: str) -> bool:
        """Whether a key is a sample."""
        return not self.suffixes or self.names(key)


IMAGES = SampleFileTypes("image", IMAGE_SUFFIXES, "image")
AUDIO = SampleFileTypes(
    "audio file",
    (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aiff", ".aif", ".sph"),
    "audio",
    is_timed=True,
)
VIDEOS = SampleFileTypes(
    "video file",
    (
        *(".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v", ".3gp"),
        *(".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".ogv", ".wmv"),
    ),
    "video",
    is_timed=True,
)


def is_junk(key: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    name = key.rpartition("/")[2]
    return name.startswith(".") or name.lower() in _JUNK


def unit_of(table: str) -> str:
    """Return what the places in a table's file are called."""
    return "row" if table.lower().endswith(COLUMNAR_SUFFIXES) else "line"


def plain(title: str) -> str:
    """Return a column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", title.casefold())


def fold(text: str) -> str:
    """Normalise case, Unicode, spaces and a final full stop, to compare typed words."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def tidy(name: str) -> str:
    """Normalise what is invisible in a class name: outer spaces, kinds of space, and NULs."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", name).replace("\0", "").strip())


def named(titles: Iterable[str], groups: Sequence[set[str]]) -> list[str]:
    """Return the titles that belong to the first group that has any."""
    plains = [(title, plain(title)) for title in titles]
    matches = ([title for title, name in plains if name in group] for group in groups)
    return next((found for found in matches if found), [])


def label_column(titles: Iterable[str], source: str) -> str | None:
    """Return the column whose name says that it holds the labels, if there is one."""
    if len(found := named(titles, LABEL_COLUMNS)) > 1:
        raise InputError(
            f"in {source}, the columns {' and '.join(map(repr, found))} could each be the label. "
            "Pass label= with one of them."
        )
    return found[0] if found else None


def is_split(name: str) -> bool:
    return name.lower() in _SPLITS


def split_in(name: str) -> str | None:
    """Return the split that a name such as `val2017` or `imagenet-validation-00.tar` mentions."""
    found = {_SPLITS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def of_split(names: Iterable[str], split: str) -> list[str]:
    """Return the names that mention a split, or failing that a synonym, as `valid` is of `val`."""
    names, wanted = sorted(names), split.lower()
    word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])")
    # `train_val` is neither of its parts.
    alike = [name for name in names if not is_split(wanted) or split_in(name) == _SPLITS[wanted]]
    return (
        [name for name in names if name.lower() == wanted]
        or [name for name in alike if word.search(name.lower())]
        or (alike if is_split(wanted) else [])
    )


def choose_split(names: Sequence[str], split: str | None, place: str) -> list[str]:
    """Choose the names of the requested split. The default is train, or else all of them."""
    found = of_split(names, split or "train")
    if not found and (split or len(set(map(split_in, names))) > 1):
        asked = f"no split {split!r}" if split else "several splits, and none to train on"
        raise InputError(f"{place} has {asked}. Pass split= for one of: {listed(names)}.")
    return found or sorted(names)


def check_split_is_meant(names: Sequence[str], others: Sequence[str], place: str) -> None:
    """Refuse to leave out the files that name no split, where `names` may do so only by chance.

    A book called `the_night_train.txt` is no reason to pass over the rest of a library.
    """
    if names and others and (len(others) > len(names) or not of_split(names, "train")):
        raise InputError(
            f"in {place}, a split is named by {listed(names, 3)}, but not by {listed(others, 3)}. "
            "Pass split= to read only that split, or give a pattern with * to read all the files."
        )


def choose_one_split(names: Sequence[str], split: str | None, place: str) -> str:
    found = choose_split(names, split, place)
    if len(found) > 1:
        raise InputError(f"{place} holds {listed(found)}. Pass split= with the one to use.")
    return found[0]


def expand_ranges(pattern: str) -> list[str]:
    """Return the names that `shard-{000..127}.tar` stands for, or none if it has no range."""
    literals, bounds = _RANGE.split(pattern)[::3], _RANGE.findall(pattern)
    if math.prod(max(int(last) - int(first) + 1, 0) for first, last in bounds) > MAX_SHARDS:
        raise InputError(f"{pattern} names more than {MAX_SHARDS:,} shards.")
    ranges = [[f"{n:0{len(a)}}" for n in range(int(a), int(b) + 1)] for a, b in bounds]
    return [
        "".join(map(str.__add__, literals, (*numbers, "")))
        for numbers in product(*ranges)
        if numbers
    ]


def listed(names: Iterable[str], limit: int = _MAX_LISTED) -> str:
    """Format names for a message, as in "a, b and 3 others"."""
    ordered = sorted(names)
    more = f" and {format_count(len(ordered) - limit, 'other')}" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + more


def quoted(titles: Iterable[str]) -> str:
    return listed(map(repr, titles), 30)
