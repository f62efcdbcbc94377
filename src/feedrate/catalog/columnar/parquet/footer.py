"""The parts of a Parquet footer that pyarrow does not show: the raw schema, and the page index."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedrate.catalog.columnar.base import Damaged
from feedrate.catalog.columnar.parquet.pages import (
    DICTIONARY_ENCODINGS,
    DICTIONARY_PAGE,
    PLAIN,
    RLE,
)
from feedrate.catalog.columnar.parquet.thrift import Struct, ThriftReader
from feedrate.catalog.texts import Integers

REQUIRED, OPTIONAL, REPEATED = range(3)
_SCHEMA, _ROW_GROUPS, _CREATED_BY = 2, 4, 6
_BIT_PACKED = 4  # Writers list it for levels that they do not write.
_PLAIN_ENCODINGS = {PLAIN, RLE, _BIT_PACKED, *DICTIONARY_ENCODINGS}
_ALL_PAGES = 2**31


@dataclass(frozen=True)
class SchemaNode:
    """An element of the schema."""

    name: bytes
    repetition: int
    encoded: bytes
    children: tuple["SchemaNode", ...]
    leaves: range
    """The numbers of the chunks that hold it in each row group."""

    def walk(self) -> Iterator["SchemaNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def child(self, name: str) -> "SchemaNode":
        return {each.name: each for each in self.children}[name.encode()]


class LeafChunk(NamedTuple):
    """One leaf of the schema in one row group."""

    start: int
    size: int
    physical_type: int
    codec: int
    values: int
    is_plain: int
    """Whether all values are written out in full, in their pages or in the dictionary."""
    dictionary_pages: int
    """At most this many data pages, which come first, refer to the dictionary."""
    index_start: int
    index_size: int


class Footer(NamedTuple):
    root: SchemaNode
    created_by: bytes
    chunks: Integers
    """The fields of a `LeafChunk`, for each row group and leaf."""

    def leaf(self, group: int, leaf: int) -> LeafChunk:
        return LeafChunk(*self.chunks[group, leaf].tolist())


def parse_footer(data: bytes) -> Footer:
    reader, groups, created_by, root = ThriftReader(data), [], b"", None
    for number, kind in reader.fields():
        if number == _SCHEMA:
            reader.list_header()
            root = _node(reader, 0)
        elif number == _ROW_GROUPS:
            count, _ = reader.list_header()
            groups = [[*map(_leaf_chunk, reader.struct()[1])] for _ in range(count)]
        else:
            value = reader.value(kind)
            created_by = value if number == _CREATED_BY else created_by
    if root is None:
        raise Damaged("its footer has no schema")
    return Footer(root, created_by, np.array(groups, np.int64))


def page_index_start(data: bytes) -> int | None:
    """Return where the pages' locations start. Writers put the first chunk's first."""
    reader = ThriftReader(data)
    for wanted in (_ROW_GROUPS, 1):  # The first row group, and then its first chunk.
        for number, kind in reader.fields():
            if number == wanted:
                break
            reader.value(kind)
        else:
            return None
        if not reader.list_header()[0]:
            return None
    return reader.struct().get(4)


def _node(reader: ThriftReader, first_leaf: int) -> SchemaNode:
    start = reader.position
    element = reader.struct()
    encoded, children, end = reader.data[start : reader.position], [], first_leaf
    for _ in range(element.get(5, 0)):
        children.append(_node(reader, end))
        end = children[-1].leaves.stop
    leaves = range(first_leaf, end + (not children and 1 in element))
    return SchemaNode(element[4], element.get(3, REQUIRED), encoded, tuple(children), leaves)


def _leaf_chunk(chunk: Struct) -> LeafChunk:
    if chunk.get(1) or 3 not in chunk:
        raise Damaged("its columns are encrypted, or lie in other files")
    meta = chunk[3]
    data_start, dictionary_start = meta[9], meta.get(11, 0)
    coded = [
        each[3]
        for each in meta.get(13, ())
        if each[1] != DICTIONARY_PAGE and each[2] in DICTIONARY_ENCODINGS
    ]
    return LeafChunk(
        start=dictionary_start if 0 < dictionary_start < data_start else data_start,
        size=meta[7],
        physical_type=meta[1],
        codec=meta[4],
        values=meta[5],
        is_plain=_PLAIN_ENCODINGS.issuperset(meta[2]),
        dictionary_pages=sum(coded) if meta.get(13) else _ALL_PAGES,
        index_start=chunk.get(4, 0),
        index_size=chunk.get(5, 0),
    )
