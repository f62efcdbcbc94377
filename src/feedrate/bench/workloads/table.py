"""Rows of numbers in Parquet, as a model of tabular data or of embeddings is trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feedrate.bench.workloads.arrays import (
    ArrayWorkload,
    Column,
    Rows,
    epoch_length,
    pieces_of,
    row_type,
)
from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.units import format_count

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
            recipe=f"{format_count(len(_GENERATED), 'column')} to tensors",
            batch_size=request.batch_size or _BATCH_SIZE,
            parquet=_PYARROW_DEFAULTS,
        )

    def generated(self, count: int) -> Self:
        # A few narrow columns cannot tell many rows apart, so there is one more.
        name = "_" * max(len(each.name) for each in self.columns) + "row"
        columns = (*self.columns, Column(name, "int64", "int64"))
        return self.with_rows(_random_rows(count, columns), columns)

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (128, 512, 2048)


def _random_rows(count: int, columns: Sequence[Column]) -> Iterator[Rows]:
    """The last column has the row's number."""
    rng = np.random.default_rng(0)
    for piece in pieces_of(count, columns):
        rows = np.empty(piece.stop - piece.start, row_type(columns))
        for each in columns:
            rows[each.name] = rng.uniform(0, 100, rows[each.name].shape)
        rows[columns[-1].name] = np.arange(piece.start, piece.stop)
        yield rows
