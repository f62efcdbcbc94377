"""Tells what kind of source a path is, by its content, and reads it."""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from feedrate.catalog import tars
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.coco import is_coco, read_coco
from feedrate.catalog.folders import (
    IMAGES,
    NoSamplesError,
    Wanted,
    is_image_name,
    is_litter,
    read_folder,
    training_split,
)
from feedrate.catalog.manifest import MissingFilesError, read_manifest
from feedrate.catalog.packs import INDEX, is_pack, read_pack
from feedrate.catalog.remembered import remembered, remembered_shards
from feedrate.catalog.tables import json_rows, json_values, separated_rows
from feedrate.catalog.text import read_text
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.storage.location import StorageOptions, open_location
from feedrate.storage.remote import RemoteStorage

ReadTars = Callable[[Storage, Sequence[str], Wanted], Catalog]

_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]])")


def open_catalog(
    source: str | os.PathLike[str],
    wanted: Wanted = IMAGES,
    *,
    rescan: bool = False,
    storage_options: StorageOptions | None = None,
) -> Catalog:
    storage, key = open_location(os.fspath(source), storage_options)
    if key == INDEX or (not key and is_pack(storage, of_images=wanted == IMAGES)):
        catalog = replace(read_pack(storage)[0], source=storage.locate(""))
    else:
        if isinstance(storage, RemoteStorage):
            catalog = _read_remote(storage, key, wanted, rescan)
        else:
            read = partial(_read, key=key, wanted=wanted, read_tars=tars.read_tars)
            catalog = remembered(storage, (key, wanted), read, rescan=rescan)
        catalog = replace(catalog, source=storage.locate(key), kind=tuple(sorted(wanted.suffixes)))
    if isinstance(storage, RemoteStorage):
        storage.inventory.settle()
    return catalog


def _read_remote(storage: RemoteStorage, key: str, wanted: Wanted, rescan: bool) -> Catalog:
    """It is listed at every opening, since nothing cheaper tells of a change."""
    try:
        if not key and storage.entries() == ([], []):
            raise InputError(f"there is nothing at {storage.locate('').rstrip('/')}.")
        return _read(storage, key, wanted, partial(remembered_shards, rescan=rescan))
    except InputError as error:
        refusal = storage.inventory.refusal
        if not refusal or "(403" in str(error):
            raise
        raise InputError(f"{error} When asked for a file, {refusal.strerror}.") from None


def _read(storage: Storage, key: str, wanted: Wanted, read_tars: ReadTars) -> Catalog:
    if not (key := key or _instances_file(storage)):
        return _read_folder_or_shards(storage, wanted, read_tars)
    if storage.size(key) is None:
        if not (shards := tars.expand(key)):
            raise InputError(f"there is no file or folder {storage.locate(key)}.")
        return read_tars(storage, shards, wanted)
    if is_image_name(key):
        raise InputError(f"{key} is one image. Give the folder that holds the data set.")
    with contextlib.suppress(OSError):  # Reading it as text says what is wrong.
        if tars.is_tar(storage, key):
            return read_tars(storage, [key], wanted)
    failures = []
    for text in read_text(storage, key):  # The right encoding is the one whose files exist.
        try:
            return _read_listing(storage, key, text)
        except MissingFilesError as failure:
            failures.append(failure)
    raise failures[0]


def _read_folder_or_shards(storage: Storage, wanted: Wanted, read_tars: ReadTars) -> Catalog:
    """An archive beside what was unpacked from it is no shard."""
    split = training_split(storage)
    folders, files = storage.entries(split)
    names = sorted(name for name in files if name.lower().endswith(".tar") and not is_litter(name))
    if not names or not all(map(is_litter, folders)) or any(map(wanted.names, files)):
        try:
            return read_folder(storage, wanted)
        except NoSamplesError:
            if not names:
                raise
    return read_tars(storage, [posixpath.join(split, name) for name in names], wanted)


def _read_listing(storage: Storage, key: str, text: str) -> Catalog:
    if _JSON.match(text) or key.lower().endswith((".json", ".jsonl", ".ndjson")):
        first = list(islice(json_values(text, key), 2))
        if len(first) == 1 and is_coco(first[0][1]):
            return read_coco(storage, key, first[0][1])
        rows = json_rows(lambda: json_values(text, key) if first[1:] else first, key)
    else:
        rows = separated_rows(text, key)
    if not any(rows()):
        raise InputError(f"{key} is empty.")
    return read_manifest(storage, key, rows)


def _instances_file(storage: Storage) -> str:
    """The file that makes a folder a COCO data set, if there is one. Training data comes first."""
    if "annotations" not in storage.entries()[0]:
        return ""
    files = storage.entries("annotations")[1]
    found = sorted(name for name in files if re.fullmatch(r"instances.*\.json", name))
    chosen = [name for name in found if "train" in name] or found
    if len(chosen) > 1:
        raise InputError(f"annotations/ holds {' and '.join(chosen)}. Give the one to use.")
    return f"annotations/{chosen[0]}" if chosen else ""
