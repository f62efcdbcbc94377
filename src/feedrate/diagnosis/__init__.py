"""`watch`, `run` and `diagnose`: whether training waits for data, why, and what would help."""

from feedrate.diagnosis import view  # noqa: F401  # Registers how a result prints.
