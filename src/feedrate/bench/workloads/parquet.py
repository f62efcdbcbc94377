"""Parquet files: images, as in most of Hugging Face's image datasets, or else a table."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload
from feedrate.bench.workloads.table import TableWorkload
from feedrate.catalog.formats.base import SourceFiles
from feedrate.catalog.formats.columnar import table_files
from feedrate.catalog.names import IMAGES
from feedrate.catalog.request import Request, SourceOptions
from feedrate.catalog.rows import StoredFile
from feedrate.catalog.sources import catalog_in
from feedrate.errors import InputError
from feedrate.media.image import pillow
from feedrate.notices import Notice
from feedrate.storage.location import open_location
from feedrate.system.own_folder import digest

if TYPE_CHECKING:
    from feedrate.catalog.columnar.table import ColumnarTable

AS_DATASETS_WRITES = ParquetLayout(content_defined_pages=True)
_LOOKED_AT = 8


class ParquetImages(ImageWorkload):
    """The image workload, whose libraries read the samples from Parquet where they can."""

    name = "parquet"
    kinds = ("parquet", *ImageWorkload.kinds)

    @classmethod
    def accepts(cls, data: str) -> bool:
        try:
            source = _source(data, {})
        except InputError:
            return super().accepts(data)
        try:
            return super().accepts(data) or table_files(source) is not None
        except InputError:  # There are tables, and --split or --config has to choose among them.
            return True

    @classmethod
    def open(cls, request: WorkloadRequest) -> Any:
        if request.data is None or super().accepts(request.data):
            noise = ImageWorkload.open(replace(request, data=None))
            return cls._of(noise, AS_DATASETS_WRITES, f"{noise.summary.title} in Parquet")
        from feedrate.catalog.columnar.opening import open_table  # It imports pyarrow.

        source = _source(request.data, request.options)
        found = table_files(source)
        table = open_table(source.storage, found.keys) if found else None
        if table is None or not (layout := _layout_of(table)):
            return ImageWorkload.open(request)
        if any(_holds_images(table, column) for column in table.features):
            images = ImageWorkload.open(request)
            return cls._of(images, layout, images.summary.title)
        if any(each.medium for each in table.features.values()):  # Recordings, or videos.
            return ImageWorkload.open(request)
        if request.options.keys() - {"split", "config"} or _has_image_files(table, source):
            return ImageWorkload.open(request)
        return TableWorkload.of_table(table, layout, request)

    @classmethod
    def _of(cls, images: ImageWorkload, layout: ParquetLayout, title: str) -> "ParquetImages":
        message = (
            f"The epoch is stored as Parquet ({layout}). Loaders that cannot read that start "
            "from the images as files, and unpacking them is not counted as a conversion."
        )
        summary = replace(
            images.summary,
            title=title,
            content=digest(images.summary.content, layout),
            notices=(*images.summary.notices, Notice("catalog", message)),
        )
        state: dict[str, Any] = Workload.state(images) | {"summary": summary, "parquet": layout}
        return cls(**state)


def _source(data: str, options: Any) -> SourceFiles:
    reading: Any = {k: v for k, v in options.items() if k in SourceOptions.__optional_keys__}
    return SourceFiles(*open_location(data, None), Request.of(reading))


def _holds_images(table: "ColumnarTable", column: str) -> bool:
    """A column of bytes may as well hold hashes or text, so its first values are looked at."""
    from feedrate.catalog.columnar.base import is_binary, is_file_struct

    feature, kind = table.features[column], table.type_of(column)
    if feature.medium or not (is_binary(kind) or is_file_struct(kind)):
        return feature.medium == "image"
    rows = range(min(len(table), _LOOKED_AT))
    for row, cell in enumerate(table.take({column: feature}, rows)[column]):
        with contextlib.suppress(pillow.ImageDecodeError):
            return bool(pillow.size_of(StoredFile.of(cell, table, row, column).content or b""))
    return False


def _has_image_files(table: "ColumnarTable", source: SourceFiles) -> bool:
    """Whether a table is a manifest of images, or only lies among some."""
    try:
        return catalog_in(source).spans is None
    except InputError:  # If it names images that are missing, opening them will say so.
        texts = {n: table.feature(n) for n in table.features if "string" in str(table.type_of(n))}
        return any(IMAGES.names(str(cells[0])) for cells in table.take(texts, [0]).values())


def _layout_of(table: "ColumnarTable") -> ParquetLayout | None:
    """Judge by the first file. One that is Arrow has no such layout."""
    from feedrate.catalog.columnar.parquet.file import ParquetFile

    first = table.files[0]
    return ParquetLayout.of(first.metadata()) if isinstance(first, ParquetFile) else None
