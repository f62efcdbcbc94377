"""Other libraries need plain local files, so a sample of anything else is copied."""

from dataclasses import replace
from pathlib import PurePosixPath

from feedrate.catalog.catalog import Catalog, Texts
from feedrate.datasets.reading import Reader
from feedrate.storage.cache import cache_folder, filling, is_complete
from feedrate.storage.local import LocalStorage


def as_files(catalog: Catalog, content: str) -> Catalog:
    if not catalog.spans and isinstance(catalog.storage, LocalStorage):
        return catalog
    folder = cache_folder("data") / f"unpacked-{content}"
    keys = [f"{index}{PurePosixPath(key).suffix}" for index, key in enumerate(catalog.keys)]
    if not is_complete(folder):
        with filling(folder):
            reader = Reader(catalog)
            for index in reader.in_turn(range(len(keys))):
                (folder / keys[index]).write_bytes(reader.file(index))
    return replace(catalog, storage=LocalStorage(str(folder)), keys=Texts.of(keys), spans=None)
