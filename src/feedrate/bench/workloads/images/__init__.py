"""Image classification and detection: the workload of the benchmark paper."""

from feedrate.bench.workloads.images.workload import ImageWorkload

__all__ = ["ImageWorkload"]
