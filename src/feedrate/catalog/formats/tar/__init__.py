"""Tar shards, read in place: WebDataset's, archives of class folders, and one archive a class."""

from feedrate.catalog.formats.tar.shards import FORMAT

__all__ = ["FORMAT"]
