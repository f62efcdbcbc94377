"""What a medium has to know of each file before it decodes: a length, or where the frames lie.

Indexes are made once. A pack holds its own. Other sources' are saved beside the cached catalogs,
under each file's identity, so only a new or changed file is indexed again.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.columns import Lists, Numbers
from feedrate.catalog.texts import Integers
from feedrate.datasets.caching import sample_versions
from feedrate.datasets.reading import SampleReader
from feedrate.errors import DecodeError, InputError, Outage, RunError
from feedrate.media.mediums.base import Medium
from feedrate.report.progress import Progress
from feedrate.storage import bundle
from feedrate.storage.location import unpinned
from feedrate.system.own_folder import (
    cache_folder,
    cache_root,
    digest,
    mark_used,
    trim,
    write_atomically,
)
from feedrate.units import format_count

Identities = NDArray[np.uint64]

_UNKNOWN = -1
_THREADS, _FILES_AT_ONCE = 32, 1024  # The threads mostly wait, for a disk or a store.
_QUIET_SECONDS = 3
_VERSION = 1


class FileIndexes:
    """Each row's `Medium.index`, in flat arrays, so that forked workers copy none of it."""

    def __init__(self, reader: SampleReader, medium: Medium, rescan: bool = False) -> None:
        self._reader, self._medium, self._rescan = reader, medium, rescan
        catalog = reader.catalog
        source = unpinned(catalog.source or catalog.storage.locate(""))
        self._name = digest("indexes", source, catalog.kind, medium.name, medium.index_version)
        self._numbers = np.full(len(catalog), _UNKNOWN)
        """Each row's place in `_indexes`."""
        self._indexes = Lists.of_arrays([])
        if (packed := catalog.records) and packed.index_version == medium.index_version:
            self._numbers, self._indexes = packed.numbers, packed.indexes

    def __getitem__(self, row: int) -> Integers:
        """Return a row's index. One that is not built is made now, so a bad file raises here."""
        if (number := self._numbers[row]) == _UNKNOWN:
            return self._medium.index(self._reader.open(row))
        offsets = self._indexes.offsets
        return self._indexes.values[offsets[number] : offsets[number + 1]]

    def heads(self, rows: Integers, count: int) -> Integers:
        """Return the first numbers of each row's index, and zeros for one that is not built."""
        heads, is_built = np.zeros((len(rows), count), np.int64), self._numbers[rows] != _UNKNOWN
        starts = self._indexes.offsets[self._numbers[rows[is_built]]]
        heads[is_built] = self._indexes.values[starts[:, None] + np.arange(count)]
        return heads

    def build(self, rows: Sequence[int] | Integers) -> None:
        """Load or make the indexes of some rows, and save them. A bad file is left for its read."""
        rows = np.asarray(rows, np.int64)
        if (self._numbers[rows] != _UNKNOWN).all():
            return
        identities = sample_versions(self._reader.catalog).identities
        known, indexes = self._load()
        current = np.flatnonzero(np.isin(known, identities))
        known, indexes = known[current], indexes.take(current)
        missing = rows[~np.isin(identities[rows], known)]
        missing = missing[np.sort(np.unique(identities[missing], return_index=True)[1])]
        if parts := list(self._make(missing)):
            known = np.concatenate([known, *(identities[made] for made, _ in parts)])
            indexes = Lists.joined([indexes, *(more for _, more in parts)])
            self._save(known, indexes)
        if len(known):
            order = known.argsort()
            places = order.take(known.searchsorted(identities, sorter=order), mode="clip")
            self._indexes = indexes
            self._numbers = np.where(known[places] == identities, places, _UNKNOWN)

    def _make(self, rows: Integers) -> Iterator[tuple[Integers, Lists]]:
        """Yield the rows whose files are sound, and their indexes, some at a time."""
        started, pool = time.monotonic(), ThreadPoolExecutor(_THREADS)
        with Progress() as progress, contextlib.ExitStack() as stack:
            stack.callback(pool.shutdown, cancel_futures=True)
            for first in range(0, len(rows), _FILES_AT_ONCE):
                if (spent := time.monotonic() - started) > _QUIET_SECONDS:
                    what = f"Indexing {format_count(len(rows), self._medium.file_types.noun)}"
                    progress.update(what, spent / max(first, 1) * (len(rows) - first))
                some = rows[first : first + _FILES_AT_ONCE]
                made = list(pool.map(self._try, some.tolist()))
                if sound := [at for at, index in enumerate(made) if index is not None]:
                    yield some[sound], Lists.of_arrays([x for x in made if x is not None])

    def _try(self, row: int) -> Integers | None:
        file = None
        try:
            return self._medium.index(file := self._reader.open(row))
        except Outage as error:
            place = self._reader.catalog.locate(row)
            raise RunError(f"cannot read {place}: {error.strerror}.") from None
        except InputError:
            if file is not None:  # Such as a missing extra, where no file is at fault.
                raise
            return None
        except (DecodeError, OSError):
            return None

    def _load(self) -> tuple[Identities, Lists]:
        path = cache_root() / "catalogs" / self._name
        with contextlib.suppress(OSError, bundle.BundleError, KeyError):
            if not self._rescan:
                arrays = bundle.from_bytes(path.read_bytes(), _VERSION)[1]
                mark_used(path)
                return arrays["identities"], Lists(arrays["offsets"], Numbers(arrays["values"]))
        return np.empty(0, np.uint64), Lists.of_arrays([])

    def _save(self, identities: Identities, indexes: Lists) -> None:
        arrays = {"identities": identities, "offsets": indexes.offsets, "values": indexes.values}
        with contextlib.suppress(OSError, InputError):  # Saving only spares a later job the time.
            file = bundle.to_parts({}, arrays, _VERSION)
            write_atomically(cache_folder("catalogs") / self._name, file)
            trim("catalogs")
