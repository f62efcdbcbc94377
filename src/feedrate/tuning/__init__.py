"""`feedrate.tune`: finds the cheapest settings at which a loader is as fast as it can be."""

from feedrate.tuning import view  # noqa: F401  # Registers how a result prints.
