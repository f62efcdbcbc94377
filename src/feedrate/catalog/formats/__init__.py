"""The layouts of data that feedrate reads, one module each.

Every module here, apart from `base`, defines a `FORMAT`, and `discover` finds them all. To add a
format, add a module: `base.Format` states what it has to do.
"""

import pkgutil
from importlib import import_module

from feedrate.catalog.formats.base import Format


def discover() -> tuple[Format, ...]:
    """Import every format, and return them in the order in which they are offered a source."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    formats: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in names]
    return tuple(sorted(formats, key=lambda each: (each.priority, each.name)))
