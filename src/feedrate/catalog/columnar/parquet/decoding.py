"""Decodes some pages with pyarrow, by writing a footer that makes a whole file of them.

Every codec, encoding and logical type therefore means what it means to pyarrow.
"""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feedrate.catalog.columnar.parquet.footer import LeafChunk, SchemaNode
from feedrate.catalog.columnar.parquet.pages import PLAIN
from feedrate.catalog.columnar.parquet.thrift import (
    STRUCT,
    Encoded,
    binary,
    i32,
    i64,
    list_of,
    struct,
)

MAGIC = b"PAR1"


class LeafPages(NamedTuple):
    """Whole pages of one leaf, with the dictionary first if they need it."""

    chunk: LeafChunk
    parts: Sequence[bytes]
    values: int


def schema_fields(
    nodes: Sequence[SchemaNode], field: pa.Field, created_by: bytes
) -> dict[int, Encoded]:
    """Encode the fields of a footer whose only column is `field`.

    `nodes` is that column, or a struct and the only one of its children to keep.
    """
    elements = [struct({4: binary(b"schema"), 5: i32(1)})]
    elements += [struct({3: i32(n.repetition), 4: binary(n.name), 5: i32(1)}) for n in nodes[:-1]]
    elements += [(STRUCT, each.encoded) for each in nodes[-1].walk()]
    arrow_schema = base64.b64encode(pa.schema([field]).serialize().to_pybytes())
    pairs = [struct({1: binary(b"ARROW:schema"), 2: binary(arrow_schema)})]
    return {1: i32(1), 2: list_of(elements), 5: list_of(pairs), 6: binary(created_by)}


def decode_pages(schema: dict[int, Encoded], leaves: Sequence[LeafPages], rows: int) -> pa.Array:
    parts, chunks, start = [MAGIC], [], len(MAGIC)
    for leaf in leaves:
        size = sum(map(len, leaf.parts))
        meta = {
            1: i32(leaf.chunk.physical_type),
            2: list_of([i32(PLAIN)]),  # Readers go by each page's own header,
            3: list_of([binary(b"")]),  # and by the order of the leaves.
            4: i32(leaf.chunk.codec),
            5: i64(leaf.values),
            6: i64(size),
            7: i64(size),
            9: i64(start),
        }
        chunks.append(struct({2: i64(start), 3: struct(meta)}))
        parts += leaf.parts
        start += size
    group = struct({1: list_of(chunks), 2: i64(start), 3: i64(rows)})
    _, footer = struct({**schema, 3: i64(rows), 4: list_of([group])})
    file = b"".join([*parts, footer, len(footer).to_bytes(4, "little"), MAGIC])
    reader = pq.ParquetFile(
        pa.BufferReader(file), pre_buffer=False, page_checksum_verification=True
    )
    column = reader.read_row_group(0, use_threads=False).column(0)
    return column.chunk(0) if column.num_chunks == 1 else column
