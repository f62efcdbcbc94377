"""Rows of numbers in Parquet, as a model of tabular data or of embeddings is trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from feedrate.bench.workloads.arrays import (
    ArrayWorkload,
    Column,
    Rows,
    epoch_length,
    first_rows,
    pieces_of,
    row_type,
    sampling_notices,
)
from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.catalog.names import quoted
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.units import format_count

if TYPE_CHECKING:
    from feedrate.catalog.columnar.table import ColumnarTable

_BATCH_SIZE = 512
_EPOCH_ROWS = 65_536
_PYARROW_DEFAULTS = ParquetLayout("snappy", dictionary=True)
_GENERATED = (
    *(Column(f"measure_{number}", "float32", "float32") for number in range(8)),
    *(Column(f"category_{number}", "int64", "int64") for number in range(8)),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableWorkload(ArrayWorkload):
    """Columns of numbers, and of lists of one length. A batch is a dict with a tensor for each."""

    name = "table"
    kinds = ("parquet", "arrays", "arrow")

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        count = epoch_length(request, _GENERATED, _EPOCH_ROWS)
        return cls.of(
            _random_rows(count, _GENERATED),
            _GENERATED,
            "Random numbers in Parquet",
            count,
            recipe=_recipe(_GENERATED),
            batch_size=request.batch_size or _BATCH_SIZE,
            parquet=_PYARROW_DEFAULTS,
        )

    @classmethod
    def of_table(
        cls, table: "ColumnarTable", layout: ParquetLayout, request: WorkloadRequest
    ) -> Self:
        """Take the first rows of the user's table, in the columns that a tensor can hold."""
        candidates = list(filter(None, (_column(table, name) for name in table.features)))
        count = epoch_length(request, candidates, _EPOCH_ROWS, len(table)) if candidates else 0
        columns = [each for each in candidates if _is_whole(table, each, min(count, len(table)))]
        if not columns:
            raise InputError(
                f"{table.name} has no images, and no column of numbers without nulls. It has "
                f"{quoted(table.features)}. For text, pass --tokenizer and --column. For lists of "
                "tokens, pass --column."
            )
        notices = sampling_notices(count, len(table), "row")
        notices += [Notice("catalog", f"The epoch is stored as Parquet ({layout}).")]
        if others := table.features.keys() - {each.name for each in columns}:
            message = f"Left out {quoted(sorted(others))}, which a tensor cannot hold."
            notices += [Notice("catalog", message)]
        return cls.of(
            first_rows(partial(_read, table, columns), count, len(table), columns),
            columns,
            str(request.data).rstrip("/").rpartition("/")[2],
            len(table),
            notices,
            recipe=_recipe(columns),
            batch_size=request.batch_size or _BATCH_SIZE,
            parquet=layout,
        )

    def generated(self, count: int) -> Self:
        # A few narrow columns cannot tell many rows apart, so there is one more.
        name = "_" * max(len(each.name) for each in self.columns) + "row"
        columns = (*self.columns, Column(name, "int64", "int64"))
        return self.with_rows(_random_rows(count, columns), columns)

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (128, 512, 2048)


def _recipe(columns: Sequence[Column]) -> str:
    return f"{format_count(len(columns), 'column')} to tensors"


def _column(table: "ColumnarTable", name: str) -> Column | None:
    """Describe a column of numbers, or of lists of them, by its type and its first row."""
    from pyarrow import types

    kind, shape = table.type_of(name), tuple[int, ...]()
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        (first,) = _values(table, name, 0, 1)
        kind, shape = kind.value_type, (0 if first is None else len(first),)
    if 0 in shape or not (types.is_integer(kind) or types.is_floating(kind) or kind == "bool"):
        return None
    dtype = np.dtype(kind.to_pandas_dtype()).name
    return Column(name, dtype, dtype, shape)


def _is_whole(table: "ColumnarTable", column: Column, count: int) -> bool:
    """Whether the first rows of a column have no null, and lists of only one length."""
    for piece in pieces_of(count, [column]):
        values = _values(table, column.name, piece.start, piece.stop)
        if column.shape and any(row is None or len(row) != column.shape[0] for row in values):
            return False
        if np.asarray(values).dtype == object:
            return False
    return True


def _read(table: "ColumnarTable", columns: Sequence[Column], start: int, stop: int) -> Rows:
    rows = np.empty(stop - start, row_type(columns))
    for each in columns:
        rows[each.name] = np.asarray(_values(table, each.name, start, stop), each.dtype)
    return rows


def _values(table: "ColumnarTable", name: str, start: int, stop: int) -> Any:
    return table.take({name: table.feature(name)}, range(start, stop))[name]


def _random_rows(count: int, columns: Sequence[Column]) -> Iterator[Rows]:
    """The last column has the row's number."""
    rng = np.random.default_rng(0)
    for piece in pieces_of(count, columns):
        rows = np.empty(piece.stop - piece.start, row_type(columns))
        for each in columns:
            rows[each.name] = rng.uniform(0, 100, rows[each.name].shape)
        rows[columns[-1].name] = np.arange(piece.start, piece.stop)
        yield rows
