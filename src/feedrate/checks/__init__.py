"""`feedrate.check`: finds the faults in a loader that spoil training without an error."""

from feedrate.checks import view  # noqa: F401  # Registers how a result prints.
