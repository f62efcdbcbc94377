"""Fills a cache ahead of training."""

import time
from collections.abc import Callable

import numpy as np

from feedrate.catalog.texts import Integers
from feedrate.datasets.base import CatalogDataset
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError, RunError
from feedrate.units import format_count

_REFUSALS = 32  # Stop after so many in a row: a large sample may not fit where others do.


def warm(dataset: CatalogDataset, report: Callable[[str], None]) -> int:
    """Fetch a dataset's samples into its cache, and return how many are then in it."""
    readers = filter(None, (dataset._reader, dataset._mask_reader))
    return min(_warm(reader, dataset._rows, report) for reader in readers)


def _warm(reader: SampleReader, rows: Integers, report: Callable[[str], None]) -> int:
    if (cache := reader.cache) is None:
        raise InputError("the cache has no room. Raise its size, or clear it.")
    # A job may use a part of the samples, so they are not taken from the front.
    missing = np.random.default_rng(0).permutation(np.setdiff1d(rows, cache.cached_rows()))
    refused, reported = 0, time.monotonic()
    for count, row in enumerate(reader.with_read_ahead(missing.tolist())):
        try:
            (sample,) = reader.read([row])
        except OSError as error:
            raise RunError(f"cannot read {reader.catalog.locate(row)}: {error.strerror}.") from None
        refused = 0 if cache.put({row: sample}) else refused + 1
        if refused == _REFUSALS:
            break
        if time.monotonic() > reported + 1:
            report(f"Fetched {count:,} of {format_count(len(missing), 'sample')}")
            reported = time.monotonic()
    return len(np.intersect1d(rows, cache.cached_rows()))
