"""Sequences of tokens, as a language model is trained on."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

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
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.datasets.tokens.files import TokenFiles
from feedrate.datasets.tokens.locating import MANIFEST
from feedrate.datasets.tokens.opening import open_tokens
from feedrate.errors import InputError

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
    selecting_options = ("length", "tokenizer", "column", "dtype")
    option_names = (*selecting_options, "split")

    end_token: int | None
    """The token that ends a document, if it is known."""

    @classmethod
    def accepts(cls, data: str) -> bool:
        """CIFAR-10 comes in .bin files too, so one with no index takes `--dtype` or `--length`."""
        path = Path(data).expanduser()
        if path.is_dir():
            return (path / MANIFEST).is_file() or any(map(_is_indexed, path.glob("*.bin")))
        return super().accepts(data) or data.endswith((".npy", ".idx")) or _is_indexed(path)

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        options = dict(request.options)
        length = options.pop("length", _LENGTH)
        if request.data is None or super().accepts(request.data):
            dtype = options.pop("dtype", "uint16")
            if options:
                raise InputError(f"--{min(options)} needs DATA to apply to.")
            column = Column("input_ids", dtype, "int64", (length,))
            available = count = epoch_length(request, [column], _EPOCH_TOKENS // length)
            title, pieces = "Random tokens", _random_documents(count, column)
            end: int | None = _end_token_for(column)
        else:
            files = open_tokens(request.data, **options)
            if not (available := files.tokens // length):
                raise InputError(
                    f"{files.name} has {files.tokens:,} tokens, which is less than one sequence. "
                    "Lower --length."
                )
            column = Column("input_ids", files.dtype.name, "int64", (length,))
            count = epoch_length(request, [column], _EPOCH_TOKENS // length, available)
            pieces = first_rows(partial(_read, files, column), count, available, [column])
            title, end = files.name.rstrip("/").rpartition("/")[2], files.end_token
        return cls.of(
            pieces,
            [column],
            title,
            available,
            sampling_notices(count, available, "sequence"),
            recipe=f"sequences of {length:,} tokens, from {column.dtype} to int64",
            batch_size=request.batch_size or _BATCH_SIZE,
            end_token=end,
        )

    def generated(self, count: int) -> Self:
        data = self.with_rows(_random_documents(count, *self.columns), self.columns)
        return replace(data, end_token=_end_token_for(*self.columns))

    @property
    def tokens_per_sample(self) -> int:
        return self.columns[0].shape[0]

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (8, 32, 128)


def _is_indexed(path: Path) -> bool:
    """Whether a path is one of Megatron's .bin files, or their prefix."""
    return os.path.isfile(f"{str(path).removesuffix('.bin')}.idx")


def _read(files: TokenFiles, column: Column, start: int, stop: int) -> Rows:
    tokens = files.read(start * column.shape[0], stop * column.shape[0])
    if files.has_masks:
        tokens = np.maximum(tokens, ~tokens)
    return tokens.view(row_type([column]))


def _end_token_for(column: Column) -> int:
    return min(_END_TOKEN, int(np.iinfo(column.dtype).max))


def _random_documents(count: int, column: Column) -> Iterator[Rows]:
    rng, end = np.random.default_rng(0), _end_token_for(column)
    for piece in pieces_of(count, [column]):
        size = (piece.stop - piece.start) * column.shape[0]
        tokens = rng.integers(end, size=size, dtype=np.uint16)
        tokens[rng.integers(size, size=size // _DOCUMENT_TOKENS)] = end
        yield tokens.astype(column.dtype).view(row_type([column]))
