"""Says which pieces of the token files make up each sequence. See `media.text.sequences`."""

import json
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numba import types

from feedrate.catalog.texts import Integers
from feedrate.datasets.tokens.building import CacheDir, cached_folder
from feedrate.datasets.tokens.documents import Documents
from feedrate.datasets.tokens.files import TokenFiles
from feedrate.datasets.tokens.mapping import MappedFile
from feedrate.errors import InputError
from feedrate.media.jit import Kernel, helper, kernel
from feedrate.media.text.fitting import fit_documents
from feedrate.media.text.sequences import COUNT, FILE, NUMBERS, PADDING, PLACE, START, Pieces
from feedrate.report.progress import Progress
from feedrate.system.own_folder import digest

_NEW_TABLE = types.int64[:, ::1]
_PLAN_VERSION = 1
_WINDOW = 2**18
"""How many documents are packed together. A change would change every sequence."""


class Packing:
    name: str
    """With the files, it decides what each sequence is."""
    length: int
    sequences: int
    split_documents = 0

    def pieces(self, rows: Sequence[int]) -> Pieces:
        """Return the pieces of a batch of those sequences, or raise IndexError."""
        raise NotImplementedError


class Concatenated(Packing):
    """Cuts the run of all tokens into sequences. Only the last is padded."""

    def __init__(self, tokens: TokenFiles, length: int) -> None:
        self._starts, self.length = tokens.starts, length
        self.name = f"concat {length}"
        self.sequences = -(-tokens.tokens // length)

    def pieces(self, rows: Sequence[int]) -> Pieces:
        return _pieces(_cut_run, len(rows) + 2, rows, self.length, self._starts)


class Fitted(Packing):
    """Keeps each document whole where it fits. The plan is made once, and kept in the cache.

    A plan is two files of int64: the file, start and count of every piece, and the number of
    pieces before each sequence. Neighbouring documents of one sequence are one piece.
    """

    def __init__(
        self, tokens: TokenFiles, length: int, documents: Documents, cache_dir: CacheDir
    ) -> None:
        if not documents.are_known:
            raise InputError(
                f'packing="fit" needs to know where the documents in {tokens.name} end. Pass '
                "end_token=, or the tokenizer."
            )
        self.name = digest("fit", _PLAN_VERSION, tokens.versions, documents.end_token, length)
        folder = cached_folder(
            cache_dir, self.name, partial(_write_plan, tokens, length, documents)
        )
        plan = _PlanSizes(**json.loads((folder / "sizes.json").read_text()))
        self.length, self.sequences = length, plan.sequences
        self.split_documents = plan.split_documents
        numbers = np.dtype(np.int64)
        self._pieces = MappedFile(str(folder / "pieces"), 24 * plan.pieces, numbers)
        self._firsts = MappedFile(str(folder / "sequences"), 8 * (plan.sequences + 1), numbers)

    def pieces(self, rows: Sequence[int]) -> Pieces:
        plan = self._firsts.array(), self._pieces.array()
        return _pieces(_look_up, 8 * len(rows), rows, self.length, *plan)


@helper(inline="always")
def _add(pieces: Any, count: int, file: int, start: int, size: int, place: int) -> int:
    """Write a piece if the table has room for it, and count it either way."""
    if count < len(pieces):
        pieces[count, FILE], pieces[count, START] = file, start
        pieces[count, COUNT], pieces[count, PLACE] = size, place
    return count + 1


@kernel((_NEW_TABLE, NUMBERS, types.int64, NUMBERS))
def _cut_run(pieces: Any, rows: Any, length: int, starts: Any) -> int:
    count, files = 0, len(starts) - 1
    last = (starts[files] - 1) // length
    for number in range(len(rows)):
        if not 0 <= rows[number] <= last:
            raise IndexError("there is no such sequence.")
        first, file, beyond = rows[number] * length, 0, files
        while beyond - file > 1:
            middle = (file + beyond) // 2
            file, beyond = (middle, beyond) if starts[middle] <= first else (file, middle)
        done = 0
        while done < length and file < files:
            size = min(length - done, starts[file + 1] - first - done)
            start = first + done - starts[file]
            count = _add(pieces, count, file, start, size, number * length + done)
            file, done = file + 1, done + size
        if done < length:
            count = _add(pieces, count, PADDING, 0, length - done, number * length + done)
    return count


@kernel((_NEW_TABLE, NUMBERS, types.int64, NUMBERS, NUMBERS), boundscheck=True)
def _look_up(pieces: Any, rows: Any, length: int, firsts: Any, planned: Any) -> int:
    count = 0
    for number in range(len(rows)):
        if not 0 <= rows[number] < len(firsts) - 1:
            raise IndexError("there is no such sequence.")
        done = 0
        for at in range(3 * firsts[rows[number]], 3 * firsts[rows[number] + 1], 3):
            file, start, size = planned[at + FILE], planned[at + START], planned[at + COUNT]
            count = _add(pieces, count, file, start, size, number * length + done)
            done += size
        if done < length:
            count = _add(pieces, count, PADDING, 0, length - done, number * length + done)
    return count


def _pieces(write: Kernel, room: int, rows: Sequence[int], *layout: Any) -> Pieces:
    """Call a kernel that writes pieces, and call it again if they need more room than that."""
    pieces = np.empty((room, 4), np.int64)
    count = write(pieces, np.frombuffer(array("q", rows), np.int64), *layout)
    return pieces[:count] if count <= room else _pieces(write, count, rows, *layout)


@dataclass
class _PlanSizes:
    sequences: int = 0
    pieces: int = 0
    split_documents: int = 0


def _write_plan(tokens: TokenFiles, length: int, documents: Documents, folder: Path) -> None:
    sizes, reported = _PlanSizes(), time.monotonic()
    with (
        open(folder / "pieces", "wb") as pieces,
        open(folder / "sequences", "wb") as sequences,
        Progress() as progress,
    ):
        sequences.write(bytes(8))
        for window in _windows(_parts(tokens, length, documents, sizes)):
            _write_window(window, length, sizes, pieces, sequences)
            if time.monotonic() > reported + 1:
                done, reported = (
                    tokens.starts[window[-1, FILE]] + window[-1, START],
                    time.monotonic(),
                )
                progress.update(f"Fitted {done * 100 // tokens.tokens}% of {tokens.name}")
    (folder / "sizes.json").write_text(json.dumps(asdict(sizes)))


def _parts(
    tokens: TokenFiles, length: int, documents: Documents, sizes: _PlanSizes
) -> Iterator[Integers]:
    """Yield the file, start and count of each document, or of each part of one that is too long."""
    for file in range(len(tokens.files)):
        for bounds in documents.bounds(file):
            parts = -(-np.diff(bounds) // length)
            sizes.split_documents += int((parts > 1).sum())
            within = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
            starts = np.repeat(bounds[:-1], parts) + within * length
            counts = np.minimum(np.repeat(bounds[1:], parts) - starts, length)
            yield np.column_stack([np.full_like(starts, file), starts, counts])


def _windows(tables: Iterator[Integers]) -> Iterator[Integers]:
    """Regroup rows so that the plan does not depend on how they were found."""
    held, count = [], 0
    for table in tables:
        held.append(table)
        if (count := count + len(table)) >= _WINDOW:
            joined, count = np.concatenate(held), count % _WINDOW
            yield from joined[: len(joined) - count].reshape(-1, _WINDOW, 3)
            held = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(held)


def _write_window(
    window: Integers, length: int, sizes: _PlanSizes, pieces: BinaryIO, sequences: BinaryIO
) -> None:
    order, ends = fit_documents(np.ascontiguousarray(window[:, COUNT]), length)
    files, starts, counts = window[order].T
    is_first = np.append(True, (np.diff(files) != 0) | (starts[1:] != (starts + counts)[:-1]))
    is_first[ends[:-1]] = True
    firsts = np.flatnonzero(is_first)
    merged = np.column_stack([files[firsts], starts[firsts], np.add.reduceat(counts, firsts)])
    pieces.write(merged.tobytes())
    sequences.write((sizes.pieces + firsts.searchsorted(ends)).tobytes())
    sizes.pieces, sizes.sequences = sizes.pieces + len(merged), sizes.sequences + len(ends)
