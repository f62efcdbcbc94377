"""For the modes that store decoded pixels."""

import io
import statistics

from PIL import Image

from feedrate.bench.workloads.images.workload import Workload


def decoded_bytes(data: Workload, index: int) -> int:
    with Image.open(io.BytesIO(data.read(index))) as image:
        return 3 * image.width * image.height


def too_large_when_decoded(data: Workload) -> str | None:
    usual = statistics.fmean(decoded_bytes(data, index) for index in range(min(len(data), 20)))
    if usual * len(data) > 8e9:
        return "the sample's decoded pixels would take more than 8 GB"
    return None
