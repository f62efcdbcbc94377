"""The protocol of a medium: how a file's bytes become the value that a row holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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

    def prepare(self, transform: Transform | None) -> None:
        """Check a column's transform, and load what forked workers should inherit."""
