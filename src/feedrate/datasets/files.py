"""`feedrate.FileDataset`."""

from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, Unpack

from feedrate.catalog.filtering import Where
from feedrate.catalog.names import IMAGES, SampleFileTypes
from feedrate.catalog.opening import Location
from feedrate.catalog.request import SourceOptions
from feedrate.datasets.base import check_callable
from feedrate.datasets.media import MediaDataset
from feedrate.errors import InputError
from feedrate.storage.location import StorageOptions


class FileDataset(MediaDataset):
    """A dataset of `(decode(bytes), target)` pairs, for files of any kind.

    Args:
        source: Any source that `ImageDataset` takes, as a path or a URL.
        decode: Turns a file's bytes into a sample. Pass `bytes` to get each file as it is.
        transform: Gets the decoded sample.
        target_transform: Gets the target, which by default is a class number.
        transforms: Gets the sample and the target together, before the other two do.
        where: The samples to keep: `{"label": ["yes", "no"]}`, or a predicate on a dict of a
            sample's metadata.
        cache_dir: A folder to keep samples in, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: An object store's options, such as `{"endpoint_url": ..., "profile": ...}`.
        extensions: The file extensions to take from a folder or a shard, such as ".wav". By
            default, all are taken.
        rescan: Whether to list the source again, even if it looks unchanged.
        **options: `label`, `target`, `classes`, `split` and the other options with which
            `ImageDataset` chooses its targets.

    Example:
        ```python
        clips = feedrate.FileDataset("train_manifest.json", read_wav, target="text")
        waveform, text = clips[0]
        ```
    """

    def __init__(
        self,
        source: Location,
        decode: Callable[[bytes], Any],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        transforms: Callable[[Any, Any], Any] | None = None,
        where: Where | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        extensions: str | Iterable[str] | None = None,
        rescan: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        if decode is None:
            raise InputError("decode must be callable. Pass `bytes` to get each file as it is.")
        check_callable(decode=decode)
        endings = [extensions] if isinstance(extensions, str) else extensions or ()
        suffixes = tuple(f".{each.strip().lstrip('*.').lower()}" for each in endings)
        wanted = IMAGES if suffixes == IMAGES.suffixes else SampleFileTypes("file", suffixes)
        super().__init__(
            source,
            wanted,
            options,
            transform=transform,
            target_transform=target_transform,
            transforms=transforms,
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
        )
        self.decode = decode

    def _decode(self, row: int, file: BinaryIO) -> Any:
        return self.decode(self._reader.as_file(file.read()))
