"""Benchmarks and their comparisons, for the terminal and as pages. Importing registers them."""

from feedrate.bench.views import benchmark, changes, checkup, collection  # noqa: F401
