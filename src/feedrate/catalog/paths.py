"""From the paths that a manifest or an annotation file gives, to keys that exist."""

import os
import posixpath
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.columns import first_true
from feedrate.catalog.names import SampleFileTypes, listed, split_in
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+:/")
_IRREGULAR = tuple(map(re.compile, (rb"\\", rb"//", rb"\./")))  # One at a time is far faster.
_LOOKED_AT = 20  # Paths, to choose the folder that they start from.
_WORTH_LISTING = 32  # Paths in one folder. For fewer, it may be large, and each is asked for.
_FEW = 100_000
_MAX_CUT = 64


class Found(NamedTuple):
    keys: Texts
    folder: str
    """Where the paths start."""


class _Start(NamedTuple):
    """A way to read the paths: from a folder, and without the root of another machine."""

    folder: str
    root: str = ""

    def key(self, path: str) -> str:
        if self.root and path.startswith(self.root):
            path = path[len(self.root) :]
        if not self.folder or _ABSOLUTE.match(path):
            return path
        key = f"{self.folder}/{path}"
        return posixpath.normpath(key) if ".." in key else key


def find_files(
    storage: Storage,
    paths: Texts,
    folders: Sequence[str] | None,
    wanted: SampleFileTypes,
    place: Callable[[int], str],
) -> Found:
    """Paths may come from another system: with backslashes, another root or another letter case.

    Args:
        folders: Where relative paths may start. The first is the format's own rule, and any other
            counts only if it alone has the files. None if the caller chose the storage's root.
        place: Names the line or the record of a row.
    """
    finder, paths = _Finder(storage, wanted), _normalised(paths)
    start = _choose_start(finder, paths, folders, place)
    keys = paths if start == _Start("") else Texts.of(map(start.key, paths))
    doubtful = np.flatnonzero(~_are_listed(storage, keys)).tolist()
    storage.prefetch_sizes(keys[row] for row in doubtful)
    mended: dict[int, str] = {}
    for row in doubtful:
        if (key := finder.find(keys[row])) is None:
            more = sum(finder.find(keys[other]) is None for other in doubtful[:10_000]) - 1
            raise InputError(
                f"{place(row)}: {storage.locate(keys[row])} is missing."
                + (f" So are {more:,} or more of the other files." if more else "")
                + " If the paths start in another folder, pass it as file_root=."
            )
        if key != keys[row]:
            mended[row] = key
    if mended:
        keys = Texts.of(mended.get(row, key) for row, key in enumerate(keys))
    if mended or start != _Start(""):
        _refuse_meeting(paths, keys, place)
    return Found(keys, start.folder)


def hashes_of(texts: Texts) -> NDArray[np.int64]:
    """They stand for the texts within one process, in a tenth of the room."""
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _normalised(paths: Texts) -> Texts:
    """Most lists are plain already, which their bytes show at a glance."""
    data, ends = paths.data, paths.offsets
    if (np.diff(ends) > 0).all() and not any(each.search(data.data) for each in _IRREGULAR):
        first, last = data[ends[:-1]].tobytes(), data[ends[1:] - 1].tobytes()
        if not (re.search(rb"[\s\xc2]", first) or re.search(rb"[\s\xa0/.]", last)):
            return paths
    return Texts.of(posixpath.normpath(path.strip().replace("\\", "/")) for path in paths)


def _choose_start(
    finder: "_Finder", paths: Texts, folders: Sequence[str] | None, place: Callable[[int], str]
) -> _Start:
    some = paths.some(np.unique(np.linspace(0, len(paths) - 1, _LOOKED_AT, dtype=int)).tolist())
    best, most = _Start(folders[0] if folders else ""), 0
    for starts in _starts(finder.storage, paths, some, folders):
        finder.storage.prefetch_sizes(start.key(path) for start in starts for path in some)
        counts = {s: sum(finder.find(s.key(path)) is not None for path in some) for s in starts}
        leaders = [start for start, count in counts.items() if count == max(counts.values())]
        if leaders and counts[leaders[0]] > most:
            best, most = leaders[0], counts[leaders[0]]
            if most == len(some) and len({finder.identity(s.key(some[0])) for s in leaders}) > 1:
                raise InputError(
                    f"{place(0)}: {some[0]} could be in {listed(f'{s.folder}/' for s in leaders)}. "
                    "Pass the right folder as file_root=."
                )
        if most == len(some):
            break
    return best


