"""Opens a path or a URL, by offering it to each format in turn."""

import os
from dataclasses import replace

import numpy as np

from feedrate.catalog.caching import cached_catalog
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import rows_with
from feedrate.catalog.formats import discover, folders
from feedrate.catalog.formats.base import FORMAT_OPTIONS, SourceFiles
from feedrate.catalog.masks import with_masks_by, with_masks_in
from feedrate.catalog.names import listed, of_split
from feedrate.catalog.request import Request
from feedrate.errors import InputError
from feedrate.storage.base import AccessDeniedError, Storage
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import StorageOptions, is_url, open_location
from feedrate.storage.remote import RemoteStorage

FORMATS = discover()
"""The first of these that recognises a source reads it."""


def open_catalog(
    location: str | os.PathLike[str],
    request: Request = Request(),  # noqa: B008  It is frozen.
    *,
    rescan: bool = False,
    storage_options: StorageOptions | None = None,
) -> Catalog:
    """List the samples at a path or a URL. With `rescan`, ignore any cached catalog."""
    storage, key = open_location(os.fspath(location), storage_options)
    return catalog_in(SourceFiles(storage, key, request, rescan=rescan), storage_options)


def catalog_in(source: SourceFiles, storage_options: StorageOptions | None = None) -> Catalog:
    """List the samples of a location that is open already."""
    storage, key, request, files = source.storage, source.key, source.request, None
    if request.file_root:
        files = _folder("file_root", request.file_root, [storage.locate("")], storage_options)
    catalog = _read_or_load_cached(replace(source, files=files))
    catalog = replace(catalog, source=storage.locate("" if catalog.is_packed else key))
    catalog = replace(catalog, kind=_kind(request, is_packed=catalog.is_packed))
    if request.split:
        catalog = _of_split(catalog, request.split)
    if request.is_valid_file and catalog.origin.format != folders.FORMAT.name:
        catalog = _valid_files(catalog, request)
    if catalog.masks:
        catalog = replace(catalog, masks=replace(catalog.masks, source=catalog.source))
    elif callable(request.masks):
        catalog = with_masks_by(catalog, request.masks)
    elif isinstance(request.masks, str):
        near = [storage.locate(catalog.origin.split or ""), storage.locate("")]
        catalog = with_masks_in(catalog, _folder("masks", request.masks, near, storage_options))
    if catalog.masks:
        catalog = replace(catalog, masks=replace(catalog.masks, kind=(*catalog.kind, "masks")))
    _check_annotations(catalog, request)
    for each in (storage, catalog.storage, catalog.masks and catalog.masks.storage):
        if isinstance(each, RemoteStorage):
            each.inventory.freeze()
    return catalog


def _kind(request: Request, *, is_packed: bool) -> tuple[str, ...]:
    options = {
        name: getattr(request, name) for name in ("split", "config", "path_column", "file_root")
    }
    suffixes = () if is_packed else sorted(request.wanted.suffixes)
    return (*suffixes, *(f"{name}={value}" for name, value in options.items() if value))


def _read_or_load_cached(source: SourceFiles) -> Catalog:
    """Read a source. Only local ones are cached here: nothing cheap shows a change in a store."""
    storage, files, request = source.storage, source.files, source.request
    if isinstance(storage, RemoteStorage):
        return _read_remote(source, storage)
    assert isinstance(storage, LocalStorage)
    if (
        request.is_valid_file
        or callable(request.masks)
        or not isinstance(files, LocalStorage | None)
    ):
        return _read(source)

    def read(storage: Storage, files: Storage | None) -> Catalog:
        return _read(replace(source, storage=storage, files=files))

    return cached_catalog(storage, files, (source.key, request), read, rescan=source.rescan)


def _read_remote(source: SourceFiles, storage: RemoteStorage) -> Catalog:
    """Read from a store, and explain a failure that a denial or an empty prefix may have caused."""
    try:
        return _read(source)
    except InputError as error:
        denial = storage.inventory.last_denial
        if denial and not isinstance(error, AccessDeniedError):
            raise InputError(f"{error} When asked for a file, {denial.strerror}.") from None
        if not (source.key or denial) and storage.entries() == ([], []):
            raise InputError(f"there is nothing at {storage.locate('').rstrip('/')}.") from None
        raise


def _read(source: SourceFiles) -> Catalog:
    layout, catalog = next((each, found) for each in FORMATS if (found := each.read(source)))
    for option in FORMAT_OPTIONS:
        if getattr(source.request, option) and option not in layout.options:
            place = source.storage.locate(source.key)
            raise InputError(
                f"{option}= does not apply to {place}, which is read as {layout.name}."
            )
    return replace(catalog, origin=replace(catalog.origin, format=layout.name))


def _folder(name: str, path: str, near: list[str], options: StorageOptions | None) -> Storage:
    """Open the folder that an option names, relative to either the current folder or the source."""
    places = [path]
    if not (is_url(path) or os.path.isabs(os.path.expanduser(path))):
        places = [] if is_url(near[0]) else places
        places += [f"{folder.rstrip('/')}/{path}" for folder in near]
    found: dict[str, Storage] = {}
    for place in dict.fromkeys(places):
        if is_url(place) or os.path.isdir(os.path.expanduser(place)):
            storage, key = open_location(place, options)
            if not key and (not is_url(place) or not places[1:] or any(storage.entries())):
                found.setdefault(os.path.realpath(storage.locate("")), storage)
    if len(found) != 1:
        which = f"could be {listed(each.locate('') for each in found.values())}" if found else ""
        raise InputError(f"{name}={path!r} {which or 'is no folder'}. Give its full path.")
    return found.popitem()[1]


def _of_split(catalog: Catalog, split: str) -> Catalog:
    """Select a split by the column `split`, unless the format has selected it already."""
    if catalog.origin.split and of_split([catalog.origin.split], split):
        return catalog
    if (column := catalog.columns.get("split")) is None:
        name = os.path.basename(catalog.source.rstrip("/"))
        if not catalog.origin.split and of_split([name], split):
            return replace(catalog, origin=replace(catalog.origin, split=split))
        raise InputError(f"{catalog.name} has no split {split!r}, and no column called split.")
    names = {str(each) for each in column if each is not None}
    if not (
        found := [n for n in names if n.strip().lower() == split.lower()] or of_split(names, split)
    ):
        raise InputError(f"{catalog.name} has no split {split!r}. It has: {listed(names)}.")
    catalog = catalog.take(np.flatnonzero(rows_with(column, found)))
    return replace(catalog, origin=replace(catalog.origin, split=split))


def _valid_files(catalog: Catalog, request: Request) -> Catalog:
    assert request.is_valid_file
    rows = [row for row in range(len(catalog)) if request.is_valid_file(catalog.locate(row))]
    if not rows:
        raise InputError(f"is_valid_file accepted none of the files in {catalog.name}.")
    return catalog.take(np.array(rows))


def _check_annotations(catalog: Catalog, request: Request) -> None:
    has_masks = catalog.masks or (catalog.objects and "segmentation" in catalog.columns)
    if request.masks and not has_masks:
        raise InputError(
            f"{catalog.name} has no masks of its own. Pass their folder, or the column or the "
            "field that holds them, as masks=."
        )
    if request.boxes and not catalog.objects:
        raise InputError(
            f"{catalog.name} has no boxes. A table needs columns such as xmin, ymin, xmax and "
            "ymax, or x, y, w and h, or bbox."
        )
    if request.keypoints and "keypoints" not in catalog.columns:
        raise InputError(f"{catalog.name} has no keypoints.")
