"""The protocol of a format: what it is given, and what it has to return."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.layouts import split_folder
from feedrate.catalog.names import is_junk
from feedrate.catalog.request import Request
from feedrate.errors import InputError
from feedrate.storage.base import Storage

FORMAT_OPTIONS = ("path_column", "file_root", "keypoints", "crowds", "config")
"""The options that only some formats take."""


@dataclass(frozen=True)
class Format:
    """A layout of data, and the function that reads it.

    `read` returns None for a source that is not in this format, and otherwise a catalog that:

    - has at least one sample, in an order that depends on the source alone;
    - holds what the source says in columns, and leaves making targets of them to `targets_of`;
    - has a note for whatever it left out;
    - has `origin.split` set if it is one split of several.

    It raises `InputError` for a source that is damaged or ambiguous, and names the argument that
    settles the doubt. It reads files only through the `SourceFiles`, so that it works on any
    storage, and so that the catalog can be cached until one of those files changes.
    """

    name: str
    read: Callable[["SourceFiles"], Catalog | None]
    _: KW_ONLY
    priority: int
    """Formats are offered a source from the lowest priority up, and by name in a tie.

    Stay below 900: `manifest` (900) accepts any file, and `folders` (1000) any folder.
    """
    options: tuple[str, ...] = ()
    """Those of `FORMAT_OPTIONS` that it takes. A caller who gives another gets an error."""
    example: "Example | None" = None
    """A minimal source, which the conformance test reads. A binary format needs a writer there."""


class Example(NamedTuple):
    """A source with two samples, as paths from one folder."""

    location: str
    """The file that a user would name, or "" for the folder."""
    samples: tuple[str, str]
    """The image files, in the catalog's order."""
    texts: Mapping[str, str]
    """The content of every other file."""


class FolderListing(NamedTuple):
    folders: list[str]
    files: list[str]

    def folder(self, *names: str) -> str | None:
        """Return the first of some lower-case `names` that is a subfolder, in its actual case."""
        return _first(self.folders, names)

    def file(self, *names: str) -> str | None:
        return _first(self.files, names)


@dataclass(frozen=True, eq=False)
class SourceFiles:
    """The location that a format is offered, with the caller's options."""

    storage: Storage
    key: str
    """The file that the caller named, or "" for the storage's root folder."""
    request: Request
    files: Storage | None = None
    """The folder that `file_root` names, if it was given."""
    rescan: bool = False

    def listing(self, folder: str = "") -> FolderListing:
        """List a folder without junk. Each is listed once, however many formats look at it."""
        if folder not in self._listings:
            entries = self.storage.entries(folder)
            kept = ([name for name in names if not is_junk(name)] for names in entries)
            self._listings[folder] = FolderListing(*kept)
        return self._listings[folder]

    def has_folder(self, folder: str) -> bool:
        try:
            return any(self.listing(folder))
        except InputError:
            return False

    @cached_property
    def split_folder(self) -> str:
        """The top folder of the split to read, or "" if the top folders are not splits."""
        return self.split_under("")

    def split_under(self, folder: str) -> str:
        def holds_folders(name: str) -> bool:
            return bool(self.listing(join(folder, name)).folders)

        names, place = self.listing(folder).folders, self.storage.locate(folder)
        return split_folder(names, holds_folders, self.request, place)

    def head(self, size: int) -> bytes:
        """Read the start of the named file. On failure return nothing: a full read will say why."""
        try:
            (start,) = self.storage.read_ranges([(self.key, 0, size)])
        except OSError:
            return b""
        return start

    @cached_property
    def _listings(self) -> dict[str, FolderListing]:
        return {}


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _first(present: list[str], names: tuple[str, ...]) -> str | None:
    found = {name.lower(): name for name in present if name.lower() in names}
    return next((found[name] for name in names if name in found), None)
