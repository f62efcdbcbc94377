"""`feedrate.ImageDataset`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.tv_tensors import BoundingBoxes

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.folders import IMAGES
from feedrate.datasets.base import CatalogDataset, Location, catalog_of, check_callable
from feedrate.errors import InputError
from feedrate.images.batch import Allocate, Batch
from feedrate.images.decoding import decode_small, open_image
from feedrate.images.pillow import BadImage
from feedrate.images.pipeline import Pipeline
from feedrate.images.sources import Shortcuts, Source
from feedrate.images.steps import steps_of
from feedrate.images.together import Together
from feedrate.storage.location import StorageOptions

Files = Iterator[tuple[int, int, bytes]]

_SMALL_FILE_BYTES, _LARGEST_GROUP = 8192, 64
_TINY_FILE_BYTES = 16_384  # Raw pixels of 64 x 64 fit.


class ImageDataset(CatalogDataset):
    """`(image, target)` pairs, as from torchvision's `ImageFolder`, with the common steps fused.

    Args:
        source: Class folders, a flat folder, a manifest, a COCO file, tar shards or a pack,
            as a path or as an s3://, gs://, az:// or https:// address.
        transform: Gets an RGB Pillow image. Print the data set to see which steps are fused.
        target_transform: Gets the class number, or a dict of `boxes`, `labels` and `image_id`.
        transforms: Gets the image and the target together, before the other two do.
        where: `{"label": ["dog", "truck"]}`, or a predicate on a dict of a sample's metadata.
        cache_dir: Keep samples in this folder, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: For an object store, such as `{"endpoint_url": ..., "profile": ...}`.
        channels_last: Lay images and batches out in memory with their channels last.
        exif_transpose: Turn each image as its EXIF orientation says.
        scaled_decoding: Decode a JPEG at a half, a quarter or an eighth where a fused resize
            shrinks it that much. Faster, with other pixels.
        antialias: False makes fused bilinear resizes faster, with other pixels.
        rescan: List the source again, even if it looks unchanged.
    """

    def __init__(
        self,
        source: Location | Catalog,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        transforms: Callable[[Any, Any], Any] | None = None,
        where: Where | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        channels_last: bool = False,
        exif_transpose: bool = False,
        scaled_decoding: bool = False,
        antialias: bool = True,
        rescan: bool = False,
    ) -> None:
        check_callable(
            transform=transform, target_transform=target_transform, transforms=transforms
        )
        catalog = catalog_of(source, IMAGES, rescan=rescan, storage_options=storage_options)
        super().__init__(catalog, where, cache_dir, cache_size)
        self.transform, self.target_transform = transform, target_transform
        self.transforms = transforms
        self.channels_last, self.exif_transpose = channels_last, exif_transpose
        self.scaled_decoding, self.antialias = scaled_decoding, antialias

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        (sample,) = self._load([index], self._files([index]), self._pipeline(), None)
        return sample

    def __repr__(self) -> str:
        return "\n  ".join([super().__repr__(), *self._pipeline().describe()])

    @property
    def imgs(self) -> Sequence[tuple[str, Any]]:
        return self.samples

    def _pipeline(self) -> Pipeline:
        """Made anew for each batch, so that a change to a transform takes effect."""
        steps = [*steps_of(self.transforms, joint=True), *steps_of(self.transform)]
        return Pipeline(steps, Shortcuts(self.scaled_decoding, self.antialias), self.channels_last)

    def _fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        reading = ("__getitem__", "__getitems__")
        if any(getattr(type(self), name) is not getattr(ImageDataset, name) for name in reading):
            return None
        pipeline, files = self._pipeline(), self._files(keys)
        read = [*islice(files, 1)]
        if read and len(read[0][2]) <= _TINY_FILE_BYTES and (together := self._together(pipeline)):
            read += files
            _, rows, contents = zip(*read, strict=True)
            if (images := together.run(contents, allocate)) is not None:
                labels = np.asarray(self._catalog.targets).take(rows)
                return [images, torch.from_numpy(labels.astype(np.int64))]
        batch, targets = Batch(len(keys), allocate, self.channels_last), []
        for image, target in self._load(keys, chain(read, files), pipeline, batch):
            batch.add(image)
            targets.append(target)
        return [batch.finish(), default_collate(targets)]

    def _together(self, pipeline: Pipeline) -> Together | None:
        plain = not (self.target_transform or self.exif_transpose)
        has_labels = isinstance(self._catalog.targets, np.ndarray)
        return Together.of(pipeline) if plain and has_labels else None

    def _load(
        self, indices: Sequence[int], files: Files, pipeline: Pipeline, batch: Batch | None
    ) -> Iterator[tuple[Any, Any]]:
        for (row, source), index in zip(self._opened(files), indices, strict=True):
            target = self._target(row)
            if type(target) is dict:
                size = (source.height, source.width)
                target["boxes"] = BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)
            try:
                image, target = pipeline.run(source, target, batch)
            except BadImage as cause:
                raise self._undecodable(index, cause) from None
            yield image, self.target_transform(target) if self.target_transform else target

    def _opened(self, files: Files) -> Iterator[tuple[int, Source]]:
        """Small files go through each stage together, which is twice as fast as one by one."""
        while group := _next_group(files):
            opened = []
            for index, row, file in group:
                try:
                    opened.append((row, open_image(file, upright=self.exif_transpose)))
                except BadImage as cause:
                    raise self._undecodable(index, cause) from None
            if len(opened) > 1:
                decode_small(source for _, source in opened)
            yield from opened

    def _undecodable(self, index: int, cause: BadImage) -> InputError:
        return InputError(f"cannot decode sample {index} ({self._path_of(index)!r}): {cause}.")


def _next_group(files: Files) -> list[tuple[int, int, bytes]]:
    group = []
    for each in files:
        group.append(each)
        if len(each[2]) > _SMALL_FILE_BYTES or len(group) == _LARGEST_GROUP:
            break
    return group
