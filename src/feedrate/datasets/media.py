"""The base of the datasets whose samples are files that are decoded one by one."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.opening import Location
from feedrate.catalog.request import Request, SourceOptions
from feedrate.datasets.base import CatalogDataset, check_callable
from feedrate.errors import DecodeError, InputError
from feedrate.storage.location import StorageOptions


class MediaDataset(CatalogDataset):
    """The base of `AudioDataset`, `VideoDataset` and `FileDataset`. A subclass has `_decode`."""

    reads_parts = False
    """Whether a sample may need only part of its file. A large file is then not fetched whole."""

    def __init__(
        self,
        source: Location | Catalog,
        wanted: SampleFileTypes,
        options: SourceOptions,
        *,
        transform: Callable[[Any], Any] | None,
        target_transform: Callable[[Any], Any] | None,
        transforms: Callable[[Any, Any], Any] | None = None,
        where: Where | None,
        cache_dir: Location | None,
        cache_size: int | str | None,
        storage_options: StorageOptions | None,
        rescan: bool,
    ) -> None:
        check_callable(transform=transform, transforms=transforms)
        check_callable(target_transform=target_transform)
        super().__init__(
            source,
            Request.of(options, wanted),
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
            stacklevel=4,
        )
        self._reader.cache_each_file_once()
        self.transform, self.target_transform = transform, target_transform
        self.transforms = transforms

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        ((_, row, file),) = self._open([index])
        with self._naming(index):
            sample, target = self._decode(row, file), self._target(row)
        return self._transformed(sample, target)

    def _decode(self, row: int, file: BinaryIO) -> Any:
        """Return a row's sample, or raise `DecodeError`."""
        raise NotImplementedError

    def _open(self, indices: Sequence[int]) -> Iterator[tuple[int, int, BinaryIO]]:
        """Yield each sample's index, row and file."""
        rows = self._rows_of(indices[:])
        are_whole = [self._is_read_whole(row) for row in rows]
        files = self._read_files([i for i, yes in zip(indices[:], are_whole, strict=True) if yes])
        for index, row, is_whole in zip(indices, rows, are_whole, strict=True):
            yield index, row, io.BytesIO(next(files)[2]) if is_whole else self._reader.open(row)

    def _is_read_whole(self, row: int) -> bool:
        return not (self.reads_parts and self._reader.is_read_in_parts(row))

    @contextlib.contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        """Name the sample in any error that the block raises."""
        try:
            yield
        except DecodeError as cause:
            path = self.sample_path(index)
            raise InputError(f"cannot decode sample {index} ({path!r}): {cause}.") from None
        except Exception as error:
            error.add_note(f"while decoding sample {index} ({self.sample_path(index)!r})")
            raise

    def _transformed(self, sample: Any, target: Any) -> tuple[Any, Any]:
        if self.transforms:
            sample, target = self.transforms(sample, target)
        if self.transform:
            sample = self.transform(sample)
        return sample, self.target_transform(target) if self.target_transform else target
