"""The kinds of file that a row can hold, one module each.

Every module here, apart from `base`, defines a `MEDIUM`. To add a medium, or a decoder for one,
write one module: `base.Medium` states what it has to do.
"""

import pkgutil
from importlib import import_module

from feedrate.media.mediums.base import Medium


def discover() -> dict[str, Medium]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    mediums: list[Medium] = [import_module(f"{__name__}.{name}").MEDIUM for name in names]
    return {each.name: each for each in mediums}
