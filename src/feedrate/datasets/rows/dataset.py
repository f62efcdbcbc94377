"""`feedrate.Dataset`."""

import contextlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import default_collate

from feedrate.catalog.filtering import Where
from feedrate.catalog.names import LABEL_COLUMNS, named, quoted
from feedrate.catalog.opening import Location, log_notes
from feedrate.catalog.request import Request
from feedrate.catalog.rows import Feature, StoredFile, as_list, read_stored
from feedrate.datasets.base import (
    GetItems,
    check_callable,
    unless_forwarded,
)
from feedrate.datasets.rows.columns import (
    MEDIUMS,
    checked_media,
    column_names,
    features_in_use,
    medium_of,
)
from feedrate.datasets.rows.filtering import select_rows
from feedrate.datasets.rows.opening import Opener
from feedrate.datasets.samplers import BlockShuffle
from feedrate.errors import InputError, redact
from feedrate.media.mediums.base import MediaFile, Transform
from feedrate.protocols.batch_source import BatchSource
from feedrate.protocols.joining import Allocate
from feedrate.protocols.tracked_keys import tracked_like
from feedrate.report.text import printable
from feedrate.storage.location import StorageOptions
from feedrate.storage.traffic import Traffic
from feedrate.units import format_count, parse_bytes

_DTYPES = {"b": torch.bool, "i": torch.int64, "u": torch.int64, "f": torch.float64}


