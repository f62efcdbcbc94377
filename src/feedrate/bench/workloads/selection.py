"""Chooses an epoch's files from a catalog, and makes them plain files that any library can read."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.workloads.base import DataSummary, WorkloadRequest
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.skipping import MAX_SKIPPED_SHARE, allowed_skips
from feedrate.catalog.texts import Integers, Texts
from feedrate.datasets.reading import SampleReader
from feedrate.errors import DecodeError, InputError, Outage, RunError
from feedrate.notices import Notice
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import is_url
from feedrate.system.own_folder import cache_folder, filling, is_complete
from feedrate.units import format_bytes, format_count

DEFAULT_BYTES = 2_000_000_000
"""However large the files, a default epoch stays below this. No one file may be larger."""

Inspect = Callable[[int, bytes], NDArray[Any]]
"""Given a row and its file, returns what the workload has to know of it, such as its target."""


class UnsuitableError(Exception):
    """A file is sound, but the recipe cannot take it. The message is like "longer than 60 s"."""


@dataclass(frozen=True)
class ChosenFiles:
    """The files of an epoch. If there are too few, they repeat in their order."""

    storage: LocalStorage
    keys: Texts
    facts: list[NDArray[Any]]
    """What `inspect` returned for each distinct file."""
    summary: DataSummary


def title_of(data: str, catalog: Catalog) -> str:
    """Return what a report calls `DATA`."""
    place = catalog.source if is_url(data) else Path(data).expanduser().absolute().name
    return place.rstrip("/").rpartition("/")[2]


def choose_files(
    catalog: Catalog,
    request: WorkloadRequest,
    inspect: Inspect,
    *,
    title: str,
    noun: str,
    default_samples: int,
    notices: Sequence[Notice] = (),
) -> ChosenFiles:
    """Choose an epoch's files with a fixed seed.

    They come in random order, which libraries that read shards in sequence expect. Each is
    inspected once, so that a bad file is named here, and does not hang or fail each library in its
    own way.
    """
    samples = request.samples
    wanted = default_samples if samples is None else samples
    order = np.random.default_rng(0).permutation(len(catalog))[: int(min(wanted, len(catalog)))]
    content, reader = hashlib.sha256(), SampleReader(catalog)
    good: list[int] = []
    facts: list[NDArray[Any]] = []
    sizes: list[int] = []
    problems: list[str] = []
    unsuitable: Counter[str] = Counter()
    total = 0
    for index in reader.with_read_ahead(order.tolist()):
        if samples is None and total > DEFAULT_BYTES:
            break
        try:
            file, found = _inspected(reader, index, inspect)
        except UnsuitableError as reason:
            unsuitable[str(reason)] += 1
        except InputError as problem:
            problems.append(str(problem))
            _check_skips(problems, len(order), skip_bad=request.skip_bad)
        else:
            content.update(hashlib.sha256(file).digest() + found.tobytes())
            good.append(index)
            facts.append(found)
            sizes.append(len(file))
            total += len(file)

    left_out = [f"{format_count(count, noun)} {why}" for why, count in unsuitable.items()]
    if not good:
        raise InputError(f"nothing in {title} can be ranked: {'; '.join(left_out + problems)}.")
    notices = [*(Notice("catalog", note) for note in catalog.notes), *notices]
    notices += [Notice("catalog", f"Left out {each}.") for each in left_out]
    if problems:
        skipped = format_count(len(problems), "bad sample")
        notices.append(Notice("skipped", f"Skipped {skipped}. The first: {problems[0]}"))
    count = len(good)
    if len(good) + len(problems) + unsuitable.total() < len(catalog):
        message = f"Sampled {count:,} of {len(catalog):,} {noun}s ({format_bytes(total)})."
        notices.append(Notice("sampled", message, "--samples takes more, or `all`."))
    elif request.repeat:
        fitting = count * (DEFAULT_BYTES // total)
        unsaid = samples in (None, math.inf)
        count = max(count, min(default_samples, fitting) if unsaid else int(wanted))
        if count > len(good):
            message = f"Repeated {format_count(len(good), noun)} to make an epoch of {count:,}."
            notices.append(Notice("repeated", message))

    content.update(str(count).encode())
    digest = content.hexdigest()[:16]
    chosen: Integers = np.resize(np.array(good, np.int64), count)
    summary = DataSummary(
        title, digest, int(np.resize(sizes, count).sum()), len(catalog), tuple(notices)
    )
    return ChosenFiles(*_as_files(catalog.take(chosen), digest), facts, summary)


def _inspected(reader: SampleReader, index: int, inspect: Inspect) -> tuple[bytes, NDArray[Any]]:
    key = (catalog := reader.catalog).keys[index]
    size = catalog.spans.of(index)[2] if catalog.spans else catalog.storage.size(key)
    if size is None:
        raise InputError(f"cannot read sample {index} ({key}): it is not a file, or a broken link.")
    if size > DEFAULT_BYTES:
        raise UnsuitableError(f"larger than {format_bytes(DEFAULT_BYTES)}")
    try:
        return (file := reader.file(index)), inspect(index, file)
    except Outage as error:
        raise RunError(f"cannot read {catalog.locate(index)}: {error.strerror}.") from None
    except OSError as error:
        raise InputError(f"cannot read sample {index} ({key}): {error.strerror}.") from None
    except DecodeError as cause:
        raise InputError(f"cannot decode sample {index} ({key}): {cause}.") from None


def _check_skips(problems: list[str], count: int, *, skip_bad: bool) -> None:
    if not skip_bad:
        raise InputError(f"{problems[0]}\nReplace the file, or pass --skip-bad.")
    if len(problems) > allowed_skips(count):
        raise InputError(
            f"more than {MAX_SKIPPED_SHARE:.0%} of the samples are bad, which is too many to skip. "
            f"The first: {problems[0]}"
        )


def _as_files(catalog: Catalog, content: str) -> tuple[LocalStorage, Texts]:
    """Return the samples as plain local files, copying those in archives or in a store."""
    if not catalog.spans and isinstance(catalog.storage, LocalStorage):
        return catalog.storage, catalog.keys
    folder = cache_folder("data") / f"unpacked-{content}"
    keys = [f"{index}{PurePosixPath(key).suffix}" for index, key in enumerate(catalog.keys)]
    if not is_complete(folder):
        with filling(folder):
            reader = SampleReader(catalog)
            for index in reader.with_read_ahead(range(len(keys))):
                (folder / keys[index]).write_bytes(reader.file(index))
    return LocalStorage(str(folder)), Texts.of(keys)
