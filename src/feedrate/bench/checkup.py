"""What `feedrate doctor` found."""

from dataclasses import dataclass

from feedrate.notices import Notice
from feedrate.system.machine import Machine


@dataclass(frozen=True)
class LoaderStatus:
    loader: str
    installed: bool
    detail: str
    """Its version, or how to install it."""


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    loaders: tuple[LoaderStatus, ...]
    cache: str
    notices: tuple[Notice, ...]
