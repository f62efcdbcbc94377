"""`feedrate.ImageDataset`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Unpack

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.datasets.folder import default_loader, pil_loader
from torchvision.transforms import Compose

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.names import IMAGES
from feedrate.catalog.opening import Location
from feedrate.catalog.request import Request, SourceOptions
from feedrate.catalog.targets import ClassNumbers, Detections, Masks, Size
from feedrate.datasets import annotations
from feedrate.datasets.base import CatalogDataset, check_callable
from feedrate.errors import InputError
from feedrate.media import jit
from feedrate.media.image.decoding import (
    JPEG_KERNELS,
    TILED_KERNELS,
    kernels_for,
    open_image,
    predecode_small,
)
from feedrate.media.image.kernels.augment_batch import augment_batch
from feedrate.media.image.lazy import LazyImage, LossyOptions
from feedrate.media.image.masks import unfilter
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.image.transforms import albumentations, structure, unfused
from feedrate.media.image.transforms.batch_writer import BatchWriter
from feedrate.media.image.transforms.batched_pipeline import BatchedPipeline
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.protocols.joining import Allocate
from feedrate.storage.location import StorageOptions, is_url

Files = Iterator[tuple[int, int, bytes]]

_SMALL_FILE_BYTES, _LARGEST_GROUP = 8192, 64
_TINY_FILE_BYTES = 16_384  # Raw pixels of 64 x 64 fit.


class ImageDataset(CatalogDataset):
    """A dataset of `(image, target)` pairs, like `ImageFolder`, with the common transforms fused.

    Args:
        source: Class folders, a flat folder, a manifest, a Hugging Face folder, Parquet or Arrow,
            a COCO, YOLO or VOC dataset, tar shards or a pack; as a path or an s3://, gs://, az://,
            hf:// or https:// URL.
        transform: Gets an RGB Pillow image. Print the dataset to see which steps are fused. A list
            of transforms gives a list of views, from one decode. An albumentations pipeline gets
            an array, and the mask or the boxes too.
        target_transform: Gets the target: by default a class number, or a dict of `boxes`,
            `labels`, `image_id`, `area` and `iscrowd`.
        loader: Reads a file from its path in place of our decoder, as in `ImageFolder`.
        is_valid_file: Gets each file's path, and returns whether it is a sample.
        allow_empty: Has no effect, since an empty class folder always keeps its number.
        root: `ImageFolder`'s name for `source`.
        transforms: Gets the image and the target together, before the other two do.
        where: The samples to keep: `{"label": ["dog", "truck"]}`, or a predicate on a dict of a
            sample's metadata.
        cache_dir: A folder to keep samples in, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: An object store's options, such as `{"endpoint_url": ..., "profile": ...}`.
        channels_last: Whether to lay images and batches out in memory with their channels last.
        exif_transpose: Whether to turn each image as its EXIF orientation says.
        scaled_decoding: Whether to decode a JPEG at a half, a quarter or an eighth of its size
            where a fused resize shrinks it that much. That is faster, and gives other pixels.
        antialias: False makes fused bilinear resizes faster, and gives other pixels.
        rescan: Whether to list the source again, even if it looks unchanged.
        **options: The keywords that choose the samples' files and targets, which follow.

    Keyword Args:
        label (str): The column of classes. A column of lists gives a multi-hot vector.
        label_separator (str): The text between the labels in one cell, such as "|".
        target (str | list[str]): A column whose values are the targets as they are, or "path" for
            the file's name. A list of columns gives a vector, or a dict unless all are numbers.
        classes (list): The classes in their order, such as `train.classes`. Any other label is an
            error.
        split (str): The split to read. By default it is "train", where there are several.
        config (str): The configuration to read, in a Hugging Face repository that has several.
        path_column (str): The table's column, or the shards' field, that has the files.
        file_root (str): The folder in which a manifest's or a COCO file's paths start.
        boxes (str | bool): The meaning of a table's four numbers: "xyxy", "xywh" or "cxcywh". False
            ignores boxes.
        masks (str | bool | Callable): The folder, column or field that has each image's mask, which
            is then the target; or a function from an image's path to its mask's. True adds a COCO
            file's `masks`.
        keypoints (bool): Whether to add a COCO file's `keypoints` and their `visibility`.
        crowds (bool): Whether to keep a COCO file's crowds, which detectors are not trained on.

    Example:
        ```python
        train = feedrate.ImageDataset("birds/train.csv", transform, label="species")
        val = feedrate.ImageDataset("birds/val.csv", resize, label="species", classes=train.classes)
        image, label = train[0]
        ```
    """

    def __init__(
        self,
        source: Location | Catalog | None = None,
        transform: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], object] | None = None,
        allow_empty: bool = True,
        *,
        root: Location | None = None,
        transforms: Callable[..., Any] | None = None,
        where: Where | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        channels_last: bool = False,
        exif_transpose: bool = False,
        scaled_decoding: bool = False,
        antialias: bool = True,
        rescan: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        if transform is not None:
            structure.check_transform(transform)
        check_callable(target_transform=target_transform, transforms=transforms)
        check_callable(loader=loader, is_valid_file=is_valid_file)
        if type(transforms).__module__ == Compose.__module__:
            raise InputError("transforms= gets an image and its target, so it needs v2's steps.")
        if source is not None and root is not None:
            raise InputError("root is another name for source. Give one of them.")
        super().__init__(
            root if source is None else source,
            Request.of(options, IMAGES, is_valid_file),
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
        )
        self.transform, self.target_transform = transform, target_transform
        self.transforms = transforms
        self.loader = None if loader in (default_loader, pil_loader) else loader
        objects = self._catalog.objects
        self.exif_transpose = exif_transpose or bool(objects and objects.is_upright)
        self.channels_last = channels_last
        self.scaled_decoding, self.antialias = scaled_decoding, antialias
        if self.loader and (self._catalog.spans or is_url(self.root)):
            raise InputError(
                "loader= gets a path, and samples in shards or in a store have none. "
                "FileDataset(source, decode) gives a function their bytes."
            )
        self._number = unfused.new_number()
        self._load_decoder(self._pipeline())

    def __setattr__(self, name: str, value: Any) -> None:
        """Load a transform's kernels for workers to inherit, also if timm sets it later on."""
        if name in ("transform", "transforms") and value is not None:
            jit.load(*structure.kernels_of(value))
        super().__setattr__(name, value)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        opened = (
            self._load_by_loader([index])
            if self.loader
            else self._open_files(self._read_files([index]))
        )
        (sample,) = self._transform_each([index], opened, self._pipeline(), ())
        return sample

    def __repr__(self) -> str:
        stages = structure.describe(self.transforms, self.transform)
        return "\n  ".join([super().__repr__(), *stages])

    @property
    def imgs(self) -> Sequence[tuple[str, Any]]:
        """`ImageFolder`'s other name for `samples`."""
        return self.samples

    @property
    def _has_geometry(self) -> bool:
        """Whether targets have to move with the pixels."""
        return isinstance(self._targets, Detections | Masks)

    def _pipeline(self) -> Pipeline:
        if self._has_geometry:
            self._check_targets_follow()
        lossy = LossyOptions(self.scaled_decoding, self.antialias)
        return Pipeline(self.transform, self.transforms, lossy, self.channels_last, self._number)

    def _check_targets_follow(self) -> None:
        """Refuse a step that would move the image, and leave its mask or its boxes behind."""
        for transform in (self.transform, self.transforms):
            if albumentations.is_albumentations(transform):
                if isinstance(self._targets, Detections):
                    albumentations.check_boxes_follow(transform)
            elif transform is self.transform and (step := structure.find_geometric_step(transform)):
                raise annotations.misaligned_targets_error(step)

    def _load_decoder(self, pipeline: Pipeline) -> None:
        """Load the kernels that the first file needs. A store's is not fetched just for that."""
        kernels, size = TILED_KERNELS if self._catalog.is_packed else JPEG_KERNELS, 0
        if len(self) and not (self.loader or is_url(self.root)):
            with contextlib.suppress(OSError, InputError):  # Loading the sample reports those.
                file = self._catalog.read(self._row(0))
                kernels, size = kernels_for(file), len(file)
        jit.load(*kernels, *([unfilter] if self._mask_reader else []))
        if 0 < size <= _TINY_FILE_BYTES and self._batched_pipeline(pipeline):
            jit.load(augment_batch)

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Decode and transform each image straight into its row of a batch. See `BatchSource`."""
        return self._fill(keys, allocate, compact=False)

    def fill_compact(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Leave the images as uint8, if all the steps on floats are fused. See `BatchSource`."""
        return self._fill(keys, allocate, compact=True)

    def _fill(self, keys: Sequence[int], allocate: Allocate, compact: bool) -> Any:
        if self.loader:
            return None
        pipeline, files = self._pipeline(), self._read_files(keys)
        read = [*islice(files, 1)]
        if (
            read
            and len(read[0][2]) <= _TINY_FILE_BYTES
            and (batched := self._batched_pipeline(pipeline))
        ):
            read += files
            _, rows, contents = zip(*read, strict=True)
            if (images := batched.run(contents, allocate, compact)) is not None:
                assert isinstance(self._targets, ClassNumbers)
                return [images, torch.from_numpy(self._targets.of_rows(rows))]
        views, targets = structure.views_of(self.transform), []
        batches = [
            BatchWriter(len(keys), allocate, self.channels_last, compact) for _ in views or [None]
        ]
        opened = self._open_files(chain(read, files))
        for image, target in self._transform_each(keys, opened, pipeline, batches):
            for batch, view in zip(batches, image if views else [image], strict=True):
                batch.add(view)
            targets.append(target)
        stacked = [batch.finish() for batch in batches]
        return [stacked if views else stacked[0], default_collate(targets)]

    def _batched_pipeline(self, pipeline: Pipeline) -> BatchedPipeline | None:
        plain = not (self.target_transform or self.exif_transpose)
        has_labels = isinstance(self._targets, ClassNumbers)
        return BatchedPipeline.of(pipeline) if plain and has_labels else None

    def _transform_each(
        self,
        indices: Sequence[int],
        opened: Iterator[tuple[int, Any]],
        pipeline: Pipeline,
        batches: Sequence[BatchWriter],
    ) -> Iterator[tuple[Any, Any]]:
        has_geometry = self._has_geometry
        for (row, source), index in zip(opened, indices, strict=True):
            size = _size_of(source) if has_geometry else None
            target = self._target(row, size)
            if size and type(target) is dict:
                annotations.wrap_for_v2(target, size)
            try:
                image, target = pipeline.run(source, target, batches=batches)
            except ImageDecodeError as cause:
                raise self._decode_error(index, cause) from None
            if has_geometry and self.transform:
                views = image if type(image) is list else [image]
                if not all(annotations.fits(target, _size_of(view)) for view in views):
                    step = "a step that changes the image's size"
                    raise annotations.misaligned_targets_error(step)
            yield image, self.target_transform(target) if self.target_transform else target

    def _load_by_loader(self, indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        assert self.loader
        for index in indices:
            path = self.sample_path(index)
            try:
                image = self.loader(path)
            except Exception as error:
                error.add_note(f"while loading sample {index} ({path!r})")
                raise
            yield self._row(index), image

    def _open_files(self, files: Files) -> Iterator[tuple[int, LazyImage]]:
        """Open each file. Small ones go through each stage in groups, which is twice as fast."""
        while group := _next_group(files):
            opened = []
            for index, row, file in group:
                try:
                    opened.append((row, open_image(file, upright=self.exif_transpose)))
                except ImageDecodeError as cause:
                    raise self._decode_error(index, cause) from None
            if len(opened) > 1:
                predecode_small(source for _, source in opened)
            yield from opened

    def _decode_error(self, index: int, cause: ImageDecodeError) -> InputError:
        return InputError(f"cannot decode sample {index} ({self.sample_path(index)!r}): {cause}.")


def _size_of(image: Any) -> Size | None:
    """Return an image's size, or None if its sides cannot be told apart from its channels."""
    if isinstance(image, LazyImage | Image.Image):
        return image.width, image.height
    is_planar = isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) <= 4
    return (image.shape[2], image.shape[1]) if is_planar else None


def _next_group(files: Files) -> list[tuple[int, int, bytes]]:
    group = []
    for each in files:
        group.append(each)
        if len(each[2]) > _SMALL_FILE_BYTES or len(group) == _LARGEST_GROUP:
            break
    return group
