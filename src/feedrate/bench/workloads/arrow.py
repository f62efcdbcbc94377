"""Workloads that libraries of tables can run: their samples can be stored as Arrow rows.

Samples that came in Parquet are ranked in Parquet. An epoch is only a part of the user's data, so
it is written out once, the way that their own files were, and those libraries read it in place.
"""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feedrate.bench.workloads.base import Workload
from feedrate.system.own_folder import cache_folder, filling, is_complete

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.parquet import FileMetaData

_GROUP_BYTES = 100_000_000
_CONTENT_DEFINED_PAGES = {"min_chunk_size": 256 * 1024, "max_chunk_size": 1024 * 1024}
"""These two are what Hugging Face Datasets 5 writes."""


@dataclass(frozen=True)
class ParquetLayout:
    """The options of a Parquet writer that decide what reading a row costs."""

    codec: str = "none"
    dictionary: bool = False
    group_rows: int | None = None
    """By default, as many rows as take 100 MB."""
    content_defined_pages: bool = False

    @classmethod
    def of(cls, footer: "FileMetaData") -> "ParquetLayout":
        """Return the layout of a file's largest column."""
        group = footer.row_group(0)
        chunks = map(group.column, range(group.num_columns))
        largest = max(chunks, key=lambda chunk: chunk.total_uncompressed_size)
        codec = largest.compression.lower().removesuffix("_raw").removesuffix("_hadoop")
        return cls(
            codec="none" if codec == "uncompressed" else codec,
            dictionary=largest.has_dictionary_page,
            # The only group of a small file says nothing about the writer's limit.
            group_rows=group.num_rows if footer.num_row_groups > 1 else None,
            content_defined_pages=b"content_defined_chunking" in (footer.metadata or {}),
        )

    def writer_options(self) -> dict[str, Any]:
        import pyarrow as pa

        options: dict[str, Any] = {"compression": self.codec, "use_dictionary": self.dictionary}
        if self.content_defined_pages and int(pa.__version__.partition(".")[0]) >= 21:
            options["use_content_defined_chunking"] = _CONTENT_DEFINED_PAGES
            options["write_page_index"] = True
        return options

    def __str__(self) -> str:
        codec = "uncompressed" if self.codec == "none" else self.codec
        rows = f", {self.group_rows:,} rows a group" if self.group_rows else ""
        return codec + ", dictionary pages" * self.dictionary + rows


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrowWorkload(Workload):
    """A workload of the kind "arrow". A subclass implements `to_arrow` and `from_arrow`.

    Example:
        ```python
        paths = data.write_parquet(folder)
        batch = data.from_arrow(pyarrow.parquet.read_table(paths[0]).take(indices))
        ```
    """

    parquet: ParquetLayout | None = None
    """How the samples' Parquet files are written, if they came in Parquet."""
    parquet_root: str = ""
    """Where `save` put those files. A peer has another home folder, and so another cache."""

    @abstractmethod
    def to_arrow(self, indices: range) -> "pa.Table":
        """Return some samples as they are stored, before the recipe."""

    @abstractmethod
    def from_arrow(self, rows: "pa.Table | pa.RecordBatch") -> Any:
        """Apply the recipe to stored rows, and return them as a batch."""

    @cached_property
    def stored_bytes(self) -> int:
        """The size of the samples. A stand-in's `summary` has that of the real ones."""
        return sum(map(os.path.getsize, self.files().values()))

    def arrow_tables(self, shard: range) -> "Iterator[pa.Table]":
        """Yield the samples of a shard, a row group at a time."""
        usual = max(_GROUP_BYTES * len(self) // max(self.stored_bytes, 1), 1)
        rows = (self.parquet and self.parquet.group_rows) or usual
        return (self.to_arrow(shard[start : start + rows]) for start in range(0, len(shard), rows))

    def write_parquet(self, folder: Path) -> None:
        """Put a Parquet file for each shard into a folder.

        For samples that came in Parquet these are links, which do not count as a conversion.
        """
        if self.parquet and is_complete(saved := self._parquet_folder(self.parquet_root)):
            for path in saved.glob("*.parquet"):
                (folder / path.name).symlink_to(path)
        else:
            self._write_shards(folder)

    def save(self, path: Path) -> None:
        if self.parquet is None:
            return super().save(path)
        root = str(cache_folder("data"))
        if not is_complete(folder := self._parquet_folder(root)):
            with filling(folder):
                self._write_shards(folder)
        return Workload.save(replace(self, parquet_root=root), path)

    def _write_shards(self, folder: Path) -> None:
        from pyarrow.parquet import ParquetWriter

        schema = self.to_arrow(range(1)).schema
        options = (self.parquet or ParquetLayout()).writer_options()
        for number, shard in enumerate(self.shards()):
            with ParquetWriter(folder / f"{number:05}.parquet", schema, **options) as writer:
                for table in self.arrow_tables(shard):
                    writer.write_table(table, row_group_size=len(table))

    def _parquet_folder(self, root: str) -> Path:
        """Name the files by the subclass's fields, since a variant may keep the `summary`."""
        common = {each.name for each in fields(ArrowWorkload)}
        name = hashlib.sha256(ascii((self.parquet, self.shards())).encode())
        for key, value in self.state().items():
            if key not in common:
                is_array = isinstance(value, np.ndarray)
                name.update(value.tobytes() if is_array else ascii(value).encode())
        return Path(root, f"parquet-{name.hexdigest()[:16]}")
