"""The machine and its processes: limits, process trees, ranks, and feedrate's own folder."""
