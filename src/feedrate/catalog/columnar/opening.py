"""Opens Parquet and Arrow files as one table, and reads nothing of them but their metadata."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from feedrate.catalog.columnar import arrow_messages
from feedrate.catalog.columnar.arrow import ArrowFile
from feedrate.catalog.columnar.base import Damaged, Span, TableFile, column_paths
from feedrate.catalog.columnar.layout import Layout, naming_damage
from feedrate.catalog.columnar.parquet.decoding import MAGIC
from feedrate.catalog.columnar.parquet.file import ParquetFile
from feedrate.catalog.columnar.reading import FileReader
from feedrate.catalog.columnar.table import ColumnarTable
from feedrate.errors import InputError
from feedrate.storage.base import Storage, storage_error

_TAIL_BYTES = 2**15  # Most footers fit, with their page index.
_FILES_AT_ONCE = 64


def open_table(storage: Storage, keys: Sequence[str]) -> ColumnarTable:
    reader = FileReader(storage, keys)
    open_one = partial(_open_file, reader)
    if reader.remote and keys[1:]:
        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        try:
            files = list(pool.map(open_one, keys))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        files = list(map(open_one, keys))
    for file in files:  # One copy is pickled for the workers, and is compared.
        if file.schema.equals(files[0].schema, check_metadata=True):
            file.schema = files[0].schema
    # A writer that got no rows may have guessed the types.
    if not (files := [file for file in files if any(file.group_rows)]):
        raise InputError(f"{storage.locate(keys[0])} has no rows.")
    return ColumnarTable(Layout(reader, files))


def _open_file(reader: FileReader, key: str) -> TableFile:
    place, size = reader.storage.locate(key), reader.stamps[key].size

    def read_all(spans: list[Span]) -> list[bytes]:
        return list(reader.storage.read_ranges((key, *span) for span in spans))

    if reader.storage.size(key) is None:
        raise InputError(f"there is no file {place}.")
    try:
        with naming_damage(lambda: place), reader.opened(key) as read:
            tail, file = read(max(size - _TAIL_BYTES, 0), _TAIL_BYTES), TableFile()
            if tail.endswith(MAGIC):
                file = ParquetFile(key, size, tail, read)
            elif tail.endswith(arrow_messages.MAGIC):
                file = ArrowFile.of_file(key, size, tail, read_all)
            elif (head := read(0, 64)).startswith(arrow_messages.CONTINUATION):
                file = ArrowFile.of_stream(key, size, read)
            else:
                raise Damaged(_why_no_table(head, size))
            if min(file.group_rows, default=0) < 0 or sum(file.group_rows) > 2**48:
                raise Damaged("its number of rows is impossible")
            [*map(column_paths, file.schema)]  # Names that are not UTF-8 fail here.
            return file
    except OSError as error:
        raise storage_error(f"cannot read {place}: {error.strerror}.", error) from None


def _why_no_table(head: bytes, size: int) -> str:
    if head.startswith((MAGIC, arrow_messages.MAGIC)):
        return f"it ends after {size:,} bytes, before its footer"
    if head.startswith(b"PARE"):
        return "it is encrypted"
    if head.startswith(b"version https://git-lfs"):
        return "it is only a Git LFS pointer, which `git lfs pull` replaces with the file"
    return "it is neither Parquet nor Arrow" if size else "it is empty"
