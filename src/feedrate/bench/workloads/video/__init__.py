"""Clips from videos, as a model of actions is trained on."""

from feedrate.bench.workloads.video.workload import VideoWorkload

__all__ = ["VideoWorkload"]
