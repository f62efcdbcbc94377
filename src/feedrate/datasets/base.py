"""The base of feedrate's datasets: which samples there are, their targets, and reading them."""

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import Dataset

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.names import quoted
from feedrate.catalog.opening import Location, open_samples
from feedrate.catalog.request import Request
from feedrate.catalog.targets import (
    Detections,
    Masks,
    Size,
    warn_if_numbering_differs,
)
from feedrate.datasets import annotations
from feedrate.datasets.caching import open_cache
from feedrate.datasets.reading import SampleReader
from feedrate.datasets.samplers import BlockShuffle
from feedrate.errors import InputError
from feedrate.media.image import pillow
from feedrate.protocols.batch_source import BatchSource
from feedrate.report.text import printable
from feedrate.storage.location import StorageOptions, is_url
from feedrate.storage.traffic import Traffic
from feedrate.units import format_count

GetItems = Callable[[Sequence[int]], list[Any]]


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            hint = " Put the steps in a Compose." if isinstance(function, list | tuple) else ""
            raise InputError(f"{name} must be callable, not a {type(function).__name__}.{hint}")


def unless_forwarded(getitems: GetItems) -> GetItems | None:
    """Return a dataset's `__getitems__`, or None if a wrapper that forwards attributes asks for it.

    The loader would get that function from the wrapper, and bypass the wrapper's `__getitem__`.
    """
    asker = sys._getframe(2).f_code.co_name
    return None if asker in ("__getattr__", "__getattribute__") else getitems


