"""Copies the pieces of a batch out of token files.

Files that fit in memory are mapped, which is the fastest. Others are read by range, on a disk as in
a store: mapping them would cost page tables for all that was ever read, and a page fault each time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.datasets.tokens.files import TokenFiles, read_exactly
from feedrate.datasets.tokens.mapping import MappedFile
from feedrate.errors import InputError
from feedrate.media.text.sequences import COUNT, FILE, PADDING, START, Pieces, token_copier
from feedrate.storage.local import LocalStorage
from feedrate.system.machine import describe_machine

_MOST_MAPPED_FILES = 64
_ALWAYS_MAPPED_BYTES = 1_000_000_000


class TokenReader:
    def __init__(self, tokens: TokenFiles) -> None:
        self._tokens, self._pad = tokens, tokens.end_token or 0
        self._mapped = [
            MappedFile(tokens.locate(each), each.size_bytes, each.dtype, each.offset)
            for each in (tokens.files if _suits_mapping(tokens) else ())
        ]
        highest = (tokens.vocabulary_size or 2**32) - 1
        self._allowed = (~highest if tokens.has_masks else 0), highest

    def read(self, pieces: Pieces, batch: NDArray[np.int64]) -> None:
        """Write the pieces into the batch, and check that they hold tokens."""
        if len(self._mapped) == 1:
            runs: Any = [(self._mapped[0].array(), 0, pieces)]
        elif self._mapped:
            files = set(pieces[:, FILE].tolist()) - {PADDING}
            runs = [(self._mapped[file].array(), file, pieces) for file in files]
        else:
            runs = [self._fetch(pieces)]
        for tokens, file, table in runs:
            lowest, highest = token_copier(tokens.dtype)(tokens, file, table, self._pad, batch)
            if lowest < self._allowed[0] or not 0 <= highest <= self._allowed[1]:
                raise self._bad_token_error(pieces)

    def _fetch(self, pieces: Pieces) -> tuple[NDArray[Any], int, Pieces]:
        """Return the pieces' tokens as if they were one file, with its number and its pieces."""
        files, real = self._tokens.files, pieces[:, FILE] != PADDING
        ranges = [files[file].byte_range(*span) for file, *span, _ in pieces[real].tolist()]
        content = b"".join(read_exactly(self._tokens.storage, ranges))
        joined, counts = pieces.copy(), pieces[real, COUNT]
        joined[real, FILE], joined[real, START] = 0, counts.cumsum() - counts
        return np.frombuffer(content, self._tokens.dtype), 0, joined

    def _bad_token_error(self, pieces: Pieces) -> InputError:
        tokens, (lowest, highest) = self._tokens, self._allowed
        for file, start, count, _ in pieces[pieces[:, FILE] != PADDING].tolist():
            first = int(tokens.starts[file]) + start
            for at, token in enumerate(tokens.read(first, first + count).tolist(), start):
                if not lowest <= token <= highest:
                    return InputError(
                        f"token {at:,} of {tokens.locate(tokens.files[file])} is {token:,}, which "
                        f"is not from 0 to {highest:,}. The file is damaged, or was not written as "
                        f"{tokens.dtype}{' by this tokenizer' * bool(tokens.vocabulary_size)}."
                    )
        return InputError(f"{tokens.name} has changed while it was read.")


def _suits_mapping(tokens: TokenFiles) -> bool:
    if not isinstance(tokens.storage, LocalStorage) or len(tokens.files) > _MOST_MAPPED_FILES:
        return False
    if (size := tokens.tokens * tokens.dtype.itemsize) <= _ALWAYS_MAPPED_BYTES:
        return True
    machine = describe_machine(with_gpus=False)
    return size <= machine.memory_bytes * machine.local_ranks / 2  # The ranks share the pages.
