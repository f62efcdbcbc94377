"""Other libraries read neither our packs nor a tar's members, so a sample of those is unpacked."""

from dataclasses import replace
from pathlib import PurePosixPath

from feedrate.catalog.catalog import Catalog, Texts
from feedrate.storage.cache import cache_folder, filling, is_complete
from feedrate.storage.local import LocalStorage


def read_file(catalog: Catalog, index: int) -> bytes:
    if not catalog.is_packed:
        return catalog.read(index)
    from feedrate.images.decoding import as_file

    return as_file(catalog.read(index))


def as_files(catalog: Catalog, content: str) -> Catalog:
    if not catalog.spans:
        return catalog
    folder = cache_folder("data") / f"unpacked-{content}"
    keys = [f"{index}{PurePosixPath(key).suffix}" for index, key in enumerate(catalog.keys)]
    if not is_complete(folder):
        with filling(folder):
            for index, key in enumerate(keys):
                (folder / key).write_bytes(read_file(catalog, index))
    return replace(catalog, storage=LocalStorage(str(folder)), keys=Texts.of(keys), spans=None)
