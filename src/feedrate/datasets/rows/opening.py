"""Chooses how a location is read as rows."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from feedrate.catalog import repository
from feedrate.catalog.catalog import Catalog, ShardSpans
from feedrate.catalog.formats.base import SourceFiles
from feedrate.catalog.formats.columnar import CARD_PICTURES, table_files
from feedrate.catalog.formats.pack import INDEX
from feedrate.catalog.jsonlines import NotOneRecordPerLine, index_lines
from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.repository import TableFiles
from feedrate.catalog.request import Request
from feedrate.catalog.rows import Rows
from feedrate.catalog.sources import catalog_in
from feedrate.catalog.tables.peeking import HEAD_BYTES, UNTITLED, columns_of_files
from feedrate.catalog.texts import Texts
from feedrate.datasets.caching import open_cache
from feedrate.datasets.reading import SampleReader
from feedrate.datasets.rows.records import JsonInMemory, JsonLines, SeparatedValues
from feedrate.datasets.rows.samples import Samples
from feedrate.storage.location import StorageOptions, open_location
from feedrate.storage.remote import RemoteStorage


@dataclass(frozen=True)
class Opener:
    """The options of `Dataset` that bear on opening its source."""

    request: Request
    suffixes: Mapping[str, tuple[str, ...]]
    """The extensions of each medium."""
    columns: Collection[str] | None
    """The columns in use, or None for all."""
    plain_columns: Collection[str]
    """Columns that are to stay text, even if they name files."""
    storage_options: StorageOptions | None
    cache_dir: str | os.PathLike[str] | None
    cache_size: int | str | None
    buffer_bytes: int | None
    rescan: bool

    def open(self, location: str) -> tuple[Rows, str | None]:
        """Return the rows, and the name of their split if the source has chosen one."""
        storage, key = open_location(location, self.storage_options)
        media = tuple(suffix for each in self.suffixes.values() for suffix in each)
        request = replace(self.request, wanted=SampleFileTypes("media file", media))
        source = SourceFiles(storage, key, request, rescan=self.rescan)
        rows: Rows
        is_manifest = request.path_column or request.file_root
        if not is_manifest and (found := table_files(source)):
            rows = self._columnar(source, found)
        elif not is_manifest and (found := self._text_files(source)):
            rows = self._records(source, found)
        else:
            return self._samples(source)
        rows.name = storage.locate(key).rstrip("/")
        rows.notes = (*found.notes, *rows.notes)
        if isinstance(storage, RemoteStorage):
            storage.inventory.freeze()
        return rows, found.split

    def _columnar(self, source: SourceFiles, found: TableFiles) -> Rows:
        from feedrate.catalog.columnar.opening import open_table  # It imports pyarrow.

        table = open_table(source.storage, found.keys)
        table.columns.buffer_bytes = self.buffer_bytes or table.columns.buffer_bytes
        if self.cache_dir is not None or self.cache_size is not None:
            spans = ShardSpans(tuple(table.reader.stamps), table.reader.blocks())
            name, kind = table.storage.locate(source.key), ("blocks", *spans.shards)
            blocks = Catalog(table.storage, Texts.of(()), spans=spans, source=name, kind=kind)
            if cache := open_cache(blocks, self.cache_dir, self.cache_size):
                table.reader.use_cache(cache)
        return table

    def _text_files(self, source: SourceFiles) -> TableFiles | None:
        """Find JSON or CSV files, unless they only describe other files."""
        files = [] if source.key else source.listing().files
        if INDEX in files or (source.key and self._is_manifest(source)):
            return None
        wanted = SampleFileTypes("file", (*source.request.wanted.suffixes, ".tar"))
        source = replace(source, request=replace(source.request, wanted=wanted))
        has_card = "README.md" in files and not any(name.endswith(".tar") for name in files)
        for suffixes in (repository.JSON, repository.SEPARATED):
            if found := table_files(source, suffixes, samples=CARD_PICTURES * has_card):
                is_manifest = has_card and self._is_manifest(replace(source, key=found.keys[0]))
                return None if is_manifest else found
        return None

    def _records(self, source: SourceFiles, found: TableFiles) -> Rows:
        storage, keys = source.storage, found.keys
        if keys[0].lower().endswith(repository.SEPARATED):
            return SeparatedValues(storage, keys)
        try:
            catalog = index_lines(storage, keys, rescan=self.rescan)
        except NotOneRecordPerLine:
            return JsonInMemory(storage, keys)
        catalog = replace(catalog, source=storage.locate(source.key), kind=("lines", *keys))
        return JsonLines(self._reader(catalog))

    def _samples(self, source: SourceFiles) -> tuple[Rows, str | None]:
        """Open the files of the medium that the source has most of."""

        def opened(wanted: SampleFileTypes) -> Catalog:
            request = replace(source.request, wanted=wanted, boxes=False if source.key else None)
            return catalog_in(replace(source, request=request), self.storage_options)

        catalog = opened(source.request.wanted)
        endings = Counter(f".{key.rpartition('.')[2].lower()}" for key in catalog.keys)
        counts = {name: sum(endings[s] for s in own) for name, own in self.suffixes.items()}
        medium = max(counts, key=counts.__getitem__)
        if catalog.is_packed or not counts[medium]:
            medium = catalog.packed_medium or "file"
        elif catalog.lines is None and counts[medium] < len(catalog):
            catalog = opened(SampleFileTypes(f"{medium} file", self.suffixes[medium]))
        return Samples(self._reader(catalog), medium), catalog.origin.split

    def _reader(self, catalog: Catalog) -> SampleReader:
        return SampleReader(catalog, open_cache(catalog, self.cache_dir, self.cache_size))

    def _is_manifest(self, source: SourceFiles) -> bool:
        """Whether a file's first rows name media files, in a column that is in use."""
        titles = columns_of_files(source.head(HEAD_BYTES), source.key, source.request.wanted)
        titles -= {name.lower() for name in self.plain_columns}
        used = {name.lower() for name in self.columns or titles}
        return bool(titles & {UNTITLED, *used}) or (
            "file_name" in titles and bool(used & {*self.suffixes})
        )
