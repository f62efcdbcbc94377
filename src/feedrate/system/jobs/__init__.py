"""Runs a job that may crash, hang or run out of memory, and reports how it ended."""