class Dataset(data.Dataset[Any], BatchSource):
    """A dataset of dicts, with a key for each column. Any row can be read at once, in place.

    An image is a Pillow image that is decoded only as far as it is looked at. A recording has
    `read()`, and a video `frames()`. Any other file is a `MediaFile`, with its `bytes` and `path`.

    Args:
        source: Parquet, Arrow, JSON Lines or CSV: a file, a pattern such as `train-*.parquet`, a
            folder or a Hugging Face repository. Or any source that `ImageDataset` takes. It may be
            a path, or an s3://, gs://, az://, https:// or hf:// URL.
        transform: A function that gets each row's dict, and returns the sample. Or a dict with a
            function for some of the columns, where that of an image gets it in RGB, and is fused.
        columns: The columns to read. By default, all are.
        where: The rows to keep: `{"language": ["en", "de"]}`, or a predicate on a row. It reads
            only the columns that it looks at, which may not be media.
        split: The split to read. By default it is "train", where there are several.
        config: The configuration to read, in a repository that has several.
        media: The medium of some columns of bytes or paths, as in `{"jpg": "image"}`. None leaves
            a column as it is stored.
        exif_transpose: Whether to turn each image as its EXIF orientation says. By default that is
            done for Hugging Face's image columns, as `datasets` does, and for no others.
        path_column: The manifest's column, or the shards' field, that has the files.
        file_root: The folder in which a manifest's paths start.
        buffer_size: The most that each process keeps of decoded pages, "512MB" by default.
        cache_dir: A folder to keep what is read in, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: An object store's options, such as `{"endpoint_url": ..., "profile": ...}`.
        rescan: Whether to list the source again, even if it looks unchanged.

    Attributes:
        features: For each column in use, its `medium` and the names of its `classes`, if any.
        classes: The class names of the label column, in the order of their numbers.

    Example:
        ```python
        rows = feedrate.Dataset("flowers", {"image": transform}, columns=["image", "label"])
        for batch in feedrate.DataLoader(rows, 64, shuffle=True):
            images, labels = batch["image"], batch["label"]
        ```
    """

    constant_attributes = frozenset({"_source", "_rows", "_columns"})

    def __init__(
        self,
        source: Location,
        transform: Transform | Mapping[str, Transform] | None = None,
        columns: str | Iterable[str] | None = None,
        where: Where | None = None,
        *,
        split: str | None = None,
        config: str | None = None,
        media: Mapping[str, str | None] | None = None,
        exif_transpose: bool | None = None,
        path_column: str | None = None,
        file_root: Location | None = None,
        buffer_size: int | str | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        rescan: bool = False,
    ) -> None:
        if not (isinstance(source, str | os.PathLike) and os.fspath(source)):
            raise InputError(f"source must be the path of a folder or a file: {source!r:.80}")
        names, media = column_names(columns), checked_media(media)
        opener = Opener(
            Request.of(
                {
                    "split": split,
                    "config": config,
                    "path_column": path_column,
                    "file_root": file_root,
                }
            ),
            {name: each.suffixes for name, each in MEDIUMS.items()},
            names,
            [name for name, medium in media.items() if medium is None],
            storage_options,
            cache_dir,
            cache_size,
            None if buffer_size is None else parse_bytes(buffer_size, "buffer_size"),
            rescan,
        )
        self._source, chosen_split = opener.open(os.fspath(source))
        self._split = chosen_split or split
        self._columns = features_in_use(self._source, names, media, exif_transpose)
        self._rows = select_rows(self._source, where, None if chosen_split else split)
        """The rows in use. For all it is None, so that a large table opens without an array."""
        self.samples_ahead = self._source.samples_ahead(self._columns)
        self.transform = transform
        self._prepare()
        log_notes(self._name, *self._source.notes)

    @property
    def features(self) -> dict[str, Feature]:
        return dict(self._columns)

    @property
    def classes(self) -> list[str]:
        found = {n: c for n, f in self._source.features.items() if (c := (f.item or f).classes)}
        labels = named(found, LABEL_COLUMNS) or list(found)
        return list(found[labels[0]]) if len(labels) == 1 else []

    @property
    def traffic(self) -> Traffic | None:
        """What the dataset and its workers have fetched so far, or None for an uncached disk."""
        return self._source.counters.read() if self._source.counters else None

    def __len__(self) -> int:
        return len(self._source if self._rows is None else self._rows)

    def __repr__(self) -> str:
        split = f", split {self._split!r}" if self._split else ""
        columns = ", ".join(name + _described(each) for name, each in self._columns.items())
        title = f"{type(self).__name__}: {format_count(len(self), 'row')}, from {self._name!r}"
        return f"{title}{split}\n  columns: {printable(columns)}"

    def __getitem__(self, index: int) -> Any:
        (sample,) = self._samples([index])
        return sample

    @property
    def __getitems__(self) -> GetItems | None:
        """The function with which a loader reads a batch, a column at a time."""
        is_own = type(self).__getitem__ is Dataset.__getitem__
        return unless_forwarded(self._samples) if is_own else None

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Gather numbers, and transform images, straight into a batch. See `BatchSource`."""
        return self._fill(keys, allocate, compact=False)

    def fill_compact(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Leave images as uint8, if all the steps on floats are fused. See `BatchSource`."""
        return self._fill(keys, allocate, compact=True)

    def _fill(self, keys: Sequence[int], allocate: Allocate, compact: bool) -> Any:
        transforms = {} if self.transform is None else self.transform
        # With several transforms, going by columns would reorder their random draws.
        if not isinstance(transforms, Mapping) or len(transforms) > 1:
            return None
        rows, batch = self._rows_of(keys[:]), {}
        for name, values in self._source.take(self._columns, rows).items():
            feature, transform = self._columns[name], transforms.get(name)
            if feature.medium and transform is not None:
                cells = zip(values, rows, strict=True)
                files = tracked_like(keys, [self._file(name, *cell) for cell in cells])
                medium = medium_of(feature)
                fill = medium.fill_compact if compact else medium.fill_batch
                batch[name] = fill(files, feature.options, transform, allocate)
            elif isinstance(values, np.ndarray) and transform is None and values.dtype != np.uint64:
                batch[name] = allocate((len(rows),), _DTYPES[values.dtype.kind])
                batch[name].numpy()[:] = values
            elif transform is None and not feature.has_media:
                batch[name] = default_collate(as_list(values))
            if batch.get(name) is None:
                cells = zip(as_list(values), rows, strict=True)
                batch[name] = default_collate([self._cell(name, *c, transform) for c in cells])
        return batch

    def read_ahead(self, keys: Sequence[int]) -> None:
        """Start to fetch those rows, if they are in an object store. See `BatchSource`."""
        with contextlib.suppress(IndexError, TypeError):  # A subclass may have keys of its own.
            self._source.read_ahead(self._columns, self._rows_of(keys))

    def sample_path(self, key: int) -> str:
        """Return a row's file, and its place in that file."""
        return self._source.place(*self._rows_of([key]))

    def block_shuffle(
        self, block_size: int | None = None, *, seed: int = 0, window: int = 4
    ) -> BlockShuffle:
        """Return a sampler whose order is cheaper to read than a full shuffle, and less random.

        It shuffles blocks of neighbours, each of which is one request. In Parquet and Arrow it
        mixes a few row groups at a time, so that each is fetched and decoded once. It gives each
        rank its own share.

        Args:
            block_size: The number of neighbours in a block. By default it is 16, or 1 in row groups
                without media.
            seed: The seed of the order, which must be the same on all ranks.
            window: The number of row groups that are mixed. `buffer_size` should hold them.

        Example:
            ```python
            rows = feedrate.Dataset("reviews.parquet")
            loader = feedrate.DataLoader(rows, 64, sampler=rows.block_shuffle())
            ```
        """
        rows = np.arange(len(self)) if self._rows is None else self._rows
        groups = self._source.groups(rows)
        if block_size is None:
            has_media = any(each.has_media for each in self._columns.values())
            block_size = 16 if groups is None or has_media else 1
        return BlockShuffle(self._source.stored_order(rows), block_size, seed, groups, window)

    @property
    def _name(self) -> str:
        return redact(self._source.name)

    def _prepare(self) -> None:
        transforms = self.transform if isinstance(self.transform, Mapping) else {}
        if not isinstance(self.transform, Mapping):
            check_callable(transform=self.transform)
        for name in transforms.keys() - self._columns.keys():
            raise InputError(
                f"transform has a function for {name!r}, but the columns in use are "
                f"{quoted(self._columns)}."
            )
        for name, feature in self._columns.items():
            if feature.medium != "image":
                check_callable(**{f"transform[{name!r}]": transforms.get(name)})
            if feature.medium:
                medium_of(feature).prepare(transforms.get(name))

    def _rows_of(self, indices: Iterable[int]) -> list[int]:
        rows, count = list(map(operator.index, indices)), len(self)
        if rows and not 0 <= min(rows) <= max(rows) < count:
            for index in (each for each in rows if not -count <= each < count):
                raise IndexError(f"there is no row {index} among {count:,}.")
            rows = [index % count for index in rows]
        return rows if self._rows is None else list(self._rows[rows].tolist())

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        if not (rows := self._rows_of(indices)):
            return []
        columns = {n: as_list(v) for n, v in self._source.take(self._columns, rows).items()}
        by_column = self.transform if isinstance(self.transform, Mapping) else {}
        changed = [n for n, each in self._columns.items() if n in by_column or each.has_media]
        samples = []
        for row, values in zip(rows, zip(*columns.values(), strict=True), strict=True):
            sample = dict(zip(columns, values, strict=True))
            for name in changed:
                sample[name] = self._cell(name, sample[name], row, by_column.get(name))
            try:
                samples.append(self.transform(sample) if callable(self.transform) else sample)
            except Exception as error:
                error.add_note(redact(f"while transforming {self._source.place(row)}"))
                raise
        return samples

    def _cell(self, name: str, value: Any, row: int, transform: Transform | None) -> Any:
        feature = self._columns[name]
        if feature.medium and transform is not None:
            file = self._file(name, value, row)
            return medium_of(feature).transformed(file, feature.options, transform)
        value = self._opened(feature, name, value, row)
        return value if transform is None else transform(value)

    def _opened(self, feature: Feature, name: str, value: Any, row: int) -> Any:
        """Open the media in a value. Inside a list or a dict, one may be null."""
        if feature.medium:
            return medium_of(feature).open(self._file(name, value, row), feature.options)

        def inner(own: Feature | None, item: Any) -> Any:
            return item if item is None or own is None else self._opened(own, name, item, row)

        if isinstance(value, list) and feature.item:
            return [inner(feature.item, item) for item in value]
        if isinstance(value, dict) and feature.fields:
            return {key: inner(feature.fields.get(key), item) for key, item in value.items()}
        return value

    def _file(self, name: str, value: Any, row: int) -> MediaFile:
        if isinstance(value, MediaFile):
            return value
        file = StoredFile.of(value, self._source, row, name)
        content = read_stored(file, self._source, row, name)
        return MediaFile(content, file.path, self._source.place(row))


def _described(feature: Feature) -> str:
    classes = feature.classes and f"{len(feature.classes):,} classes"
    return f" ({detail})" if (detail := feature.medium or classes) else ""
