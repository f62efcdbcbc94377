"""feedrate keeps the accelerator fed: it benchmarks, tunes and replaces PyTorch data loaders.

The names exported here are the whole public interface. They load on first use, so that importing
feedrate does not import torch.
"""

import random
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedrate.version import __version__ as __version__

if TYPE_CHECKING:
    from feedrate.bench.adapter import Adapter
    from feedrate.bench.api import bench
    from feedrate.checks.api import check
    from feedrate.datasets.audio import AudioDataset
    from feedrate.datasets.buckets import BucketSampler
    from feedrate.datasets.files import FileDataset
    from feedrate.datasets.images import ImageDataset
    from feedrate.datasets.mixing import mix
    from feedrate.datasets.padding import PadCollate
    from feedrate.datasets.reuse import ReuseSampler
    from feedrate.datasets.rows.dataset import Dataset
    from feedrate.datasets.tokens.dataset import TokenDataset
    from feedrate.datasets.videos import VideoDataset
    from feedrate.diagnosis.diagnose import diagnose
    from feedrate.diagnosis.watch import watch
    from feedrate.loader.dataloader import DataLoader
    from feedrate.loader.integrations.api import prepare
    from feedrate.media.image.fuse import fuse
    from feedrate.packing.samples import pack
    from feedrate.packing.tokens import pack_tokens
    from feedrate.protocols.batch_source import BatchSource
    from feedrate.tuning.api import tune
__all__ = [
    "Adapter",
    "AudioDataset",
    "BatchSource",
    "BucketSampler",
    "DataLoader",
    "Dataset",
    "FileDataset",
    "ImageDataset",
    "PadCollate",
    "ReuseSampler",
    "TokenDataset",
    "VideoDataset",
    "bench",
    "check",
    "diagnose",
    "fuse",
    "mix",
    "pack",
    "pack_tokens",
    "prepare",
    "tune",
    "watch",
]

_MODULES = {
    "Adapter": "feedrate.bench.adapter",
    "AudioDataset": "feedrate.datasets.audio",
    "BatchSource": "feedrate.protocols.batch_source",
    "BucketSampler": "feedrate.datasets.buckets",
    "DataLoader": "feedrate.loader.dataloader",
    "Dataset": "feedrate.datasets.rows.dataset",
    "FileDataset": "feedrate.datasets.files",
    "ImageDataset": "feedrate.datasets.images",
    "PadCollate": "feedrate.datasets.padding",
    "ReuseSampler": "feedrate.datasets.reuse",
    "TokenDataset": "feedrate.datasets.tokens.dataset",
    "VideoDataset": "feedrate.datasets.videos",
    "check": "feedrate.checks.api",
    "diagnose": "feedrate.diagnosis.diagnose",
    "fuse": "feedrate.media.image.fuse",
    "mix": "feedrate.datasets.mixing",
    "pack": "feedrate.packing.samples",
    "pack_tokens": "feedrate.packing.tokens",
    "prepare": "feedrate.loader.integrations.api",
    "tune": "feedrate.tuning.api",
    "watch": "feedrate.diagnosis.watch",
}


def __getattr__(name: str) -> Any:
    if name == "bench":  # The package, which can be called.
        return import_module("feedrate.bench")
    if name not in _MODULES:
        raise AttributeError(f"module 'feedrate' has no attribute {name!r}")
    if (module := sys.modules.get(_MODULES[name])) and hasattr(module, name):
        return getattr(module, name)
    state = random.getstate()  # rich draws a number as it is imported, which may be after seeding.
    try:
        return getattr(import_module(_MODULES[name]), name)
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
