"""The protocol of a medium: how a file's bytes become a row's value, an index and a record."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.texts import Integers
from feedrate.errors import DecodeError, InputError
from feedrate.media.packer import PackedFile, Packer
from feedrate.protocols.joining import Allocate

Transform = Callable[[Any], Any]
Options = Mapping[str, Any]


@dataclass(frozen=True)
class MediaFile:
    """A file that a row holds, such as a recording or a video, with nothing of it decoded.

    Example:
        ```python
        clip = feedrate.Dataset("spoken")[0]["audio"]
        print(clip.path, len(clip.bytes))
        ```
    """

    bytes: bytes = field(repr=False)
    """The whole file."""
    path: str | None
    """The file's path, or the name that it had before it was put into a table."""
    place: str = field(default="", compare=False)
    """The source's file and row, which an error has to name."""

    @contextlib.contextmanager
    def naming(self, noun: str) -> Iterator[None]:
        """Turn a `DecodeError` in the block into an error that names this file."""
        try:
            yield
        except DecodeError as cause:
            raise InputError(f"cannot decode the {noun} in {self.place}: {cause}.") from None


@dataclass(frozen=True)
class Medium:
    """A kind of file. By default its value is the `MediaFile` itself, and a subclass decodes it.

    - `open` decodes no more than a header. The value decodes what is asked of it, when it is.
    - A value can be pickled, and an error in decoding it names the file's `place`.
    - `options` are the source's, such as Hugging Face's `mode`. Unknown ones are ignored.
    """

    name: str
    """The name in `media=`. Hugging Face's feature is the same word with a capital letter."""
    suffixes: tuple[str, ...] = ()
    """The extensions by which folders, shards and manifests are seen to hold it."""
    index_version: int = 0
    """The version of the layout that `index` gives. Stored indexes of another are made again."""
    pack_options: tuple[str, ...] = ()
    """The keywords of `pack` that `packer` takes."""
    is_timed: bool = False
    """Whether a file lasts some time, so that a manifest's start and end are no targets."""

    @property
    def file_types(self) -> SampleFileTypes:
        return SampleFileTypes(f"{self.name} file", self.suffixes, self.name, self.is_timed)

    def open(self, file: MediaFile, options: Options) -> Any:
        return file

    def transformed(self, file: MediaFile, options: Options, transform: Transform) -> Any:
        """Return the transformed value. A medium may decode less, since it sees what is needed."""
        return transform(self.open(file, options))

    def fill_batch(
        self, files: Sequence[MediaFile], options: Options, transform: Transform, allocate: Allocate
    ) -> Any:
        """Return the collated `transformed` values without a copy, or None to have that done."""
        return None

    def fill_compact(
        self, files: Sequence[MediaFile], options: Options, transform: Transform, allocate: Allocate
    ) -> Any:
        """Do as `fill_batch` does, but perhaps return a `Compact` in place of a tensor."""
        return self.fill_batch(files, options, transform, allocate)

    def prepare(self, transform: Transform | None) -> None:
        """Check a column's transform, and load what forked workers should inherit."""

    def index(self, file: BinaryIO) -> Integers:
        """Return what is worth keeping with the catalog, such as a length, or raise `DecodeError`.

        It reads as little as it can, since a store fetches only that.
        """
        return np.empty(0, np.int64)

    def packer(self, options: Options) -> Packer:
        """Return the packer for those of `pack_options` that were given."""
        return _Unchanged(self)


@dataclass(frozen=True)
class _Unchanged(Packer):
    medium: Medium

    def encode(self, file: bytes) -> PackedFile:
        if not file:
            raise DecodeError("the file is empty")
        return PackedFile(file, self.medium.index(io.BytesIO(file)))
