"""`feedrate.FileDataset`."""

from collections.abc import Callable, Iterable
from typing import Any, Unpack

from feedrate.catalog.filtering import Where
from feedrate.catalog.names import IMAGES, SampleFileTypes
from feedrate.catalog.opening import Location
from feedrate.catalog.request import Request, SourceOptions
from feedrate.datasets.base import CatalogDataset, check_callable
from feedrate.errors import InputError
from feedrate.storage.location import StorageOptions


class FileDataset(CatalogDataset):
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
        check_callable(decode=decode, transform=transform, transforms=transforms)
        check_callable(target_transform=target_transform)
        endings = [extensions] if isinstance(extensions, str) else extensions or ()
        suffixes = tuple(f".{each.strip().lstrip('*.').lower()}" for each in endings)
        wanted = IMAGES if suffixes == IMAGES.suffixes else SampleFileTypes("file", suffixes)
        super().__init__(
            source,
            Request.of(options, wanted),
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
        )
        self.decode, self.transform, self.target_transform = decode, transform, target_transform
        self.transforms = transforms

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        ((_, row, file),) = self._read_files([index])
        file = self._reader.as_file(file)
        try:
            sample, target = self.decode(file), self._target(row)
        except Exception as error:
            error.add_note(f"while decoding sample {index} ({self._catalog.locate(row)!r})")
            raise
        if self.transforms:
            sample, target = self.transforms(sample, target)
        if self.transform:
            sample = self.transform(sample)
        return sample, self.target_transform(target) if self.target_transform else target