def _starts(
    storage: Storage, paths: Texts, some: list[str], folders: Sequence[str] | None
) -> Iterator[list[_Start]]:
    """In groups, the likeliest first."""
    own, *others = dict.fromkeys(folders or [""])
    are_absolute = any(map(_ABSOLUTE.match, some))
    if folders or not are_absolute:
        yield [_Start(own)]
    if not are_absolute:
        yield [_Start(folder) for folder in others]
        return
    # Only what all paths share is cut off, so paths that differ keep their difference.
    absolute = partial(filter, _ABSOLUTE.match)
    shared = os.path.commonprefix([min(absolute(paths)), max(absolute(paths))])  # noqa: RUF071
    for end in [found.end() for found in re.finditer("/", shared)][:_MAX_CUT]:
        starts = [_Start(folder, shared[:end]) for folder in (own, *others)]
        if folders:
            starts = [start for start in starts if _may_have_moved(storage, start, some, own)]
        yield starts[:1]
        yield starts[1:]


def _may_have_moved(storage: Storage, start: _Start, some: list[str], own: str) -> bool:
    """`/old/val/cat/1.jpg` is not `train/cat/1.jpg`, and a bare name could be any file."""
    was = start.root.rstrip("/").rpartition("/")[2]
    now = posixpath.basename(posixpath.normpath(storage.locate(start.folder)))
    if was.lower() == now.lower():
        return True
    keeps_folders = all("/" in path[len(start.root) :] for path in some)
    return not split_in(was) and (keeps_folders or start.folder == own)


def _are_listed(storage: Storage, keys: Texts) -> NDArray[np.bool_]:
    """Listing a folder costs a fraction of asking for each of its files."""
    step = 8 if len(keys) > _FEW else 1  # Any folder that is worth listing shows in a sample.
    rows = np.sort(np.random.default_rng(0).choice(len(keys), len(keys) // step, replace=False))
    counts = Counter(key[: key.rfind("/") + 1] for key in keys.take(rows))
    present = array("q", [0])
    for lead in (lead for lead, count in counts.items() if count * step >= _WORTH_LISTING):
        names = _entries(storage, lead.removesuffix("/") or lead)[1]
        present.fromlist([hash(lead + name) for name in names])
    known, sought = np.frombuffer(present, np.int64), hashes_of(keys)
    known.sort()
    absent = [
        each[known.take(known.searchsorted(each), mode="clip") != each]
        for each in np.array_split(np.sort(sought), 16)
    ]
    return ~np.isin(sought, np.concatenate(absent))


def _refuse_meeting(paths: Texts, keys: Texts, place: Callable[[int], str]) -> None:
    written, resolved = hashes_of(paths), hashes_of(keys)
    order = resolved.argsort(kind="stable")
    meet = (np.diff(resolved[order]) == 0) & (np.diff(written[order]) != 0)
    if (at := first_true(meet)) is not None:
        first, second = order[at : at + 2].tolist()
        raise InputError(
            f"{place(second)}: {paths[second]} and {paths[first]} ({place(first)}) would both be "
            f"the file {keys[first]}. Correct one, or spell them alike if they are the same."
        )


class _Finder:
    def __init__(self, storage: Storage, wanted: SampleFileTypes) -> None:
        self.storage, self._wanted = storage, wanted
        self._indexes: dict[str, dict[str, list[str]]] = {}

    def find(self, key: str) -> str | None:
        """The key itself, or the one file that has it in another case or with an extension."""
        if self.storage.size(key) is not None:
            return key
        found = "/" if key.startswith("/") else ""
        *folders, name = key.strip("/").split("/")
        for part in folders:
            names = [part] if part == ".." else self._index(found).get(f"{_folded(part)}/", [])
            if part not in names and len(names) != 1:
                return None
            found = posixpath.join(found, part if part in names else names[0])
        index = self._index(found)
        names = index.get(_folded(name)) or index.get(f"{_folded(name)}.*", [])
        if len(names) > 1:
            raise InputError(
                f"{self.storage.locate(key)} could be {' or '.join(sorted(names)[:3])}. Give the "
                "file's whole name."
            )
        key = posixpath.join(found, *names)
        return key if names and self.storage.size(key) is not None else None

    def identity(self, key: str) -> str:
        return os.path.realpath(self.storage.locate(self.find(key) or key))

    def _index(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._indexes:
            index = self._indexes[folder] = {}
            folders, files = _entries(self.storage, folder)
            for name in folders:
                index.setdefault(f"{_folded(name)}/", []).append(name)
            for name in files:
                index.setdefault(folded := _folded(name), []).append(name)
                if self._wanted.accepts(name):
                    index.setdefault(f"{folded.rpartition('.')[0]}.*", []).append(name)
        return self._indexes[folder]


def _entries(storage: Storage, folder: str) -> tuple[list[str], list[str]]:
    """Nothing for a folder that is absent, and for a store that may be read but not listed."""
    try:
        return storage.entries(folder)
    except ValueError:
        return [], []


def _folded(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    if name.isascii():
        return name.lower()
    # In a locale that is not Unicode, names are listed as escaped bytes.
    readable = name.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFKC", readable).casefold()
