"""Images. A value is a Pillow image in the file's own mode, which has decoded nothing yet.

That of a colour JPEG is a `DeferredPillowImage`, so a crop decodes only its part, whoever makes it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, ImageOps

from feedrate.catalog.names import IMAGE_SUFFIXES
from feedrate.media import jit
from feedrate.media.image import pillow
from feedrate.media.image.decoding import (
    JPEG_KERNELS,
    JPEG_MAGIC,
    RAW_MAGIC,
    TILED_HEADER,
    TILED_KERNELS,
    TILED_MAGIC,
    open_image,
    to_image_file,
)
from feedrate.media.image.fuse import BadImageFile
from feedrate.media.image.jpeg.header import read_header
from feedrate.media.image.lazy import CachedImage, LazyImage, LossyOptions, Patch
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.image.transforms import structure
from feedrate.media.image.transforms.batch_writer import BatchWriter
from feedrate.media.image.transforms.batched_pipeline import BatchedPipeline
from feedrate.media.image.transforms.deferred import DeferredPillowImage
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.media.image.transforms.steps import registry
from feedrate.media.mediums.base import MediaFile, Medium, Options, Transform
from feedrate.protocols.joining import Allocate

_METADATA = (b"Exif", b"eXIf", b"EXIF", b"exif", b"Orient")
_TINY_FILE_BYTES = 16_384


class _Images(Medium):
    def open(self, file: MediaFile, options: Options) -> Image.Image:
        data, mode, upright = file.bytes, options.get("mode"), _may_be_turned(file, options)
        with _naming(file):
            if _is_colour_jpeg(data) and mode in (None, "RGB") and registry.can_fuse():
                source = _NamedImage(open_image(data, upright=upright), file)
                return DeferredPillowImage.of(PendingImage(CachedImage(source), LossyOptions()))
            with pillow.opened(to_image_file(data)) as image:
                if upright and pillow.orientation_of(image) != 1:
                    image = ImageOps.exif_transpose(image)
                if mode not in (None, image.mode):
                    return image.convert(mode)
                image.filename = file.place  # type: ignore[attr-defined]
                return image

    def transformed(self, file: MediaFile, options: Options, transform: Transform) -> Any:
        return _run(Pipeline(transform), file, options, ())

    def fill_batch(
        self, files: Sequence[MediaFile], options: Options, transform: Transform, allocate: Allocate
    ) -> Any:
        return _fill(files, options, transform, allocate, compact=False)

    def fill_compact(
        self, files: Sequence[MediaFile], options: Options, transform: Transform, allocate: Allocate
    ) -> Any:
        return _fill(files, options, transform, allocate, compact=True)

    def prepare(self, transform: Transform | None) -> None:
        if transform is not None:
            structure.check_transform(transform)
        # Without a transform of ours, whoever looks at the image will likely resize it.
        steps = structure.kernels_of(Image.Image.resize if transform is None else transform)
        jit.load(*JPEG_KERNELS, *TILED_KERNELS, *steps)


class _NamedImage(LazyImage):
    """Names the row if decoding fails, which may be long after the row was read."""

    def __init__(self, inner: LazyImage, file: MediaFile) -> None:
        self._inner, self._file = inner, file
        self.height, self.width = inner.height, inner.width

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        with _naming(self._file):
            return self._inner.patch(top, left, bottom, right)

    def metadata(self) -> dict[Any, Any]:
        with _naming(self._file):
            return self._inner.metadata()


def _fill(
    files: Sequence[MediaFile],
    options: Options,
    transform: Transform,
    allocate: Allocate,
    compact: bool,
) -> Any:
    if structure.views_of(transform):
        return None
    pipeline = Pipeline(transform)
    if len(files[0].bytes) <= _TINY_FILE_BYTES and (batched := BatchedPipeline.of(pipeline)):
        some = files[:]  # A loop over `files` itself would report progress.
        if not (options.get("mode") or any(_may_be_turned(file, options) for file in some)):
            images = batched.run([file.bytes for file in some], allocate, compact)
            if images is not None:
                return images
    batch = BatchWriter(len(files), allocate, channels_last=False, compact=compact)
    for file in files:
        batch.add(_run(pipeline, file, options, [batch]))
    return batch.finish()


def _run(pipeline: Pipeline, file: MediaFile, options: Options, batch: Sequence[Any]) -> Any:
    """Transform an image in RGB, unless the source asks for another mode."""
    with _naming(file):
        if options.get("mode") in (None, "RGB"):
            image: Any = open_image(file.bytes, upright=_may_be_turned(file, options))
        else:
            image = MEDIUM.open(file, options)
        return pipeline.run(image, batches=batch)[0]


def _is_colour_jpeg(data: bytes) -> bool:
    header = read_header(data, TILED_HEADER.size if data.startswith(TILED_MAGIC) else 0)
    return bool(header and data[header.size_offset + 4] == 3)


def _may_be_turned(file: MediaFile, options: Options) -> bool:
    """Whether to look for an orientation, which takes a tenth as long as decoding a photo."""
    if not options.get("exif_transpose"):
        return False
    if (data := file.bytes).startswith(JPEG_MAGIC) and (header := read_header(data)):
        return any(data.find(word, 0, header.scan_offset) >= 0 for word in (b"Exif", b"Orient"))
    is_record = data.startswith((TILED_MAGIC, RAW_MAGIC))
    return is_record or any(word in data for word in _METADATA)


@contextlib.contextmanager
def _naming(file: MediaFile) -> Iterator[None]:
    try:
        yield
    except ImageDecodeError as cause:
        raise BadImageFile(f"cannot decode the image in {file.place}: {cause}.") from None


MEDIUM = _Images("image", IMAGE_SUFFIXES)