class CatalogDataset(Dataset[Any], BatchSource):
    """The base of feedrate's datasets: a catalog's samples, their targets, and their bytes.

    It holds no Python object for each sample, so forked workers copy none of its memory.

    Attributes:
        root: The folder or URL that the samples lie under.
        classes: The names of the classes, in the order of their numbers.
        class_to_idx: Each class's number, by its name.
    """

    # `classes` and `targets` are not among them: a subclass may read what the loop writes there.
    constant_attributes = frozenset({"_catalog", "_targets", "_rows", "_reader", "_mask_reader"})

    def __init__(
        self,
        source: Location | Catalog | None,
        request: Request,
        *,
        where: Where | None,
        cache_dir: Location | None,
        cache_size: int | str | None,
        storage_options: StorageOptions | None,
        rescan: bool,
        stacklevel: int = 3,
    ) -> None:
        self._targets, self._rows = open_samples(
            source, request, where, rescan=rescan, storage_options=storage_options
        )
        warn_if_numbering_differs(self._targets, request, stacklevel)
        self._catalog = catalog = self._targets.catalog
        self._reader = SampleReader(catalog, open_cache(catalog, cache_dir, cache_size))
        masks = self._targets.files if isinstance(self._targets, Masks) else None
        self._mask_reader = (
            SampleReader(masks, open_cache(masks, cache_dir, cache_size)) if masks else None
        )
        self.samples_ahead = (
            self._reader.samples_ahead or (self._mask_reader or self._reader).samples_ahead
        )
        root = catalog.storage.locate("")
        self.root = root.rstrip("/") if is_url(root) else os.path.normpath(root)
        self.classes = list(self._targets.classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        # Sending a list of tensors to a worker would take a file descriptor for each.
        if type(targets := state.get("targets")) is list and torch.is_tensor(
            next(iter(targets), 0)
        ):
            del state["targets"]
        return state

    def __repr__(self) -> str:
        classes = f" in {len(self.classes):,} class{'es' * (len(self.classes) > 1)}"
        what = format_count(len(self), "sample") + (classes if self.classes else "")
        lines = [f"{type(self).__name__}: {what}, from {self.root!r}", self._describe_source()]
        return "\n  ".join(filter(None, lines))

    @cached_property
    def targets(self) -> list[Any]:
        """Each sample's target: for boxes their class numbers, and for a mask its path."""
        return list(map(annotations.as_tensors, self._targets.summary(self._rows)))

    @property
    def category_ids(self) -> list[int | str] | None:
        """A COCO or YOLO source's own id for each class number, and -1 for the background."""
        return self._targets.category_ids if isinstance(self._targets, Detections) else None

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        """Each sample's path and target."""
        return _SampleList(self)

    @property
    def traffic(self) -> Traffic | None:
        """What the dataset and its workers have fetched so far, or None for an uncached disk."""
        return self._reader.counters.read() if self._reader.counters else None

    def block_shuffle(
        self, block_size: int = 16, *, seed: int = 0, window: int = 4
    ) -> BlockShuffle:
        """Return a sampler that shuffles blocks of stored neighbours, each of which is one request.

        It needs a pack, tar shards or a table, and gives each rank its own share. In a table it
        mixes a few row groups at a time, so that a rank fetches only its own.

        Args:
            block_size: The number of neighbours in a block.
            seed: The seed of the order, which must be the same on all ranks.
            window: The number of row groups that are mixed.

        Example:
            ```python
            images = feedrate.ImageDataset("s3://bucket/train.pack", transform)
            loader = feedrate.DataLoader(images, 64, sampler=images.block_shuffle(16))
            ```
        """
        if (spans := self._catalog.spans) is None:
            raise InputError(
                "a block shuffle needs a pack, shards or a table. A file is one request."
            )
        order, groups = spans.stored_order(self._rows), spans.groups(self._rows)
        return BlockShuffle(order, block_size, seed, groups, window)

    def read_ahead(self, keys: Sequence[int]) -> None:
        """Start to fetch those samples, if they are in an object store. See `BatchSource`."""
        self._request(keys, now=False)

    def sample_path(self, key: int) -> str:
        """Return the path or URL of a sample's file."""
        return self._catalog.locate(self._row(key))

    @property
    def __getitems__(self) -> GetItems | None:
        """The function with which a loader requests a batch's remote samples concurrently."""
        return unless_forwarded(self._get_concurrently) if self.samples_ahead else None

    def _get_concurrently(self, indices: Sequence[int]) -> list[Any]:
        self._request(indices, now=True)
        return [self[index] for index in indices]

    def _request(self, keys: Sequence[int], *, now: bool) -> None:
        with contextlib.suppress(IndexError, TypeError):  # A subclass may have keys of its own.
            rows = list(filter(self._is_read_whole, self._rows_of(keys)))
            for reader in filter(None, (self._reader, self._mask_reader)):
                reader.read_ahead(rows, now=now)

    def _is_read_whole(self, row: int) -> bool:
        return True

    def _row(self, index: int) -> int:
        if not -len(self._rows) <= (index := operator.index(index)) < len(self._rows):
            raise IndexError(f"there is no sample {index} among {len(self):,}.")
        return int(self._rows[index])

    def _rows_of(self, indices: Iterable[int]) -> list[int]:
        listed = list(map(operator.index, indices))
        try:
            return list(self._rows[listed].tolist())
        except IndexError:
            return [self._row(index) for index in listed]

    def _read_files(self, indices: Sequence[int]) -> Iterator[tuple[int, int, bytes]]:
        """Yield each sample's index, row and bytes."""
        rows = self._rows_of(indices[:])
        files = self._reader.read(rows)
        for index, row in zip(indices, rows, strict=True):
            try:
                file = next(files)
            except OSError as error:
                why = (
                    f"cannot read sample {index} ({self._catalog.locate(row)!r}): {error.strerror}"
                )
                raise type(error)(error.errno, why) from None
            yield index, row, file

    def _target(self, row: int, size: Size | None = None) -> Any:
        """Return a row's target. Boxes and masks have to fit `size`, the decoded image's."""
        targets = self._targets
        if self._mask_reader:
            return annotations.read_mask(self._mask_reader, row, size)
        if not isinstance(targets, Detections):
            return annotations.as_tensors(targets[row])
        if size is None and (targets.needs_size or "segmentation" in self._catalog.columns):
            file = self._reader.file(row)
            size = pillow.size_of(file, upright=targets.objects.is_upright)
        return annotations.read_objects(targets, row, size)

    def _describe_source(self) -> str:
        """Describe the format, columns and split in use. For plain class folders it is empty."""
        origin, targets = self._catalog.origin, self._targets
        target = targets.choice.target
        facts: dict[str, object] = {
            "split": origin.split and repr(origin.split),
            "paths from": origin.path_column and repr(origin.path_column),
            "files in": origin.folder and repr(f"{origin.folder}/"),
            "targets from": target and quoted([target] if isinstance(target, str) else target),
            "masks from": self._mask_reader and repr(self._mask_reader.catalog.storage.locate("")),
        }
        if not (target or self._mask_reader):
            labels = targets.labels
            is_plain = origin.format in ("", "folders")
            facts["labels from"] = labels and not is_plain and repr(labels.title)
            facts["targets"] = not labels and "-1, as there are no labels"
        said = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        return said and printable(f"{origin.name or origin.format}: {said}")


class _SampleList(Sequence[tuple[str, Any]]):
    def __init__(self, dataset: CatalogDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        dataset, row = self._dataset, self._dataset._row(index)
        target = dataset._targets[row] if dataset._mask_reader else dataset._target(row)
        return dataset.sample_path(index), target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
