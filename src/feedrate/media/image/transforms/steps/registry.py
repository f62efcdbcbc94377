"""Finds the fused form of a transform.

Only a library's own, unchanged class is recognised, and only in a version that the tests have
compared it with. Anything else may draw or compute differently, so it runs as it is.
"""

import functools
import logging
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from feedrate.media.image.transforms.steps import (
    colors,
    containers,
    crops,
    lightly,
    policies,
    tensors,
    timm,
    warps,
)
from feedrate.media.image.transforms.steps.base import Container, FusedStep

VERIFIED_VERSIONS = {
    "PIL": ">=10.1,<13.1",
    "torchvision": ">=0.21,<0.30",
    "timm": ">=1.0.9,<=1.0.32",
    "lightly": ">=1.5.15,<1.7",
}

_STEPS: dict[str, FusedStep | Container] = {
    name: step
    for family in (colors, containers, crops, lightly, policies, tensors, timm, warps)
    for name, step in family.STEPS.items()
}
_PREFIXES = {
    "torchvision.transforms.v2.": "v2",
    "torchvision.transforms.": "v1",
    "timm.data.": "timm",
    "lightly.transforms.": "lightly",
}
_METHODS = ("forward", "get_params", "make_params", "transform")


def find(transform: Any) -> FusedStep | Container | None:
    kind: type = type(transform)
    step = _find_class(kind, _method_reader(kind)(kind))
    if step is None or not can_fuse():
        return None
    own = vars(transform)
    is_changed = own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own
    return None if is_changed else step


def can_fuse() -> bool:
    """Return whether Pillow's pixels and torch's draws are those that the kernels repeat."""
    return _is_verified("PIL") and torch.get_default_dtype() is torch.float32


@functools.lru_cache(1024)
def _method_reader(kind: type) -> Callable[[type], tuple[Any, ...]]:
    """Return a function that gets a class's present methods, of which a program may patch any."""
    names = [name for name in _METHODS if callable(getattr(kind, name, None))]
    return operator.attrgetter("__init__", "__call__", *names)


@functools.lru_cache(1024)
def _find_class(kind: type, methods: tuple[Any, ...]) -> FusedStep | Container | None:
    module = kind.__module__ or ""
    prefix = next((name for start, name in _PREFIXES.items() if module.startswith(start)), None)
    owner = next((base for base in kind.__mro__ if "__call__" in vars(base)), kind)
    step = _STEPS.get(f"{prefix}.{(owner if prefix == 'lightly' else kind).__name__}")
    library = module.partition(".")[0]
    if step is None or not _is_verified(library):
        return None
    folders = tuple(sys.modules[name].__path__[0] + os.sep for name in (library, "torch"))
    codes = (getattr(method, "__code__", None) for method in methods)
    return step if all(code and code.co_filename.startswith(folders) for code in codes) else None


@functools.cache
def _is_verified(library: str) -> bool:
    version, verified = sys.modules[library].__version__, VERIFIED_VERSIONS[library]
    if not (is_verified := SpecifierSet(verified).contains(version, prereleases=True)):
        logging.getLogger("feedrate").warning(
            "The steps of %s %s run as they are: feedrate's kernels were compared with %s only.",
            *(library, version, verified),
        )
    return is_verified
