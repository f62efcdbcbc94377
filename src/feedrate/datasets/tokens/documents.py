"""Finds where the documents in token files start: by each file's index, or by the end token."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedrate.datasets.tokens.building import CacheDir, cached_folder
from feedrate.datasets.tokens.files import TokenFiles, read_exactly
from feedrate.datasets.tokens.mapping import MappedFile
from feedrate.datasets.tokens.megatron import DocumentIndex
from feedrate.media.text.sequences import FILE, PADDING, Pieces
from feedrate.report.progress import Progress
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import unpinned
from feedrate.system.own_folder import digest

_CONCURRENT = 16
_AT_ONCE = 2**22  # Tokens, bytes, or entries of an index.


class Documents:
    def __init__(self, tokens: TokenFiles, cache_dir: CacheDir) -> None:
        self._tokens = tokens
        self._indexes = [each.index for each in tokens.files if tokens.uses_index and each.index]
        self._contents = [
            MappedFile(path, tokens.storage.stamp(index.key).size, np.dtype(np.uint8))
            for index, path in zip(self._indexes, self._local_paths(cache_dir), strict=True)
        ]
        self.end_token = -1 if tokens.uses_index or tokens.end_token is None else tokens.end_token
        """The token after which a document starts, or -1."""

    @property
    def are_known(self) -> bool:
        return bool(self._indexes) or self.end_token >= 0

    def flag_starts(self, pieces: Pieces, flags: NDArray[np.uint8]) -> None:
        """Flag the places in a batch at which an index says that a document starts."""
        for file in set(pieces[:, FILE].tolist()) - {PADDING} if self._indexes else ():
            self._indexes[file].flag_starts(self._contents[file].array(), file, pieces, flags)

    def bounds(self, file: int) -> Iterator[NDArray[np.int64]]:
        """Yield the bounds between a file's documents, in parts that overlap by one bound."""
        last, end = np.zeros(1, np.int64), self._tokens.files[file].tokens
        for starts in self._starts(file):
            bounds = np.concatenate([last, starts])
            if (wrong := np.flatnonzero((np.diff(bounds) < 0) | (starts > end))).size:
                why = f"a document starts at token {starts[wrong[0]]:,}, out of its turn"
                raise self._indexes[file].damaged(why)
            yield bounds
            last = bounds[-1:]
        yield np.append(last, end)

    def _starts(self, file: int) -> Iterator[NDArray[np.int64]]:
        if self._indexes:
            index = self._indexes[file]
            for first in range(0, index.documents, _AT_ONCE):
                yield index.starts(self._contents[file].array(), first, first + _AT_ONCE)
            return
        begin, end = self._tokens.starts[file : file + 2].tolist()
        for first in range(begin, end, _AT_ONCE):
            run = self._tokens.read(first, min(first + _AT_ONCE, end))
            run = np.where(run < 0, ~run, run) if self._tokens.has_masks else run
            yield np.flatnonzero(run == self.end_token) + (first - begin + 1)

    def _local_paths(self, cache_dir: CacheDir) -> list[str]:
        """Return the paths of the indexes. A search makes many small reads, so it needs a disk."""
        storage, indexes = self._tokens.storage, self._indexes
        if isinstance(storage, LocalStorage) or not indexes:
            return [index.name for index in indexes]
        name = digest(
            "indexes", [(unpinned(index.name), storage.stamp(index.key)) for index in indexes]
        )
        folder = cached_folder(cache_dir, name, partial(self._fetch, indexes))
        return [str(folder / f"{number}.idx") for number in range(len(indexes))]

    def _fetch(self, indexes: list[DocumentIndex], folder: Path) -> None:
        storage = self._tokens.storage
        with Progress() as progress:
            for number, index in enumerate(indexes):
                progress.update(f"Fetching {index.name} ({number + 1:,} of {len(indexes):,})")
                size = storage.stamp(index.key).size
                starts = range(0, size, _AT_ONCE)
                ranges = [(index.key, at, min(_AT_ONCE, size - at)) for at in starts]
                with open(folder / f"{number}.idx", "wb") as copy:
                    for first in range(0, len(ranges), _CONCURRENT):
                        copy.writelines(read_exactly(storage, ranges[first : first + _CONCURRENT]))
