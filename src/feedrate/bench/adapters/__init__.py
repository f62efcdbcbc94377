"""The built-in adapters: one short file for each library, written to be copied."""

import difflib
from collections.abc import Iterable, Sequence

from feedrate.errors import InputError
from feedrate.system.importing import split_target

BUILT_IN = {
    "feedrate": "feedrate:Feedrate",
    "feedrate-packed": "feedrate:FeedratePacked",
    "feedrate-raw": "feedrate:FeedrateRaw",
    "feedrate-labels": "feedrate:FeedrateLabels",
    "feedrate-lossy": "feedrate:FeedrateLossy",
    "feedrate-pcm": "feedrate:FeedratePCM",
    "torch": "torch:Torch",
    "torch-tv": "torch_tv:TorchvisionDecoder",
    "memmap": "memmap:Memmap",
    "albumentations": "albumentations:Albumentations",
    "torchdata": "torchdata:Torchdata",
    "webdataset": "webdataset:WebDataset",
    "ffcv": "ffcv:FFCV",
    "ffcv-raw": "ffcv:FFCVRaw",
    "deeplake": "deeplake:DeepLake",
    "hub": "hub:Hub",
    "squirrel": "squirrel:Squirrel",
    "dali": "dali:DALI",
    "turboloader": "turboloader:TurboLoader",
    "turboloader-raw": "turboloader:TurboLoaderRaw",
    "litdata": "litdata:LitData",
    "litdata-parquet": "litdata:LitDataParquet",
    "mosaic": "mosaic:Mosaic",
    "datasets": "datasets:Datasets",
    "datasets-streaming": "datasets:DatasetsStreaming",
    "lance": "lance:Lance",
    "spdl": "spdl:SPDL",
    "spdl-video": "spdl:SPDLVideo",
    "grain": "grain:Grain",
    "ray": "ray:Ray",
    "torchcodec": "torchcodec:TorchCodec",
    "decord": "decord:Decord",
    "lhotse": "lhotse:Lhotse",
}
BASELINE = "yours"
ON_LOADER = {
    BASELINE: "torch:Yours",
    "torch": "torch:TorchOnLoader",
    "feedrate": "feedrate:FeedrateOnLoader",
    "torchdata": "torchdata:TorchdataOnLoader",
    "spdl": "spdl:SPDLOnLoader",
    "grain": "grain:GrainOnLoader",
    "ray": "ray:RayOnLoader",
}
"""The adapters that run a user's own loader. They take the place of their namesakes."""


def split_names(lists: Iterable[str]) -> tuple[str, ...]:
    """Return the names in texts such as "torch, feedrate"."""
    return tuple(filter(None, (name.strip() for name in ",".join(lists).split(","))))


def resolve_names(names: Sequence[str], *, on_loader: bool = False) -> list[str]:
    """Return the `module:Class` for each name in `--loaders`. With no names, all built-in ones."""
    known, targets = BUILT_IN | ON_LOADER if on_loader else BUILT_IN, []
    if on_loader:
        names = [BASELINE, *(each for each in names or ON_LOADER if each.lower() != BASELINE)]
    for name in names or BUILT_IN:
        if name.lower() in known:
            targets.append(f"{__name__}.{known[name.lower()]}")
        elif ":" in name or name.endswith(".py"):
            targets.append(":".join(split_target(name)))
        else:
            close = difflib.get_close_matches(name.lower(), BUILT_IN, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise InputError(
                f"there is no loader {name!r}. {hint}Choose from {', '.join(BUILT_IN)}, "
                "or give your own as file.py:Class."
            )
    return targets
