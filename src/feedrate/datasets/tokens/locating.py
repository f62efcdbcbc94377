"""Finds the files that a source of tokens or text names."""

import os
import re
from collections.abc import Sequence
from itertools import filterfalse, takewhile
from typing import Any, NamedTuple

from feedrate.catalog.names import (
    COLUMNAR_SUFFIXES,
    check_split_is_meant,
    choose_split,
    expand_ranges,
    is_junk,
    listed,
    split_in,
)
from feedrate.catalog.opening import Location
from feedrate.catalog.repository import find_tables, glob_pattern
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.storage.location import StorageOptions, is_url, open_location

Source = Location | Sequence[Location]

MANIFEST = "tokens.json"
_WILD = re.compile(r"\*|\{\d+\.\.")
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")


def _packed_or_not(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + end for suffix in suffixes for end in ("", *_COMPRESSED))


_KINDS = {
    "tokens": (".bin", ".npy"),
    "tables": COLUMNAR_SUFFIXES,
    "JSON Lines": _packed_or_not(".jsonl", ".ndjson") + _packed_or_not(".json")[1:],
    "text": _packed_or_not(".txt", ".text"),
    "CSV": _packed_or_not(".csv"),
    "TSV": _packed_or_not(".tsv"),
    "JSON": (".json",),
}
"""Of a folder that holds several kinds of file, only the first kind is read."""


class FoundFiles(NamedTuple):
    storage: Storage
    keys: list[str]
    name: str
    """The source, for messages."""
    notes: list[str]


def kind_of(key: str) -> str | None:
    return next((kind for kind, ends in _KINDS.items() if key.lower().endswith(ends)), None)


def find_files(
    source: Source, split: str | None, config: str | None, options: StorageOptions | None
) -> FoundFiles:
    """Resolve files, folders, patterns and Megatron's prefixes, or a list of those."""
    storage, names = _open(_places(source), options)
    found = FoundFiles(storage, [], storage.locate(names[0] if len(names) == 1 else ""), [])
    names = [each for name in names for each in expand_ranges(name) or [name]]
    storage.prefetch_sizes(name for name in names if name and "*" not in name)
    if names == [""] and (keys := _of_repository(storage, split, config, found.notes)):
        return found._replace(keys=keys)
    if config:
        raise InputError(f"{found.name} has no configurations, so omit config=.")
    for name in names:
        found.keys.extend(_resolve(storage, name, split, found.notes))
    return found


def _places(source: Source) -> list[str]:
    places: Any = source if isinstance(source, list | tuple) else [source]
    if not places or not all(isinstance(p, str | os.PathLike) and os.fspath(p) for p in places):
        raise InputError(f"source must be a path or a URL, or a list of them: {source!r:.200}")
    return [os.fspath(place) for place in places]


def _open(places: list[str], options: StorageOptions | None) -> tuple[Storage, list[str]]:
    """Return one storage that holds all the places, and their keys in it."""
    paths = [each if "://" in each else _absolute(each) for each in places]
    if len(paths) == 1 and not _WILD.search(paths[0]) and not _is_prefix(paths[0]):
        storage, key = open_location(places[0], options)
        if key or not is_url(paths[0]) or _has_entries(storage):
            return storage, [key]
    shared = _WILD.split(os.path.commonprefix(paths))[0]  # noqa: RUF071
    root = shared[: shared.rfind("/") + 1]
    if not root or root.endswith("://") or (root.startswith("hf://") and root.count("/") < 5):
        raise InputError(
            f"{listed(places, 2)} must lie in one bucket, one repository or one machine. To read "
            "from several places, give each its own dataset, and mix those."
        )
    return open_location(root, options)[0], [path[len(root) :].rstrip("/") for path in paths]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def _is_prefix(path: str) -> bool:
    return not os.path.exists(path) and os.path.isfile(f"{path}.bin")


