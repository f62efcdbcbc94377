"""Watching loaders, naming what slows them, and finding faults in their samples."""

FOLDER, AUTO = "FEEDRATE_RUN_FOLDER", "FEEDRATE_RUN_AUTO"
"""The variables by which `feedrate run` reaches the programs that it starts."""
