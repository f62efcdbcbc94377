"""Turns a path or a URL into its storage."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from feedrate.errors import InputError
from feedrate.storage.local import LocalStorage
from feedrate.storage.remote import RemoteStorage

StorageOptions = Mapping[str, Any]


def is_url(source: object) -> bool:
    return "://" in str(source) and not str(source).lower().startswith("file://")


def unpinned(url: str) -> str:
    """Return a URL without its commit, to name what stays valid for unchanged files."""
    return re.sub(r"^(hf://[^@]+)@[0-9a-f]{40}", r"\1", url)


def open_location(
    source: str, options: StorageOptions | None = None
) -> tuple[LocalStorage | RemoteStorage, str]:
    """Return a folder's storage and an empty key, or the storage above a file and its name."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"storage_options must be a dict, not a {type(options).__name__}.")
    if is_url(source):
        return _open_remote(RemoteStorage(source, options or {}))
    if "://" in source:
        source = url2pathname(urlsplit(source).path)
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if path.is_dir():
        return LocalStorage(str(path)), ""
    if not (path.is_file() or (_is_pattern(path.name) and path.parent.is_dir())):
        lost = path.parts and ":" in (first := Path(source).parts[0]) and len(first) > 2
        hint = " Give a URL as text: a Path drops one of its slashes." if lost else ""
        raise InputError(f"there is no file or folder {source}.{hint}")
    return LocalStorage(str(path.parent)), path.name


def _is_pattern(name: str) -> bool:
    """Whether a name stands for several files, as `shard-{0..7}.tar` and `train-*.parquet` do."""
    return "{" in name or "*" in name


def _open_remote(storage: RemoteStorage) -> tuple[RemoteStorage, str]:
    """Decide whether a URL names a file. An empty object may only mark a folder."""
    above, slash, name = storage.folder.rpartition("/")
    storage.folder = above + slash
    if name and not (_is_pattern(name) or storage.size(name)):
        storage.folder, name = f"{storage.folder}{name}/", ""
    return storage, name