def _has_entries(storage: Storage) -> bool:
    try:
        return bool(storage.size(MANIFEST)) or any(storage.entries())
    except InputError:  # It may be a prefix on a server that lists nothing.
        return False


def _of_repository(
    storage: Storage, split: str | None, config: str | None, notes: list[str]
) -> list[str] | None:
    """Choose among a folder's tables as `feedrate.Dataset` does, by its card if it has one."""
    if storage.size(MANIFEST) is not None:
        return None
    passed_over: list[str] = []
    kind = kind_of(_of_one_kind(storage, "", passed_over)[0]) or ""
    if kind == "tokens" or (kind == "text" and storage.size("README.md") is None):
        return None
    if not (found := find_tables(storage, "", split=split, config=config, suffixes=_KINDS[kind])):
        return None
    if not found.split and split not in (None, "train"):  # Files without a split are for training.
        raise InputError(
            f"no file in {storage.locate('')} is named for the split {split!r}. If a column has "
            f"the splits, pass where={{'split': {split!r}}} instead."
        )
    notes += [*passed_over, *found.notes]
    return found.keys


def _resolve(storage: Storage, name: str, split: str | None, notes: list[str]) -> list[str]:
    lead, place = name and f"{name}/", storage.locate(name)
    if "*" in name:
        folder = "/".join(takewhile(lambda part: "*" not in part, name.split("/")))
        keys = list(filter(glob_pattern(name).fullmatch, _files_under(storage, folder)))
        if not (keys := list(dict.fromkeys(map(_data_file, keys)))):
            raise InputError(f"no file matches {place}.")
        return _of_split(keys, "", split, place, notes) if split else keys
    for key in (name and _data_file(name), f"{lead}{MANIFEST}", name and f"{name}.bin"):
        if key and storage.size(key) is not None:
            return _of_split([key], "", split, place, notes) if split else [key]
    if name.endswith(".idx") and storage.size(name) is not None:
        raise InputError(f"{place} is an index, and its tokens are missing: {_data_file(place)}.")
    return _of_split(_of_one_kind(storage, name, notes), lead, split, place, notes)


def _data_file(key: str) -> str:
    return re.sub(r"\.idx$", ".bin", key)


def _files_under(storage: Storage, folder: str) -> list[str]:
    """List files in the order of their numbers, so that shard 2 comes before shard 10."""
    keys = (key for key in storage.walk(folder, lambda sub: not is_junk(sub)) if not is_junk(key))
    return sorted(keys, key=lambda key: (re.sub(r"\d+", lambda n: n[0].zfill(20), key), key))


def _of_one_kind(storage: Storage, folder: str, notes: list[str]) -> list[str]:
    by_kind: dict[str | None, list[str]] = {}
    for key in _files_under(storage, folder):
        by_kind.setdefault(kind_of(key), []).append(key)
    if not (kinds := [kind for kind in _KINDS if kind in by_kind]):
        raise InputError(
            f"there is no .bin, .npy, .txt, .jsonl or .parquet file at {storage.locate(folder)}. "
            "For text files with another extension, give a pattern such as folder/*.md."
        )
    if others := [key for kind in kinds[1:] if kind != "JSON" for key in by_kind[kind]]:
        notes.append(f"Reading the files of {kinds[0]}, and passing over {listed(others, 3)}.")
    return by_kind[kinds[0]]


def _of_split(
    keys: list[str], lead: str, split: str | None, place: str, notes: list[str]
) -> list[str]:
    """Keep one split, so that a folder's validation files are never trained on unasked."""
    own = [key[len(lead) :] for key in keys]
    if not split:
        check_split_is_meant([*filter(split_in, own)], [*filterfalse(split_in, own)], place)
    names = set(choose_split(own, split, place))
    chosen = [key for key in keys if key[len(lead) :] in names]
    if len(chosen) < len(keys) and not split:
        others = listed(set(keys) - set(chosen), 3)
        notes.append(f"Reading the split {split_in(min(names))}, and passing over {others}.")
    return chosen
