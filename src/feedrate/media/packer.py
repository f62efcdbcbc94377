"""The protocol by which `pack` converts a file of any medium to its record."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from feedrate.catalog.texts import Integers


@dataclass(frozen=True)
class PackedFile:
    """A file's record, and what the pack's index keeps about it."""

    data: bytes
    index: Integers
    """What `Medium.index` gives for the record."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """Figures that are summed over all the records, for `Packer.summary`."""


@dataclass(frozen=True)
class Packer:
    """Converts files to records. A subclass's fields are its options.

    - A record follows from the file and the fields alone, so an interrupted pack can go on.
    - It can be pickled, and used by several threads at once.
    - The record of a recording or a video is an ordinary file of that medium.
    """

    def prepare(self) -> None:
        """Load what `encode` needs, once in each process."""

    def encode(self, file: bytes) -> PackedFile:
        """Return a file's record, or raise `DecodeError`."""
        raise NotImplementedError

    def summary(self, totals: Mapping[str, float]) -> str:
        """Return a line for the pack's report, such as what a conversion has lost."""
        return ""
