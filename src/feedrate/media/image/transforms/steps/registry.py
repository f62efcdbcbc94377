"""Finds the fused form of a transform.

Only a library's own, unchanged class is recognised, and only in a version that the tests have
compared it with. Anything else may draw or compute differently, so it runs as it is.
"""

import functools
import inspect
import logging
import operator
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Members(NamedTuple):
    """What a class has from its library, any of which a program may patch."""

    names: frozenset[str]
    get_methods: Callable[[type], tuple[Any, ...]]


def find(transform: Any) -> FusedStep | Container | None:
    kind: type = type(transform)
    members = _members(kind)
    step = members and _find_class(kind, members.get_methods(kind))
    if not (members and step and can_fuse()):
        return None
    own = vars(transform)
    has_hook = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return step if members.names.isdisjoint(own) and not has_hook else None


def can_fuse() -> bool:
    """Return whether Pillow's pixels and torch's draws are those that the kernels repeat."""
    return _is_verified("PIL") and torch.get_default_dtype() is torch.float32


@functools.lru_cache(1024)
def _members(kind: type) -> _Members | None:
    bases = [base for base in kind.__mro__ if str(base.__module__).startswith(tuple(_PREFIXES))]
    names = frozenset(name for base in bases for name in vars(base) if not name.startswith("__"))
    methods = [name for name in names if inspect.isfunction(getattr(kind, name))]
    getter = operator.attrgetter("__init__", "__call__", *methods)
    return _Members(names, getter) if kind in bases else None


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
