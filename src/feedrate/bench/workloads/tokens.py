"""Sequences of tokens, as a language model is trained on."""

from collections.abc import Iterator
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
from feedrate.bench.workloads.base import WorkloadRequest

_LENGTH = 2048
_BATCH_SIZE = 32
_EPOCH_TOKENS = 1 << 26
_END_TOKEN = 50_256  # GPT-2's, which is also its largest.
_DOCUMENT_TOKENS = 600  # On average.


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenWorkload(ArrayWorkload):
    """Documents that are joined, and cut into sequences of one length.

    A batch is a dict whose `input_ids` are an int64 tensor of shape `(batch, length)`. That is what
    every library can deliver by itself, so none is asked for `labels` or `position_ids`.
    """

    name = "tokens"
    kinds = ("tokens", "arrays", "arrow", "dataset")
    option_names = selecting_options = ("length",)

    end_token: int | None
    """The token that ends a document, if it is known."""

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        length = request.options.get("length", _LENGTH)
        column = Column("input_ids", "uint16", "int64", (length,))
        count = epoch_length(request, [column], _EPOCH_TOKENS // length)
        return cls.of(
            _random_documents(count, column),
            [column],
            "Random tokens",
            count,
            recipe=f"sequences of {length:,} tokens, from {column.dtype} to int64",
            batch_size=request.batch_size or _BATCH_SIZE,
            end_token=_END_TOKEN,
        )

    def generated(self, count: int) -> Self:
        return self.with_rows(_random_documents(count, *self.columns), self.columns)

    @property
    def tokens_per_sample(self) -> int:
        return self.columns[0].shape[0]

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (8, 32, 128)


def _random_documents(count: int, column: Column) -> Iterator[Rows]:
    rng = np.random.default_rng(0)
    for piece in pieces_of(count, [column]):
        size = (piece.stop - piece.start) * column.shape[0]
        tokens = rng.integers(_END_TOKEN, size=size, dtype=np.uint16)
        tokens[rng.integers(size, size=size // _DOCUMENT_TOKENS)] = _END_TOKEN
        yield tokens.astype(column.dtype).view(row_type([column]))
