"""What a format is given, and what it has to yield."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.layouts import split_folder
from feedrate.catalog.names import is_junk
from feedrate.catalog.request import Request
from feedrate.errors import InputError
from feedrate.storage.base import Storage


class FolderListing(NamedTuple):
    folders: list[str]
    files: list[str]

    def folder(self, *names: str) -> str | None:
        """The first of some names in lower case that a folder has, as it is spelled here."""
        return _first(self.folders, names)

    def file(self, *names: str) -> str | None:
        return _first(self.files, names)


@dataclass(frozen=True, eq=False)
class SourceFiles:
    storage: Storage
    key: str
    """The file that was named, or nothing if it was the storage's root."""
    request: Request
    files: Storage | None = None
    """Where `file_root` points."""
    rescan: bool = False

    def listing(self, folder: str = "") -> FolderListing:
        """Without litter. Each folder is listed once, however many formats look at it."""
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
        """The top folder of the split to read, or nothing if those are no splits."""
        return self.split_under("")

    def split_under(self, folder: str) -> str:
        def holds_folders(name: str) -> bool:
            return bool(self.listing(join(folder, name)).folders)

        names, place = self.listing(folder).folders, self.storage.locate(folder)
        return split_folder(names, holds_folders, self.request, place)

    def head(self, size: int) -> bytes:
        """The start of the named file. If it cannot be read, reading all of it will say why."""
        try:
            (start,) = self.storage.read_ranges([(self.key, 0, size)])
        except OSError:
            return b""
        return start

    @cached_property
    def _listings(self) -> dict[str, FolderListing]:
        return {}


@dataclass(frozen=True)
class Format:
    """A layout of data. To add one, write a module beside this and list it in `sources.FORMATS`.

    `read` returns None for a source that is not in this format, and otherwise a catalog that:

    - has at least one sample, in an order that depends on the source alone;
    - holds what the source says in columns, and leaves making targets of them to `targets_of`;
    - has a note for whatever was passed over;
    - has `origin.split` set if it is one split of several.

    It raises `InputError` for a source that is damaged or could be read in two ways, and names the
    argument that settles it. It looks at files only through `source`, so that the catalog can be
    remembered until one of them changes.
    """

    name: str
    read: Callable[[SourceFiles], Catalog | None]
    options: tuple[str, ...] = ()
    """Those of `OPTIONAL` that it heeds. A caller who gives another is refused."""


FORMAT_OPTIONS = ("path_column", "file_root", "keypoints", "crowds")


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _first(present: list[str], names: tuple[str, ...]) -> str | None:
    found = {name.lower(): name for name in present if name.lower() in names}
    return next((found[name] for name in names if name in found), None)
