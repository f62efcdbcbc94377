"""Copies the pieces of a batch out of token files.

Files that fit in memory are mapped, which is the fastest. Others are read by range, on a disk as in
a store: mapping them would cost page tables for all that was ever read, and a page fault each time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog, ShardSpans
from feedrate.catalog.opening import log_notes
from feedrate.catalog.texts import Integers, Texts
from feedrate.datasets.caching import open_cache
from feedrate.datasets.tokens.building import CacheDir
from feedrate.datasets.tokens.fetching import SequenceFetcher
from feedrate.datasets.tokens.files import TokenFiles, read_exactly
from feedrate.datasets.tokens.mapping import MappedFile
from feedrate.datasets.tokens.packing import Packing
from feedrate.errors import InputError
from feedrate.media.text.sequences import COUNT, FILE, PADDING, PLACE, START, Pieces, token_copier
from feedrate.storage.base import ByteRange
from feedrate.storage.cache import SampleCache
from feedrate.storage.local import LocalStorage
from feedrate.storage.remote import RemoteStorage
from feedrate.system.machine import describe_machine

_MOST_MAPPED_FILES = 64
_ALWAYS_MAPPED_BYTES = 1_000_000_000
_MOST_CACHED = 20_000_000  # Sequences. The cache needs 16 bytes of memory for each.


class TokenReader:
    def __init__(
        self,
        tokens: TokenFiles,
        packing: Packing,
        cache_dir: CacheDir,
        cache_size: int | str | None,
    ) -> None:
        self._tokens, self._packing, self._pad = tokens, packing, tokens.end_token or 0
        self._mapped = [
            MappedFile(tokens.locate(each), each.size_bytes, each.dtype, each.offset)
            for each in (tokens.files if _suits_mapping(tokens) else ())
        ]
        highest = (tokens.vocabulary_size or 2**32) - 1
        self._allowed = (~highest if tokens.has_masks else 0), highest
        self.fetcher = None
        if isinstance(tokens.storage, RemoteStorage):
            is_asked = cache_dir is not None or cache_size is not None
            cache = self._open_cache(cache_dir, cache_size) if is_asked else None
            size = packing.length * tokens.dtype.itemsize
            self.fetcher = SequenceFetcher(tokens.storage, self._ranges_of, size, cache)

    def read(self, keys: Sequence[int], rows: Integers | None, batch: NDArray[np.int64]) -> Pieces:
        """Write sequences into a flattened batch, check their tokens, and return their pieces.

        They go to those `rows` of the batch, or else to its first.
        """
        pieces, length = self._packing.pieces(keys), self._packing.length
        if rows is not None:
            numbers, within = np.divmod(pieces[:, PLACE], length)
            pieces[:, PLACE] = rows[numbers] * length + within
        if len(self._mapped) == 1:
            runs: Any = [(self._mapped[0].array(), 0, pieces)]
        elif self._mapped:
            files = set(pieces[:, FILE].tolist()) - {PADDING}
            runs = [(self._mapped[file].array(), file, pieces) for file in files]
        else:
            runs = [self._read_as_one_file(keys, pieces)]
        for tokens, file, table in runs:
            lowest, highest = token_copier(tokens.dtype)(tokens, file, table, self._pad, batch)
            if lowest < self._allowed[0] or not 0 <= highest <= self._allowed[1]:
                raise self._bad_token_error(pieces)
        return pieces

    def _read_as_one_file(self, keys: Sequence[int], pieces: Pieces) -> tuple[Any, int, Pieces]:
        """Return the pieces' tokens one after another, and the pieces as they lie in those."""
        files, real = self._tokens.files, pieces[:, FILE] != PADDING
        if self.fetcher:
            content = self.fetcher.read(keys)
        else:
            ranges = [files[file].byte_range(*span) for file, *span, _ in pieces[real].tolist()]
            content = b"".join(read_exactly(self._tokens.storage, ranges))
        joined, counts = pieces.copy(), pieces[real, COUNT]
        joined[real, FILE], joined[real, START] = 0, counts.cumsum() - counts
        return np.frombuffer(content, self._tokens.dtype), 0, joined

    def _ranges_of(self, keys: Sequence[int]) -> list[list[ByteRange]]:
        ranges: list[list[ByteRange]] = [[] for _ in keys]
        for file, start, count, place in self._packing.pieces(keys).tolist():
            if file != PADDING:
                span = self._tokens.files[file].byte_range(start, count)
                ranges[place // self._packing.length].append(span)
        return ranges

    def _open_cache(self, cache_dir: CacheDir, cache_size: int | str | None) -> SampleCache | None:
        """Cache whole sequences. Any of the files may be in one, so all count in its name."""
        tokens, packing = self._tokens, self._packing
        if packing.sequences > _MOST_CACHED:
            log_notes(tokens.name, f"Not caching it, as it has over {_MOST_CACHED:,} sequences.")
            return None
        table = np.zeros((packing.sequences, 3), np.int64)
        table[:, 1], table[:, 2] = np.arange(len(table)), packing.length * tokens.dtype.itemsize
        spans, kind = ShardSpans((tokens.files[0].key,), table), (tokens.versions, packing.name)
        catalog = Catalog(tokens.storage, Texts.of(()), spans=spans, source=tokens.name, kind=kind)
        return open_cache(catalog, cache_dir, cache_size)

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
