"""Images in Parquet, as most of Hugging Face's image datasets are."""

from dataclasses import replace
from typing import Any

from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload
from feedrate.notices import Notice
from feedrate.system.own_folder import digest

AS_DATASETS_WRITES = ParquetLayout(content_defined_pages=True)


class ParquetImages(ImageWorkload):
    """The image workload, whose libraries read the samples from Parquet where they can."""

    name = "parquet"
    kinds = ("parquet", *ImageWorkload.kinds)

    @classmethod
    def open(cls, request: WorkloadRequest) -> Any:
        noise = ImageWorkload.open(replace(request, data=None))
        return cls._of(noise, AS_DATASETS_WRITES, f"{noise.summary.title} in Parquet")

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
